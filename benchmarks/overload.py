"""Ten times the traffic that a server can take: who is served, and how soon the rest hear.

    python -m benchmarks.overload [--seconds 30] [--model NAME]

Capacity is measured first, with as many clients as can run at once. Then requests arrive at random,
at ten times that rate, each on a new connection, whether or not earlier ones have been answered.
"""

import argparse
import asyncio
import gc
import json
import random
import statistics
import time
from collections import defaultdict

from tests.support.servers import Server

RUNNING, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 48, 16


async def post(url: str) -> tuple[int, float]:
    """The status, and the seconds until the whole reply had come."""
    prompt = random.choices(range(100, 10_000), k=PROMPT_TOKENS)
    body = json.dumps({"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True})
    began = time.perf_counter()
    reader, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
    head = f"Host: a\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    return int(reply.split(maxsplit=2)[1]), time.perf_counter() - began


async def capacity(url: str, rounds: int = 5) -> float:
    async def client() -> None:
        for _ in range(rounds):
            await post(url)

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(RUNNING)))
    return RUNNING * rounds / (time.perf_counter() - began)


async def flood(url: str, seconds: float) -> bool:
    rate, requests, now = await capacity(url), [], 0.0
    began = time.perf_counter()
    while (now := now + random.expovariate(10 * rate)) < seconds:
        await asyncio.sleep(began + now - time.perf_counter())
        requests.append(asyncio.create_task(post(url)))
    by_status = defaultdict(list)
    for status, took in await asyncio.gather(*requests):
        by_status[status].append(took * 1e3)
    served = len(by_status[200]) / (time.perf_counter() - began)
    print(f"capacity {rate:.1f} requests/s; offered {10 * rate:.0f}/s, and served {served:.1f}/s")
    for status, times in sorted(by_status.items()):
        median, p99 = (statistics.quantiles(times, n=100, method="inclusive")[i] for i in (49, 98))
        print(f"{status}: {len(times)}, in {median:.1f} ms (p99 {p99:.1f}, most {max(times):.1f})")
    return by_status.keys() == {200, 429} and max(by_status[429]) < 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=30)
    args = parser.parse_args()
    with Server(args.model, "--max-running-requests", RUNNING, "--log-level=warning") as server:
        gc.disable()  # A pause of this process is not the server's.
        passed = asyncio.run(flood(server.url, args.seconds))
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
