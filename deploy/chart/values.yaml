# Build the images from deploy/Dockerfile, and push them to a registry of your own.
images:
  # It comes before plimsoll-scheduler, plimsoll-worker-cuda and plimsoll-worker-cpu.
  registry: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Each has a Deployment of workers, and may set anything that `worker` has. Its lists, nodeSelector and affinity
# replace those, and the rest is merged.
models:
  # Clients ask for `name`, or for `servedName` if there is one.
  - name: smollm2
    # A hub id, or a folder under /cache.
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    # More models for the same pods and the same card, each with the keys of a table of --models:
    # alongside:
    #   - { name: embed, model: sentence-transformers/all-MiniLM-L6-v2 }

worker:
  replicas: 1
  # cuda:0 gives each pod one nvidia.com/gpu, unless `resources` names a part of a card. Others use the CPU image.
  device: cuda:0
  port: 50061
  # More flags for plimsoll-worker, such as --quantize=int4.
  args: []
  env: []
  # The longest that downloading and loading may take.
  startupSeconds: 1800
  # How long a stopping worker runs its streams before it hands them back.
  drainSeconds: 25
  # An update frees a card before it needs one. With a spare card, swap these.
  maxSurge: 0
  maxUnavailable: 1
  # Where there is no limit, the requests set a worker's --threads and --host-memory.
  resources:
    requests:
      cpu: 2
      memory: 6Gi
  # On k3s, set this to nvidia.
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  # It needs an adapter that serves Prometheus's series as external metrics.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    waitingPerWorker: 4
    # This keeps the workers that have emptied the queue.
    runningPerWorker: 32

scheduler:
  replicas: 2
  httpPort: 8000
  grpcPort: 50051
  # More flags for plimsoll scheduler, such as --max-queue=200.
  args: []
  env: []
  # How long a stopping scheduler lets its streams finish. They cannot move to another.
  drainSeconds: 120
  # A kubernetes.io/tls Secret for both ports.
  tlsSecret: ""
  service:
    type: ClusterIP
    annotations: {}
    # PreferDualStack gives the Service an address of each family that the cluster has.
    ipFamilyPolicy: ""
  # A scheduler takes its idle size plus 1.25 times --max-bytes-in-flight, which is 512MiB.
  resources:
    requests:
      cpu: 500m
      memory: 1Gi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# Where workers keep downloads. Give at most one of sizePerWorker, size and existingClaim.
# With none, each pod has an emptyDir, and loses it when it is deleted.
cache:
  # Makes a ReadWriteOnce claim for each worker, which outlives the release. Workers then run as StatefulSets.
  sizePerWorker: ""
  # Makes one claim for all workers, with these accessModes, which outlives the release.
  size: ""
  accessModes: [ReadWriteMany]
  storageClassName: ""
  existingClaim: ""
  # The ephemeral-storage that is added to a worker's requests for its emptyDir, unless `resources` has its own.
  emptyDirRequest: 5Gi

# Give each a `value`, or an `existingSecret` that has it under `key`.
secrets:
  # The TOML file of tenants. Without it, no key is needed.
  apiKeys: { value: "", existingSecret: "", key: keys.toml }
  # One of those keys, for Prometheus.
  metricsKey: { value: "", existingSecret: "", key: metrics-key }
  # For gated and private models.
  hubToken: { value: "", existingSecret: "", key: hub-token }
  # Workers take only schedulers that have it.
  workerSecret: { value: "", existingSecret: "", key: worker-secret }

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

# Only schedulers may reach workers.
networkPolicy:
  enabled: true
  # The peers that may reach schedulers, Prometheus among them. By default, all.
  clients: []

disruptionBudgets:
  enabled: true

# These two are for the Prometheus Operator. `labels` are those that it selects.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # For scheduler.tlsSecret.
  tlsConfig: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
