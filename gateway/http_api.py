"""The HTTP front door: OpenAI's routes, and the probes."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from splitserve.errors import NotFoundError, SplitserveError
from splitserve.gateway import http_bodies, http_operations
from splitserve.gateway.checked import invalid, parse
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.http_bodies import describe
from splitserve.gateway.openai_logprobs import Json
from splitserve.gateway.openai_replies import ChatReply, Reply, TextReply, error_body
from splitserve.gateway.openai_requests import (
    ChatBody,
    CompletionBody,
    Detokenize,
    TokenizeChat,
    TokenizeText,
)
from splitserve.gateway.pipeline import Pipeline
from splitserve.gateway.threads import in_thread
from splitserve.reply import Chunk, collect
from splitserve.version import VERSION


def create_app(pipeline: Pipeline) -> FastAPI:
    quiet: Any = dict.fromkeys(("tracing", "metrics", "logs"), False)  # Its spans quote errors.
    app = FastAPI(
        title="splitserve", version=VERSION, docs_url=None, redoc_url=None, telemetry=quiet
    )
    for kind in (SplitserveError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    fleet, planner = pipeline.fleet, pipeline.planner
    name, started = pipeline.model_name, int(time.time())

    def check_model(asked: str | None) -> None:
        if asked not in (None, "", "default", name):
            message = f"the model {asked!r:.200} is not served here: use {name!r}"
            raise NotFoundError(message, "model")

    async def complete(
        request: Request, kind: type[ChatBody] | type[CompletionBody], reply_kind: type[Reply]
    ) -> Response:
        with pipeline.metrics.refusals():
            pipeline.capacity.check()  # Before any work is spent on the body.
            deadline = Deadline(pipeline.request_timeout, _timeout(request))
            async with deadline.enforced():
                body: Any = await http_bodies.read(request, lambda fields: parse(kind, fields))
            check_model(body.model)
        chunks = pipeline.generate(body.prompts, body, request.scope["context"], deadline)
        reply = reply_kind(name, body, planner.tokenizer.spelling)
        return _Generation(chunks, reply, stream=body.stream)

    @app.post("/v1/chat/completions", openapi_extra=describe(ChatBody))
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatBody, ChatReply)

    @app.post("/v1/completions", openapi_extra=describe(CompletionBody))
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionBody, TextReply)

    @app.post("/tokenize", openapi_extra=describe(TokenizeText, TokenizeChat))
    @app.post("/v1/tokenize", include_in_schema=False)
    async def tokenize(request: Request) -> Response:
        body = await http_bodies.read(request, _parse_tokenize)
        check_model(body.model)
        if isinstance(body, TokenizeChat):
            tokens = await in_thread([body], planner.tokenize, body)
        else:
            tokens = await in_thread(
                [body.prompt], planner.tokenize, body.prompt, body.add_special_tokens
            )
        limit = fleet.max_length if fleet.ready else None
        return _json(orjson.dumps({"tokens": tokens, "count": len(tokens), "max_model_len": limit}))

    @app.post("/detokenize", openapi_extra=describe(Detokenize))
    @app.post("/v1/detokenize", include_in_schema=False)
    async def detokenize(request: Request) -> Json:
        body = await http_bodies.read(request, partial(parse, Detokenize))
        check_model(body.model)
        text = await in_thread(
            [body.tokens], planner.detokenize, body.tokens, body.skip_special_tokens
        )
        return {"text": text}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model(name)]}

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> Json:
        check_model(asked)
        card = {"id": name, "object": "model", "created": started, "owned_by": "splitserve"}
        return {**card, "max_model_len": fleet.max_length if fleet.ready else None}

    app.include_router(http_operations.create_router(pipeline))
    bodies = http_bodies.components(
        ChatBody, CompletionBody, TokenizeText, TokenizeChat, Detokenize
    )
    app.openapi()["components"]["schemas"] |= bodies
    return app


def _timeout(request: Request) -> float | None:
    if (given := request.headers.get("x-request-timeout")) is None:
        return None
    with suppress(ValueError):
        if 0 < float(given) <= 86400:
            return float(given)
    raise invalid("X-Request-Timeout", "must be a number of seconds, up to 86400")


def _parse_tokenize(fields: object) -> TokenizeText | TokenizeChat:
    if isinstance(fields, dict) and fields.get("messages") is not None:
        return parse(TokenizeChat, fields)
    return parse(TokenizeText, fields)


def _json(content: bytes) -> Response:
    return Response(content, media_type="application/json")


class _Generation(Response):
    """Sends a completion, streamed or whole, and cancels it as soon as the client leaves."""

    def __init__(self, chunks: AsyncGenerator[Chunk], reply: Reply, *, stream: bool) -> None:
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
                await _json(whole)(scope, receive, send)


async def _prepended(first: Chunk, rest: AsyncGenerator[Chunk]) -> AsyncGenerator[Chunk]:
    yield first
    async for chunk in rest:
        yield chunk


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, SplitserveError):
        status, message, field = error.http_status, str(error), error.field
    elif isinstance(error, HTTPException):
        status, message, field = error.status_code, f"{error.detail}: {request.url.path}", None
    else:
        status, message, field = 500, "internal error: see the gateway's log", None
    headers = {"retry-after": "1"} if status in (429, 503) else None
    return JSONResponse(error_body(status, message, field), status, headers)
