"""The Generate service: one stream for each gateway, one message for each step."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial

from splitserve.common.page_hash import hash_pages
from splitserve.engine.core import EngineCore
from splitserve.engine.logits_processor import (
    LogitsProcessor,
    MaskTimeBudget,
    needs_logits_processor,
)
from splitserve.engine.scheduling.sequence import Event, Progress, Sequence
from splitserve.errors import DeadlineError, InvalidRequestError, SplitserveError
from splitserve.grammar.compiler import GrammarCompiler
from splitserve.grammar.interface import Compiled
from splitserve.observability import tracing
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Grammar, Request, Retention, Source, Token
from splitserve.rpc import wire

logger = logging.getLogger(__name__)


class DecodeService:
    def __init__(self, engine: EngineCore, grammars: GrammarCompiler | None) -> None:
        self._engine, self._grammars = engine, grammars

    async def Generate(
        self, requests: AsyncIterator[pb.GenerateRequest], context: object
    ) -> AsyncIterator[pb.GenerateResponse]:
        session = _Session(partial(_Job, self._engine, self._grammars), self._engine.release)
        reader = asyncio.create_task(session.read(requests))
        try:
            while outputs := await session.take_outputs():
                yield pb.GenerateResponse(outputs=outputs)
            await reader
        finally:
            reader.cancel()


_Send = Callable[[int, Token | SplitserveError], None]


class _Job:
    """One Submit: branches over one prefix. Its task lasts until all have ended."""

    def __init__(
        self, engine: EngineCore, grammars: GrammarCompiler | None, submit: pb.Submit, send: _Send
    ) -> None:
        self._engine, self._grammars, self._send = engine, grammars, send
        self._open: dict[int, Sequence | None] = {branch.id: None for branch in submit.branches}
        self._task = asyncio.create_task(self._run(submit))

    def close(self, branch: int) -> None:
        if sequence := self._open.pop(branch, None):
            self._engine.cancel(sequence)
        if not self._open:
            self._task.cancel()

    async def _run(self, submit: pb.Submit) -> None:
        seconds = submit.timeout_seconds if submit.HasField("timeout_seconds") else None
        try:
            with tracing.span("decode", submit.context) as context:
                logger.debug("decoding", extra={"facts": {"prompt_tokens": len(submit.prompt)}})
                tracing.note({"prompt_tokens": len(submit.prompt), "branches": len(self._open)})
                async with asyncio.timeout(seconds):
                    await self._start(submit, wire.decode_sources(submit.sources, context))
                    await asyncio.Future()
        except TimeoutError:
            self._fail(DeadlineError("the request's deadline has passed"))
        except SplitserveError as error:
            self._fail(error)
        except Exception:
            logger.exception("a request could not start")
            self._fail(SplitserveError("the request could not start: see the decode worker's log"))

    async def _start(self, submit: pb.Submit, sources: list[Source]) -> None:
        branches, page_size = wire.decode_requests(submit), self._engine.scheduler.cache.page_size
        for request in branches.values():
            self._engine.check(request)
        steerers = await self._steerers(branches)
        page_hashes = hash_pages(submit.namespace, submit.prompt, page_size)
        hint = Retention(**wire.fields_of(submit.retention))
        for branch in (each for each in submit.branches if each.id in self._open):
            self._open[branch.id] = self._engine.submit(
                branches[branch.id],
                partial(self._listen, branch.id),
                sources,
                steerers.get(branch.id),
                page_hashes[: branch.shared_tokens // page_size],
                hint if hint.program else None,
            )

    async def _steerers(self, branches: dict[int, Request]) -> dict[int, LogitsProcessor]:
        steered = {branch: own for branch, own in branches.items() if needs_logits_processor(own)}
        if not steered:
            return {}
        compiled: dict[Grammar, Compiled] = {}
        for grammar in dict.fromkeys(own.grammar for own in steered.values() if own.grammar):
            if not self._grammars:
                raise InvalidRequestError("structured output needs a model with a tokenizer")
            compiled[grammar] = await self._grammars.get(grammar)

        mask_time_budget = MaskTimeBudget()

        def build(request: Request) -> LogitsProcessor:
            matcher = compiled[request.grammar].new_matcher() if request.grammar else None
            return LogitsProcessor(request, matcher, mask_time_budget)

        # A resumed request's output is replayed.
        return await asyncio.to_thread(lambda: {at: build(own) for at, own in steered.items()})

    def _listen(self, branch: int, event: Event) -> None:
        assert not isinstance(event, Progress)
        if branch in self._open:
            self._send(branch, event)

    def _fail(self, error: SplitserveError) -> None:
        for branch in list(self._open):
            self._send(branch, error)


class _Session:
    """One gateway's requests. If it reads slowly, their tokens wait here and no step does."""

    def __init__(
        self, start: Callable[[pb.Submit, _Send], _Job], release: Callable[[str], None]
    ) -> None:
        self._start, self._release = start, release
        self._jobs: dict[int, _Job] = {}  # by branch
        self._outputs: list[pb.Output] = []
        self._news = asyncio.Event()
        self._open = True

    async def read(self, requests: AsyncIterator[pb.GenerateRequest]) -> None:
        try:
            async for request in requests:
                if request.HasField("submit"):
                    job = self._start(request.submit, self._send)
                    self._jobs |= {branch.id: job for branch in request.submit.branches}
                elif request.HasField("release"):
                    self._release(request.release.program)
                else:
                    self._close(request.cancel.id)
        finally:
            for branch in list(self._jobs):
                self._close(branch)
            self._open = False
            self._news.set()

    async def take_outputs(self) -> list[pb.Output]:
        """Empty only once the gateway has closed its side."""
        if self._open:
            await self._news.wait()
        self._news.clear()
        outputs, self._outputs = self._outputs, []
        return outputs

    def _send(self, branch: int, event: Token | SplitserveError) -> None:
        self._outputs.append(wire.encode_output(branch, event))
        self._news.set()
        if isinstance(event, SplitserveError) or event.finish:
            self._close(branch)

    def _close(self, branch: int) -> None:
        if job := self._jobs.pop(branch, None):
            job.close(branch)
