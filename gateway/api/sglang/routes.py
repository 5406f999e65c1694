"""SGLang's native routes."""

from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from splitserve.gateway.api.http.app import Routes, describe_body
from splitserve.gateway.api.http.body import Json
from splitserve.gateway.api.http.generation import GenerationResponse, read_generation_body
from splitserve.gateway.api.http.shapes import replies
from splitserve.gateway.api.request_context import trace_context
from splitserve.gateway.api.sglang import shapes
from splitserve.gateway.api.sglang.replies import GenerateWriter
from splitserve.gateway.api.sglang.requests import GenerateBody
from splitserve.gateway.pipeline import GenerationJob, Pipeline
from splitserve.gateway.schema.base import parse


def create_routes(pipeline: Pipeline, *, get_grpc_port: Callable[[], int]) -> Routes:
    """Return the routes of this dialect."""
    router = APIRouter()

    @router.post(
        "/generate",
        responses=replies(shapes.Generated | list[shapes.Generated], "each is a choice so far."),
        openapi_extra=describe_body(GenerateBody),
    )
    async def generate(request: Request) -> Response:
        """Continue one or more prompts, as SGLang's native API does."""
        (body, job), deadline = await read_generation_body(request, _read_job, pipeline)
        chunks = pipeline.generate(job, trace_context.get(), deadline)
        return GenerationResponse(chunks, GenerateWriter(body), stream=body.stream)

    @router.get("/model_info", responses=replies(shapes.ModelInfo))
    @router.get("/get_model_info", include_in_schema=False)
    async def model_info() -> Json:
        """Give the model's name and length limit, and the port of the gRPC API."""
        return {
            "model_path": pipeline.model_name,
            "tokenizer_path": pipeline.model_name,
            "is_generation": True,
            "max_model_len": pipeline.max_model_len,
            "grpc_port": get_grpc_port(),
        }

    return Routes(router, body_classes=[GenerateBody])


def _read_job(fields: object) -> tuple[GenerateBody, GenerationJob]:
    body = parse(GenerateBody, fields)
    return body, GenerationJob(inputs=body.prompt_inputs(), name=body.rid)
