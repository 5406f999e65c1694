# Release f408af9, as `python -m tests.release.surface.record` found it. Do not edit.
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
splitserve_worker_requests: {type: gauge, role: [prefill, decode], state: [waiting, running], worker: []}
splitserve_worker_backlog_tokens: {type: gauge, role: [prefill, decode], worker: []}
splitserve_worker_pages: {type: gauge, role: [prefill, decode], state: [free, cached, held, quarantined], worker: []}
splitserve_worker_prompt_tokens_total: {type: counter, role: [prefill, decode], source: [cache, peer, host, storage, computed], worker: []}
splitserve_worker_generated_tokens_total: {type: counter, role: [prefill, decode], worker: []}
splitserve_worker_drafted_tokens_total: {type: counter, role: [prefill, decode], worker: []}
splitserve_worker_accepted_tokens_total: {type: counter, role: [prefill, decode], worker: []}
splitserve_worker_preemptions_total: {type: counter, role: [prefill, decode], worker: []}
splitserve_worker_transfer_bytes_total: {type: counter, role: [prefill, decode], worker: []}
splitserve_worker_transfer_seconds_total: {type: counter, role: [prefill, decode], worker: []}
splitserve_worker_transfer_failures_total: {type: counter, role: [prefill, decode], worker: []}
splitserve_worker_transfer_bandwidth_bytes_per_second: {type: gauge, role: [prefill, decode], worker: []}
