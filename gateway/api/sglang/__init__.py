"""SGLang's native HTTP API: its request bodies and its replies."""
