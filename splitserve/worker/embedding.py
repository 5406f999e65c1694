"""The Embed gRPC service, through which a gateway gets the pooled output for one prompt."""

import asyncio

from splitserve.engine.core import EngineCore
from splitserve.engine.scheduling.sequence import Event
from splitserve.errors import SplitserveError
from splitserve.observability import tracing
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Embedding
from splitserve.rpc import wire


class EmbedService:
    """Implements the gRPC service. Cancelling a call cancels its sequence."""

    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine

    async def Embed(self, message: pb.EmbedRequest, context: object) -> pb.EmbedResponse:
        try:
            with tracing.span("embed", message.context):
                tracing.note({"prompt_tokens": len(message.prompt)})
                return wire.encode_embedding(await self._run(message))
        except SplitserveError as error:
            return wire.encode_embedding(error)

    async def _run(self, message: pb.EmbedRequest) -> Embedding:
        request = wire.decode_embed_request(message)
        self._engine.check(request)
        events: asyncio.Queue[Event] = asyncio.Queue()
        sequence = self._engine.submit(
            request,
            events.put_nowait,
            job=message.job or None,
            precedence=wire.decode_precedence(message.precedence),
        )
        try:
            event = await events.get()
        finally:
            self._engine.cancel(sequence)
        if isinstance(event, SplitserveError):
            raise event
        assert isinstance(event, Embedding)
        return event
