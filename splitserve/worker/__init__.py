"""What surrounds an engine in a worker process, whatever its role.

- `main` loads a worker, `policies` has each role's policy, and `role` changes it at run time.
- `process` runs rank 0 until it has drained, and `follower` runs each other rank.
- `service` is the Worker service, which gateways call. `gauges` samples some of its figures.
- `embedding` is the Embed service, which they call too.
- `rank` is the Rank service, which rank 0 calls on every rank.
- `lora` keeps the worker's list of LoRA adapters.
"""
