"""Sending a reply over HTTP."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from splitserve.gateway.api.openai.replies import Reply
from splitserve.gateway.api.sglang.replies import NativeReply
from splitserve.reply import Chunk, collect


def json_response(content: bytes) -> Response:
    return Response(content, media_type="application/json")


class Generation(Response):
    """Sends a completion, streamed or whole, and cancels it as soon as the client leaves."""

    def __init__(
        self, chunks: AsyncGenerator[Chunk], reply: Reply | NativeReply, *, stream: bool
    ) -> None:
        super().__init__()
        self._chunks, self._reply, self._stream = chunks, reply, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # The body has been read: this is a disconnect.
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            leaving.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks) as chunks:
            if self._stream:
                # Headers wait for the first chunk, so that a worker's refusal is a real status.
                events = self._reply.events(_prepended(await anext(chunks), chunks))
                headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
                stream = StreamingResponse(events, headers=headers, media_type="text/event-stream")
                await stream.stream_response(send)
            else:
                every = [chunk async for chunk in chunks]
                whole = await asyncio.to_thread(lambda: self._reply.whole(collect(every)))
                await json_response(whole)(scope, receive, send)


async def _prepended(first: Chunk, rest: AsyncGenerator[Chunk]) -> AsyncGenerator[Chunk]:
    yield first
    async for chunk in rest:
        yield chunk
