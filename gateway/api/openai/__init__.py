"""OpenAI's HTTP API: its request bodies and its replies."""
