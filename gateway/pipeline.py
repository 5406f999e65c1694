"""The one path behind every front door: prompts and options in, chunks out."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field

from splitserve import tracing
from splitserve.errors import DeadlineError
from splitserve.gateway.capacity import Capacity
from splitserve.gateway.checked import invalid
from splitserve.gateway.choice import Choice, Plan, echo_of
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.dispatch import Dispatcher
from splitserve.gateway.fleet import Fleet
from splitserve.gateway.metrics import Metrics
from splitserve.gateway.options import MAX_CHOICES, Options
from splitserve.gateway.planner import Planner, Prompt
from splitserve.gateway.route import Call
from splitserve.gateway.threads import in_thread
from splitserve.reply import Chunk

UNREAD_SECONDS = 300.0  # how long a finished reply waits for a client that has stopped reading

_Outbox = asyncio.Queue[Chunk | Exception | None]


@dataclass(frozen=True)
class Pipeline:
    model_name: str
    planner: Planner
    fleet: Fleet
    capacity: Capacity
    metrics: Metrics
    request_timeout: float | None
    open_replies: set[_Outbox] = field(default_factory=set)

    @property
    def ready(self) -> bool:
        return self.fleet.ready and not self.capacity.draining

    async def generate(
        self,
        prompts: Sequence[Prompt],
        options: Options,
        context: tracing.Context,
        deadline: Deadline,
    ) -> AsyncGenerator[Chunk]:
        """Whatever can be refused is raised before the first chunk. Closing this cancels it.

        The work runs on without its reader, so a slow one holds no worker and no place in a queue.
        """
        outbox = _Outbox()
        work = asyncio.create_task(self._fill(outbox, prompts, options, context, deadline))
        self.open_replies.add(outbox)
        try:
            while item := await outbox.get():
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            self.open_replies.discard(outbox)
            work.cancel()

    async def _fill(
        self,
        outbox: _Outbox,
        prompts: Sequence[Prompt],
        options: Options,
        context: tracing.Context,
        deadline: Deadline,
    ) -> None:
        try:
            with (
                tracing.span("gateway", context) as onward,
                self.metrics.request(deadline) as observer,
            ):

                def emit(chunk: Chunk) -> None:
                    observer.see(chunk, first_of_prompt=chunk.choice % options.n == 0)
                    outbox.put_nowait(chunk)

                call = Call(onward, deadline, open_ended=options.max_tokens is None)
                async with deadline.enforced():
                    await self._run_all(prompts, options, call, emit)
            outbox.put_nowait(None)
        except Exception as error:
            outbox.put_nowait(error)
        await asyncio.sleep(UNREAD_SECONDS)
        while not outbox.empty():
            outbox.get_nowait()
        outbox.put_nowait(DeadlineError(f"the reply was not read for {UNREAD_SECONDS:g} s"))

    async def _run_all(
        self, prompts: Sequence[Prompt], options: Options, call: Call, emit: Callable[[Chunk], None]
    ) -> None:
        if len(prompts) * options.n > MAX_CHOICES:
            raise invalid("prompt", f"the prompts times n are more than {MAX_CHOICES}")
        with self.capacity.holding(len(prompts) * options.n), ExitStack() as held:
            self.capacity.check_tokens(1)
            limit = self.fleet.max_length
            plans = await in_thread(prompts, self.planner.plan_all, prompts, options, limit)
            lengths = [len(plan.requests[0].prompt) for plan in plans]
            self.capacity.check_tokens(sum(lengths))
            queued = [held.enter_context(ExitStack()) for _ in plans]
            for own, length in zip(queued, lengths, strict=True):
                own.enter_context(self.capacity.queueing(length))
            try:
                async with asyncio.TaskGroup() as tasks:
                    for index, plan in enumerate(plans):
                        tasks.create_task(self._run(plan, index, call, queued[index].close, emit))
                        await asyncio.sleep(0)  # Others' tokens pass between a long list's prompts.
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _run(
        self,
        plan: Plan,
        index: int,
        call: Call,
        on_start: Callable[[], None],
        emit: Callable[[Chunk], None],
    ) -> None:
        wanted = dict(enumerate(plan.requests))
        numbers = range(index * len(wanted), (index + 1) * len(wanted))
        choices = [Choice(plan, branch, number) for branch, number in enumerate(numbers)]
        ready: list[Chunk] = []
        echo_due = plan.echo is not None
        async with aclosing(Dispatcher(self.fleet, self.metrics).generate(wanted, call)) as stream:
            async for arrived in stream:
                on_start()
                for branch, tokens in arrived.items():
                    ready.append(choices[branch].read(tokens))
                    if ready[-1].finish:
                        del wanted[branch]
                if echo_due and 0 in arrived:  # Only the first branch scores the prompt.
                    echo = await asyncio.to_thread(echo_of, plan, arrived[0][0].prompt_scores)
                    ready[:0] = [Chunk(choice=number, echo=echo) for number in numbers]
                    echo_due = False
                while ready and not echo_due:
                    emit(ready.pop(0))
