"""What every HTTP route that generates does: admit the request, and send its reply."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Protocol

import orjson
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from splitserve.errors import SplitserveError
from splitserve.gateway.api.http.body import Json, read_body
from splitserve.gateway.api.http.errors import error_body
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.pipeline import Pipeline
from splitserve.gateway.schema.base import ModelT, invalid, parse
from splitserve.reply import Chunk, Completion, collect

DONE_EVENT = b"data: [DONE]\n\n"
_MAX_TIMEOUT_SECONDS = 86400
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # for proxies


class ReplyWriter(Protocol):
    """Writes one reply in a dialect's shape."""

    def write_whole(self, completions: Sequence[Completion]) -> bytes:
        """Return the JSON of a reply that is not streamed."""

    def write_events(self, chunks: AsyncIterator[Chunk]) -> AsyncGenerator[bytes]:
        """Yield the server-sent events of a streamed reply. A failure becomes an error event."""


async def read_generation_body(
    request: Request, body_class: type[ModelT], pipeline: Pipeline
) -> tuple[ModelT, Deadline]:
    """Read the body of a request to generate, and return it with the request's deadline."""
    with pipeline.metrics.track_refusals():
        pipeline.capacity.check_choices()  # An overloaded gateway spends nothing on the body.
        deadline = Deadline(pipeline.request_timeout, _read_timeout_header(request))
        async with deadline.enforced():
            body = await read_body(request, partial(parse, body_class))
    return body, deadline


def _read_timeout_header(request: Request) -> float | None:
    header = request.headers.get("x-request-timeout")
    if header is None:
        return None
    with suppress(ValueError):
        seconds = float(header)
        if 0 < seconds <= _MAX_TIMEOUT_SECONDS:
            return seconds
    raise invalid("X-Request-Timeout", f"must be a number of seconds, up to {_MAX_TIMEOUT_SECONDS}")


class GenerationResponse(Response):
    """Sends a reply, streamed or whole, and cancels its generation as soon as the client leaves."""

    def __init__(self, chunks: AsyncGenerator[Chunk], writer: ReplyWriter, *, stream: bool) -> None:
        super().__init__()
        self._chunks = chunks
        self._writer = writer
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(scope, receive, send))
        # The body has been read, so the only message that can still come is a disconnect.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            disconnect.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks) as chunks:
            if self._stream:
                # The headers wait for the first chunk, so that a refusal gets its own HTTP status.
                first_chunk = await anext(chunks)
                events = self._writer.write_events(_prepend(first_chunk, chunks))
                response = StreamingResponse(
                    events, headers=_STREAM_HEADERS, media_type="text/event-stream"
                )
                await response.stream_response(send)
            else:
                all_chunks = [chunk async for chunk in chunks]
                body = await asyncio.to_thread(self._write_whole, all_chunks)
                await json_response(body)(scope, receive, send)

    def _write_whole(self, chunks: list[Chunk]) -> bytes:
        return self._writer.write_whole(collect(chunks))


async def _prepend(first: Chunk, rest: AsyncGenerator[Chunk]) -> AsyncGenerator[Chunk]:
    yield first
    async for chunk in rest:
        yield chunk


def json_response(content: bytes) -> Response:
    """Return the response for JSON that is encoded already."""
    return Response(content, media_type="application/json")


def data_event(content: Json) -> bytes:
    """Encode JSON as one server-sent event."""
    return b"data: " + orjson.dumps(content) + b"\n\n"


def error_event(error: SplitserveError) -> bytes:
    """Encode the event for an error that comes after the response's status has been sent."""
    return data_event(error_body(error.http_status, str(error), error.field))
