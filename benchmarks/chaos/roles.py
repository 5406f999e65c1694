"""Keeps changing the workers' roles during a chaos run."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import httpx

from benchmarks.chaos.clients import new_http_client
from benchmarks.fleet import Fleet

_PAUSE_SECONDS = 0.2, 1.5


async def flip_forever(fleet: Fleet, seed: int, counts: Counter[str]) -> None:
    """Give random workers the other role, through random gateways, and count the changes."""
    rng = random.Random(seed)
    async with new_http_client() as http:
        while True:
            await asyncio.sleep(rng.uniform(*_PAUSE_SECONDS))
            gateway = rng.choice([gateway for gateway in fleet.gateways if gateway.is_up])
            # The gateway or the worker may be a fault's victim, or the only decode worker.
            with suppress(httpx.HTTPError):
                info = await http.get(f"http://{gateway.address}/server_info")
                if workers := info.raise_for_status().json()["workers"]:
                    worker = rng.choice(workers)
                    role = "decode" if worker["role"] == "prefill" else "prefill"
                    body = {"worker": worker["address"], "role": role}
                    reply = await http.post(f"http://{gateway.address}/set_role", json=body)
                    reply.raise_for_status()
                    counts["change of role"] += 1
