"""The one path behind every front door: prompts and options in, chunks out."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from splitserve.gateway.checked import invalid
from splitserve.gateway.choice import Choice, Plan, scored
from splitserve.gateway.dispatch import Dispatcher
from splitserve.gateway.fleet import Fleet
from splitserve.gateway.options import MAX_CHOICES, Options
from splitserve.gateway.planner import Planner, Prompt
from splitserve.reply import Chunk, Echo, ScoredToken
from splitserve.request import Score


@dataclass(frozen=True)
class Pipeline:
    model_name: str
    planner: Planner
    fleet: Fleet
    dispatcher: Dispatcher

    async def generate(self, prompts: Sequence[Prompt], options: Options) -> AsyncGenerator[Chunk]:
        """Whatever can be refused is raised before the first chunk. Closing this cancels it."""
        if len(prompts) * options.n > MAX_CHOICES:
            raise invalid("prompt", f"the prompts times n are more than {MAX_CHOICES}")
        limit = self.fleet.max_length
        plans = await asyncio.to_thread(
            lambda: [self.planner.plan(prompt, options, limit) for prompt in prompts]
        )
        streams = [self._chunks(plan, index * options.n) for index, plan in enumerate(plans)]
        async with aclosing(streams[0] if len(streams) == 1 else _merged(streams)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _chunks(self, plan: Plan, first_index: int) -> AsyncGenerator[Chunk]:
        wanted = dict(enumerate(plan.requests))
        choices = [Choice(plan, branch, first_index + branch) for branch in wanted]
        ready: list[Chunk] = []
        echo_due = plan.echo is not None
        async with aclosing(self.dispatcher.generate(wanted)) as stream:
            async for arrived in stream:
                for branch, tokens in arrived.items():
                    ready.append(choices[branch].read(tokens))
                    if ready[-1].finish:
                        del wanted[branch]
                if echo_due and 0 in arrived:  # Only the first branch scores the prompt.
                    echo = await asyncio.to_thread(_echo, plan, arrived[0][0].prompt_scores)
                    ready[:0] = [
                        Chunk(choice=first_index + i, echo=echo) for i in range(len(choices))
                    ]
                    echo_due = False
                if not wanted:
                    break
                while ready and not echo_due:
                    yield ready.pop(0)
        for chunk in ready:  # After the worker has been told, however slowly the client reads.
            yield chunk


def _echo(plan: Plan, scores: tuple[Score, ...]) -> Echo:
    prompt = plan.requests[0].prompt
    unscored = prompt[: len(prompt) - len(scores)]
    tokens = [ScoredToken(token, None, plan.token_bytes(token)) for token in unscored]
    return Echo(plan.echo or "", (*tokens, *(scored(each, plan.token_bytes) for each in scores)))


async def _merged(streams: list[AsyncGenerator[Chunk]]) -> AsyncGenerator[Chunk]:
    """The first error ends them all."""
    arrivals: asyncio.Queue[Chunk | Exception | None] = asyncio.Queue(len(streams))

    async def relay(stream: AsyncGenerator[Chunk]) -> None:
        try:
            async with aclosing(stream):
                async for chunk in stream:
                    await arrivals.put(chunk)
            await arrivals.put(None)
        except Exception as error:
            await arrivals.put(error)

    relays = [asyncio.create_task(relay(stream)) for stream in streams]
    try:
        for _ in relays:
            while arrival := await arrivals.get():
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in relays:
            task.cancel()
