"""The gRPC front door, with the standard health and reflection services."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from splitserve.errors import InvalidRequestError, SplitserveError
from splitserve.gateway.fleet import Fleet
from splitserve.gateway.openai_requests import Conversation
from splitserve.gateway.options import Options, parse
from splitserve.gateway.pipeline import Pipeline, Prompt
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.proto.v1 import inference_pb2_grpc as rpc
from splitserve.request import Chunk, Finish

_SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


class InferenceService:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:
        async with _errors_as_status(context):
            given = {field.name: value for field, value in request.ListFields()}
            options = parse(Options, {**given, "prompt": None, "stop": list(request.stop)})
            chunks = await self._pipeline.start(_prompt(request.prompt), options)
            async with aclosing(chunks):
                async for chunk in chunks:
                    await context.write(_response(chunk))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with _errors_as_status(context):
            tokens = await self._pipeline.tokenize(_prompt(request.prompt))
            return pb.TokenizeResponse(token_ids=tokens)

    async def GetModelInfo(self, request: object, context: Any) -> pb.GetModelInfoResponse:
        async with _errors_as_status(context):
            return pb.GetModelInfoResponse(
                name=self._pipeline.model_name,
                max_length_tokens=self._pipeline.fleet.max_length,
                vocabulary_size=self._pipeline.vocabulary,
                end_token_ids=sorted(self._pipeline.defaults.end_tokens),
            )


async def serve(server: grpc.aio.Server, pipeline: Pipeline) -> None:
    """Answer calls until cancelled."""
    status = health.aio.HealthServicer()
    rpc.add_InferenceServiceServicer_to_server(InferenceService(pipeline), server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    names = _SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME
    reflection.enable_server_reflection(names, server)
    await _report(status, pipeline.fleet)
    await server.start()
    try:
        while True:
            await asyncio.sleep(0.5)
            await _report(status, pipeline.fleet)
    finally:
        await server.stop(grace=1)


async def _report(status: Any, fleet: Fleet) -> None:
    """The empty name says that the gateway lives. The service's name says that it is ready."""
    states = health_pb2.HealthCheckResponse
    await status.set(_SERVICE, states.SERVING if fleet.ready else states.NOT_SERVING)


@asynccontextmanager
async def _errors_as_status(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except SplitserveError as error:
        await context.abort(grpc.StatusCode[error.grpc_status], str(error))


def _prompt(prompt: pb.Prompt) -> Prompt:
    match prompt.WhichOneof("kind"):
        case "text":
            return prompt.text
        case "tokens":
            return list(prompt.tokens.ids)
        case "messages":
            messages = [{"role": m.role, "content": m.content} for m in prompt.messages.messages]
            return parse(Conversation, {"messages": messages}).to_prompt()
    raise InvalidRequestError("prompt: give text, messages or tokens")


def _response(chunk: Chunk) -> pb.GenerateResponse:
    finish = _finish(chunk.finish) if chunk.finish else None
    return pb.GenerateResponse(
        text=chunk.text, token_ids=chunk.token_ids, logprobs=chunk.logprobs, finish=finish
    )


def _finish(finish: Finish) -> pb.Finish:
    return pb.Finish(
        reason=_REASONS[finish.reason],
        prompt_tokens=finish.prompt_tokens,
        completion_tokens=finish.completion_tokens,
        trace=pb.Trace(**vars(finish.trace)),
    )
