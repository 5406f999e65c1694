"""The public gRPC service, served together with the standard health and reflection services."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from splitserve.gateway.api.grpc import messages
from splitserve.gateway.api.grpc.programs import ForkCall, read_turns
from splitserve.gateway.api.request_context import begin_request
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.pipeline import GenerationJob, Pipeline
from splitserve.gateway.preprocess.executor import run_in_thread
from splitserve.gateway.preprocess.programs import ProgramPrompt
from splitserve.observability.tracing import REQUEST_ID
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.proto.v1 import inference_pb2_grpc as rpc
from splitserve.reply import Chunk
from splitserve.rpc.status import abort_on_error

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
_HEALTH_UPDATE_SECONDS = 0.1
_SHUTDOWN_GRACE_SECONDS = 1  # for open calls to send their errors


class InferenceService:
    """The methods of `InferenceService`, which `proto/v1/inference.proto` documents.

    A large message takes long to convert, so that is done in a thread.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._preprocessor = pipeline.preprocessor

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:
        await self._stream_reply(context, partial(messages.read_job, request), messages.write_chunk)

    async def Fork(self, request: pb.ForkRequest, context: Any) -> None:
        fork = ForkCall(request)
        await self._stream_reply(context, fork.read_job, fork.write_chunk)

    async def Render(self, request: pb.RenderRequest, context: Any) -> pb.RenderResponse:
        async with abort_on_error(context):
            prompt = ProgramPrompt(turns=await asyncio.to_thread(read_turns, request.turns))
            text = await run_in_thread(partial(self._preprocessor.render, prompt), [prompt])
            return pb.RenderResponse(text=text)

    async def Release(self, request: pb.ReleaseRequest, context: Any) -> pb.ReleaseResponse:
        self._pipeline.fleet.release_program(request.program)
        return pb.ReleaseResponse()

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with abort_on_error(context):
            prompt = await asyncio.to_thread(messages.read_prompt, request.prompt)
            token_ids = await run_in_thread(partial(self._preprocessor.tokenize, prompt), [prompt])
            return pb.TokenizeResponse(token_ids=token_ids)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Any
    ) -> pb.DetokenizeResponse:
        skip = request.skip_special_tokens if request.HasField("skip_special_tokens") else True
        async with abort_on_error(context):
            token_ids = messages.read_token_ids(request.token_ids)
            text = await asyncio.to_thread(
                self._preprocessor.detokenize, token_ids, skip_special_tokens=skip
            )
            return pb.DetokenizeResponse(text=text)

    async def GetModelInfo(self, request: object, context: Any) -> pb.GetModelInfoResponse:
        async with abort_on_error(context):
            return pb.GetModelInfoResponse(
                name=self._pipeline.model_name,
                max_length_tokens=self._pipeline.fleet.max_length,
                vocabulary_size=self._preprocessor.vocab_size,
                end_token_ids=sorted(self._preprocessor.defaults.end_tokens),
                adapters=sorted(self._pipeline.fleet.adapters.current()),
            )

    async def _stream_reply(
        self,
        context: Any,
        read_job: Callable[[], GenerationJob],
        write_chunk: Callable[[Chunk], object],
    ) -> None:
        """Run the job of a streaming call, and send a message for each of its chunks."""
        pipeline = self._pipeline
        async with abort_on_error(context):
            trace_context = begin_request(dict(context.invocation_metadata()))
            await context.send_initial_metadata([(REQUEST_ID, trace_context[REQUEST_ID])])
            deadline = Deadline(pipeline.request_timeout, context.time_remaining())
            with pipeline.metrics.track_refusals():
                pipeline.capacity.check_choices()
                job = await asyncio.to_thread(read_job)
            async with aclosing(pipeline.generate(job, trace_context, deadline)) as chunks:
                async for chunk in chunks:
                    await context.write(write_chunk(chunk))


async def serve(server: grpc.aio.Server, pipeline: Pipeline, drain_timeout: float) -> None:
    """Add the services to a server, and answer calls until cancelled."""
    health_service = health.aio.HealthServicer()
    rpc.add_InferenceServiceServicer_to_server(InferenceService(pipeline), server)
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
