"""The clients that load the fleet of a chaos run, and check every answer."""

import asyncio
import itertools
import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import httpx

from benchmarks.chaos.workload import CHANGING_ADAPTER, NUM_BODIES, make_body
from benchmarks.fleet import Member

_NUM_CLIENTS = 16
_CANCELLED_SHARE = 0.1
_REQUEST_SECONDS = 150
# Salts come and go, so that prompts go on being computed, moved, stored and evicted.
_NUM_LIVE_SALTS = 3
_REQUESTS_PER_NEW_SALT = 100
_REPLACE_SECONDS = 5


class ReplyError(Exception):
    """A gateway refused a request, or ended its stream with an error."""


class Clients:
    """Sends requests through all the gateways, while one adapter moves through `versions`."""

    def __init__(self, gateways: Sequence[Member], versions: Sequence[Path], seed: int) -> None:
        self._gateways = gateways
        self._versions = versions
        self._rng = random.Random(seed)
        # By the body's index. One that uses the changing adapter has an answer for each version.
        self._expected_answers: defaultdict[int, list[object]] = defaultdict(list)
        # The first gateway's version, which is None while a replacement may be on its way there.
        self._version: int | None = None
        self.counts: Counter[str] = Counter()
        self.problems: list[str] = []

    @property
    def num_ended(self) -> int:
        """The number of requests that were answered or lost."""
        return self.counts["answered"] + self.counts["lost"]

    async def record_expected_answers(self) -> None:
        """Send each request alone, with a salt of its own so that nothing is cached."""
        gateway = self._gateways[0]
        async with new_http_client() as http:
            for version in range(len(self._versions)):
                await self._replace_adapter(http, gateway, version)
                for index in range(NUM_BODIES):
                    body = make_body(index) | {"cache_salt": f"alone {index}"}
                    if version == 0 or body.get("model") == CHANGING_ADAPTER:
                        self._expected_answers[index].append(await _complete(http, gateway, body))

    async def send_load(self, until: Callable[[], bool]) -> None:
        """Keep sending requests and replacing the adapter, until the condition holds."""

        async def client() -> None:
            async with new_http_client() as http:
                while not until():
                    await self._check_one_request(http)

        replacing = asyncio.create_task(self._replace_adapter_forever())
        try:
            await asyncio.gather(*(client() for _ in range(_NUM_CLIENTS)))
        finally:
            if not replacing.cancel():
                replacing.result()

    async def _replace_adapter_forever(self) -> None:
        async with new_http_client() as http:
            for version in itertools.cycle(range(len(self._versions))):
                gateway = self._pick_gateway()
                num_stops = gateway.num_stops
                try:
                    await self._replace_adapter(http, gateway, version)
                except (httpx.HTTPError, ReplyError) as error:
                    # The worker that is asked first may be a fault's victim.
                    if gateway.num_stops == num_stops and not str(error).startswith("503"):
                        self._report(f"an adapter was not loaded: {error!r}")
                await asyncio.sleep(_REPLACE_SECONDS)

    async def _replace_adapter(
        self, http: httpx.AsyncClient, gateway: Member, version: int
    ) -> None:
        self._version = None
        body = {"lora_name": CHANGING_ADAPTER, "lora_path": str(self._versions[version])}
        await _post(http, gateway, "/load_lora_adapter", body)
        self.counts["adapters loaded"] += 1
        if gateway is self._gateways[0]:
            self._version = version

    def _report(self, problem: str) -> None:
        """Record a problem. The first is also printed at once, since the run may be long."""
        if not self.problems:
            print(time.strftime("%X"), problem, flush=True)
        self.problems.append(problem)

    def _pick_gateway(self) -> Member:
        return self._rng.choice([gateway for gateway in self._gateways if gateway.is_up])

    async def _check_one_request(self, http: httpx.AsyncClient) -> None:
        """Send a random request and check its answer, or sometimes cancel it early."""
        rng = self._rng
        index = rng.randrange(NUM_BODIES)
        salt = self.num_ended // _REQUESTS_PER_NEW_SALT + rng.randrange(_NUM_LIVE_SALTS)
        body = make_body(index) | {"cache_salt": str(salt)}
        timeout = rng.uniform(0, 0.2) if rng.random() < _CANCELLED_SHARE else None
        gateway = self._pick_gateway()
        num_stops = gateway.num_stops
        version = self._version if gateway is self._gateways[0] else None
        try:
            async with asyncio.timeout(timeout):
                answer = await _complete(http, gateway, body)
        except TimeoutError:
            self.counts["cancelled"] += 1
            return
        except (httpx.HTTPError, ReplyError) as error:
            if isinstance(error, httpx.TransportError) and gateway.num_stops > num_stops:
                self.counts["ended with their gateway"] += 1
            else:
                self.counts["lost"] += 1
                self._report(f"request {index} was lost on {gateway.name}: {error!r}")
            return
        self.counts["answered"] += 1
        allowed = self._expected_answers[index]
        if len(allowed) > 1 and version is not None and version == self._version:
            allowed = [allowed[version]]
        if answer not in allowed:
            self._report(f"the answer to request {index} changed, with the salt {salt}")


def new_http_client() -> httpx.AsyncClient:
    # Loading the certificates takes long, and no gateway here has TLS.
    # An idle connection is dropped well before a gateway would drop it.
    limits = httpx.Limits(keepalive_expiry=1)
    return httpx.AsyncClient(timeout=_REQUEST_SECONDS, limits=limits, trust_env=False, verify=False)


async def _post(http: httpx.AsyncClient, gateway: Member, path: str, body: object) -> str:
    reply = await http.post(f"http://{gateway.address}{path}", json=body)
    if reply.is_error:
        raise ReplyError(f"{reply.status_code} {reply.text}")
    return reply.text


async def _complete(http: httpx.AsyncClient, gateway: Member, body: dict[str, Any]) -> object:
    """Stream a completion, and return each choice's text, logprobs and finish reason."""
    choices: dict[int, dict[str, Any]] = {}
    events = await _post(http, gateway, "/v1/completions", body)
    for line in events.split("\n"):
        if not line.startswith("data: {"):
            continue
        event = json.loads(line.removeprefix("data: "))
        if "error" in event:
            raise ReplyError(event["error"]["message"])
        (delta,) = event["choices"]
        logprobs = delta["logprobs"]
        choice = choices.setdefault(delta["index"], {"text": "", "scores": []})
        choice["text"] += delta["text"]
        choice["scores"] += zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
        choice["finish"] = delta["finish_reason"]
    return choices
