version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # The services are called Inference and Worker.
    - SERVICE_SUFFIX
    # Estimate takes the very request that Generate would.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
  ignore:
    # Its names are fixed by the KServe v2 protocol.
    - inference
