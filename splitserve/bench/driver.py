"""Sends one round of a benchmark's requests to one server, and records what happens."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from splitserve.bench.connection import Connection, Failure, Reply, connect
from splitserve.bench.load import Arrivals, Clients, Conversation
from splitserve.bench.target import Target


@dataclass
class Round:
    """What happened to the requests of one round."""

    replies: list[Reply] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    wall_s: float = 0
    late_s: float = 0  # the longest that any request was sent behind its schedule


async def play(
    target: Target, load: list[Clients] | Arrivals, on_done: Callable[[], None]
) -> Round:
    """Send a warm-up request and then the load. Call `on_done` after each request of the load."""
    played = Round()
    async with connect(target) as connection:
        warm_up = await connection.warm_up()
        if isinstance(warm_up, Failure):
            played.failures.append(Failure(f"{warm_up.cause} in the warm-up", warm_up.detail))
        player = _Player(
            connection=connection, played=played, on_done=on_done, began=time.perf_counter()
        )
        async with asyncio.TaskGroup() as tasks:
            if isinstance(load, Arrivals):
                await player.send_on_schedule(load, tasks)
            else:
                for clients in load:
                    waiting = iter(clients.conversations)
                    for _ in range(clients.count):
                        tasks.create_task(player.run_client(waiting, clients.delay_s))
        played.wall_s = time.perf_counter() - player.began
    return played


@dataclass(frozen=True)
class _Player:
    """Sends the conversations of one round, and records their outcomes in `played`."""

    connection: Connection
    played: Round
    on_done: Callable[[], None]
    began: float

    async def run_client(self, waiting: Iterator[Conversation], delay_s: float) -> None:
        """Take conversations one at a time from an iterator that other clients share."""
        await asyncio.sleep(delay_s)
        for conversation in waiting:
            await self._converse(conversation, time.perf_counter())

    async def send_on_schedule(self, arrivals: Arrivals, tasks: asyncio.TaskGroup) -> None:
        """Start a task for each conversation when it is due."""
        for second, conversation in arrivals.timed:
            due = self.began + second
            await asyncio.sleep(0)  # A burst must not keep the streams from being read.
            while (early := due - time.perf_counter()) > 0:  # Timers are rounded to 1 ms.
                await asyncio.sleep(early)
            self.played.late_s = max(self.played.late_s, -early)
            tasks.create_task(self._converse(conversation, due))

    async def _converse(self, conversation: Conversation, due: float) -> None:
        """Send a conversation's turns in order, each once the one before has been answered.

        After a failure, the remaining turns are not sent, and count as failures too.
        """
        messages = []
        if conversation.system:
            messages.append({"role": "system", "content": conversation.system})
        outcome: Reply | Failure | None = None
        for turn in conversation.turns:
            if isinstance(outcome, Failure):
                outcome = Failure("not sent", "an earlier turn of its conversation failed")
            else:
                messages.append({"role": "user", "content": turn})
                outcome = await self.connection.chat(
                    messages,
                    max_tokens=conversation.max_tokens,
                    schema=conversation.schema,
                    due=due,
                )
            if isinstance(outcome, Failure):
                self.played.failures.append(outcome)
            else:
                self.played.replies.append(outcome)
                messages.append({"role": "assistant", "content": outcome.text})
            self.on_done()
            due = time.perf_counter()
