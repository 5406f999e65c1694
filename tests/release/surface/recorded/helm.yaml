# Release f408af9, as `python -m tests.release.surface.record` found it. Do not edit.
values-cpu.yaml:
  device: {default: cpu}
  workers.resources.requests.cpu: {default: 2}
  workers.resources.requests.memory: {default: 6Gi}
  workers.resources.limits.cpu: {default: 2}
  workers.resources.limits.memory: {default: 6Gi}
  workers.shmSize: {default: 256Mi}
values.yaml:
  model: {default: ''}
  device: {default: cuda}
  image.repository: {default: splitserve}
  image.tag: {default: ''}
  image.pullPolicy: {default: IfNotPresent}
  image.pullSecrets: {default: []}
  startupSeconds: {default: 1800}
  drainSeconds: {default: 30}
  modelCache.volume: {default: {}}
  secrets.hubToken: {default: ''}
  secrets.apiKey: {default: ''}
  secrets.adminApiKey: {default: ''}
  secrets.clusterToken: {default: ''}
  secrets.gatewayTls: {default: ''}
  secrets.clusterTls: {default: ''}
  lora.enabled: {default: false}
  lora.adapters: {default: {}}
  lora.maxRank: {default: 64}
  lora.maxPerBatch: {default: 4}
  lora.maxLoaded: {default: 64}
  tieredCache.enabled: {default: false}
  tieredCache.hostRatio: {default: 2}
  tieredCache.hostGB: {default: 0}
  tieredCache.storage.volume: {default: {}}
  tieredCache.storage.urlSecret: {default: ''}
  tieredCache.storage.sizeGB: {default: 10}
  gateway.replicas: {default: 2}
  gateway.extraArgs: {default: []}
  gateway.extraEnv: {default: []}
  gateway.resources.requests.cpu: {default: 1}
  gateway.resources.requests.memory: {default: 1Gi}
  gateway.rollingUpdate: {default: {}}
  gateway.disruptionBudget.maxUnavailable: {default: 1}
  gateway.autoscaling.enabled: {default: false}
  gateway.autoscaling.minReplicas: {default: 2}
  gateway.autoscaling.maxReplicas: {default: 8}
  gateway.autoscaling.metrics: {default: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}}]}
  workers.extraArgs: {default: []}
  workers.extraEnv: {default: []}
  workers.resources.requests.cpu: {default: 2}
  workers.resources.requests.memory: {default: 8Gi}
  workers.parallel: {default: {}}
  workers.shmSize: {default: 1Gi}
  workers.rdma.resources: {default: {}}
  workers.rdma.devices: {default: []}
  prefill.replicas: {default: 1}
  prefill.parallel: {default: {}}
  prefill.extraArgs: {default: []}
  prefill.extraEnv: {default: []}
  prefill.rollingUpdate: {default: {}}
  prefill.disruptionBudget.maxUnavailable: {default: 1}
  prefill.autoscaling.enabled: {default: false}
  prefill.autoscaling.minReplicas: {default: 1}
  prefill.autoscaling.maxReplicas: {default: 4}
  prefill.autoscaling.metrics: {default: [{type: Pods, pods: {metric: {name: splitserve_worker_backlog_tokens}, target: {type: AverageValue, averageValue: '8192'}}}]}
  decode.replicas: {default: 1}
  decode.parallel: {default: {}}
  decode.extraArgs: {default: []}
  decode.extraEnv: {default: []}
  decode.rollingUpdate: {default: {}}
  decode.disruptionBudget.maxUnavailable: {default: 1}
  decode.autoscaling.enabled: {default: false}
  decode.autoscaling.minReplicas: {default: 1}
  decode.autoscaling.maxReplicas: {default: 4}
  decode.autoscaling.metrics: {default: [{type: Pods, pods: {metric: {name: splitserve_worker_requests}, target: {type: AverageValue, averageValue: '48'}}}]}
  podSecurityContext.runAsNonRoot: {default: true}
  podSecurityContext.runAsUser: {default: 10001}
  podSecurityContext.runAsGroup: {default: 10001}
  podSecurityContext.fsGroup: {default: 10001}
  podSecurityContext.fsGroupChangePolicy: {default: OnRootMismatch}
  podSecurityContext.seccompProfile.type: {default: RuntimeDefault}
  service.type: {default: ClusterIP}
  service.annotations: {default: {}}
  ingress.enabled: {default: false}
  ingress.className: {default: ''}
  ingress.host: {default: ''}
  ingress.tlsSecret: {default: ''}
  ingress.annotations: {default: {}}
  networkPolicy.enabled: {default: true}
  networkPolicy.clients: {default: []}
  networkPolicy.monitors: {default: []}
  serviceMonitor.enabled: {default: false}
  serviceMonitor.labels: {default: {}}
  dashboard.enabled: {default: false}
  dashboard.labels.grafana_dashboard: {default: '1'}
