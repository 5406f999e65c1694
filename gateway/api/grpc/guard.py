"""What surrounds every gRPC method: a call's id, its key, its account and the reading of it.

gRPC would receive and parse a whole request before any of our code could refuse it. So every call
is taken as a stream of bytes, which are charged and measured here, and only then deserialized.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from splitserve.errors import DeadlineError, InvalidRequestError
from splitserve.gateway import budget
from splitserve.gateway.api.grpc.message_size import measure
from splitserve.gateway.api.grpc.receiver import Receiver
from splitserve.gateway.api.request_context import begin_request
from splitserve.gateway.budget import Budget
from splitserve.gateway.metrics import Metrics
from splitserve.gateway.pipeline import UNREAD_SECONDS
from splitserve.gateway.schema.images import text_bytes
from splitserve.gateway.tenants import ApiKeys, Tenant, current_tenant
from splitserve.observability.tracing import REQUEST_ID
from splitserve.rpc.status import abort_on_error

logger = logging.getLogger(__name__)

_HEALTH_PREFIX = "/grpc.health."
_HEALTH_BUDGET_BYTES = 32 << 20
_WRONG_KEY = "the API key is missing or wrong"
_RECEIVE_TIMEOUT_SECONDS = 120.0

# What a request takes in protobuf's own form, which is dropped once it has been converted.
_PARSED_BYTES_PER_FIELD = 32
_PARSED_BYTES_PER_MESSAGE = 200
_PARSED_BYTES_PER_NUMBER = 4
# What it takes after that, in Python's objects.
_BYTES_PER_FIELD = 80
_BYTES_PER_MESSAGE = 600
_BYTES_PER_NUMBER = 4


class Guard(grpc.aio.ServerInterceptor):
    """Runs every call of the server. A method's deserializer runs in a thread, and may be slow."""

    def __init__(self, keys: ApiKeys, *, budget: Budget, metrics: Metrics) -> None:
        self._keys = keys
        self._budget = budget
        # Health checks need no key, so they cannot take memory from requests.
        self._health_budget = Budget(_HEALTH_BUDGET_BYTES)
        self._metrics = metrics
        self._receiver = Receiver(budget.process_memory)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        handler = await continuation(details)
        return grpc.stream_stream_rpc_method_handler(
            partial(self._serve, details.method, handler),
            response_serializer=handler and handler.response_serializer,
        )

    async def _serve(self, method: str, handler: Any, _: object, context: Any) -> None:
        metadata = dict(context.invocation_metadata())
        request_id = begin_request(metadata)
        is_health = method.startswith(_HEALTH_PREFIX)
        authorization = metadata.get("authorization", "")
        if tenant := Tenant() if is_health else self._keys.find_tenant(authorization):
            current_tenant.set(tenant)
        else:
            self._metrics.record_refusal(401, _WRONG_KEY)
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, _WRONG_KEY)
        if handler is None:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "the server has no such method")
        if handler.response_streaming:
            await context.send_initial_metadata([(REQUEST_ID, request_id)])
        call_budget = self._health_budget if is_health else self._budget
        try:
            async with abort_on_error(context), call_budget.serve_request():
                await self._call(_request_type(method), handler, context)
        except grpc.aio.BaseError:  # The call has been aborted, or its client has gone.
            raise
        except Exception:
            logger.exception("a call failed")
            await context.abort(grpc.StatusCode.INTERNAL, "internal error: see the gateway's log")

    async def _call(self, request_type: Descriptor, handler: Any, context: Any) -> None:
        """Read a call's requests, and run its method."""
        requests = self._read_requests(context, request_type, handler.request_deserializer)
        if handler.request_streaming:  # Only reflection is such a method.
            async for response in handler.stream_stream(requests, context):
                await send(context, response)
            return
        with self._metrics.track_refusals() if handler.response_streaming else nullcontext():
            request = await _read_only_request(requests)
        if handler.response_streaming:
            await handler.unary_stream(request, context)
        else:
            await send(context, await handler.unary_unary(request, context))

    async def _read_requests(
        self, context: Any, request_type: Descriptor, deserialize: Callable[[bytes], object]
    ) -> AsyncIterator[object]:
        while (data := await self._receiver.receive(context)) is not None:
            with budget.holding(len(data), "its message"):
                budget.current_account().expect_work_on(text_bytes(data))
                parse = partial(_parse, data, request_type, deserialize)
                request = await budget.run_in_thread(parse, may_hold_gil=True)
            del data, parse
            yield request


async def send(context: Any, response: object) -> None:
    """Send a call's next response. If the client reads nothing for minutes, end the call."""
    try:
        async with asyncio.timeout(UNREAD_SECONDS):
            await context.write(response)
    except TimeoutError:
        raise DeadlineError(f"the reply was not read for {UNREAD_SECONDS:g} s") from None


def _request_type(method: str) -> Descriptor:
    """Return the type of the request of a method such as `/package.Service/Name`."""
    full_name = method.lstrip("/").replace("/", ".")
    pool: Any = descriptor_pool.Default()
    request_type: Descriptor = pool.FindMethodByName(full_name).input_type
    return request_type


async def _read_only_request(requests: AsyncIterator[object]) -> object:
    try:
        async with asyncio.timeout(_RECEIVE_TIMEOUT_SECONDS):
            return await anext(requests)
    except StopAsyncIteration:
        raise InvalidRequestError("the call has no request") from None
    except TimeoutError:
        raise DeadlineError(
            f"the request did not arrive in {_RECEIVE_TIMEOUT_SECONDS:g} s"
        ) from None


def _parse(data: bytes, request_type: Descriptor, deserialize: Callable[[bytes], object]) -> object:
    """Charge the request for what a message will take, and then deserialize it."""
    try:
        size = measure(data, request_type)
        what = f"its {size.num_fields + size.num_packed_numbers} values"
        python_bytes = (
            size.string_bytes
            + size.num_fields * _BYTES_PER_FIELD
            + size.num_messages * _BYTES_PER_MESSAGE
            + size.num_packed_numbers * _BYTES_PER_NUMBER
        )
        parsed_bytes = (
            len(data)
            + size.num_fields * _PARSED_BYTES_PER_FIELD
            + size.num_messages * _PARSED_BYTES_PER_MESSAGE
            + size.num_packed_numbers * _PARSED_BYTES_PER_NUMBER
        )
        budget.charge(python_bytes, what)
        with budget.holding(parsed_bytes, what):
            return deserialize(data)
    except DecodeError as error:
        raise InvalidRequestError(
            f"the request is not a valid {request_type.name}: {error}"
        ) from error
