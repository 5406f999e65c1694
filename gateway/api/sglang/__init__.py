"""SGLang's native HTTP API.

- `routes`: `/generate` and `/model_info`.
- `requests`: the body of `/generate`.
- `replies`: its reply, streamed or whole.
"""
