"""The Generate service: one stream for each gateway, one message for each step."""

import asyncio
import logging
from collections.abc import AsyncIterator
from functools import partial

from splitserve import wire
from splitserve.engine.loop import Engine
from splitserve.engine.sequence import Event, Progress, Sequence
from splitserve.engine.steering import Steerer, needs_steering
from splitserve.errors import InvalidRequestError, SplitserveError
from splitserve.grammar.compiler import GrammarCompiler
from splitserve.grammar.interface import Compiled
from splitserve.naming import page_names
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Request

logger = logging.getLogger(__name__)


class DecodeService:
    def __init__(self, engine: Engine, grammars: GrammarCompiler | None) -> None:
        self._engine, self._grammars = engine, grammars

    async def Generate(
        self, requests: AsyncIterator[pb.GenerateRequest], context: object
    ) -> AsyncIterator[pb.GenerateResponse]:
        session = _Session(self._engine, self._grammars)
        reader = asyncio.create_task(session.read(requests))
        try:
            while outputs := await session.take_outputs():
                yield pb.GenerateResponse(outputs=outputs)
            await reader
        finally:
            reader.cancel()


class _Session:
    """One gateway's requests. If it reads slowly, their tokens wait here and no step does."""

    def __init__(self, engine: Engine, grammars: GrammarCompiler | None) -> None:
        self._engine, self._grammars = engine, grammars
        self._starting: dict[int, asyncio.Task[None]] = {}  # by branch
        self._sequences: dict[int, Sequence] = {}
        self._outputs: list[pb.Output] = []
        self._news = asyncio.Event()
        self._open = True

    async def read(self, requests: AsyncIterator[pb.GenerateRequest]) -> None:
        try:
            async for request in requests:
                if request.HasField("submit"):
                    branches = wire.decode_requests(request.submit)
                    task = asyncio.create_task(self._start(branches, list(request.submit.sources)))
                    self._starting |= dict.fromkeys(branches, task)
                else:
                    self._cancel(request.cancel.id)
        finally:
            for branch in [*self._starting, *self._sequences]:
                self._cancel(branch)
            self._open = False
            self._news.set()

    async def take_outputs(self) -> list[pb.Output]:
        """Empty only once the gateway has closed its side."""
        if self._open:
            await self._news.wait()
        self._news.clear()
        outputs, self._outputs = self._outputs, []
        return outputs

    async def _start(self, branches: dict[int, Request], sources: list[str]) -> None:
        first = next(iter(branches.values()))
        try:
            for request in branches.values():
                self._engine.check(request)
            steerers = await self._steerers(branches)
        except Exception as error:
            if not isinstance(error, SplitserveError):
                logger.exception("a request could not start")
                error = SplitserveError("the request could not start: see the decode worker's log")
            for branch in branches:
                if self._starting.pop(branch, None):
                    self._listen(branch, error)
            return
        names = page_names(first.namespace, first.prompt, self._engine.scheduler.cache.page_size)
        for branch, request in branches.items():
            if self._starting.pop(branch, None):
                listener, steerer = partial(self._listen, branch), steerers.get(branch)
                sequence = self._engine.submit(request, listener, sources, steerer, names)
                self._sequences[branch] = sequence

    async def _steerers(self, branches: dict[int, Request]) -> dict[int, Steerer]:
        if not any(map(needs_steering, branches.values())):
            return {}
        compiled: Compiled | None = None
        if grammar := next(iter(branches.values())).grammar:
            if not self._grammars:
                raise InvalidRequestError("structured output needs a model with a tokenizer")
            compiled = await self._grammars.get(grammar)

        def build() -> dict[int, Steerer]:
            return {
                branch: Steerer(request, compiled.new_matcher() if compiled else None)
                for branch, request in branches.items()
            }

        return await asyncio.to_thread(build)  # A resumed request's output is replayed.

    def _cancel(self, branch: int) -> None:
        if (task := self._starting.pop(branch, None)) and task not in self._starting.values():
            task.cancel()
        if sequence := self._sequences.pop(branch, None):
            self._engine.cancel(sequence)

    def _listen(self, branch: int, event: Event) -> None:
        assert not isinstance(event, Progress)
        if isinstance(event, SplitserveError) or event.finish:
            self._sequences.pop(branch, None)
        self._outputs.append(wire.encode_output(branch, event))
        self._news.set()
