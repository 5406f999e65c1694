"""Pages beyond the pool: in host memory, and in a folder or a shared server."""
