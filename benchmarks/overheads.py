"""Measures a decode worker's time outside its kernels, and how it grows with the queue and cache.

    python -m benchmarks.overheads [--model NAME]

The first figures are of a real worker, run in this process behind a real gateway. The last come
from the scheduler and the cache alone, with no model.
"""

import argparse
import asyncio
import gc
import random
import statistics
import time
from collections.abc import Callable
from functools import wraps
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import uvloop

from splitserve.config import WorkerConfig
from splitserve.decode import main as decode
from splitserve.decode import submission
from splitserve.decode.policy import decode_policy
from splitserve.engine.scheduling.policy import arrival_order
from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.scheduler import Scheduler
from splitserve.engine.scheduling.sequence import Sequence
from splitserve.kernels.cpu.thread_pool import ThreadPool
from splitserve.prefill.policy import longest_prefix_first
from splitserve.request import Request, SamplingParams, Score
from splitserve.rpc import network
from tests.support.servers import Server

BATCH_SIZE = 16
PAGE_SIZE = 16
PROMPT_LENGTH = 100
CACHE_METHODS = (
    "num_matched_pages",
    "match",
    "allocate",
    "hold",
    "release",
    "publish",
    "mark_pending",
    "unmark_pending",
)


class Stopwatch:
    """Adds up the time spent in some functions. A call within another is not counted twice."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._is_running = False

    def watch(self, owner: Any, name: str) -> None:
        """Replace a function of a class or a module with one that is timed."""
        function = getattr(owner, name)

        @wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            is_outermost = not self._is_running
            self._is_running = True
            start_time = time.perf_counter()
            result = function(*args, **kwargs)
            if is_outermost:
                self.seconds += time.perf_counter() - start_time
                self._is_running = False
            return result

        setattr(owner, name, timed)


class StepStart(NamedTuple):
    """The readings at one call of `Scheduler.schedule`."""

    time: float
    kernel_seconds: float  # of all the steps before
    num_tokens: int  # in the step that it returned


def random_prompts(count: int) -> list[list[int]]:
    """Return prompts that share no prefix."""
    return [random.choices(range(100, 40_000), k=PROMPT_LENGTH) for _ in range(count)]


def complete(server: Server, num_prompts: int, max_tokens: int) -> None:
    """Generate from random prompts, all at once."""
    body = {
        "prompt": random_prompts(num_prompts),
        "max_tokens": max_tokens,
        "ignore_eos": True,
        "temperature": 0,
    }
    server.http.post("/v1/completions", json=body).raise_for_status()


def measure_steps(server: Server) -> None:
    """Print the time of a full decode step, and the share of it that is outside the kernels."""
    kernels = Stopwatch()
    kernels.watch(ThreadPool, "run")
    starts: list[StepStart] = []
    schedule = Scheduler.schedule

    def schedule_and_record(scheduler: Scheduler) -> Any:
        now = time.perf_counter()
        step = schedule(scheduler)
        num_tokens = sum(len(slice_.tokens) for slice_ in step.slices.values()) if step else 0
        starts.append(StepStart(now, kernels.seconds, num_tokens))
        return step

    Scheduler.schedule = schedule_and_record  # type: ignore[assignment]
    complete(server, num_prompts=BATCH_SIZE, max_tokens=250)
    steps = [(start, end) for start, end in pairwise(starts) if start.num_tokens == BATCH_SIZE]
    seconds = statistics.mean(end.time - start.time for start, end in steps)
    kernel_seconds = statistics.mean(
        end.kernel_seconds - start.kernel_seconds for start, end in steps
    )
    outside = 1 - kernel_seconds / seconds
    print(f"a step of {BATCH_SIZE}: {seconds * 1e3:.1f} ms, {outside:.1%} outside the kernels")


def measure_bookkeeping(server: Server) -> None:
    """Print the share of time that the prefix cache takes when it never has a hit."""
    bookkeeping = Stopwatch()
    for name in CACHE_METHODS:
        bookkeeping.watch(RadixCache, name)
    bookkeeping.watch(Sequence, "_hash_full_pages")
    bookkeeping.watch(submission, "hash_pages")
    start_time = time.perf_counter()
    complete(server, num_prompts=2 * BATCH_SIZE, max_tokens=64)
    seconds = time.perf_counter() - start_time
    print(f"cache bookkeeping with no reuse: {bookkeeping.seconds / seconds:.3%}")


async def measure_worker(model: str, port: int, serve: Callable[[asyncio.Event], Any]) -> None:
    """Run a worker on this event loop, and measure it through a gateway from another thread."""

    def measure() -> None:
        flags = (f"--decode-workers=127.0.0.1:{port}", "--wait-for-workers")
        with Server(model, *flags, role="gateway") as server:
            measure_steps(server)
            measure_bookkeeping(server)

    drain = asyncio.Event()
    serving = asyncio.create_task(serve(drain))
    await asyncio.to_thread(measure)
    drain.set()
    await serving


def microseconds_per_request(num_waiting: int, num_pages: int, num_requests: int = 1500) -> float:
    """Time the scheduler alone, with a full cache and a queue that stays at one length."""
    cache = RadixCache(num_pages, PAGE_SIZE)
    pages = cache.allocate(num_pages)
    cache.release([cache.publish(page, page.to_bytes(16)) for page in pages])
    policy = decode_policy(WorkerConfig(""), longest_prefix_first)
    scheduler = Scheduler(cache=cache, policy=policy, filler=None, clock=time.monotonic)
    params = SamplingParams(
        max_tokens=8, temperature=0, top_p=1, top_k=0, seed=0, end_tokens=frozenset()
    )
    prompts = random_prompts(num_waiting + 2 * num_requests)

    def top_up_queue() -> None:
        while len(scheduler.table.waiting) < num_waiting:
            sequence = Sequence(
                request=Request(prompt=tuple(prompts.pop()), namespace=b"", params=params),
                listener=lambda event: None,
                sources=[],
                page_hashes=[],
                page_size=PAGE_SIZE,
                now=time.monotonic(),
            )
            scheduler.add(sequence)

    top_up_queue()
    start_time = time.perf_counter()
    while scheduler.table.totals.generated_tokens < num_requests * params.max_tokens:
        scheduler.schedule()
        scheduler.commit(repeat(Score(1, 0.0)))
        scheduler.take_events()
        cache.take_changes()
        top_up_queue()
    return (time.perf_counter() - start_time) / num_requests * 1e6


def main() -> None:
    """Print all the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with network.bind("127.0.0.1", 0, "") as reservation:
        port = reservation.getsockname()[1]
        serve = decode.load(WorkerConfig(model, port=port), arrival_order)
        gc.freeze()
        uvloop.run(measure_worker(model, port, serve))
    for num_waiting, num_pages in ((300, 10_000), (3000, 10_000), (300, 100_000)):
        best = min(microseconds_per_request(num_waiting, num_pages) for _ in range(3))
        print(
            f"{num_waiting} waiting, {num_pages} pages in the tree: {best:.0f} µs for each request"
        )


if __name__ == "__main__":
    main()
