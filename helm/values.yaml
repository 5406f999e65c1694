# Required: a Hugging Face name, or a folder on a volume such as /models/my-model.
model: ""
# A commit, tag or branch of that model, in quotes. Pin a commit, so that all pods load the same
# weights, and so that a read-only modelCache still serves after the repository has changed.
revision: ""
# A Hugging Face name or a folder, to take the tokenizer and chat template from instead.
tokenizer: ""
# Changes to the model's config.json, such as a rope_scaling.
hfOverrides: {}
# cuda gives each of a worker's ranks one GPU. For CPUs, use values-cpu.yaml or values-cpu-fast.yaml.
device: cuda
# The workers' --activation-dtype. Changing it changes answers slightly, and stored pages are not reused.
activationDtype: ""
# Where prompts are computed: load, or static for a prefill worker always. Empty means load.
placement: ""
# The gap between a stream's tokens that workers keep. With 0, it follows from their measured step.
targetItlMs: 0

image:
  repository: splitserve
  tag: "" # Empty means the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: [] # The names of Secrets.

# How long a pod may take to download, load and compile before it is restarted.
startupSeconds: 1800
# How long a stopping pod may take to finish or move its streams. Grace periods follow from it.
drainSeconds: 30

modelCache:
  # Any volume source, such as {persistentVolumeClaim: {claimName: models}}. Every pod mounts it
  # at /models. Without one, each pod downloads the model into an emptyDir.
  volume: {}

# Names of Secrets that already exist.
secrets:
  # Each of these five has the key `token`.
  hubToken: ""
  apiKey: ""
  tenants: "" # NAME=KEY on each line. It needs adminApiKey or apiKey, and `helm test` uses apiKey.
  adminApiKey: ""
  clusterToken: "" # Without it the chart makes one, and keeps it across upgrades.
  # tls.crt and tls.key, for the gateway's HTTP and gRPC ports.
  gatewayTls: ""
  # tls.crt, tls.key and ca.crt, for mutual TLS between roles. The certificate has the DNS name
  # `splitserve`, and is usable as both client and server.
  clusterTls: ""

# Keeps what clients send in messages and tools as text, so that it cannot forge a turn.
escapeSpecialTokens: false
# Gives each of secrets.tenants a prefix cache of its own.
isolateTenants: false

# How the model writes tool calls and reasoning, by SGLang's or vLLM's name for it. If empty, each is
# detected from the chat template.
toolCallParser: ""
reasoningParser: ""

lora:
  enabled: false
  # Loaded at start. Each name has a Hugging Face name, or a folder that every worker mounts.
  adapters: {}
  maxRank: 64
  maxPerBatch: 4 # Adapters that run at once.
  maxLoaded: 64 # Adapters in host memory.

# Evicted pages go to host memory, and then to storage.
tieredCache:
  enabled: false
  # A worker's host memory for pages, as a multiple of its KV cache. It counts as its pods' memory.
  hostRatio: 2
  hostGB: 0 # The same in gigabytes. If it is not 0, it replaces hostRatio.
  # Give a volume or a URL. With neither, pages stay in host memory only.
  storage:
    volume: {} # Any writable volume source. Every worker mounts it.
    urlSecret: "" # The name of a Secret whose key `url` is a redis:// or rediss:// URL.
    sizeGB: 10 # One limit for all the workers that share the storage.

# `gateway`, `workers`, `prefill`, `decode` and `elastic` each take these pod settings:
#   extraArgs, extraEnv, extraVolumes, extraVolumeMounts, resources, nodeSelector, tolerations,
#   affinity, podAnnotations, podLabels, priorityClassName, runtimeClassName, serviceAccountName
# Those of the last three go on top of those of `workers`: lists join, and maps merge.

gateway:
  replicas: 2
  extraArgs: []
  extraEnv: []
  # Under load, a gateway may grow by 1 GB. Allow for that in any memory limit.
  resources:
    requests: {cpu: 1, memory: 1Gi}
  rollingUpdate: {} # maxSurge and maxUnavailable. The default suits the role and the device.
  disruptionBudget: {maxUnavailable: 1}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    metrics:
      - type: Resource
        resource:
          name: cpu
          target: {type: Utilization, averageUtilization: 60}

workers:
  extraArgs: []
  extraEnv: []
  resources:
    requests: {cpu: 2, memory: 8Gi}
  # tp, pp, ep and nodes. Each defaults to 1, except tp, which defaults to ep. A worker has tp x pp
  # ranks in `nodes` pods, and with more than one pod it needs the LeaderWorkerSet controller.
  parallel: {}
  shmSize: 1Gi # /dev/shm, for each rank in a pod. What is used of it counts as the pod's memory.
  rdma:
    resources: {} # From the device plugin, such as {rdma/ib: 1}.
    devices: [] # UCX's names, such as ["mlx5_0:1"]. Without them, pages use the pod's interface.

prefill:
  replicas: 1 # With 0, decode workers compute the prompts themselves.
  parallel: {}
  extraArgs: []
  extraEnv: []
  rollingUpdate: {}
  disruptionBudget: {maxUnavailable: 1}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # If it is not 0, the pool also grows when a worker has this many seconds of prompts to compute.
    backlogSeconds: 0
    metrics:
      - type: Pods
        pods:
          metric: {name: splitserve_worker_backlog_tokens}
          target: {type: AverageValue, averageValue: "8192"}

decode:
  replicas: 1
  parallel: {}
  extraArgs: []
  extraEnv: []
  rollingUpdate: {}
  disruptionBudget: {maxUnavailable: 1}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    metrics:
      - type: Pods
        pods:
          metric: {name: splitserve_worker_requests}
          target: {type: AverageValue, averageValue: "48"}

# One pool whose workers change roles with the load. It takes the place of `prefill` and `decode`.
elastic:
  enabled: false
  replicas: 2
  minPrefill: 1
  minDecode: 1
  parallel: {}
  extraArgs: []
  extraEnv: []
  rollingUpdate: {}
  disruptionBudget: {maxUnavailable: 1}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    backlogSeconds: 2
    metrics:
      - type: Pods
        pods:
          metric: {name: splitserve_worker_requests}
          target: {type: AverageValue, averageValue: "32"}

# Set the three ids to null where the platform assigns them.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# The gateways' Service: HTTP on port 30000, and gRPC on 30001.
service:
  type: ClusterIP
  # Without these, it has the cluster's first IP family. For both, set PreferDualStack.
  ipFamilyPolicy: ""
  ipFamilies: []
  annotations: {}

# For the HTTP port.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

# Workers accept only this release's pods. The lists hold NetworkPolicy peers; empty means anyone.
networkPolicy:
  enabled: true
  clients: [] # May call the gateways.
  monitors: [] # May read every pod's probes and metrics.

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
