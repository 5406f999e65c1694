"""A simulation: the real router, scheduler and cache on a trace, with no model and no network.

    python -m benchmarks.routing TRACE.jsonl

Each line has `timestamp` in milliseconds and `hash_ids`, one for each block of 512 tokens, as in
Mooncake's traces. The workers are prefill workers that compute at a fixed rate. With more than 8,
the trace plays faster in proportion.
"""

import argparse
import gc
import heapq
import itertools
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from splitserve.common.page_hash import hash_pages
from splitserve.config import WorkerConfig
from splitserve.engine.scheduling.load import measure
from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.scheduler import Scheduler
from splitserve.engine.scheduling.sequence import Event, Progress, Sequence
from splitserve.gateway.cluster.router import Booking, Placement, Router
from splitserve.prefill.policy import longest_prefix_first, prefill_policy
from splitserve.request import Request

BLOCK_TOKENS, CHUNK_TOKENS, TOKENS_PER_SECOND = 512, 4096, 8000
UPDATE_SECONDS = 0.1


@dataclass(frozen=True)
class Setup:
    workers: int
    cache_tokens: int  # of each
    page_tokens: int = BLOCK_TOKENS  # A simulated token stands for one page.
    round_robin: bool = False
    speed: float = 1  # of each worker


@dataclass
class Outcome:
    pages: int = 0
    hits: int = 0
    computed: dict[str, int] = field(default_factory=dict)
    requests: dict[str, int] = field(default_factory=dict)
    waits: list[float] = field(default_factory=list)
    decisions: list[float] = field(default_factory=list)


class Clock:
    def __init__(self) -> None:
        self.now, self._order = 0.0, itertools.count()
        self._due: list[tuple[float, int, Callable[[], None]]] = []

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def run(self) -> None:
        while self._due:
            self.now, _, action = heapq.heappop(self._due)
            action()


class Worker:
    def __init__(self, address: str, setup: Setup, clock: Clock, router: Router) -> None:
        self._address, self._setup, self._clock, self._router = address, setup, clock, router
        config = WorkerConfig(
            "", page_size=1, chunked_prefill_size=CHUNK_TOKENS // setup.page_tokens
        )
        cache = RadixCache(setup.cache_tokens // setup.page_tokens, 1)
        policy = prefill_policy(config, longest_prefix_first)
        self.scheduler = Scheduler(cache, policy, None, lambda: clock.now)
        self._live: set[Sequence] = set()
        self._stepping, self._updates_due = False, 0
        router.reset(address, "prefill")

    def submit(self, request: Request, names: list[bytes], done: Callable[[], None]) -> None:
        def listen(event: Event) -> None:
            assert isinstance(event, Progress)
            if event.end == len(request.prompt) and sequence in self._live:
                self._live.remove(sequence)
                self.scheduler.cancel(sequence)
                done()

        sequence = Sequence(request, listen, [], names, 1, self._clock.now)
        self._live.add(sequence)
        self.scheduler.add(sequence)
        if not self._updates_due:
            self._clock.after(UPDATE_SECONDS, self._update)
        self._updates_due = 3
        if not self._stepping:
            self._step()

    def _step(self) -> None:
        step = self.scheduler.schedule()
        events = self.scheduler.take_events()
        for listener, event in events:
            listener(event)
        self._stepping = bool(step or events)
        if step:
            tokens = (
                sum(len(part.tokens) for part in step.slices.values()) * self._setup.page_tokens
            )
            self._clock.after(tokens / TOKENS_PER_SECOND / self._setup.speed, self._commit)
        elif events:
            self._clock.after(0, self._step)

    def _commit(self) -> None:
        self.scheduler.commit([])
        for listener, event in self.scheduler.take_events():
            listener(event)
        self._step()

    def _update(self) -> None:
        """An idle worker's heartbeats say nothing new, so only the first few are simulated."""
        changes = self.scheduler.cache.take_changes()
        load = measure(self._live, self.scheduler.cache)
        added, removed = (
            [name for name in changes if changes[name] is kind] for kind in (True, False)
        )
        backlog = load.backlog_tokens * self._setup.page_tokens
        self._router.update(self._address, added, removed, load.waiting + load.running, backlog)
        self._updates_due = 3 if self._live else self._updates_due - 1
        if self._updates_due:
            self._clock.after(UPDATE_SECONDS, self._update)


def simulate(trace: list[tuple[float, list[int]]], setup: Setup) -> Outcome:
    clock, router, outcome = Clock(), Router(), Outcome()
    workers = {str(i): Worker(str(i), setup, clock, router) for i in range(setup.workers)}
    turns, per_block = itertools.cycle(workers), BLOCK_TOKENS // setup.page_tokens
    addresses = list(workers)
    outcome.requests = dict.fromkeys(workers, 0)

    def finish(booking: Booking, arrived: float) -> None:
        booking.close()
        outcome.waits.append(clock.now - arrived)

    def arrive(blocks: list[int]) -> None:
        prompt = tuple(block for block in blocks for _ in range(per_block))
        names, began = hash_pages(b"", prompt, 1), time.perf_counter()
        (place,) = router.rank(addresses, names, setup.page_tokens)
        outcome.decisions.append(time.perf_counter() - began)
        place = Placement(next(turns), 0) if setup.round_robin else place
        done = partial(finish, router.book(place, names, setup.page_tokens, 1), clock.now)
        workers[place.address].submit(Request(prompt, b"", None), names, done)
        outcome.pages += len(prompt)
        outcome.requests[place.address] += 1

    for seconds, blocks in trace:
        clock.after(seconds * min(1, 8 / setup.workers), partial(arrive, blocks))
    clock.run()
    assert len(outcome.waits) == len(trace)
    totals = {address: worker.scheduler.table.totals for address, worker in workers.items()}
    outcome.hits = sum(each.cache_tokens for each in totals.values())
    outcome.computed = {address: each.computed_tokens for address, each in totals.items()}
    return outcome


def imbalance(loads: dict[str, int]) -> float:
    return max(loads.values()) / statistics.mean(loads.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--cache-tokens", type=int, default=1 << 20, help="of each worker")
    parser.add_argument(
        "--page-tokens", type=int, default=BLOCK_TOKENS, help="16 is real, and slow"
    )
    args = parser.parse_args()
    lines = map(json.loads, args.trace.read_text().splitlines())
    trace = [(line["timestamp"] / 1e3, line["hash_ids"]) for line in lines]
    gc.disable()  # A collection over all the simulated workers is no part of a decision.
    print("SIMULATION. The busiest worker's load is in times the mean: tokens computed, requests.")
    for count in args.workers:
        one = Setup(1, count * args.cache_tokens, args.page_tokens, speed=count)
        ideal = simulate(trace, one)
        print(f"{count} workers; one cache of their size hits {ideal.hits / ideal.pages:.1%}")
        for name in ("cache-aware", "round-robin"):
            setup = Setup(count, args.cache_tokens, args.page_tokens, name == "round-robin")
            own = simulate(trace, setup)
            median, p99 = (statistics.quantiles(own.decisions, n=100)[i] * 1e3 for i in (49, 98))
            print(
                f"  {name}: hits {own.hits / own.pages:.1%} ({own.hits / ideal.hits:.1%} of it),"
                f" busiest {imbalance(own.computed):.2f} and {imbalance(own.requests):.2f},"
                f" mean wait {statistics.mean(own.waits):.2f} s"
                + f", decision {median:.3f} ms (p99 {p99:.3f})"
                * (not setup.round_robin)
            )
            gc.collect()


if __name__ == "__main__":
    main()
