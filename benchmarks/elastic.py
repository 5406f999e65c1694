"""Simulates elastic roles beside every fixed ratio of prefill to decode workers.

    python -m benchmarks.elastic [--trace TRACE.jsonl] [--workers 8 64]

Without a trace, the traffic swings between long prompts and long answers. The workers' rates are
made up, to resemble a large model on a few GPUs. A client leaves after four times its goal for the
first token. Fixed ratios are tried in eighths of the fleet, with both placements.
"""

import argparse
import gc
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

from splitserve.bench import trace
from splitserve.bench.figures import Goal
from splitserve.bench.trace import Entry
from splitserve.common.rates import Rates
from splitserve.planner import traffic
from splitserve.planner.fleet import simulate
from splitserve.planner.setup import Profile, Setup

PROFILE = Profile(
    rates=Rates(
        step=0.03, decode_token=3e-4, decode_key=1e-7, prompt_token=2.5e-4, prompt_key=5e-9
    ),
    max_total_tokens=400_000,
    max_running_requests=32,
    chunked_prefill_size=4096,
    link_tokens_per_second=50_000,
)
GOAL = Goal(first_token_ms=15_000, per_token_ms=60)
_PATIENCE_SECONDS = 4 * GOAL.first_token_ms / 1e3
_PHASE_SECONDS = 900
_EIGHTHS = range(1, 8)


class Phase(NamedTuple):
    """Traffic of one kind. Its rate is about 80% of what the best split can serve."""

    input_length: int
    output_length: int
    rate_per_worker: float


LONG_PROMPTS = Phase(input_length=8000, output_length=120, rate_per_worker=0.27)
LONG_ANSWERS = Phase(input_length=600, output_length=1600, rate_per_worker=0.3)
_SWING = LONG_PROMPTS, LONG_ANSWERS, LONG_PROMPTS
_TRACE_RATE_PER_WORKER = 0.14


def swinging(num_workers: int, phase_seconds: float = _PHASE_SECONDS) -> list[Entry]:
    """Return the requests of each phase in turn."""
    rng = Random(0)
    entries: list[Entry] = []
    for index, phase in enumerate(_SWING):
        rate = phase.rate_per_worker * num_workers
        entries += traffic.poisson(
            rng,
            rate=rate,
            num_requests=round(rate * phase_seconds),
            input_length=phase.input_length,
            output_length=phase.output_length,
            start_seconds=index * phase_seconds,
        )
    return sorted(entries, key=lambda entry: entry.timestamp)


def from_trace(entries: list[Entry], num_workers: int) -> list[Entry]:
    """Return the start of a trace, played at a rate that suits the fleet."""
    rate = _TRACE_RATE_PER_WORKER * num_workers
    entries = entries[: round(rate * _PHASE_SECONDS * len(_SWING))]
    scale = len(entries) / rate / (entries[-1].timestamp / 1e3)
    return [replace(entry, timestamp=entry.timestamp * scale) for entry in entries]


def run(entries: list[Entry], setup: Setup) -> tuple[list[int], int]:
    """Return how many requests met the goal in each third of the time, and the role changes."""
    gc.disable()
    outcome = simulate(entries, setup, _PATIENCE_SECONDS)
    seconds = outcome.timings[-1].arrival_seconds / len(_SWING)
    counts = [0] * len(_SWING)
    for timing in outcome.timings:
        counts[min(int(timing.arrival_seconds / seconds), len(counts) - 1)] += timing.meets(GOAL)
    return counts, len(outcome.role_changes)


def compare(entries: list[Entry], num_workers: int, eighths: list[int]) -> None:
    """Print each fleet's goodput by phase, and the elastic one's beside the best."""
    base = Setup(
        profile=PROFILE,
        num_prefill=num_workers // 2,
        num_decode=num_workers - num_workers // 2,
        target_itl_ms=0.95 * GOAL.per_token_ms,
        page_size=traffic.choose_page_size(entries),
        grain=traffic.choose_grain(entries, GOAL),
    )
    counts = [max(1, num_workers * eighth // 8) for eighth in eighths]
    fixed = [
        replace(base, num_prefill=count, num_decode=num_workers - count, placement=placement)
        for placement in ("static", "load")
        for count in counts
    ]
    setups = [replace(base, elastic=True), *fixed]
    with ProcessPoolExecutor(max_tasks_per_child=1) as pool:
        (elastic, num_changes), *results = pool.map(partial(run, entries), setups)
    print(f"{num_workers} workers, {len(entries)} requests, in grains of {base.grain} tokens")
    print(f"  elastic: {elastic} met the goal, with {num_changes} changes of role")
    for placement in ("static", "load"):
        rows = {
            setup.num_prefill: met
            for setup, (met, _) in zip(fixed, results, strict=True)
            if setup.placement == placement
        }
        print(f"  fixed, {placement}, by prefill workers: {rows}")
        by_phase = zip(elastic, map(max, zip(*rows.values(), strict=True)), strict=True)
        shares = ", ".join(f"{ours / max(1, best):.0%}" for ours, best in by_phase)
        overall = sum(elastic) / max(map(sum, rows.values()))
        print(f"    elastic has {shares} of each phase's best, and {overall:.2f}x the best overall")


def main() -> None:
    """Simulate each size of fleet."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="requests in Mooncake's format")
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--eighths", type=int, nargs="+", default=list(_EIGHTHS))
    args = parser.parse_args()
    print("SIMULATION")
    for num_workers in args.workers:
        if args.trace:
            entries = from_trace(trace.read(args.trace), num_workers)
        else:
            entries = swinging(num_workers)
        compare(entries, num_workers, args.eighths)


if __name__ == "__main__":
    main()
