"""What happens to every HTTP request before its route: it gets an id, and its key is checked."""

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitserve.config import GatewayConfig
from splitserve.gateway.api.http.errors import error_body
from splitserve.gateway.api.request_context import begin_request
from splitserve.observability import tracing
from splitserve.rpc.security import is_authorized

_PUBLIC_PATHS = "/health", "/ready"
_ADMIN_PATHS = (
    "/server_info",
    "/get_server_info",
    "/flush_cache",
    "/metrics",
    "/load_lora_adapter",
    "/unload_lora_adapter",
)
_TRACE_CONTEXT_KEY = "trace_context"  # in the ASGI scope


class RequestMiddleware:
    """Gives a request its id, which the response repeats, and refuses it without the right key.

    This is plain ASGI, because Starlette's `BaseHTTPMiddleware` would hide disconnects from routes.
    """

    def __init__(self, app: ASGIApp, config: GatewayConfig) -> None:
        self._app = app
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        trace_context = begin_request(headers)
        scope[_TRACE_CONTEXT_KEY] = trace_context
        id_header = tracing.REQUEST_ID.encode(), trace_context[tracing.REQUEST_ID].encode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], id_header]
            await send(message)

        key, key_name = self._required_key(scope["path"].rstrip("/"))
        if is_authorized(headers.get("authorization", ""), key):
            await self._app(scope, receive, send_with_id)
        else:
            await _unauthorized(key_name)(scope, receive, send_with_id)

    def _required_key(self, path: str) -> tuple[str | None, str]:
        """Return the key that a path needs, if any, and what an error should call that key."""
        if path in _ADMIN_PATHS and self._config.admin_api_key:
            return self._config.admin_api_key, "admin API key"
        key = None if path in _PUBLIC_PATHS else self._config.api_key
        return key, "API key"


def trace_context_of(request: Request) -> tracing.Context:
    """Return the id and the trace headers that the middleware has found for a request."""
    trace_context: tracing.Context = request.scope[_TRACE_CONTEXT_KEY]
    return trace_context


def _unauthorized(key_name: str) -> JSONResponse:
    message = f"the {key_name} is missing or wrong: send it as Authorization: Bearer KEY"
    return JSONResponse(
        error_body(401, message), status_code=401, headers={"www-authenticate": "Bearer"}
    )
