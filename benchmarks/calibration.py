"""Plays the same requests on a running server and in the simulator, and prints the error.

    python -m benchmarks.calibration URL --rate 0.5 0.8

The simulator gets the rates that the workers had measured before each run, from other requests.
Start the server with `--threads`, since simulated workers do not borrow each other's cores.
"""

import argparse
import asyncio
import statistics
import time
from random import Random

import aiohttp

from splitserve.bench.trace import Entry
from splitserve.cli.plan import measured_values, profile_of
from splitserve.planner import traffic
from splitserve.planner.fleet import Timing, simulate
from splitserve.planner.setup import Setup

_NUM_WARM_UP_REQUESTS = 8


async def play(http: aiohttp.ClientSession, entry: Entry) -> Timing:
    """Send a request at its time, and return its latencies."""
    await asyncio.sleep(entry.timestamp / 1e3)
    prompt = Random().choices(range(1000, 9000), k=entry.input_length)
    body = {"prompt": prompt, "max_tokens": entry.output_length, "ignore_eos": True, "stream": True}
    start = time.perf_counter()
    async with http.post("/v1/completions", json=body, raise_for_status=True) as reply:
        first_token = time.perf_counter()  # The headers wait for it.
        await reply.read()
    per_token = (time.perf_counter() - first_token) / (entry.output_length - 1)
    return Timing(start, first_token_ms=1e3 * (first_token - start), per_token_ms=1e3 * per_token)


async def setup_of(http: aiohttp.ClientSession) -> Setup:
    """Return the simulated twin of the server."""
    async with http.get("/server_info") as reply:
        info = await reply.json()
    roles = [worker["role"] for worker in info["workers"]]
    return Setup(
        profile=profile_of(measured_values(info)),
        num_prefill=roles.count("prefill"),
        num_decode=roles.count("decode"),
    )


def report(real: list[Timing], simulated: list[Timing]) -> None:
    """Print the median and the 90th percentile of each latency."""
    for name in ("first_token_ms", "per_token_ms"):
        real_deciles, deciles = (
            statistics.quantiles([getattr(timing, name) for timing in timings], n=10)
            for timings in (real, simulated)
        )
        for decile in (5, 9):
            actual = real_deciles[decile - 1]
            predicted = deciles[decile - 1]
            print(
                f"  {name} p{decile}0: real {actual:.0f}, simulated {predicted:.0f}"
                f" ({predicted / actual - 1:+.0%})"
            )


async def run(args: argparse.Namespace) -> None:
    """Warm the server up, and compare it with its twin at each rate."""
    lengths = {"input_length": args.input_length, "output_length": args.output_length}
    rng = Random(0)
    async with aiohttp.ClientSession(args.url) as http:
        warm_up = traffic.poisson(rng, rate=2, num_requests=_NUM_WARM_UP_REQUESTS, **lengths)
        await asyncio.gather(*(play(http, entry) for entry in warm_up))
        for rate in args.rate:
            entries = traffic.poisson(rng, rate=rate, num_requests=args.requests, **lengths)
            setup = await setup_of(http)
            real = await asyncio.gather(*(play(http, entry) for entry in entries))
            print(f"{rate} requests/s")
            report(real, simulate(entries, setup).timings)


def main() -> None:
    """Parse the flags, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--rate", type=float, nargs="+", default=[0.8, 1.4])
    parser.add_argument("--requests", type=int, default=40)
    parser.add_argument("--input-length", type=int, default=300)
    parser.add_argument("--output-length", type=int, default=60)
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
