"""The Generate service: one stream for each gateway, one message for each step."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from splitserve import wire
from splitserve.engine.loop import Engine
from splitserve.engine.sequence import Event, Progress, Sequence
from splitserve.errors import SplitserveError
from splitserve.proto.worker.v1 import worker_pb2 as pb


class DecodeService:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def Generate(
        self, requests: AsyncIterator[pb.GenerateRequest], context: object
    ) -> AsyncIterator[pb.GenerateResponse]:
        session = _Session(self._engine)
        reader = asyncio.create_task(session.read(requests))
        try:
            while outputs := await session.take_outputs():
                yield pb.GenerateResponse(outputs=outputs)
            await reader
        finally:
            reader.cancel()


class _Session:
    """One gateway's requests. If it reads slowly, their tokens wait here and no step does."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sequences: dict[int, Sequence] = {}
        self._outputs: list[pb.Output] = []
        self._news = asyncio.Event()
        self._open = True

    async def read(self, requests: AsyncIterator[pb.GenerateRequest]) -> None:
        try:
            async for request in requests:
                self._cancel(request.id)
                if request.HasField("submit"):
                    self._submit(request.id, request.submit)
        finally:
            for request_id in list(self._sequences):
                self._cancel(request_id)
            self._open = False
            self._news.set()

    async def take_outputs(self) -> list[pb.Output]:
        """Empty only once the gateway has closed its side."""
        if self._open:
            await self._news.wait()
        self._news.clear()
        outputs, self._outputs = self._outputs, []
        return outputs

    def _submit(self, request_id: int, submit: pb.Submit) -> None:
        request, listener = wire.decode_request(submit), partial(self._listen, request_id)
        try:
            self._sequences[request_id] = self._engine.submit(request, listener, submit.sources)
        except SplitserveError as error:
            listener(error)

    def _cancel(self, request_id: int) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self._engine.cancel(sequence)

    def _listen(self, request_id: int, event: Event) -> None:
        assert not isinstance(event, Progress)
        if isinstance(event, SplitserveError) or event.finish:
            self._sequences.pop(request_id, None)
        self._outputs.append(wire.encode_output(request_id, event))
        self._news.set()
