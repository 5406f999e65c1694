"""What operators see: logs, traces, probes, metrics and progress bars."""
