"""Feeds the branches of `Submit` messages to the engine, and encodes their outputs.

A branch takes a few bytes in a message, but its sequence holds a whole prompt, and perhaps a
matcher. So a job's branches are built one at a time, and only as the engine gets near them.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from splitserve.common.page_hash import hash_pages
from splitserve.engine.core import EngineCore, Reservation
from splitserve.engine.logits_processor import (
    LogitsProcessor,
    MaskTimeBudget,
    needs_logits_processor,
)
from splitserve.engine.scheduling.job_queue import MAX_CANDIDATES
from splitserve.engine.scheduling.sequence import Event, Sequence
from splitserve.errors import DeadlineError, InvalidRequestError, SplitserveError
from splitserve.grammar.compiler import GrammarCompiler
from splitserve.grammar.interface import Compiled
from splitserve.observability import tracing
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Grammar, Request, Retention, Source, Token
from splitserve.rpc import wire

logger = logging.getLogger(__name__)

_MAX_INLINE_SCORES = 64  # More prompt logprobs than this are encoded in a thread.

# Sends an output to the gateway. The flag says whether it is its branch's last.
Send: TypeAlias = Callable[[pb.Output, bool], None]


class Job:
    """What all the `Submit` messages of one API call share."""

    def __init__(self, max_running: int) -> None:
        # A job may have as many sequences as the scheduler can run or consider.
        self.sequence_slots = asyncio.Semaphore(max_running + MAX_CANDIDATES)
        # These keep a job to one compile, one branch being built and one output being encoded.
        self.starting = asyncio.Lock()
        self.encoding = asyncio.Lock()
        self.mask_time_budget = MaskTimeBudget()


class Submission:
    """The branches of one `Submit` message.

    A task starts them. It also enforces their deadline, and keeps their tracing span open, until
    all have closed.
    """

    def __init__(
        self,
        engine: EngineCore,
        grammars: GrammarCompiler | None,
        job: Job,
        submit: pb.Submit,
        send: Send,
        send_plain: Callable[[int, Token], None] | None,
    ) -> None:
        """`send_plain` takes a branch's id and a plain token, if the gateway reads those."""
        self._engine = engine
        self._grammars = grammars
        self._job = job
        self._send = send
        self._send_plain = send_plain
        # Each open branch's sequence, which is None until it has been given to the engine.
        self._branches: dict[int, Sequence | None] = {branch.id: None for branch in submit.branches}
        self._reservation = Reservation(
            num_requests=len(self._branches),
            num_prompt_tokens=len(submit.prompt),
            adapter=submit.adapter,
            fail=self._fail,
            arrival_time=time.monotonic(),
        )
        self._last_compiled: dict[Grammar, Compiled] = {}  # It may be too large for the cache.
        # The events of each branch whose first output is being encoded in a thread.
        self._delayed: dict[int, list[Token | SplitserveError]] = {}
        self._encoders: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.
        self._task = asyncio.create_task(self._run(submit))

    def close_branch(self, branch_id: int) -> None:
        """Cancel a branch's sequence if it is live. After the last branch, end `_run`'s task."""
        if sequence := self._branches.pop(branch_id):
            self._engine.cancel(sequence)
            self._job.sequence_slots.release()
        else:
            self._reservation.num_requests -= 1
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
                    await self._start(submit, wire.decode_sources(submit.sources, context))
                    await asyncio.Future()  # Wait until `close_branch` cancels this task.
        except TimeoutError:
            self._fail(DeadlineError("the request's deadline has passed"))
        except SplitserveError as error:
            self._fail(error)
        except Exception:
            logger.exception("a request could not start")
            self._fail(SplitserveError("the request could not start: see the decode worker's log"))

    async def _start(self, submit: pb.Submit, sources: list[Source]) -> None:
        """Give the branches to the engine, after those of the job's earlier messages."""
        self._engine.reserve(self._reservation)
        try:
            async with self._job.starting:
                await self._start_branches(submit, sources)
        finally:
            self._engine.end_reservation(self._reservation)
            self._last_compiled = {}

    async def _start_branches(self, submit: pb.Submit, sources: list[Source]) -> None:
        reader = wire.SubmitReader(submit)
        page_size = self._engine.scheduler.cache.page_size
        page_hashes = hash_pages(
            submit.namespace, reader.first_prompt, page_size, reader.first_images
        )
        retention = Retention(**wire.fields_of(submit.retention))
        num_checked_tokens = 0  # of the shared prompt
        for branch in submit.branches:
            if branch.id not in self._branches:
                continue
            await self._job.sequence_slots.acquire()
            try:
                request = reader.request(branch)
                num_shared_tokens = min(branch.shared_tokens, len(reader.first_prompt))
                self._engine.check(request, min(num_checked_tokens, num_shared_tokens))
                num_checked_tokens = max(num_checked_tokens, num_shared_tokens)
                logits_processor = await self._build_logits_processor(request)
                if branch.id not in self._branches:
                    continue  # It was cancelled in the meantime.
                self._branches[branch.id] = self._engine.submit(
                    request=request,
                    listener=partial(self._on_event, branch.id),
                    sources=sources,
                    logits_processor=logits_processor,
                    page_hashes=page_hashes[: num_shared_tokens // page_size],
                    retention=retention if retention.program else None,
                    job=self._job,
                    reservation=self._reservation,
                    precedence=wire.decode_precedence(submit.precedence),
                )
            finally:
                if not self._branches.get(branch.id):
                    self._job.sequence_slots.release()
            self._reservation.num_requests -= 1
            self._reservation.num_prompt_tokens = 0  # The sequence accounts for them now.
            await asyncio.sleep(0)

    async def _build_logits_processor(self, request: Request) -> LogitsProcessor | None:
        if not needs_logits_processor(request):
            return None
        compiled = await self._compile(request.grammar) if request.grammar else None

        def build() -> LogitsProcessor:
            budget = self._job.mask_time_budget
            matcher = None
            if compiled:
                start_time = time.thread_time()
                matcher = compiled.new_matcher()
                budget.spend(time.thread_time() - start_time)  # It copies the first mask's work.
            return LogitsProcessor(request, matcher, budget)

        # In a thread, because replaying the output of a resumed request can take long.
        return await asyncio.to_thread(build)

    async def _compile(self, grammar: Grammar) -> Compiled:
        if not self._grammars:
            raise InvalidRequestError("structured output needs a model with a tokenizer")
        if grammar not in self._last_compiled:
            self._last_compiled = {grammar: await self._grammars.get(grammar)}
        return self._last_compiled[grammar]

    def _on_event(self, branch_id: int, event: Event) -> None:
        assert isinstance(event, Token | SplitserveError)
        if branch_id not in self._branches:
            return
        if branch_id in self._delayed:
            self._delayed[branch_id].append(event)
        elif not isinstance(event, Token):
            self._send(wire.encode_output(branch_id, event), True)
        elif self._send_plain and event.is_plain:
            self._send_plain(branch_id, event)
        elif len(event.prompt_scores) > _MAX_INLINE_SCORES:
            self._delayed[branch_id] = []
            task = asyncio.create_task(self._send_scored(branch_id, event))
            self._encoders.add(task)
            task.add_done_callback(self._encoders.discard)
        else:
            self._send(wire.encode_output(branch_id, event), bool(event.finish))

    async def _send_scored(self, branch_id: int, token: Token) -> None:
        """Send a token that has many prompt logprobs, and then the events that came meanwhile."""
        async with self._job.encoding:
            if branch_id not in self._branches:
                return
            output = await asyncio.to_thread(wire.encode_output, branch_id, token)
        if branch_id in self._branches:
            self._send(output, bool(token.finish))
        for event in self._delayed.pop(branch_id):
            self._on_event(branch_id, event)

    def _fail(self, error: SplitserveError) -> None:
        for branch_id in list(self._branches):
            self._send(wire.encode_output(branch_id, error), True)
