version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # The services are called Inference and Worker.
    - SERVICE_SUFFIX
