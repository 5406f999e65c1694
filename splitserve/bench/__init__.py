"""A load generator for OpenAI-compatible servers. It uses nothing of the server."""
