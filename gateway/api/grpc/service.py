"""The gRPC front door, with the standard health and reflection services."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from splitserve.errors import SplitserveError
from splitserve.gateway.api.grpc.messages import read_ids, read_prompt, read_work, write_chunk
from splitserve.gateway.api.grpc.programs import Fork, read_turns
from splitserve.gateway.api.http.middleware import context_of
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.pipeline import GenerationJob, Pipeline
from splitserve.gateway.preprocess.executor import in_thread
from splitserve.gateway.preprocess.programs import ProgramPrompt
from splitserve.observability.tracing import REQUEST_ID
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.proto.v1 import inference_pb2_grpc as rpc
from splitserve.reply import Chunk

_SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name


class InferenceService:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._planner = pipeline, pipeline.preprocessor

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:
        await self._stream(context, partial(read_work, request), write_chunk)

    async def Fork(self, request: pb.ForkRequest, context: Any) -> None:
        fork = Fork(request)
        await self._stream(context, fork.read, fork.write)

    async def Render(self, request: pb.RenderRequest, context: Any) -> pb.RenderResponse:
        async with _errors_as_status(context):
            prompt = ProgramPrompt(await asyncio.to_thread(read_turns, request.turns))
            return pb.RenderResponse(text=await in_thread([prompt], self._planner.render, prompt))

    async def Release(self, request: pb.ReleaseRequest, context: Any) -> pb.ReleaseResponse:
        self._pipeline.fleet.release(request.program)
        return pb.ReleaseResponse()

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with _errors_as_status(context):
            prompt = await asyncio.to_thread(read_prompt, request.prompt)
            ids = await in_thread([prompt], self._planner.tokenize, prompt)
            return pb.TokenizeResponse(token_ids=ids)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Any
    ) -> pb.DetokenizeResponse:
        skip = request.skip_special_tokens or not request.HasField("skip_special_tokens")
        async with _errors_as_status(context):
            text = await asyncio.to_thread(
                self._planner.detokenize, read_ids(request.token_ids), skip
            )
            return pb.DetokenizeResponse(text=text)

    async def GetModelInfo(self, request: object, context: Any) -> pb.GetModelInfoResponse:
        async with _errors_as_status(context):
            return pb.GetModelInfoResponse(
                name=self._pipeline.model_name,
                max_length_tokens=self._pipeline.fleet.max_length,
                vocabulary_size=self._planner.vocabulary,
                end_token_ids=sorted(self._planner.defaults.end_tokens),
                adapters=sorted(self._pipeline.fleet.adapters.current()),
            )

    async def _stream(
        self, context: Any, read: Callable[[], GenerationJob], write: Callable[[Chunk], object]
    ) -> None:
        async with _errors_as_status(context):
            pipeline, traced = self._pipeline, context_of(dict(context.invocation_metadata()))
            await context.send_initial_metadata([(REQUEST_ID, traced[REQUEST_ID])])
            deadline = Deadline(pipeline.request_timeout, context.time_remaining())
            with pipeline.metrics.refusals():
                pipeline.capacity.check()
                work = await asyncio.to_thread(read)
            async with aclosing(pipeline.generate(work, traced, deadline)) as chunks:
                async for chunk in chunks:
                    await context.write(write(chunk))


async def serve(server: grpc.aio.Server, pipeline: Pipeline, drain_timeout: float) -> None:
    """Answer calls until cancelled."""
    status = health.aio.HealthServicer()
    rpc.add_InferenceServiceServicer_to_server(InferenceService(pipeline), server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    names = _SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
    reflection.enable_server_reflection(names, server)
    await _report(status, pipeline)
    await server.start()
    try:
        while not pipeline.capacity.draining:
            await asyncio.sleep(0.1)
            await _report(status, pipeline)
        # Open calls go on, and clients make their next ones on a new connection.
        await asyncio.shield(server.stop(grace=drain_timeout + 1))
    finally:
        await server.stop(grace=1)


async def _report(status: Any, pipeline: Pipeline) -> None:
    """The empty name says that the gateway lives. The service's name says that it is ready."""
    states = health_pb2.HealthCheckResponse
    await status.set(_SERVICE, states.SERVING if pipeline.ready else states.NOT_SERVING)


@asynccontextmanager
async def _errors_as_status(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except SplitserveError as error:
        await context.abort(grpc.StatusCode[error.grpc_status], str(error))