values.schema.json:
  values: {types: [object], required: [dashboard, decode, device, drainSeconds, gateway, image, ingress, lora, modelCache, networkPolicy, prefill, secrets, service, serviceMonitor, startupSeconds, tieredCache, workers]}
  values.global: {types: [object]}
  values.model: {types: [string]}
  values.device: {choices: [cuda, cpu]}
  values.image: {types: [object], required: [pullPolicy, repository]}
  values.image.repository: {types: [string], minLength: 1}
  values.image.tag: {types: [string]}
  values.image.pullPolicy: {choices: [Always, IfNotPresent, Never]}
  values.image.pullSecrets: {types: [array]}
  values.image.pullSecrets[]: {types: [string]}
  values.startupSeconds: {types: [integer], minimum: 1}
  values.drainSeconds: {types: [integer], minimum: 1}
  values.modelCache: {types: [object]}
  values.modelCache.volume: {types: [object]}
  values.modelCache.volume.*: {types: [object]}
  values.secrets: {types: [object]}
  values.secrets.hubToken: {types: [string]}
  values.secrets.apiKey: {types: [string]}
  values.secrets.adminApiKey: {types: [string]}
  values.secrets.clusterToken: {types: [string]}
  values.secrets.gatewayTls: {types: [string]}
  values.secrets.clusterTls: {types: [string]}
  values.lora: {types: [object], required: [maxLoaded, maxPerBatch, maxRank]}
  values.lora.enabled: {types: [boolean]}
  values.lora.adapters: {types: [object]}
  values.lora.adapters.*: {types: [string], minLength: 1}
  values.lora.maxRank: {types: [integer], minimum: 1}
  values.lora.maxPerBatch: {types: [integer], minimum: 1}
  values.lora.maxLoaded: {types: [integer], minimum: 1}
  values.tieredCache: {types: [object], required: [hostRatio, storage]}
  values.tieredCache.enabled: {types: [boolean]}
  values.tieredCache.hostRatio: {types: [number], minimum: 0.01, maximum: 1000}
  values.tieredCache.hostGB: {types: [number], minimum: 0, maximum: 1000000}
  values.tieredCache.storage: {types: [object], required: [sizeGB]}
  values.tieredCache.storage.volume: {types: [object]}
  values.tieredCache.storage.volume.*: {types: [object]}
  values.tieredCache.storage.urlSecret: {types: [string]}
  values.tieredCache.storage.sizeGB: {types: [number], minimum: 0.0001, maximum: 1000000}
  values.gateway: {types: [object], required: [autoscaling, replicas]}
  values.gateway.replicas: {types: [integer], minimum: 0}
  values.gateway.parallel: {types: [object]}
  values.gateway.parallel.tp: {types: [integer], minimum: 1}
  values.gateway.parallel.pp: {types: [integer], minimum: 1}
  values.gateway.parallel.ep: {types: [integer], minimum: 1}
  values.gateway.parallel.nodes: {types: [integer], minimum: 1}
  values.gateway.rollingUpdate: {types: [object]}
  values.gateway.rollingUpdate.maxSurge: {types: [integer, string], minimum: 0}
  values.gateway.rollingUpdate.maxUnavailable: {types: [integer, string], minimum: 0}
  values.gateway.disruptionBudget: {types: [object]}
  values.gateway.disruptionBudget.maxUnavailable: {types: [integer, string], minimum: 0}
  values.gateway.autoscaling: {types: [object], required: [enabled, maxReplicas, minReplicas]}
  values.gateway.autoscaling.enabled: {types: [boolean]}
  values.gateway.autoscaling.minReplicas: {types: [integer], minimum: 1}
  values.gateway.autoscaling.maxReplicas: {types: [integer], minimum: 1}
  values.gateway.autoscaling.metrics: {types: [array]}
  values.gateway.autoscaling.metrics[]: {types: [object]}
  values.gateway.autoscaling.behavior: {types: [object]}
  values.gateway.extraArgs: {types: [array]}
  values.gateway.extraArgs[]: {types: [string]}
  values.gateway.extraEnv: {types: [array]}
  values.gateway.extraEnv[]: {types: [object], required: [name]}
  values.gateway.extraEnv[].name: {types: [string], minLength: 1}
  values.gateway.extraEnv[].value: {types: [string]}
  values.gateway.extraEnv[].valueFrom: {types: [object]}
  values.gateway.extraVolumes: {types: [array]}
  values.gateway.extraVolumes[]: {types: [object]}
  values.gateway.extraVolumeMounts: {types: [array]}
  values.gateway.extraVolumeMounts[]: {types: [object]}
  values.gateway.resources: {types: [object]}
  values.gateway.resources.requests: {types: [object]}
  values.gateway.resources.requests.*: {types: [number, string]}
  values.gateway.resources.limits: {types: [object]}
  values.gateway.resources.limits.*: {types: [number, string]}
  values.gateway.nodeSelector: {types: [object]}
  values.gateway.nodeSelector.*: {types: [string]}
  values.gateway.tolerations: {types: [array]}
  values.gateway.tolerations[]: {types: [object]}
  values.gateway.affinity: {types: [object]}
  values.gateway.podAnnotations: {types: [object]}
  values.gateway.podAnnotations.*: {types: [string]}
  values.gateway.podLabels: {types: [object]}
  values.gateway.podLabels.*: {types: [string]}
  values.gateway.priorityClassName: {types: [string]}
  values.gateway.runtimeClassName: {types: [string]}
  values.gateway.serviceAccountName: {types: [string]}
  values.workers: {types: [object], required: [shmSize]}
  values.workers.parallel: {types: [object]}
  values.workers.parallel.tp: {types: [integer], minimum: 1}
  values.workers.parallel.pp: {types: [integer], minimum: 1}
  values.workers.parallel.ep: {types: [integer], minimum: 1}
  values.workers.parallel.nodes: {types: [integer], minimum: 1}
  values.workers.shmSize: {types: [string]}
  values.workers.rdma: {types: [object]}
  values.workers.rdma.resources: {types: [object]}
  values.workers.rdma.resources.*: {types: [number, string]}
  values.workers.rdma.devices: {types: [array]}
  values.workers.rdma.devices[]: {types: [string]}
  values.workers.extraArgs: {types: [array]}
  values.workers.extraArgs[]: {types: [string]}
  values.workers.extraEnv: {types: [array]}
  values.workers.extraEnv[]: {types: [object], required: [name]}
  values.workers.extraEnv[].name: {types: [string], minLength: 1}
  values.workers.extraEnv[].value: {types: [string]}
  values.workers.extraEnv[].valueFrom: {types: [object]}
  values.workers.extraVolumes: {types: [array]}
  values.workers.extraVolumes[]: {types: [object]}
  values.workers.extraVolumeMounts: {types: [array]}
  values.workers.extraVolumeMounts[]: {types: [object]}
  values.workers.resources: {types: [object]}
  values.workers.resources.requests: {types: [object]}
  values.workers.resources.requests.*: {types: [number, string]}
  values.workers.resources.limits: {types: [object]}
  values.workers.resources.limits.*: {types: [number, string]}
  values.workers.nodeSelector: {types: [object]}
  values.workers.nodeSelector.*: {types: [string]}
  values.workers.tolerations: {types: [array]}
  values.workers.tolerations[]: {types: [object]}
  values.workers.affinity: {types: [object]}
  values.workers.podAnnotations: {types: [object]}
  values.workers.podAnnotations.*: {types: [string]}
  values.workers.podLabels: {types: [object]}
  values.workers.podLabels.*: {types: [string]}
  values.workers.priorityClassName: {types: [string]}
  values.workers.runtimeClassName: {types: [string]}
  values.workers.serviceAccountName: {types: [string]}
  values.prefill: {types: [object], required: [autoscaling, replicas]}
  values.prefill.replicas: {types: [integer], minimum: 0}
  values.prefill.parallel: {types: [object]}
  values.prefill.parallel.tp: {types: [integer], minimum: 1}
  values.prefill.parallel.pp: {types: [integer], minimum: 1}
  values.prefill.parallel.ep: {types: [integer], minimum: 1}
  values.prefill.parallel.nodes: {types: [integer], minimum: 1}
  values.prefill.rollingUpdate: {types: [object]}
  values.prefill.rollingUpdate.maxSurge: {types: [integer, string], minimum: 0}
  values.prefill.rollingUpdate.maxUnavailable: {types: [integer, string], minimum: 0}
  values.prefill.disruptionBudget: {types: [object]}
  values.prefill.disruptionBudget.maxUnavailable: {types: [integer, string], minimum: 0}
  values.prefill.autoscaling: {types: [object], required: [enabled, maxReplicas, minReplicas]}
  values.prefill.autoscaling.enabled: {types: [boolean]}
  values.prefill.autoscaling.minReplicas: {types: [integer], minimum: 1}
  values.prefill.autoscaling.maxReplicas: {types: [integer], minimum: 1}
  values.prefill.autoscaling.metrics: {types: [array]}
  values.prefill.autoscaling.metrics[]: {types: [object]}
  values.prefill.autoscaling.behavior: {types: [object]}
  values.prefill.extraArgs: {types: [array]}
  values.prefill.extraArgs[]: {types: [string]}
  values.prefill.extraEnv: {types: [array]}
  values.prefill.extraEnv[]: {types: [object], required: [name]}
  values.prefill.extraEnv[].name: {types: [string], minLength: 1}
  values.prefill.extraEnv[].value: {types: [string]}
  values.prefill.extraEnv[].valueFrom: {types: [object]}
  values.prefill.extraVolumes: {types: [array]}
  values.prefill.extraVolumes[]: {types: [object]}
  values.prefill.extraVolumeMounts: {types: [array]}
  values.prefill.extraVolumeMounts[]: {types: [object]}
  values.prefill.resources: {types: [object]}
  values.prefill.resources.requests: {types: [object]}
  values.prefill.resources.requests.*: {types: [number, string]}
  values.prefill.resources.limits: {types: [object]}
  values.prefill.resources.limits.*: {types: [number, string]}
  values.prefill.nodeSelector: {types: [object]}
  values.prefill.nodeSelector.*: {types: [string]}
  values.prefill.tolerations: {types: [array]}
  values.prefill.tolerations[]: {types: [object]}
  values.prefill.affinity: {types: [object]}
  values.prefill.podAnnotations: {types: [object]}
  values.prefill.podAnnotations.*: {types: [string]}
  values.prefill.podLabels: {types: [object]}
  values.prefill.podLabels.*: {types: [string]}
  values.prefill.priorityClassName: {types: [string]}
  values.prefill.runtimeClassName: {types: [string]}
  values.prefill.serviceAccountName: {types: [string]}
  values.decode: {types: [object], required: [autoscaling, replicas]}
  values.decode.replicas: {types: [integer], minimum: 0}
  values.decode.parallel: {types: [object]}
  values.decode.parallel.tp: {types: [integer], minimum: 1}
  values.decode.parallel.pp: {types: [integer], minimum: 1}
  values.decode.parallel.ep: {types: [integer], minimum: 1}
  values.decode.parallel.nodes: {types: [integer], minimum: 1}
  values.decode.rollingUpdate: {types: [object]}
  values.decode.rollingUpdate.maxSurge: {types: [integer, string], minimum: 0}
  values.decode.rollingUpdate.maxUnavailable: {types: [integer, string], minimum: 0}
  values.decode.disruptionBudget: {types: [object]}
  values.decode.disruptionBudget.maxUnavailable: {types: [integer, string], minimum: 0}
  values.decode.autoscaling: {types: [object], required: [enabled, maxReplicas, minReplicas]}
  values.decode.autoscaling.enabled: {types: [boolean]}
  values.decode.autoscaling.minReplicas: {types: [integer], minimum: 1}
  values.decode.autoscaling.maxReplicas: {types: [integer], minimum: 1}
  values.decode.autoscaling.metrics: {types: [array]}
  values.decode.autoscaling.metrics[]: {types: [object]}
  values.decode.autoscaling.behavior: {types: [object]}
  values.decode.extraArgs: {types: [array]}
  values.decode.extraArgs[]: {types: [string]}
  values.decode.extraEnv: {types: [array]}
  values.decode.extraEnv[]: {types: [object], required: [name]}
  values.decode.extraEnv[].name: {types: [string], minLength: 1}
  values.decode.extraEnv[].value: {types: [string]}
  values.decode.extraEnv[].valueFrom: {types: [object]}
  values.decode.extraVolumes: {types: [array]}
  values.decode.extraVolumes[]: {types: [object]}
  values.decode.extraVolumeMounts: {types: [array]}
  values.decode.extraVolumeMounts[]: {types: [object]}
  values.decode.resources: {types: [object]}
  values.decode.resources.requests: {types: [object]}
  values.decode.resources.requests.*: {types: [number, string]}
  values.decode.resources.limits: {types: [object]}
  values.decode.resources.limits.*: {types: [number, string]}
  values.decode.nodeSelector: {types: [object]}
  values.decode.nodeSelector.*: {types: [string]}
  values.decode.tolerations: {types: [array]}
  values.decode.tolerations[]: {types: [object]}
  values.decode.affinity: {types: [object]}
  values.decode.podAnnotations: {types: [object]}
  values.decode.podAnnotations.*: {types: [string]}
  values.decode.podLabels: {types: [object]}
  values.decode.podLabels.*: {types: [string]}
  values.decode.priorityClassName: {types: [string]}
  values.decode.runtimeClassName: {types: [string]}
  values.decode.serviceAccountName: {types: [string]}
  values.podSecurityContext: {types: [object]}
  values.service: {types: [object], required: [type]}
  values.service.type: {choices: [ClusterIP, NodePort, LoadBalancer]}
  values.service.annotations: {types: [object]}
  values.service.annotations.*: {types: [string]}
  values.ingress: {types: [object]}
  values.ingress.enabled: {types: [boolean]}
  values.ingress.className: {types: [string]}
  values.ingress.host: {types: [string]}
  values.ingress.tlsSecret: {types: [string]}
  values.ingress.annotations: {types: [object]}
  values.ingress.annotations.*: {types: [string]}
  values.networkPolicy: {types: [object]}
  values.networkPolicy.enabled: {types: [boolean]}
  values.networkPolicy.clients: {types: [array]}
  values.networkPolicy.clients[]: {types: [object]}
  values.networkPolicy.clients[].podSelector: {types: [object]}
  values.networkPolicy.clients[].namespaceSelector: {types: [object]}
  values.networkPolicy.clients[].ipBlock: {types: [object]}
  values.networkPolicy.monitors: {types: [array]}
  values.networkPolicy.monitors[]: {types: [object]}
  values.networkPolicy.monitors[].podSelector: {types: [object]}
  values.networkPolicy.monitors[].namespaceSelector: {types: [object]}
  values.networkPolicy.monitors[].ipBlock: {types: [object]}
  values.serviceMonitor: {types: [object]}
  values.serviceMonitor.enabled: {types: [boolean]}
  values.serviceMonitor.labels: {types: [object]}
  values.serviceMonitor.labels.*: {types: [string]}
  values.dashboard: {types: [object]}
  values.dashboard.enabled: {types: [boolean]}
  values.dashboard.labels: {types: [object]}
  values.dashboard.labels.*: {types: [string]}
