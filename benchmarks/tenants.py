"""Times one tenant's first tokens, alone and beside a tenant that offers ten times its share.

    python -m benchmarks.tenants URL LIGHT_KEY HEAVY_KEY

The server needs `--tenants light=LIGHT_KEY heavy=HEAVY_KEY`. Its capacity is measured first, and a
tenant's share is half of that. The light tenant offers under half its share. No prompt is cached.
"""

import argparse
import asyncio
import random
import statistics
import time
from collections import Counter

import aiohttp

_OVERLOAD = 10
_NUM_CAPACITY_REQUESTS = 16
_WARM_UP_SECONDS = 5


class Tenant:
    """Sends requests with one key."""

    def __init__(self, http: aiohttp.ClientSession, args: argparse.Namespace, key: str) -> None:
        self._http = http
        self._args = args
        self._headers = {"authorization": f"Bearer {key}"}
        self.statuses: Counter[int] = Counter()

    async def ask(self, max_tokens: int) -> float:
        """Send a request, read its reply, and return the seconds to its first token."""
        prompt = random.choices(range(1000, 9000), k=self._args.input_length)
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        start = time.perf_counter()
        async with self._http.post("/v1/completions", json=body, headers=self._headers) as reply:
            seconds = time.perf_counter() - start  # The headers wait for the first token.
            self.statuses[reply.status] += 1
            await reply.read()
        return seconds

    async def median_first_token(self, rate: float) -> float:
        """Return the median over requests that are sent one at a time, at random moments."""
        times = []
        for _ in range(self._args.requests):
            await asyncio.sleep(random.uniform(0.5, 1.5) / rate)
            times.append(await self.ask(max_tokens=2))
        assert set(self.statuses) == {200}, self.statuses
        return statistics.median(times)

    async def flood(self, rate: float) -> None:
        """Send so many requests a second, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(self.ask(self._args.output_length))
                await asyncio.sleep(random.expovariate(rate))


async def run(args: argparse.Namespace) -> None:
    """Measure the capacity, and then the light tenant by itself and under the flood."""
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(args.url, connector=connector) as http:
        light = Tenant(http, args, args.light_key)
        heavy = Tenant(http, args, args.heavy_key)
        start = time.perf_counter()
        await asyncio.gather(
            *(heavy.ask(args.output_length) for _ in range(_NUM_CAPACITY_REQUESTS))
        )
        capacity = _NUM_CAPACITY_REQUESTS / (time.perf_counter() - start)
        alone = await light.median_first_token(capacity / 4)
        flooding = asyncio.create_task(heavy.flood(_OVERLOAD * capacity / 2))
        await asyncio.sleep(_WARM_UP_SECONDS)
        beside = await light.median_first_token(capacity / 4)
        flooding.cancel()
        await asyncio.wait([flooding])
    print(
        f"capacity {capacity:.2f} requests/s; the heavy tenant's statuses: {dict(heavy.statuses)}"
    )
    print(f"first token: {1e3 * alone:.0f} ms alone, {1e3 * beside:.0f} ms in the flood", end="")
    print(f" ({beside / alone:.2f} times)")


def main() -> None:
    """Parse the flags, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("url", "light_key", "heavy_key"):
        parser.add_argument(name)
    parser.add_argument("--input-length", type=int, default=400)
    parser.add_argument("--output-length", type=int, default=32)
    parser.add_argument("--requests", type=int, default=9, help="of the light tenant, each time")
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
