"""The public gRPC service, served together with the standard health and reflection services."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from splitserve.gateway import budget
from splitserve.gateway.api.grpc import messages, pooling
from splitserve.gateway.api.grpc.guard import send
from splitserve.gateway.api.grpc.message_size import split_between_fields
from splitserve.gateway.api.grpc.programs import ForkCall, read_turns
from splitserve.gateway.api.reply_work import convert_chunk
from splitserve.gateway.api.request_context import trace_context
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.embedding.embedder import Embedder
from splitserve.gateway.embedding.options import EmbedOptions, RerankOptions
from splitserve.gateway.pipeline import GenerationJob, Pipeline
from splitserve.gateway.preprocess.preprocessor import Prompt
from splitserve.gateway.preprocess.programs import ProgramPrompt
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.reply import Chunk

SERVER_OPTIONS = [
    # By default, gRPC drops a client that pings more often than every five minutes.
    ("grpc.http2.max_ping_strikes", 0),
    # Otherwise gRPC widens its window, and takes in messages that nobody has asked for yet.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 256 << 10),
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_connection_idle_ms", 300_000),
]

_SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]
_SERVICE_NAME = _SERVICE.full_name
_HEALTH_UPDATE_SECONDS = 0.1
_SHUTDOWN_GRACE_SECONDS = 1  # for open calls to send their errors


class InferenceService:
    """The methods of `InferenceService`, which `proto/v1/inference.proto` documents.

    Each takes what `_READERS` has made of its request, and answers with encoded messages.
    """

    def __init__(self, pipeline: Pipeline, embedder: Embedder) -> None:
        self._pipeline = pipeline
        self._embedder = embedder
        self._preprocessor = pipeline.preprocessor

    async def Generate(self, job: GenerationJob, context: Any) -> None:
        await self._stream_reply(context, job, messages.write_chunk)

    async def Fork(self, fork: ForkCall, context: Any) -> None:
        await self._stream_reply(context, fork.job, fork.write_chunk)

    async def Embed(self, options: EmbedOptions, context: Any) -> bytes:
        result = await self._embedder.embed(options, trace_context.get(), self._deadline(context))
        return await _answer(partial(pooling.write_embeddings, *result))

    async def Rerank(self, options: RerankOptions, context: Any) -> bytes:
        result = await self._embedder.rerank(options, trace_context.get(), self._deadline(context))
        return await _answer(partial(pooling.write_ranking, *result))

    async def Render(self, prompt: ProgramPrompt, context: Any) -> bytes:
        return await _answer(lambda: pb.RenderResponse(text=self._preprocessor.render(prompt)))

    async def Release(self, program: str, context: Any) -> bytes:
        self._pipeline.fleet.release_program(program)
        return pb.ReleaseResponse().SerializeToString()

    async def Tokenize(self, prompt: Prompt, context: Any) -> bytes:
        token_ids = await self._pipeline.tokenize(prompt)
        return await _answer(lambda: pb.TokenizeResponse(token_ids=token_ids))

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Any) -> bytes:
        skip = request.skip_special_tokens if request.HasField("skip_special_tokens") else True

        def detokenize() -> pb.DetokenizeResponse:
            token_ids = messages.read_token_ids(request.token_ids)
            text = self._preprocessor.detokenize(token_ids, skip_special_tokens=skip)
            return pb.DetokenizeResponse(text=text)

        return await _answer(detokenize)

    async def GetModelInfo(self, request: object, context: Any) -> bytes:
        response = pb.GetModelInfoResponse(
            name=self._pipeline.model_name,
            max_length_tokens=self._pipeline.fleet.max_length,
            vocabulary_size=self._preprocessor.vocab_size,
            end_token_ids=sorted(self._preprocessor.defaults.end_tokens),
            adapters=sorted(self._pipeline.fleet.adapters.current()),
        )
        return response.SerializeToString()

    def _deadline(self, context: Any) -> Deadline:
        return Deadline(self._pipeline.request_timeout, context.time_remaining())

    async def _stream_reply(
        self, context: Any, job: GenerationJob, write_chunk: Callable[[Chunk], bytes]
    ) -> None:
        """Run the job of a streaming call, and send a message for each of its chunks."""
        pipeline = self._pipeline
        deadline = self._deadline(context)
        async with aclosing(pipeline.generate(job, trace_context.get(), deadline)) as chunks:
            async for chunk in chunks:
                data = await convert_chunk(write_chunk, chunk)
                with budget.holding(2 * len(data), "its reply"):  # gRPC sends a copy.
                    await send(context, data)


# What each method makes of its request. `guard` runs this in a thread, and drops the message.
_READERS: dict[str, Callable[[Any], object]] = {
    "Generate": messages.read_job,
    "Fork": ForkCall,
    "Embed": pooling.read_embed,
    "Rerank": pooling.read_rerank,
    "Render": lambda request: ProgramPrompt(turns=read_turns(request.turns)),
    "Release": lambda request: request.program,
    "Tokenize": lambda request: messages.read_prompt(request.prompt),
}


def _deserialize(method: MethodDescriptor, data: bytes) -> object:
    request = getattr(pb, method.input_type.name)()
    for part in split_between_fields(data):
        request.MergeFromString(part)
    read = _READERS.get(method.name)
    return read(request) if read else request


def _handlers(service: InferenceService) -> grpc.GenericRpcHandler:
    handlers = {}
    for method in _SERVICE.methods:
        make_handler: Any = grpc.unary_unary_rpc_method_handler
        if method.server_streaming:
            make_handler = grpc.unary_stream_rpc_method_handler
        handlers[method.name] = make_handler(
            getattr(service, method.name), request_deserializer=partial(_deserialize, method)
        )
    return grpc.method_handlers_generic_handler(_SERVICE_NAME, handlers)


async def _answer(make_response: Callable[[], Message]) -> bytes:
    """Make and encode the response of a unary call in a thread, and charge the call for it."""
    data = await budget.run_in_thread(lambda: make_response().SerializeToString())
    budget.charge(2 * len(data), "its reply")  # gRPC sends a copy.
    return data


async def serve(
    server: grpc.aio.Server, pipeline: Pipeline, embedder: Embedder, drain_timeout: float
) -> None:
    """Add the services to a server, and answer calls until cancelled."""
    health_service = health.aio.HealthServicer()
    server.add_generic_rpc_handlers([_handlers(InferenceService(pipeline, embedder))])
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    service_names = _SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME
    reflection.enable_server_reflection(service_names, server)
    await _report_readiness(health_service, pipeline)
    await server.start()
    try:
        while not pipeline.capacity.draining:
            await asyncio.sleep(_HEALTH_UPDATE_SECONDS)
            await _report_readiness(health_service, pipeline)
        # Open calls go on, and clients make their next ones on a new connection.
        await asyncio.shield(server.stop(grace=drain_timeout + _SHUTDOWN_GRACE_SECONDS))
    finally:
        await server.stop(grace=_SHUTDOWN_GRACE_SECONDS)


async def _report_readiness(health_service: Any, pipeline: Pipeline) -> None:
    """Tell gRPC's health service whether `InferenceService` takes requests.

    A health check that names no service is unaffected, and says only that the gateway is alive.
    """
    statuses = health_pb2.HealthCheckResponse
    status = statuses.SERVING if pipeline.ready else statuses.NOT_SERVING
    await health_service.set(_SERVICE_NAME, status)
