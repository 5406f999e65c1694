"""What surrounds every HTTP route: a request's id, its key, its account and its cancellation."""

import asyncio

from fastapi import FastAPI, Request
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitserve.config import GatewayConfig
from splitserve.errors import AuthenticationError, OverloadedError, SplitserveError
from splitserve.gateway.api.http.errors import WRITE_ERROR, error_response, openai_error
from splitserve.gateway.api.http.policy import Key, RoutePolicy
from splitserve.gateway.api.request_context import begin_request
from splitserve.gateway.budget import Budget
from splitserve.gateway.metrics import Metrics, begin_route
from splitserve.gateway.tenants import ApiKeys, current_tenant
from splitserve.observability import tracing

_DEFAULT_POLICY = RoutePolicy(Key.API, openai_error)


class RequestMiddleware:
    """Gives a request an id, which the response repeats, checks its key and opens its account.

    This is plain ASGI, because Starlette's `BaseHTTPMiddleware` would hide disconnects.
    """

    def __init__(
        self, app: FastAPI, config: GatewayConfig, *, budget: Budget, metrics: Metrics
    ) -> None:
        self._app = app
        self._keys = ApiKeys(config)
        self._budget = budget
        self._metrics = metrics
        self._handle: ASGIApp = self._handle_request
        if config.allowed_origins:  # It comes first, because a browser's preflight has no key.
            self._handle = CORSMiddleware(
                self._handle_request,
                allow_origins=config.allowed_origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=[tracing.REQUEST_ID, "retry-after"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handle(scope, receive, send)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        id_header = tracing.REQUEST_ID.encode(), begin_request(headers).encode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], id_header]
            await send(message)

        path = scope["path"].rstrip("/")
        policy = self._app.state.policies.get(path, _DEFAULT_POLICY)
        scope[WRITE_ERROR] = policy.write_error
        begin_route(scope["path"])
        if error := self._check_key(policy.key, headers):
            self._metrics.record_refusal(error.http_status, "the API key is missing or wrong")
            await _send_error(error, scope, receive, send_with_id)
        elif policy.key is Key.NONE:  # A probe is answered even if no memory is left.
            await self._app(scope, receive, send_with_id)
        else:
            await self._run_route(policy.key, scope, receive, send_with_id)

    async def _run_route(self, key: Key, scope: Scope, receive: Receive, send: Send) -> None:
        has_replied = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_replied
            has_replied = True
            await send(message)

        try:
            async with self._budget.serve_request():
                if key is Key.ADMIN:  # A change to the fleet is not left half done.
                    await self._app(scope, receive, send_and_note)
                else:
                    await _run_until_disconnect(self._app, scope, receive, send_and_note)
        except OverloadedError as error:  # The app answers for those that its routes raise.
            self._metrics.record_refusal(error.http_status, str(error))
            if not has_replied:  # Otherwise uvicorn breaks the connection.
                await _send_error(error, scope, receive, send)

    def _check_key(self, key: Key, headers: Headers) -> SplitserveError | None:
        """Return the error for a request that lacks its route's key, if it does.

        The request's tenant is set as a side effect.
        """
        presented = headers.get("authorization", ""), f"Bearer {headers.get('x-api-key', '')}"
        if key is Key.NONE or (key is Key.ADMIN and self._keys.is_admin(*presented)):
            return None
        if key is Key.API and (tenant := self._keys.find_tenant(*presented)):
            current_tenant.set(tenant)
            return None
        if not self._keys.has_admin_key:
            key = Key.API
        return AuthenticationError(
            f"the {key.value} is missing or wrong: send it as Authorization: Bearer KEY"
        )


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


async def _send_error(error: SplitserveError, scope: Scope, receive: Receive, send: Send) -> None:
    response = await error_response(Request(scope), error)
    await response(scope, receive, send)
