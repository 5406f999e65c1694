"""The routes that embed and rerank."""

from functools import partial

from fastapi import APIRouter, Request, Response

from splitserve.gateway import budget
from splitserve.gateway.api.http.app import Routes, describe_body
from splitserve.gateway.api.http.generation import read_generation_body
from splitserve.gateway.api.http.responses import JsonResponse
from splitserve.gateway.api.http.shapes import replies
from splitserve.gateway.api.pooling import shapes
from splitserve.gateway.api.pooling.replies import write_embeddings, write_ranking
from splitserve.gateway.api.pooling.requests import EmbeddingsBody, RerankBody
from splitserve.gateway.api.request_context import trace_context
from splitserve.gateway.embedding.embedder import Embedder
from splitserve.gateway.pipeline import Pipeline
from splitserve.gateway.schema.base import parse


def create_routes(pipeline: Pipeline, *, embedder: Embedder) -> Routes:
    """Return the routes of this dialect."""
    router = APIRouter()

    @router.post(
        "/v1/embeddings",
        responses=replies(shapes.Vectors),
        openapi_extra=describe_body(EmbeddingsBody),
    )
    async def embeddings(request: Request) -> Response:
        """Give an embedding model's vector for each input, as OpenAI's API does."""
        validate = partial(parse, EmbeddingsBody)
        body, deadline = await read_generation_body(request, validate, pipeline)
        vectors, usage = await embedder.embed(body, trace_context.get(), deadline)
        write = partial(write_embeddings, body, vectors, usage, body.model or pipeline.model_name)
        return JsonResponse(await budget.run_in_thread(write))

    @router.post(
        "/v1/rerank", responses=replies(shapes.Ranking), openapi_extra=describe_body(RerankBody)
    )
    @router.post("/v2/rerank", include_in_schema=False)
    @router.post("/rerank", include_in_schema=False)
    async def rerank(request: Request) -> Response:
        """Order documents by their relevance to a query, as Cohere's and Jina's APIs do."""
        body, deadline = await read_generation_body(request, partial(parse, RerankBody), pipeline)
        ranking, usage = await embedder.rerank(body, trace_context.get(), deadline)
        write = partial(write_ranking, body, ranking, usage, body.model or pipeline.model_name)
        return JsonResponse(await budget.run_in_thread(write))

    return Routes(router, body_classes=[EmbeddingsBody, RerankBody])
