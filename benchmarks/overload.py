"""Measure how many requests an overloaded server serves, and how soon it rejects the rest.

    python -m benchmarks.overload [--seconds 30] [--model NAME]

Capacity is measured first, with as many clients as can run at once. Then requests arrive at random,
at ten times that rate, each on a new connection, whether or not earlier ones have been answered.
The exit status is 0 if the replies are a mix of 200 and 429, and every 429 came within 100 ms.
"""

import argparse
import asyncio
import gc
import json
import random
import statistics
import time
from collections import defaultdict
from urllib.parse import urlsplit

from tests.support.servers import Server

MAX_RUNNING_REQUESTS = 16
PROMPT_TOKENS = 48
OUTPUT_TOKENS = 16
OVERLOAD_FACTOR = 10
MAX_REJECTION_MS = 100


async def post(url: str) -> tuple[int, float]:
    """Send one request, and return its status and the seconds until the whole reply had come."""
    server = urlsplit(url)
    prompt = random.choices(range(100, 10_000), k=PROMPT_TOKENS)
    body = json.dumps({"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True})
    began = time.perf_counter()
    reader, writer = await asyncio.open_connection(server.hostname, server.port)
    headers = f"Host: a\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    status = int(reply.split(maxsplit=2)[1])
    return status, time.perf_counter() - began


async def measure_capacity(url: str, num_rounds: int = 5) -> float:
    """Return the requests per second that the server completes with a full batch."""

    async def client() -> None:
        for _ in range(num_rounds):
            await post(url)

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(MAX_RUNNING_REQUESTS)))
    return MAX_RUNNING_REQUESTS * num_rounds / (time.perf_counter() - began)


async def flood(url: str, seconds: float) -> bool:
    """Overload the server, print the latencies by status, and return whether it passed."""
    capacity = await measure_capacity(url)
    offered_rate = OVERLOAD_FACTOR * capacity
    requests = []
    began = time.perf_counter()
    arrival = random.expovariate(offered_rate)
    while arrival < seconds:
        await asyncio.sleep(began + arrival - time.perf_counter())
        requests.append(asyncio.create_task(post(url)))
        arrival += random.expovariate(offered_rate)

    latencies_by_status = defaultdict(list)  # in milliseconds
    for status, latency in await asyncio.gather(*requests):
        latencies_by_status[status].append(latency * 1e3)
    served_rate = len(latencies_by_status[200]) / (time.perf_counter() - began)
    print(
        f"capacity {capacity:.1f} requests/s;"
        f" offered {offered_rate:.0f}/s, and served {served_rate:.1f}/s"
    )
    for status, latencies in sorted(latencies_by_status.items()):
        percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
        median = percentiles[49]
        p99 = percentiles[98]
        print(
            f"{status}: {len(latencies)}, in {median:.1f} ms"
            f" (p99 {p99:.1f}, most {max(latencies):.1f})"
        )
    if latencies_by_status.keys() != {200, 429}:
        return False
    return max(latencies_by_status[429]) < MAX_REJECTION_MS


def main() -> None:
    """Start a server, and overload it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=30, help="how long the overload lasts")
    args = parser.parse_args()
    flags = ("--max-running-requests", MAX_RUNNING_REQUESTS, "--log-level=warning")
    with Server(args.model, *flags) as server:
        gc.disable()  # A pause of this process would be counted as the server's.
        passed = asyncio.run(flood(server.url, args.seconds))
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
