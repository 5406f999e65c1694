"""The HTTP front door: OpenAI's routes, SGLang's, and the probes."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from splitserve.errors import SplitserveError
from splitserve.gateway.api.http import admin
from splitserve.gateway.api.http import body as http_bodies
from splitserve.gateway.api.http.body import describe
from splitserve.gateway.api.http.generation import Generation, json_response
from splitserve.gateway.api.openai.logprobs import Json
from splitserve.gateway.api.openai.replies import ChatReply, Reply, TextReply, error_body
from splitserve.gateway.api.openai.requests import (
    ChatBody,
    CompletionBody,
    Detokenize,
    TokenizeChat,
    TokenizeText,
)
from splitserve.gateway.api.sglang.replies import NativeReply
from splitserve.gateway.api.sglang.requests import GenerateBody
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.pipeline import GenerationJob, Pipeline
from splitserve.gateway.preprocess.executor import in_thread
from splitserve.gateway.preprocess.preprocessor import PromptInput
from splitserve.gateway.schema.base import StrictModel, invalid, parse
from splitserve.version import VERSION


def create_app(pipeline: Pipeline, grpc_port: Callable[[], int]) -> FastAPI:
    quiet: Any = dict.fromkeys(("tracing", "metrics", "logs"), False)  # Its spans quote errors.
    app = FastAPI(
        title="splitserve", version=VERSION, docs_url=None, redoc_url=None, telemetry=quiet
    )
    for kind in (SplitserveError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    fleet, preprocessor = pipeline.fleet, pipeline.preprocessor
    name, started = pipeline.model_name, int(time.time())

    async def read(request: Request, kind: type[StrictModel]) -> tuple[Any, Deadline]:
        with pipeline.metrics.refusals():
            pipeline.capacity.check()  # Before any work is spent on the body.
            deadline = Deadline(pipeline.request_timeout, _timeout(request))
            async with deadline.enforced():
                body = await http_bodies.read(request, partial(parse, kind))
        return body, deadline

    async def complete(
        request: Request, kind: type[StrictModel], reply_kind: type[Reply]
    ) -> Response:
        body, deadline = await read(request, kind)
        with pipeline.metrics.refusals():
            served = body.model if pipeline.adapter_for(body.model) else name
        work = GenerationJob([PromptInput(prompt, body) for prompt in body.prompts])
        chunks = pipeline.generate(work, request.scope["context"], deadline)
        reply = reply_kind(served, body, preprocessor.tokenizer.spelling)
        return Generation(chunks, reply, stream=body.stream)

    @app.post("/generate", openapi_extra=describe(GenerateBody))
    async def generate(request: Request) -> Response:
        body, deadline = await read(request, GenerateBody)
        chunks = pipeline.generate(GenerationJob(body.asks), request.scope["context"], deadline)
        return Generation(chunks, NativeReply(body), stream=body.stream)

    @app.get("/model_info")
    @app.get("/get_model_info", include_in_schema=False)
    async def model_info() -> Json:
        return {
            "model_path": name,
            "tokenizer_path": name,
            "is_generation": True,
            "max_model_len": fleet.max_length if fleet.ready else None,
            "grpc_port": grpc_port(),
        }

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
        pipeline.adapter_for(body.model)
        if isinstance(body, TokenizeChat):
            tokens = await in_thread([body], preprocessor.tokenize, body)
        else:
            tokens = await in_thread(
                [body.prompt], preprocessor.tokenize, body.prompt, body.add_special_tokens
            )
        limit = fleet.max_length if fleet.ready else None
        return json_response(
            orjson.dumps({"tokens": tokens, "count": len(tokens), "max_model_len": limit})
        )

    @app.post("/detokenize", openapi_extra=describe(Detokenize))
    @app.post("/v1/detokenize", include_in_schema=False)
    async def detokenize(request: Request) -> Json:
        body = await http_bodies.read(request, partial(parse, Detokenize))
        pipeline.adapter_for(body.model)
        text = await in_thread(
            [body.tokens], preprocessor.detokenize, body.tokens, body.skip_special_tokens
        )
        return {"text": text}

    @app.get("/v1/models")
    async def models() -> Json:
        return {
            "object": "list",
            "data": [await model(each) for each in (name, *sorted(fleet.adapters.current()))],
        }

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> Json:
        card = {"id": name, "object": "model", "created": started, "owned_by": "splitserve"}
        if pipeline.adapter_for(asked):
            card |= {"id": asked, "parent": name}
        return {**card, "max_model_len": fleet.max_length if fleet.ready else None}

    app.include_router(admin.create_router(pipeline))
    bodies = http_bodies.components(
        ChatBody,
        CompletionBody,
        GenerateBody,
        TokenizeText,
        TokenizeChat,
        Detokenize,
        *admin.BODIES,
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


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, SplitserveError):
        status, message, field = error.http_status, str(error), error.field
    elif isinstance(error, HTTPException):
        status, message, field = error.status_code, f"{error.detail}: {request.url.path}", None
    else:
        status, message, field = 500, "internal error: see the gateway's log", None
    headers = {"retry-after": "1"} if status in (429, 503) else None
    return JSONResponse(error_body(status, message, field), status, headers)
