"""Simulates the real router, scheduler and prefix cache on a trace, with no model and no network.

    python -m benchmarks.routing TRACE.jsonl

Each line has `timestamp` in milliseconds and `hash_ids`, one for each block of 512 tokens, as in
Mooncake's traces. The workers are prefill workers that compute at a fixed rate. With more than 8,
the trace plays faster in proportion.

To keep it quick, one token in a simulated worker stands for a whole page.
"""

import argparse
import gc
import itertools
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from splitserve.common.page_hash import hash_pages
from splitserve.config import WorkerConfig
from splitserve.engine.scheduling.load import measure_load
from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.scheduler import Scheduler
from splitserve.engine.scheduling.sequence import Event, Progress, Sequence
from splitserve.gateway.cluster.router import Booking, Placement, Router
from splitserve.planner.clock import Clock
from splitserve.prefill.policy import longest_prefix_first, prefill_policy
from splitserve.request import Request

BLOCK_TOKENS = 512
CHUNK_TOKENS = 4096
TOKENS_PER_SECOND = 8000
UPDATE_SECONDS = 0.1
IDLE_UPDATES = 3  # An idle worker's reports say nothing new, so only this many are simulated.
TRACE_WORKERS = 8  # The trace plays at its own speed for up to this many workers.

Arrivals: TypeAlias = list[tuple[float, list[int]]]  # each request's time in seconds, and blocks


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The fleet to simulate."""

    num_workers: int
    cache_tokens: int  # of each worker
    page_tokens: int = BLOCK_TOKENS
    round_robin: bool = False  # Ignore the router's choice.
    speed: float = 1  # of each worker, as a multiple of TOKENS_PER_SECOND


@dataclass
class Outcome:
    """What a simulation has measured. The dicts are by worker, and the lists by request."""

    num_pages: int = 0  # of all prompts
    num_hits: int = 0  # the pages that were found in a cache
    computed_pages: dict[str, int] = field(default_factory=dict)
    num_requests: dict[str, int] = field(default_factory=dict)
    wait_seconds: list[float] = field(default_factory=list)  # simulated, until the prompt is done
    decision_seconds: list[float] = field(default_factory=list)  # real, in `Router.rank`


class Worker:
    """A prefill worker whose steps only take time, and which reports to the router."""

    def __init__(self, address: str, *, setup: Setup, clock: Clock, router: Router) -> None:
        self._address = address
        self._setup = setup
        self._clock = clock
        self._router = router
        config = WorkerConfig(
            "", page_size=1, chunked_prefill_size=CHUNK_TOKENS // setup.page_tokens
        )
        cache = RadixCache(setup.cache_tokens // setup.page_tokens, 1)
        policy = prefill_policy(config, longest_prefix_first)
        self.scheduler = Scheduler(cache, policy, None, lambda: clock.now)
        self._sequences: set[Sequence] = set()
        self._is_stepping = False
        self._num_updates_left = 0
        router.reset(address, "prefill")

    def submit(
        self, request: Request, page_hashes: list[bytes], on_done: Callable[[], None]
    ) -> None:
        """Queue a prompt, and call `on_done` when all of it has been computed."""

        def listen(event: Event) -> None:
            assert isinstance(event, Progress)
            if event.end == len(request.prompt) and sequence in self._sequences:
                self._sequences.remove(sequence)
                self.scheduler.cancel(sequence)
                on_done()

        sequence = Sequence(request, listen, [], page_hashes, 1, self._clock.now)
        self._sequences.add(sequence)
        self.scheduler.add(sequence)
        if not self._num_updates_left:
            self._clock.after(UPDATE_SECONDS, self._update_router)
        self._num_updates_left = IDLE_UPDATES
        if not self._is_stepping:
            self._start_step()

    def _start_step(self) -> None:
        step = self.scheduler.schedule()
        events = self.scheduler.take_events()
        for listener, event in events:
            listener(event)
        self._is_stepping = bool(step or events)
        if step:
            num_pages = sum(len(scheduled.tokens) for scheduled in step.slices.values())
            seconds = num_pages * self._setup.page_tokens / TOKENS_PER_SECOND / self._setup.speed
            self._clock.after(seconds, self._finish_step)
        elif events:
            self._clock.after(0, self._start_step)

    def _finish_step(self) -> None:
        self.scheduler.commit([])
        for listener, event in self.scheduler.take_events():
            listener(event)
        self._start_step()

    def _update_router(self) -> None:
        changes = self.scheduler.cache.take_changes()
        load = measure_load(
            self._sequences, self.scheduler.cache, self.scheduler.policy, self.scheduler.timer.rates
        )
        self._router.update(
            self._address,
            added=[page_hash for page_hash, is_cached in changes.items() if is_cached],
            removed=[page_hash for page_hash, is_cached in changes.items() if not is_cached],
            num_sequences=load.waiting + load.running,
            num_backlog_tokens=load.backlog_tokens * self._setup.page_tokens,
        )
        self._num_updates_left = IDLE_UPDATES if self._sequences else self._num_updates_left - 1
        if self._num_updates_left:
            self._clock.after(UPDATE_SECONDS, self._update_router)


def simulate(trace: Arrivals, setup: Setup) -> Outcome:
    """Play a trace on a fleet, until every prompt has been computed."""
    clock = Clock()
    router = Router()
    addresses = [str(index) for index in range(setup.num_workers)]
    workers = {
        address: Worker(address, setup=setup, clock=clock, router=router) for address in addresses
    }
    round_robin = itertools.cycle(addresses)
    pages_per_block = BLOCK_TOKENS // setup.page_tokens
    outcome = Outcome(num_requests=dict.fromkeys(addresses, 0))

    def finish(booking: Booking, arrived_at: float) -> None:
        booking.close()
        outcome.wait_seconds.append(clock.now - arrived_at)

    def arrive(blocks: list[int]) -> None:
        prompt = tuple(block for block in blocks for _ in range(pages_per_block))
        page_hashes = hash_pages(b"", prompt, 1)
        started_at = time.perf_counter()
        (placement,) = router.rank(addresses, page_hashes, setup.page_tokens)
        outcome.decision_seconds.append(time.perf_counter() - started_at)
        if setup.round_robin:
            placement = Placement(next(round_robin), num_pages=0)
        booking = router.book(placement, page_hashes, setup.page_tokens)
        request = Request(prompt=prompt, namespace=b"", params=None)
        workers[placement.address].submit(request, page_hashes, partial(finish, booking, clock.now))
        outcome.num_pages += len(prompt)
        outcome.num_requests[placement.address] += 1

    time_scale = min(1, TRACE_WORKERS / setup.num_workers)
    for seconds, blocks in trace:
        clock.after(seconds * time_scale, partial(arrive, blocks))
    clock.run()
    assert len(outcome.wait_seconds) == len(trace)
    for address, worker in workers.items():
        totals = worker.scheduler.table.totals
        outcome.num_hits += totals.cache_tokens
        outcome.computed_pages[address] = totals.computed_tokens
    return outcome


def imbalance(loads: dict[str, int]) -> float:
    """Return the busiest worker's load, as a multiple of the mean."""
    return max(loads.values()) / statistics.mean(loads.values())


