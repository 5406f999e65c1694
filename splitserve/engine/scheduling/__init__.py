"""The scheduler and the prefix cache. Nothing here has tensors, threads or a clock."""
