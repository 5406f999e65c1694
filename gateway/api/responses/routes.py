"""The route of the Responses API."""

from fastapi import APIRouter, Request, Response

from splitserve.errors import SplitserveError
from splitserve.gateway.api.http.app import Routes, describe_body
from splitserve.gateway.api.http.body import Json
from splitserve.gateway.api.http.errors import openai_error
from splitserve.gateway.api.http.generation import GenerationResponse, read_generation_body
from splitserve.gateway.api.http.shapes import replies
from splitserve.gateway.api.request_context import trace_context
from splitserve.gateway.api.responses import shapes
from splitserve.gateway.api.responses.replies import ResponseWriter
from splitserve.gateway.api.responses.requests import ResponsesBody
from splitserve.gateway.pipeline import GenerationJob, Pipeline
from splitserve.gateway.preprocess.preprocessor import PromptInput
from splitserve.gateway.schema.base import parse

# This dialect's names for the fields that later errors blame.
_FIELDS = {"messages": "input", "max_tokens": "max_output_tokens", "json_schema": "text.format"}


def create_routes(pipeline: Pipeline) -> Routes:
    """Return the routes of this dialect."""
    router = APIRouter()

    @router.post(
        "/v1/responses",
        responses=replies(shapes.ResponseReply, "they have OpenAI's names and shapes."),
        openapi_extra=describe_body(ResponsesBody),
    )
    async def responses(request: Request) -> Response:
        """Generate the model's next response, as OpenAI's Responses API does. None is stored."""
        (body, prompt), deadline = await read_generation_body(request, _read_prompt, pipeline)
        writer = ResponseWriter(pipeline.served_name(body.model), body)
        job = GenerationJob(inputs=[prompt], name=body.rid)
        chunks = pipeline.generate(job, trace_context.get(), deadline)
        return GenerationResponse(chunks, writer, stream=body.stream)

    return Routes(router, body_classes=[ResponsesBody], write_error=_write_error)


def _read_prompt(fields: object) -> tuple[ResponsesBody, PromptInput]:
    body = parse(ResponsesBody, fields)
    return body, PromptInput(body.conversation(), body)


def _write_error(error: SplitserveError) -> Json:
    body = openai_error(error)
    body["error"]["param"] = _FIELDS.get(error.field or "", error.field)
    return body
