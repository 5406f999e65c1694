"""The Decode gRPC service, through which gateways submit requests and receive their tokens.

Each gateway keeps one `Generate` stream open for all its requests, and gets one message for each
step. A `Submit` message has one or more branches, which are sequences that share a prefix, such as
the choices of one request. Outputs and cancellations name a branch by its id.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeAlias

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

# Sends a token or an error to the gateway, for the branch with this id.
_Send: TypeAlias = Callable[[int, Token | SplitserveError], None]


class DecodeService:
    """Implements the gRPC service. `grammars` is None for a model without a tokenizer."""

    def __init__(self, engine: EngineCore, grammars: GrammarCompiler | None) -> None:
        self._engine = engine
        self._grammars = grammars

    async def Generate(
        self, requests: AsyncIterator[pb.GenerateRequest], context: object
    ) -> AsyncIterator[pb.GenerateResponse]:
        """Serve one gateway until it closes its stream, and then cancel what it left running."""
        stream = _GatewayStream(self._engine, self._grammars)
        reader = asyncio.create_task(stream.read(requests))
        try:
            while outputs := await stream.take_outputs():
                yield pb.GenerateResponse(outputs=outputs)
            await reader
        finally:
            reader.cancel()


class _GatewayStream:
    """One gateway's `Generate` stream, with all the requests that it has open.

    If the gateway reads slowly, their tokens queue up here, and no step waits.
    """

    def __init__(self, engine: EngineCore, grammars: GrammarCompiler | None) -> None:
        self._engine = engine
        self._grammars = grammars
        self._submissions: dict[int, _Submission] = {}  # by the id of each open branch
        self._outputs: list[pb.Output] = []
        self._has_outputs = asyncio.Event()  # It is also set when the stream closes.
        self._is_open = True

    async def read(self, messages: AsyncIterator[pb.GenerateRequest]) -> None:
        """Act on the gateway's messages until they end, and then close every open branch."""
        try:
            async for message in messages:
                if message.HasField("submit"):
                    self._submit(message.submit)
                elif message.HasField("release"):
                    self._engine.release_program(message.release.program)
                else:
                    self._close_branch(message.cancel.id)
        finally:
            for branch_id in list(self._submissions):
                self._close_branch(branch_id)
            self._is_open = False
            self._has_outputs.set()

    async def take_outputs(self) -> list[pb.Output]:
        """Wait for outputs and return them all. An empty list means that the stream has closed."""
        if self._is_open:
            await self._has_outputs.wait()
        self._has_outputs.clear()
        outputs = self._outputs
        self._outputs = []
        return outputs

    def _submit(self, submit: pb.Submit) -> None:
        submission = _Submission(
            engine=self._engine, grammars=self._grammars, submit=submit, send=self._send
        )
        for branch in submit.branches:
            self._submissions[branch.id] = submission

    def _send(self, branch_id: int, event: Token | SplitserveError) -> None:
        self._outputs.append(wire.encode_output(branch_id, event))
        self._has_outputs.set()
        if isinstance(event, SplitserveError) or event.finish:
            self._close_branch(branch_id)

    def _close_branch(self, branch_id: int) -> None:
        if submission := self._submissions.pop(branch_id, None):
            submission.close_branch(branch_id)


class _Submission:
    """The branches of one `Submit` message.

    A task starts them. It then enforces their deadline, and keeps their tracing span open, until
    all have closed.
    """

    def __init__(
        self, engine: EngineCore, grammars: GrammarCompiler | None, submit: pb.Submit, send: _Send
    ) -> None:
        self._engine = engine
        self._grammars = grammars
        self._send = send
        # Each open branch's sequence, which is None until it has been given to the engine.
        self._branches: dict[int, Sequence | None] = {branch.id: None for branch in submit.branches}
        self._task = asyncio.create_task(self._run(submit))

    def close_branch(self, branch_id: int) -> None:
        """Cancel a branch's sequence if it is live. After the last branch, end `_run`'s task."""
        if sequence := self._branches.pop(branch_id, None):
            self._engine.cancel(sequence)
        if not self._branches:
            self._task.cancel()

    async def _run(self, submit: pb.Submit) -> None:
        timeout = submit.timeout_seconds if submit.HasField("timeout_seconds") else None
        num_prompt_tokens = len(submit.prompt)
        try:
            with tracing.span("decode", submit.context) as context:
                logger.debug("decoding", extra={"facts": {"prompt_tokens": num_prompt_tokens}})
                tracing.note({"prompt_tokens": num_prompt_tokens, "branches": len(self._branches)})
                async with asyncio.timeout(timeout):
                    await self._start_branches(submit, wire.decode_sources(submit.sources, context))
                    await asyncio.Future()  # Wait until `close_branch` cancels this task.
        except TimeoutError:
            self._fail(DeadlineError("the request's deadline has passed"))
        except SplitserveError as error:
            self._fail(error)
        except Exception:
            logger.exception("a request could not start")
            self._fail(SplitserveError("the request could not start: see the decode worker's log"))

    async def _start_branches(self, submit: pb.Submit, sources: list[Source]) -> None:
        """Check every branch and compile its grammar, and then give them all to the engine."""
        requests = wire.decode_requests(submit)
        for request in requests.values():
            self._engine.check(request)
        logits_processors = await self._build_logits_processors(requests)
        page_size = self._engine.scheduler.cache.page_size
        page_hashes = hash_pages(submit.namespace, submit.prompt, page_size)
        retention = Retention(**wire.fields_of(submit.retention))
        for branch in submit.branches:
            if branch.id not in self._branches:
                continue  # It was cancelled in the meantime.
            self._branches[branch.id] = self._engine.submit(
                request=requests[branch.id],
                listener=partial(self._on_event, branch.id),
                sources=sources,
                logits_processor=logits_processors.get(branch.id),
                page_hashes=page_hashes[: branch.shared_tokens // page_size],
                retention=retention if retention.program else None,
            )

    async def _build_logits_processors(
        self, requests: dict[int, Request]
    ) -> dict[int, LogitsProcessor]:
        """Return a logits processor for each branch that needs one, by branch id."""
        requests = {
            branch_id: request
            for branch_id, request in requests.items()
            if needs_logits_processor(request)
        }
        if not requests:
            return {}
        compiled: dict[Grammar, Compiled] = {}
        for request in requests.values():
            if request.grammar and request.grammar not in compiled:
                if not self._grammars:
                    raise InvalidRequestError("structured output needs a model with a tokenizer")
                compiled[request.grammar] = await self._grammars.get(request.grammar)

        def build_all() -> dict[int, LogitsProcessor]:
            mask_time_budget = MaskTimeBudget()
            processors = {}
            for branch_id, request in requests.items():
                matcher = compiled[request.grammar].new_matcher() if request.grammar else None
                processors[branch_id] = LogitsProcessor(request, matcher, mask_time_budget)
            return processors

        # In a thread, because replaying the output of a resumed request can take long.
        return await asyncio.to_thread(build_all)

    def _on_event(self, branch_id: int, event: Event) -> None:
        assert not isinstance(event, Progress)
        if branch_id in self._branches:
            self._send(branch_id, event)

    def _fail(self, error: SplitserveError) -> None:
        for branch_id in list(self._branches):
            self._send(branch_id, error)