def compare_policies(trace: Arrivals, setup: Setup) -> None:
    """Print how the router and round robin do, against one cache as large as all the fleet's."""
    one_cache = replace(
        setup,
        num_workers=1,
        cache_tokens=setup.num_workers * setup.cache_tokens,
        speed=setup.num_workers,
    )
    ideal = simulate(trace, one_cache)
    ideal_rate = ideal.num_hits / ideal.num_pages
    print(f"{setup.num_workers} workers; one cache of their size hits {ideal_rate:.1%}")
    for policy, round_robin in (("cache-aware", False), ("round-robin", True)):
        outcome = simulate(trace, replace(setup, round_robin=round_robin))
        line = (
            f"  {policy}: hits {outcome.num_hits / outcome.num_pages:.1%}"
            f" ({outcome.num_hits / ideal.num_hits:.1%} of it),"
            f" busiest {imbalance(outcome.computed_pages):.2f}"
            f" and {imbalance(outcome.num_requests):.2f},"
            f" mean wait {statistics.mean(outcome.wait_seconds):.2f} s"
        )
        if not round_robin:
            percentiles = statistics.quantiles(outcome.decision_seconds, n=100)
            median_ms = percentiles[49] * 1e3
            p99_ms = percentiles[98] * 1e3
            line += f", decision {median_ms:.3f} ms (p99 {p99_ms:.3f})"
        print(line)
        gc.collect()


def main() -> None:
    """Read the trace, and simulate each size of fleet."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a JSONL file of requests")
    parser.add_argument(
        "--workers",
        type=int,
        nargs="+",
        default=[8, 64, 512],
        help="the fleet sizes to simulate (default: %(default)s)",
    )
    parser.add_argument(
        "--cache-tokens",
        type=int,
        default=1 << 20,
        help="the tokens that each worker's cache holds (default: %(default)s)",
    )
    parser.add_argument(
        "--page-tokens",
        type=int,
        default=BLOCK_TOKENS,
        help="the tokens in a page; 16 is the real size, and slow (default: %(default)s)",
    )
    args = parser.parse_args()
    lines = map(json.loads, args.trace.read_text().splitlines())
    trace = [(line["timestamp"] / 1e3, line["hash_ids"]) for line in lines]
    gc.disable()  # A collection over all the simulated workers is no part of a decision's time.
    print("SIMULATION. The busiest worker's load is in times the mean: tokens computed, requests.")
    for num_workers in args.workers:
        setup = Setup(
            num_workers=num_workers, cache_tokens=args.cache_tokens, page_tokens=args.page_tokens
        )
        compare_policies(trace, setup)


if __name__ == "__main__":
    main()
