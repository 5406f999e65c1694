"""The one path behind every front door: prompts and options in, chunks out."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

from splitserve.errors import DeadlineError, NotFoundError
from splitserve.gateway.attempt import CallContext
from splitserve.gateway.capacity import Capacity
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.failover import Dispatcher
from splitserve.gateway.metrics import Metrics
from splitserve.gateway.postprocess.choice import PlanReader, TokenizedPrompt
from splitserve.gateway.preprocess.executor import in_thread
from splitserve.gateway.preprocess.preprocessor import Preprocessor, PromptInput
from splitserve.gateway.schema.base import invalid
from splitserve.observability import tracing
from splitserve.reply import Chunk
from splitserve.request import MAX_CHOICES, Request, Retention, shared_length

UNREAD_SECONDS = 300.0  # how long a finished reply waits for a client that has stopped reading

_Outbox = asyncio.Queue[Chunk | Exception | None]
_Emit = Callable[[Chunk], None]
_Unit = dict[
    int, TokenizedPrompt
]  # plans that go to one worker, by the number of their first choice


@dataclass(frozen=True)
class GenerationJob:
    asks: Sequence[PromptInput]
    together: bool = False  # The prompts have a prefix in common, and are routed as a unit.
    retention: Retention | None = None
    on_planned: Callable[[list[TokenizedPrompt]], object] = lambda plans: None

    @property
    def first_choices(self) -> list[int]:
        """Choices are numbered through: prompt after prompt, `n` for each."""
        return [0, *accumulate(ask.options.n for ask in self.asks[:-1])]


@dataclass(frozen=True)
class Pipeline:
    model_name: str
    preprocessor: Preprocessor
    fleet: Fleet
    capacity: Capacity
    metrics: Metrics
    request_timeout: float | None
    open_replies: set[_Outbox] = field(default_factory=set)

    @property
    def ready(self) -> bool:
        return self.fleet.ready and not self.capacity.draining

    def adapter_for(self, model: str | None) -> str:
        """The digest of the adapter that a name stands for. The model itself has none."""
        if not model or model in ("default", self.model_name):
            return ""
        adapters = self.fleet.adapters.current()
        # SGLang writes an adapter as MODEL:NAME.
        if entry := adapters.get(model) or adapters.get(model.removeprefix(f"{self.model_name}:")):
            return entry.digest
        others = " or an adapter that /v1/models lists" if adapters else ""
        message = f"the model {model!r:.200} is not served here: use {self.model_name!r}{others}"
        raise NotFoundError(message, "model")

    async def generate(
        self, work: GenerationJob, context: tracing.Context, deadline: Deadline
    ) -> AsyncGenerator[Chunk]:
        """Whatever can be refused is raised before the first chunk. Closing this cancels it.

        The work runs on without its reader, so a slow one holds no worker and no place in a queue.
        """
        outbox = _Outbox()
        task = asyncio.create_task(self._fill(outbox, work, context, deadline))
        self.open_replies.add(outbox)
        try:
            while item := await outbox.get():
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            self.open_replies.discard(outbox)
            task.cancel()

    async def _fill(
        self, outbox: _Outbox, work: GenerationJob, context: tracing.Context, deadline: Deadline
    ) -> None:
        try:
            with (
                tracing.span("gateway", context) as onward,
                self.metrics.request(deadline) as observer,
            ):
                firsts = set(work.first_choices)

                def emit(chunk: Chunk) -> None:
                    observer.see(chunk, first_of_prompt=chunk.choice in firsts)
                    outbox.put_nowait(chunk)

                async with deadline.enforced():
                    await self._run_all(work, partial(CallContext, onward, deadline), emit)
            outbox.put_nowait(None)
        except Exception as error:
            outbox.put_nowait(error)
        await asyncio.sleep(UNREAD_SECONDS)
        while not outbox.empty():
            outbox.get_nowait()
        outbox.put_nowait(DeadlineError(f"the reply was not read for {UNREAD_SECONDS:g} s"))

    async def _run_all(
        self, work: GenerationJob, new_call: Callable[..., CallContext], emit: _Emit
    ) -> None:
        digests = {name: self.adapter_for(name) for name in {a.options.model for a in work.asks}}
        asks = [ask._replace(adapter=digests[ask.options.model]) for ask in work.asks]
        count = sum(ask.options.n for ask in asks)
        if count > MAX_CHOICES:
            raise invalid("prompt", f"the prompts times n are more than {MAX_CHOICES}")
        with self.capacity.holding(count), ExitStack() as held:
            self.capacity.check_tokens(1)
            prompts, limit = [ask.prompt for ask in asks], self.fleet.max_length
            plans = await in_thread(prompts, self.preprocessor.plan_all, asks, limit)
            work.on_planned(plans)
            numbered = list(zip(work.first_choices, plans, strict=True))
            units = [dict(numbered)] if work.together else [dict([each]) for each in numbered]
            lengths = [_distinct_tokens(unit) for unit in units]
            self.capacity.check_tokens(sum(lengths))
            queued = [held.enter_context(ExitStack()) for _ in units]
            for own, length in zip(queued, lengths, strict=True):
                own.enter_context(self.capacity.queueing(length))
            try:
                async with asyncio.TaskGroup() as tasks:
                    for unit, own in zip(units, queued, strict=True):
                        open_ended = all(plan.options.max_tokens is None for plan in unit.values())
                        call = new_call(open_ended, work.retention)
                        tasks.create_task(self._run(unit, call, own.close, emit))
                        await asyncio.sleep(0)  # Others' tokens pass between a long list's prompts.
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _run(
        self, unit: _Unit, call: CallContext, on_start: Callable[[], None], emit: _Emit
    ) -> None:
        wanted: dict[int, Request] = {}
        readers: dict[int, PlanReader] = {}
        for first, plan in unit.items():
            own = dict(enumerate(plan.requests, first))
            wanted |= own
            readers |= dict.fromkeys(own, PlanReader(plan, first))
        async with aclosing(Dispatcher(self.fleet, self.metrics).generate(wanted, call)) as stream:
            async for arrived in stream:
                on_start()
                for number, tokens in arrived.items():
                    ready, finished = await readers[number].read(number, tokens)
                    if finished:
                        del wanted[number]
                    for chunk in ready:
                        emit(chunk)


def _distinct_tokens(unit: _Unit) -> int:
    first, *others = (plan.requests[0].prompt for plan in unit.values())
    return len(first) + sum(len(other) - shared_length(first, other) for other in others)
