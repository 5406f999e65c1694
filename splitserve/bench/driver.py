"""Plays one round of a load against one server."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from splitserve.bench.connection import Connection, Failure, Reply, connect
from splitserve.bench.load import Arrivals, Clients, Conversation
from splitserve.bench.target import Target


@dataclass
class Round:
    replies: list[Reply] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    wall_s: float = 0
    late_s: float = 0  # the most that an arrival was sent behind its schedule


async def play(target: Target, load: list[Clients] | Arrivals, tick: Callable[[], None]) -> Round:
    """Calls `tick` as each request ends."""
    played = Round()
    async with connect(target) as connection:
        if isinstance(first := await connection.warm_up(), Failure):
            played.failures.append(Failure(f"{first.cause} in the warm-up", first.detail))
        player = _Player(connection, played, tick, time.perf_counter())
        async with asyncio.TaskGroup() as tasks:
            if isinstance(load, Arrivals):
                await player.dispatch(load, tasks)
            else:
                for clients in load:
                    waiting = iter(clients.conversations)
                    for _ in range(clients.count):
                        tasks.create_task(player.client(waiting, clients.delay_s))
        played.wall_s = time.perf_counter() - player.began
    return played


@dataclass(frozen=True)
class _Player:
    connection: Connection
    played: Round
    tick: Callable[[], None]
    began: float

    async def client(self, waiting: Iterator[Conversation], delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        for conversation in waiting:
            await self._converse(conversation, time.perf_counter())

    async def dispatch(self, arrivals: Arrivals, tasks: asyncio.TaskGroup) -> None:
        for second, conversation in arrivals.timed:
            due = self.began + second
            await asyncio.sleep(0)  # A burst must not keep the streams from being read.
            while (early := due - time.perf_counter()) > 0:  # Timers are rounded to 1 ms.
                await asyncio.sleep(early)
            self.played.late_s = max(self.played.late_s, -early)
            tasks.create_task(self._converse(conversation, due))

    async def _converse(self, conversation: Conversation, due: float) -> None:
        system, tokens, schema = conversation.system, conversation.tokens, conversation.schema
        messages = [{"role": "system", "content": system}] if system else []
        outcome: Reply | Failure | None = None
        for turn in conversation.turns:
            if isinstance(outcome, Failure):
                outcome = Failure("not sent", "an earlier turn of its conversation failed")
            else:
                messages.append({"role": "user", "content": turn})
                outcome = await self.connection.ask(messages, tokens, schema, due)
            if isinstance(outcome, Failure):
                self.played.failures.append(outcome)
            else:
                self.played.replies.append(outcome)
                messages.append({"role": "assistant", "content": outcome.text})
            self.tick()
            due = time.perf_counter()
