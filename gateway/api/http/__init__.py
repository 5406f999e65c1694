"""The HTTP server, and what its routes have in common."""
