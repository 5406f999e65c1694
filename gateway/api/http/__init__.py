"""The HTTP server, and what the HTTP dialects share. It imports no dialect.

- `server`: uvicorn, with the control over connections that draining needs.
- `middleware`: gives each request an id, and checks its API key.
- `app`: makes the FastAPI app and its OpenAPI document from the routes that it is given.
- `body`: reads and validates a request's JSON body.
- `generation`: admits a request to generate, and sends its reply, streamed or whole.
- `errors`: the JSON that reports an error.
- `admin`: the routes for health, metrics, the cache and LoRA adapters.
"""
