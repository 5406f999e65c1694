"""The gateway's view of its workers: finding them, choosing one and talking to it.

- `discovery`: resolves the names of the workers to addresses.
- `fleet`: keeps a client for each address, and says which workers can take a request.
- `router`: chooses among those workers (`Router.rank`), by cached prefix and by load.
  `gateway/attempt.py` calls it for each request.
- `placement`: decides whether a prefill worker or the decode worker computes the prompt.
- `roles`: changes workers' roles. `balancer` decides which under --elastic, and `advice` says what
  limits the fleet.
- `reports`: what those need of a worker's report.
- `prefix_index`: the router's map from a page hash to the workers that hold the page.
- `worker_client`: the connection to one worker, which follows its health, load and cache.
- `generate_stream`: sends requests to a decode worker, and receives their tokens.
- `pixel_supply`: sends a worker the pixels that it asks for.
- `coalescer`: delivers those tokens in batches while the gateway is busy.
- `lora_registry`: keeps the same LoRA adapters loaded on every worker.
- `lora_retention`: keeps an adapter that has lost its name for as long as a request uses it.
"""
