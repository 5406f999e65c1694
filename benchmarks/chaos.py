"""Two prefill and two decode workers with small pools, under load, while they are hurt at random.

    python -m benchmarks.chaos [--requests 2000] [--faults 30] [--namespaces]

Every reply must equal, to the last bit of its logprobs, what the calm fleet gave. Afterwards no
page may be held, and memory must be flat. `--namespaces` needs root, moves pages over TCP, and adds
partitions. The model is tiny and random, unless `--model` names another.
"""

import argparse
import asyncio
import itertools
import json
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.fleet import Fleet, Member
from splitserve.pretrained import checkpoint

CLIENTS, KINDS = 8, 60
MAX_GROWTH_BYTES = 16 << 20
# How UCX ends a lender over TCP that finds, after a freeze, the reads of a worker that has died.
UCX_ABORT = "Fatal: unexpected error: Endpoint timeout"
WORKER_FLAGS = (
    "--max-total-tokens=640 --chunked-prefill-size=48 --transfer-timeout=2 --drain-timeout=0.2"
)
FEATURES: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.9},
    {"n": 3, "presence_penalty": 0.7, "repetition_penalty": 1.2},
    {"n": 2, "json_schema": {"type": "array", "items": {"type": "integer"}, "minItems": 20}},
    {"echo": True},
    {"stop": ["the", "q"]},
]


def make_body(kind: int) -> dict[str, Any]:
    """Prompts share one of a few documents."""
    rng = random.Random(kind)
    document = random.Random(kind % 7).choices(range(3, 280), k=rng.choice([0, 40, 130, 200]))
    prompt = document + rng.choices(range(3, 280), k=rng.randint(1, 60))
    how = {"max_tokens": rng.randint(1, 120), "seed": kind, "ignore_eos": True, "logprobs": 0}
    return {"prompt": prompt, "stream": True, **how, **FEATURES[kind % len(FEATURES)]}


class Chaos:
    def __init__(self, fleet: Fleet, http: httpx.AsyncClient, seed: int) -> None:
        self._fleet, self._http, self._rng = fleet, http, random.Random(seed)
        self._workers = [each for each in fleet.members if each.role != "gateway"]
        self._expected: list[object] = []
        self._hurt: set[Member] = set()
        self.counts: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.problems: list[str] = []

    async def learn_answers(self) -> None:
        await self.until_calm()
        self._expected = [await self._ask(make_body(kind)) for kind in range(KINDS)]

    async def load(self, until: Callable[[], bool]) -> None:
        async def client() -> None:
            while not until():
                await self._check_one()

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def hurt(self, count: int) -> None:
        """Faults overlap, and every kind comes to each role in turn."""
        kinds = ["cut off", "split"] * bool(self._workers[0].cable) + ["kill", "freeze", "drain"]
        turns = zip(itertools.cycle(kinds), ["decode", "prefill"] * count, strict=False)
        async with asyncio.TaskGroup() as tasks:
            for kind, role in itertools.islice(turns, count):
                await asyncio.sleep(self._rng.uniform(0.5, 3))
                while not (able := await self._unhurt(role, kind)):
                    await asyncio.sleep(0.2)
                tasks.create_task(self._strike(kind, self._rng.choice(able)))

    async def until_calm(self) -> list[Any]:
        """All are up, and hold nothing."""
        deadline = time.monotonic() + 180
        while True:
            workers = await self._report()
            busy = [w for w in workers if w["pages"]["held"] or w["pages"]["quarantined"]]
            if len(workers) == len(self._workers) and not busy:
                return workers
            if time.monotonic() > deadline:
                raise SystemExit(f"the fleet did not come to rest: {workers}")
            await asyncio.sleep(0.2)

    def _restart_aborted(self, worker: Member) -> None:
        """As Kubernetes would. Any other death that no fault explains ends the run."""
        code, last_words = worker.process.returncode, worker.log.read_text()[-2000:]
        if code != -signal.SIGABRT or not last_words.rstrip().endswith(UCX_ABORT):
            raise SystemExit(f"{worker.log.stem} exited with {code}:\n{last_words}")
        print(f"UCX aborted {worker.log.stem}, which is restarted")
        worker.start()

    async def _report(self) -> list[Any]:
        for worker in set(self._workers) - self._hurt:
            if worker.process.poll() is not None:
                self._restart_aborted(worker)
        try:
            return list((await self._http.get("/server_info")).json()["workers"])
        except httpx.ConnectError:
            return []

    async def _unhurt(self, role: str, kind: str) -> list[Member]:
        up = {worker["address"] for worker in await self._report()}
        if kind in ("cut off", "split") and self._hurt:
            return []  # One change to the bridge at a time.
        return [
            w for w in self._workers if w.role == role and w.address in up and w not in self._hurt
        ]

    async def _strike(self, kind: str, victim: Member) -> None:
        self._hurt.add(victim)
        self.faults[kind] += 1
        lasting = asyncio.sleep(self._rng.uniform(1, 6) if kind not in ("kill", "drain") else 0)
        if kind in ("kill", "drain"):
            code = await asyncio.to_thread(
                victim.stop, signal.SIGKILL if kind == "kill" else signal.SIGTERM
            )
            await lasting
            if code == (-signal.SIGKILL if kind == "kill" else 0):
                victim.start()  # Otherwise it died of something else, which `_report` judges.
        elif kind == "freeze":
            victim.process.send_signal(signal.SIGSTOP)
            await lasting
            victim.process.send_signal(signal.SIGCONT)
        elif kind == "cut off":
            self._fleet.plug(victim, connected=False)
            await lasting
            self._fleet.plug(victim, connected=True)
        else:
            self._fleet.isolate_workers(isolated=True)
            await lasting
            self._fleet.isolate_workers(isolated=False)
        self._hurt.remove(victim)

    async def _check_one(self) -> None:
        kind, rng = self._rng.randrange(KINDS), self._rng
        body = make_body(kind) | {"cache_salt": str(rng.randrange(3))}
        try:
            async with asyncio.timeout(rng.uniform(0, 0.3) if rng.random() < 0.15 else None):
                same = await self._ask(body) == self._expected[kind]
        except TimeoutError:
            self.counts["cancelled"] += 1
        except (httpx.HTTPError, KeyError) as error:
            self.problems.append(f"a request was lost: {error!r}")
        else:
            self.counts["answered"] += 1
            self.problems += [f"an answer changed: {body}"] * (not same)

    async def _ask(self, body: dict[str, Any]) -> object:
        choices: dict[int, dict[str, Any]] = {}
        async with self._http.stream("POST", "/v1/completions", json=body) as reply:
            async for line in reply.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    if "error" in (event := json.loads(line[6:])):
                        raise KeyError(event["error"]["message"])
                    (part,) = event["choices"]
                    own = choices.setdefault(part["index"], {"text": "", "scores": []})
                    own["text"] += part["text"]
                    own["scores"] += zip(
                        part["logprobs"]["tokens"], part["logprobs"]["token_logprobs"], strict=True
                    )
                    own["finish"] = part["finish_reason"]
        return choices


