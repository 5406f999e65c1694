"""The HTTP front door: OpenAI's routes, and the probes."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from splitserve.cache import PageCounts
from splitserve.errors import InvalidRequestError, NotFoundError, SplitserveError, UnavailableError
from splitserve.gateway.link import WorkerLink
from splitserve.gateway.openai_replies import ChatReply, Json, TextReply, error_body
from splitserve.gateway.openai_requests import Body, ChatBody, CompletionBody
from splitserve.gateway.options import parse
from splitserve.gateway.pipeline import Pipeline
from splitserve.request import Chunk, collect
from splitserve.version import VERSION

_MAX_BODY_BYTES = 32 << 20


def create_app(pipeline: Pipeline) -> FastAPI:
    app = FastAPI(title="splitserve", version=VERSION, docs_url=None, redoc_url=None)
    for kind in (SplitserveError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    fleet, name, started = pipeline.fleet, pipeline.model_name, int(time.time())

    def check_model(asked: str | None) -> None:
        if asked not in (None, "", "default", name):
            raise NotFoundError(f"the model {asked!r} is not served here: use {name!r}", "model")

    async def complete(request: Request, kind: type[Body], reply: TextReply) -> Response:
        body = parse(kind, await _read_json(request))
        check_model(body.model)
        return _Generation(await pipeline.start(body.to_prompt(), body), body, reply)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatBody, ChatReply(name))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionBody, TextReply(name))

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model(name)]}

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> Json:
        check_model(asked)
        card = {"id": name, "object": "model", "created": started, "owned_by": "splitserve"}
        return {**card, "max_model_len": fleet.max_length if fleet.ready else None}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> Json:
        if not fleet.ready:
            raise UnavailableError("no decode worker is ready")
        return {"status": "ready"}

    @app.get("/server_info")
    async def server_info() -> Json:
        await fleet.probe()
        links = fleet.links.values()
        return {
            "model": name,
            "version": app.version,
            "workers": [_describe(link) for link in links if link.info],
            "unavailable_workers": [_describe(link) for link in links if not link.info],
        }

    return app


class _Generation(Response):
    """Sends a completion, streamed or whole, and cancels it as soon as the client leaves."""

    def __init__(self, chunks: AsyncGenerator[Chunk], body: Body, reply: TextReply) -> None:
        super().__init__()
        self._chunks, self._request, self._reply = chunks, body, reply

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
            if self._request.stream:
                events = self._reply.events(chunks, self._request.stream_options.include_usage)
                headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
                stream = StreamingResponse(events, headers=headers, media_type="text/event-stream")
                await stream.stream_response(send)
            else:
                whole = self._reply.whole(collect([chunk async for chunk in chunks]))
                await JSONResponse(whole)(scope, receive, send)


async def _read_json(request: Request) -> object:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > _MAX_BODY_BYTES:
            raise InvalidRequestError(f"the request is larger than {_MAX_BODY_BYTES >> 20} MiB")
    try:
        return orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"the request is not valid JSON: {error}") from error


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, SplitserveError):
        status, message, field = error.http_status, str(error), error.field
    elif isinstance(error, HTTPException):
        status, message, field = error.status_code, f"{error.detail}: {request.url.path}", None
    else:
        status, message, field = 500, "internal error: see the gateway's log", None
    return JSONResponse(error_body(status, message, field), status)


def _describe(link: WorkerLink) -> Json:
    description: Json = {"role": link.role, "address": link.address}
    if info := link.info:
        pages = {state: getattr(info.pages, state) for state in PageCounts.__dataclass_fields__}
        description |= {"pid": info.pid, "pages": pages, "max_length": info.max_length_tokens}
    return description
