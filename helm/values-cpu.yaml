# Workers on CPUs. A worker sizes its threads and its pool from these limits, so raise the memory
# for a model above about 1B parameters.
device: cpu
workers:
  resources:
    requests: {cpu: 2, memory: 6Gi}
    limits: {cpu: 2, memory: 6Gi}
  shmSize: 256Mi
