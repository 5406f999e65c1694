"""What happens to every HTTP request before its route: its id, and the check of its key."""

import re
import uuid
from collections.abc import Mapping

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitserve.config import GatewayConfig
from splitserve.gateway.api.openai.replies import error_body
from splitserve.observability import logs, tracing
from splitserve.rpc.security import is_authorized

_OPEN = "/health", "/ready"
_ADMINISTRATIVE = (
    "/server_info",
    "/get_server_info",
    "/flush_cache",
    "/metrics",
    "/load_lora_adapter",
    "/unload_lora_adapter",
)
_SAFE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


def context_of(headers: Mapping[str, str]) -> tracing.Context:
    """A caller's own request id is kept, if it is safe in a log line."""
    given = headers.get(tracing.REQUEST_ID, "")
    request_id = given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex
    logs.request_id.set(request_id)
    traced = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
    return {tracing.REQUEST_ID: request_id, **traced}


class Guard:
    """Plain ASGI: middleware of the other kind would hide disconnects from the routes."""

    def __init__(self, app: ASGIApp, config: GatewayConfig) -> None:
        self._app, self._config = app, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        context = scope["context"] = context_of(headers)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = tracing.REQUEST_ID.encode(), context[tracing.REQUEST_ID].encode()
                message["headers"] = [*message["headers"], own]
            await send(message)

        key, kind = self._key_for(scope["path"].rstrip("/"))
        app = self._app
        if not is_authorized(headers.get("authorization", ""), key):
            message = f"the {kind} is missing or wrong: send it as Authorization: Bearer KEY"
            app = JSONResponse(error_body(401, message), 401, {"www-authenticate": "Bearer"})
        await app(scope, receive, send_with_id)

    def _key_for(self, path: str) -> tuple[str | None, str]:
        if path in _ADMINISTRATIVE and self._config.admin_api_key:
            return self._config.admin_api_key, "admin API key"
        return None if path in _OPEN else self._config.api_key, "API key"
