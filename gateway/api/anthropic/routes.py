"""Anthropic's routes."""

from fastapi import APIRouter, Request, Response

from splitserve.gateway.api.anthropic import shapes
from splitserve.gateway.api.anthropic.replies import MessageWriter, anthropic_error
from splitserve.gateway.api.anthropic.requests import MessagesBody
from splitserve.gateway.api.http.app import Routes, describe_body
from splitserve.gateway.api.http.body import Json, read_body
from splitserve.gateway.api.http.generation import GenerationResponse, read_generation_body
from splitserve.gateway.api.http.shapes import replies
from splitserve.gateway.api.request_context import trace_context
from splitserve.gateway.pipeline import GenerationJob, Pipeline
from splitserve.gateway.preprocess.preprocessor import PromptInput
from splitserve.gateway.schema.base import parse


def create_routes(pipeline: Pipeline) -> Routes:
    """Return the routes of this dialect."""
    router = APIRouter()

    @router.post(
        "/v1/messages",
        responses=replies(shapes.MessageReply, "they have Anthropic's names and shapes."),
        openapi_extra=describe_body(MessagesBody),
    )
    async def messages(request: Request) -> Response:
        """Generate the assistant's next message, as Anthropic's API does."""
        (body, prompt), deadline = await read_generation_body(request, _read_prompt, pipeline)
        writer = MessageWriter(pipeline.served_name(body.model))
        job = GenerationJob(inputs=[prompt], name=body.rid, on_tokenized=writer.note_prompts)
        chunks = pipeline.generate(job, trace_context.get(), deadline)
        return GenerationResponse(chunks, writer, stream=body.stream)

    @router.post(
        "/v1/messages/count_tokens",
        responses=replies(shapes.TokenCount),
        openapi_extra=describe_body(MessagesBody),
    )
    async def count_tokens(request: Request) -> Json:
        """Count the tokens of the prompt that `/v1/messages` would run for this body."""
        body, prompt = await read_body(request, _read_prompt)
        pipeline.resolve_adapter(body.model)  # This refuses an unknown model.
        return {"input_tokens": len(await pipeline.tokenize(prompt.prompt))}

    return Routes(router, body_classes=[MessagesBody], write_error=anthropic_error)


def _read_prompt(fields: object) -> tuple[MessagesBody, PromptInput]:
    body = parse(MessagesBody, fields)
    return body, PromptInput(body.conversation(), body)