def memory(fleet: Fleet) -> dict[str, int]:
    return {
        each.log.stem: psutil.Process(each.process.pid).memory_info().rss for each in fleet.members
    }


async def run(fleet: Fleet, gateway: Member, args: argparse.Namespace) -> list[str]:
    async with httpx.AsyncClient(
        base_url=f"http://{gateway.address}", timeout=150, trust_env=False
    ) as http:
        chaos = Chaos(fleet, http, args.seed)

        async def calm_round() -> dict[str, int]:
            goal = chaos.counts["answered"] + args.requests // 4
            await chaos.load(lambda: chaos.counts["answered"] >= goal or bool(chaos.problems))
            await chaos.until_calm()
            return memory(fleet)

        await chaos.learn_answers()
        first = await calm_round()
        began, goal = chaos.counts.copy(), chaos.counts["answered"] + args.requests
        hurting = asyncio.create_task(chaos.hurt(args.faults))
        await chaos.load(
            lambda: hurting.done() and chaos.counts["answered"] + len(chaos.problems) >= goal
        )
        await hurting
        print(f"under {dict(chaos.faults)}: {dict(chaos.counts - began)}")
        await chaos.until_calm()
        # A restarted worker's memory says nothing of the one before, so workers get two rounds.
        before = await calm_round() | {gateway.log.stem: first[gateway.log.stem]}
        after = await calm_round()
        growth = {name: after[name] - before[name] for name in after}
        print(
            "memory grew by, in MiB:",
            {name: round(size / 2**20, 1) for name, size in growth.items()},
        )
        metrics = (await http.get("/metrics")).text.splitlines()
        shown = "splitserve_failovers_total", "splitserve_worker_preemptions_total"
        print(*(line for line in metrics if line.startswith(shown)), sep="\n")
    grown = [f"{name} grew" for name, size in growth.items() if size > MAX_GROWTH_BYTES]
    logs = {each.log.stem: each.log.read_text() for each in fleet.members}
    faulty = [
        f"{name} logged {w}" for name in logs for w in ("Traceback", "leaked") if w in logs[name]
    ]
    return [*chaos.problems, *grown, *faulty]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000, help="at least, during the faults")
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--namespaces", action="store_true")
    parser.add_argument("--model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, help="a folder to keep the processes' logs in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.model:
            model = checkpoint.fetch(args.model, weights=True)
        else:
            from tests.support.checkpoints import save_tiny

            model = save_tiny("llama", Path(scratch, "model"))
        logs = args.logs or Path(scratch)
        logs.mkdir(parents=True, exist_ok=True)
        with Fleet(logs, namespaces=args.namespaces) as fleet:
            workers = [fleet.add(role) for role in ("prefill", "prefill", "decode", "decode")]
            for worker in workers:
                worker.start(
                    f"--model={model}", "--threads=1", "--poison-freed-pages", *WORKER_FLAGS.split()
                )
            gateway = fleet.add("gateway")
            listed = (f"--{w.role}-workers={w.address}" for w in workers)
            gateway.start(f"--model={model}", "--grpc-port=0", "--worker-timeout=2", *listed)
            problems = asyncio.run(run(fleet, gateway, args))
    print(*problems[:20] or ["no request lost, no token changed, no page leaked"], sep="\n")
    raise SystemExit(bool(problems))


if __name__ == "__main__":
    main()
