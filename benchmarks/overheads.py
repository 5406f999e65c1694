"""What a decode worker spends outside its kernels, and whether that grows with its queue or tree.

    python -m benchmarks.overheads [--model NAME]

The first figures are of a real worker, run in this process behind a real gateway. The last drive
the scheduler and the cache alone, with no model.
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
from typing import Any

import uvloop

from splitserve.config import WorkerConfig
from splitserve.decode import main as decode
from splitserve.decode import service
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

BATCH = 16


class Stopwatch:
    def __init__(self) -> None:
        self.seconds, self._inside = 0.0, False

    def watch(self, owner: Any, name: str) -> None:
        function = getattr(owner, name)

        @wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            outermost, self._inside, began = not self._inside, True, time.perf_counter()
            result = function(*args, **kwargs)
            if outermost:
                self.seconds, self._inside = self.seconds + time.perf_counter() - began, False
            return result

        setattr(owner, name, timed)


def prompts(count: int, length: int) -> list[list[int]]:
    return [random.choices(range(100, 40_000), k=length) for _ in range(count)]


def measure_worker(server: Server) -> None:
    def complete(count: int, max_tokens: int) -> None:
        body = {"prompt": prompts(count, 100), "max_tokens": max_tokens, "ignore_eos": True}
        server.http.post("/v1/completions", json=body | {"temperature": 0}).raise_for_status()

    kernels, marks, schedule = Stopwatch(), [], Scheduler.schedule

    def marked(scheduler: Scheduler) -> Any:
        now, step = (time.perf_counter(), kernels.seconds), schedule(scheduler)
        marks.append((*now, sum(len(part.tokens) for part in step.slices.values()) if step else 0))
        return step

    kernels.watch(ThreadPool, "run")
    Scheduler.schedule = marked  # type: ignore[assignment]
    complete(BATCH, 250)
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(marks) if a[2] == BATCH]
    whole, inside = map(statistics.mean, zip(*steps, strict=True))
    print(f"a step of {BATCH}: {whole * 1e3:.1f} ms, {1 - inside / whole:.1%} outside the kernels")

    books = Stopwatch()
    for name in ("depth", "match", "allocate", "hold", "release", "publish", "promise", "withdraw"):
        books.watch(RadixCache, name)
    books.watch(Sequence, "_name_pages")
    books.watch(service, "hash_pages")
    began = time.perf_counter()
    complete(2 * BATCH, 64)
    print(f"cache bookkeeping with no reuse: {books.seconds / (time.perf_counter() - began):.3%}")


async def beside_worker(model: str, port: int, worker: Callable[[asyncio.Event], Any]) -> None:
    def measure() -> None:
        flags = f"--decode-workers=127.0.0.1:{port}", "--wait-for-workers"
        with Server(model, *flags, role="gateway") as server:
            measure_worker(server)

    serving = asyncio.create_task(worker(drain := asyncio.Event()))
    await asyncio.to_thread(measure)
    drain.set()
    await serving


def microseconds_per_request(queue: int, tree_pages: int, requests: int = 1500) -> float:
    cache, params = RadixCache(tree_pages, 16), SamplingParams(8, 0, 1, 0, 0, frozenset())
    pages = cache.allocate(tree_pages)
    cache.release([cache.publish(page, page.to_bytes(16)) for page in pages])
    policy = decode_policy(WorkerConfig(""), longest_prefix_first)
    scheduler = Scheduler(cache, policy, None, time.monotonic)
    arrivals = prompts(queue + 2 * requests, 100)

    def fill_queue() -> None:
        while len(scheduler.table.waiting) < queue:
            request = Request(tuple(arrivals.pop()), b"", params)
            scheduler.add(Sequence(request, lambda event: None, [], [], 16, time.monotonic()))

    fill_queue()
    began = time.perf_counter()
    while scheduler.table.totals.generated_tokens < requests * params.max_tokens:
        scheduler.schedule()
        scheduler.commit(repeat(Score(1, 0.0)))
        scheduler.take_events()
        cache.take_changes()
        fill_queue()
    return (time.perf_counter() - began) / requests * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with network.bind("127.0.0.1", 0, "") as reserved:
        port = reserved.getsockname()[1]
        worker = decode.load(WorkerConfig(model, port=port), arrival_order)
        gc.freeze()
        uvloop.run(beside_worker(model, port, worker))
    for queue, pages in ((300, 10_000), (3000, 10_000), (300, 100_000)):
        took = min(microseconds_per_request(queue, pages) for _ in range(3))
        print(f"{queue} waiting, {pages} pages in the tree: {took:.0f} µs for each request")


if __name__ == "__main__":
    main()
