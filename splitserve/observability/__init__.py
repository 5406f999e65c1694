"""What operators see of a running server.

- `logs` formats log lines, and `tracing` follows a request across the roles.
- `metrics` turns the state of workers into Prometheus metrics.
- `probes` opens --probe-port, and `probe_server` answers on it.
- `progress` draws progress bars.
"""
