"""OpenAI's routes for completions and models, and the routes to tokenize and detokenize."""

import time
from functools import partial

from fastapi import APIRouter, Request, Response

from splitserve.gateway import budget
from splitserve.gateway.api.http.app import Routes, describe_body
from splitserve.gateway.api.http.body import Json, read_body
from splitserve.gateway.api.http.generation import GenerationResponse, read_generation_body
from splitserve.gateway.api.http.json_pieces import JsonString
from splitserve.gateway.api.http.responses import JsonResponse
from splitserve.gateway.api.http.shapes import replies
from splitserve.gateway.api.openai import shapes
from splitserve.gateway.api.openai.prompt_details import write_token_ids
from splitserve.gateway.api.openai.replies import ChatWriter, OpenAIWriter, TextWriter
from splitserve.gateway.api.openai.requests import (
    ChatBody,
    CompletionBody,
    Detokenize,
    GenerationBody,
    TokenizeChat,
    TokenizeText,
)
from splitserve.gateway.api.request_context import trace_context
from splitserve.gateway.pipeline import GenerationJob, Pipeline
from splitserve.gateway.preprocess.preprocessor import PromptInput
from splitserve.gateway.schema.base import parse


def create_routes(pipeline: Pipeline) -> Routes:
    """Return the routes of this dialect."""
    router = APIRouter()
    _add_completion_routes(router, pipeline)
    _add_tokenizer_routes(router, pipeline)
    _add_model_routes(router, pipeline)
    return Routes(
        router, body_classes=[ChatBody, CompletionBody, TokenizeText, TokenizeChat, Detokenize]
    )


def _add_completion_routes(router: APIRouter, pipeline: Pipeline) -> None:
    async def complete(
        request: Request, body_class: type[GenerationBody], writer_class: type[OpenAIWriter]
    ) -> Response:
        body, deadline = await read_generation_body(request, partial(parse, body_class), pipeline)
        spelling = pipeline.preprocessor.tokenizer.spelling
        writer = writer_class(pipeline.served_name(body.model), body, spelling)
        job = GenerationJob(
            inputs=[PromptInput(prompt, body) for prompt in body.prompts],
            name=body.rid,
            on_tokenized=writer.note_prompts,
        )
        chunks = pipeline.generate(job, trace_context.get(), deadline)
        return GenerationResponse(chunks, writer, stream=body.stream)

    @router.post(
        "/v1/chat/completions",
        responses=replies(shapes.ChatCompletion, "each choice has a `delta` of its message."),
        openapi_extra=describe_body(ChatBody),
    )
    async def chat_completions(request: Request) -> Response:
        """Generate the assistant's next message in a conversation."""
        return await complete(request, ChatBody, ChatWriter)

    @router.post(
        "/v1/completions",
        responses=replies(shapes.TextCompletion, "each choice has its next text."),
        openapi_extra=describe_body(CompletionBody),
    )
    async def completions(request: Request) -> Response:
        """Continue one or more prompts, given as text or as token ids."""
        return await complete(request, CompletionBody, TextWriter)


def _add_tokenizer_routes(router: APIRouter, pipeline: Pipeline) -> None:
    preprocessor = pipeline.preprocessor

    def write_text(body: Detokenize) -> Json:
        text = JsonString()
        text.append(
            preprocessor.detokenize(body.tokens, skip_special_tokens=body.skip_special_tokens)
        )
        return {"text": text}

    @router.post(
        "/tokenize",
        responses=replies(shapes.Tokens),
        openapi_extra=describe_body(TokenizeText, TokenizeChat),
    )
    @router.post("/v1/tokenize", include_in_schema=False)
    async def tokenize(request: Request) -> Response:
        """Give the token ids of a text, or of a conversation as its chat template renders it."""
        body = await read_body(request, _parse_tokenize_body)
        pipeline.resolve_adapter(body.model)  # This refuses an unknown model.
        if isinstance(body, TokenizeChat):
            token_ids = await pipeline.tokenize(body)
        else:
            adds_tokens = body.add_special_tokens
            token_ids = await pipeline.tokenize(body.prompt, add_special_tokens=adds_tokens)
        tokens = await budget.run_in_thread(partial(write_token_ids, token_ids))
        reply = {"tokens": tokens, "count": len(token_ids)}
        return JsonResponse(reply | {"max_model_len": pipeline.max_model_len})

    @router.post(
        "/detokenize", responses=replies(shapes.Text), openapi_extra=describe_body(Detokenize)
    )
    @router.post("/v1/detokenize", include_in_schema=False)
    async def detokenize(request: Request) -> Response:
        """Give the text of some token ids."""
        body = await read_body(request, partial(parse, Detokenize))
        pipeline.resolve_adapter(body.model)  # This refuses an unknown model.
        return JsonResponse(await budget.run_in_thread(partial(write_text, body)))


def _parse_tokenize_body(fields: object) -> TokenizeText | TokenizeChat:
    if isinstance(fields, dict) and fields.get("messages") is not None:
        return parse(TokenizeChat, fields)
    return parse(TokenizeText, fields)


def _add_model_routes(router: APIRouter, pipeline: Pipeline) -> None:
    base_model = pipeline.model_name
    created = int(time.time())

    def model_card(name: str) -> Json:
        card = {"object": "model", "created": created, "owned_by": "splitserve"}
        card = {"id": pipeline.served_name(name)} | card
        if pipeline.resolve_adapter(name):
            card["parent"] = base_model
        return {**card, "max_model_len": pipeline.max_model_len}

    @router.get("/v1/models", responses=replies(shapes.ModelList))
    async def models() -> Json:
        """List the model and its loaded LoRA adapters."""
        names = [base_model, *pipeline.model_aliases, *sorted(pipeline.fleet.adapters.current())]
        return {"object": "list", "data": [model_card(name) for name in names]}

    @router.get("/v1/models/{asked:path}", responses=replies(shapes.ModelCard))
    async def model(asked: str) -> Json:
        """Describe the model, or the LoRA adapter, that has this name."""
        return model_card(asked)
