"""What surrounds every HTTP route: a request's id, its key, its account and its cancellation."""

import asyncio

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitserve.config import GatewayConfig
from splitserve.errors import OverloadedError
from splitserve.gateway.api.http.errors import error_body, error_response
from splitserve.gateway.api.request_context import begin_request
from splitserve.gateway.budget import Budget
from splitserve.gateway.metrics import Metrics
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


class RequestMiddleware:
    """Gives a request an id, which the response repeats, checks its key and opens its account.

    This is plain ASGI, because Starlette's `BaseHTTPMiddleware` would hide disconnects.
    """

    def __init__(
        self, app: ASGIApp, config: GatewayConfig, *, budget: Budget, metrics: Metrics
    ) -> None:
        self._app = app
        self._config = config
        self._budget = budget
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        id_header = tracing.REQUEST_ID.encode(), begin_request(headers).encode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], id_header]
            await send(message)

        path = scope["path"].rstrip("/")
        key, key_name = self._required_key(path)
        if not is_authorized(headers.get("authorization", ""), key):
            self._metrics.record_refusal(401, f"the {key_name} is missing or wrong")
            await _unauthorized(key_name)(scope, receive, send_with_id)
        elif path in _PUBLIC_PATHS:  # A probe is answered even if no memory is left.
            await self._app(scope, receive, send_with_id)
        else:
            await self._run_route(path, scope, receive, send_with_id)

    async def _run_route(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        has_replied = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_replied
            has_replied = True
            await send(message)

        try:
            async with self._budget.serve_request():
                if path in _ADMIN_PATHS:  # A change to the fleet is not left half done.
                    await self._app(scope, receive, send_and_note)
                else:
                    await _run_until_disconnect(self._app, scope, receive, send_and_note)
        except OverloadedError as error:  # The app answers for those that its routes raise.
            self._metrics.record_refusal(error.http_status, str(error))
            if not has_replied:  # Otherwise uvicorn breaks the connection.
                response = await error_response(Request(scope), error)
                await response(scope, receive, send)

    def _required_key(self, path: str) -> tuple[str | None, str]:
        """Return the key that a path needs, if any, and what an error should call that key."""
        if path in _ADMIN_PATHS and self._config.admin_api_key:
            return self._config.admin_api_key, "admin API key"
        key = None if path in _PUBLIC_PATHS else self._config.api_key
        return key, "API key"


async def _run_until_disconnect(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Run a request, and cancel it if its client leaves after sending the body."""
    watcher: asyncio.Task[None] | None = None
    cancellation = asyncio.timeout(None)

    async def cancel_on_disconnect() -> None:
        await receive()  # The body has been read, so only a disconnect can still come.
        cancellation.reschedule(0)

    async def receive_and_watch() -> Message:
        nonlocal watcher
        message = await receive()
        if message["type"] == "http.request" and not message["more_body"]:
            watcher = asyncio.create_task(cancel_on_disconnect())
        return message

    try:
        async with cancellation:
            await app(scope, receive_and_watch, send)
    except TimeoutError:
        if not cancellation.expired():
            raise
    finally:
        if watcher:
            watcher.cancel()


def _unauthorized(key_name: str) -> JSONResponse:
    message = f"the {key_name} is missing or wrong: send it as Authorization: Bearer KEY"
    return JSONResponse(
        error_body(401, message), status_code=401, headers={"www-authenticate": "Bearer"}
    )
