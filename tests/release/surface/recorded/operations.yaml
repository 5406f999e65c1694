# Release f408af9, as `python -m tests.release.surface.record` found it. Do not edit.
decode probe port:
  /health: 200
  /ready: 200
  splitserve_worker_requests: {type: gauge, role: [decode], state: [waiting, running]}
  splitserve_worker_backlog_tokens: {type: gauge, role: [decode]}
  splitserve_worker_pages: {type: gauge, role: [decode], state: [free, cached, held, quarantined]}
  splitserve_worker_prompt_tokens_total: {type: counter, role: [decode], source: [cache, peer, host, storage, computed]}
  splitserve_worker_generated_tokens_total: {type: counter, role: [decode]}
  splitserve_worker_drafted_tokens_total: {type: counter, role: [decode]}
  splitserve_worker_accepted_tokens_total: {type: counter, role: [decode]}
  splitserve_worker_preemptions_total: {type: counter, role: [decode]}
  splitserve_worker_transfer_bytes_total: {type: counter, role: [decode]}
  splitserve_worker_transfer_seconds_total: {type: counter, role: [decode]}
  splitserve_worker_transfer_failures_total: {type: counter, role: [decode]}
  splitserve_worker_transfer_bandwidth_bytes_per_second: {type: gauge, role: [decode]}
  process_virtual_memory_bytes: {type: gauge}
  process_resident_memory_bytes: {type: gauge}
  process_start_time_seconds: {type: gauge}
  process_cpu_seconds_total: {type: counter}
  process_open_fds: {type: gauge}
  process_max_fds: {type: gauge}
gateway probe port:
  /health: 200
  /ready: 200
  process_virtual_memory_bytes: {type: gauge}
  process_resident_memory_bytes: {type: gauge}
  process_start_time_seconds: {type: gauge}
  process_cpu_seconds_total: {type: counter}
  process_open_fds: {type: gauge}
  process_max_fds: {type: gauge}
  splitserve_time_to_first_token_seconds_bucket: {type: histogram, le: ['0.001', '0.002', '0.003', '0.004', '0.006', '0.01', '0.015', '0.025', '0.04', '0.06', '0.1', '0.15', '0.25', '0.4', '0.6', '1.0', '1.5', '2.5', '4.0', '6.0', '10.0', '15.0', '25.0', '40.0', '60.0', '100.0', '150.0', '250.0', '400.0', '600.0', +Inf]}
  splitserve_time_to_first_token_seconds_count: {type: histogram}
  splitserve_time_to_first_token_seconds_sum: {type: histogram}
  splitserve_inter_token_seconds_bucket: {type: histogram, le: ['0.001', '0.002', '0.003', '0.004', '0.006', '0.01', '0.015', '0.025', '0.04', '0.06', '0.1', '0.15', '0.25', '0.4', '0.6', '1.0', '1.5', '2.5', '4.0', '6.0', '10.0', '15.0', '25.0', '40.0', '60.0', '100.0', '150.0', '250.0', '400.0', '600.0', +Inf]}
  splitserve_inter_token_seconds_count: {type: histogram}
  splitserve_inter_token_seconds_sum: {type: histogram}
  splitserve_requests_total: {type: counter, outcome: [ok, cancelled, error, invalid, overloaded, deadline]}
  splitserve_prompt_tokens_total: {type: counter, source: [cached, computed]}
  splitserve_generated_tokens_total: {type: counter}
  splitserve_failovers_total: {type: counter, cause: [lost, moved]}
  splitserve_requests_in_flight: {type: gauge}
  splitserve_queued_tokens: {type: gauge}
  splitserve_workers: {type: gauge, role: [prefill, decode], state: [up, draining, down]}
environment:
  SPLITSERVE_API_KEY: {without: 401, with: 200}
  SPLITSERVE_ADMIN_API_KEY: {without: 401, with: 200}
  SPLITSERVE_CLUSTER_TOKEN: {without: UNAUTHENTICATED, with: OK}
  SPLITSERVE_HICACHE_STORAGE: {folder is made: true}
  exit status of clients with keys in the environment: {chat: 0, top: 0}
GET /v1/models (wrong key):
  status: 401
  content type: application/json
  headers: [x-request-id]
  body.error.message: [string]
  body.error.type: [=invalid_request_error]
  body.error.param: ['null']
  body.error.code: [=invalid_api_key]
POST /load_lora_adapter:
  status: 200
  content type: application/json
  headers: [x-request-id]
  body.success: [boolean]
  body.loaded_adapters.adapter: [string]
  body.problems: [object]
GET /v1/models/adapter:
  status: 200
  content type: application/json
  headers: [x-request-id]
  body.id: [string]
  body.object: [=model]
  body.created: [number]
  body.owned_by: [=splitserve]
  body.parent: [string]
  body.max_model_len: [number]
GET /server_info (an adapter, and a worker that is down):
  status: 200
  content type: application/json
  headers: [x-request-id]
  body.model: [string]
  body.version: [string]
  body.requests_in_flight: [number]
  body.queued_tokens: [number]
  body.workers[].role: [=decode]
  body.workers[].address: [string]
  body.workers[].adapters.adapter: [string]
  body.workers[].pid: [number]
  body.workers[].draining: [boolean]
  body.workers[].max_length: [number]
  body.workers[].pages.free: [number]
  body.workers[].pages.cached: [number]
  body.workers[].pages.held: [number]
  body.workers[].pages.quarantined: [number]
  body.workers[].pages.total: [number]
  body.workers[].load.waiting: [number]
  body.workers[].load.running: [number]
  body.workers[].load.backlog_tokens: [number]
  body.workers[].load.retained_pages: [number]
  body.workers[].totals.cache_tokens: [number]
  body.workers[].totals.peer_tokens: [number]
  body.workers[].totals.computed_tokens: [number]
  body.workers[].totals.generated_tokens: [number]
  body.workers[].totals.preemptions: [number]
  body.workers[].totals.drafted_tokens: [number]
  body.workers[].totals.accepted_tokens: [number]
  body.workers[].totals.host_tokens: [number]
  body.workers[].totals.storage_tokens: [number]
  body.workers[].transfers.bytes: [number]
  body.workers[].transfers.seconds: [number]
  body.workers[].transfers.failures: [number]
  body.workers[].transfers.bytes_per_second: [number]
  body.unavailable_workers[].role: [=prefill]
  body.unavailable_workers[].address: [string]
  body.unavailable_workers[].problem: [string]
POST /unload_lora_adapter:
  status: 200
  content type: application/json
  headers: [x-request-id]
  body.success: [boolean]
  body.loaded_adapters: [object]
  body.problems: [object]
POST /flush_cache:
  status: 200
  content type: application/json
  headers: [x-request-id]
  body.flushed_pages: [number]
GET /flush_cache:
  status: 200
  content type: application/json
  headers: [x-request-id]
  body.flushed_pages: [number]
