"""Check that a loaded fleet loses no request while its workers are killed, frozen and drained.

    python -m benchmarks.chaos [--requests 2000] [--faults 30] [--namespaces]

The fleet has two prefill and two decode workers with small pools. Every reply must equal, to the
last bit of its logprobs, what the fleet gave before the faults. Afterwards no page may be held, and
memory must not grow. The exit status is 1 if any of that fails.

`--namespaces` needs root, moves pages over TCP, and adds network partitions. The model is tiny and
random, unless `--model` names another.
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
from splitserve.models.fetch import fetch_model

NUM_CLIENTS = 8
NUM_BODIES = 60
NUM_DOCUMENTS = 7
TOKEN_IDS = range(3, 280)
CANCELLED_SHARE = 0.15
MAX_GROWTH_BYTES = 16 << 20
IDLE_TIMEOUT_SECONDS = 180
POLL_SECONDS = 0.2

# "cut off" unplugs one worker from the network, and "split" isolates the workers from each other.
NETWORK_FAULTS = ["cut off", "split"]
PROCESS_FAULTS = ["kill", "freeze", "drain"]

# Over TCP, UCX aborts with this message when a worker wakes from a freeze, and finds that it is
# serving reads to a worker that has died.
UCX_ABORT = "Fatal: unexpected error: Endpoint timeout"
WORKER_FLAGS = [
    "--threads=1",
    "--poison-freed-pages",
    "--max-total-tokens=640",
    "--chunked-prefill-size=48",
    "--transfer-timeout=2",
    "--drain-timeout=0.2",
]
FEATURES: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.9},
    {"n": 3, "presence_penalty": 0.7, "repetition_penalty": 1.2},
    {"n": 2, "json_schema": {"type": "array", "items": {"type": "integer"}, "minItems": 20}},
    {"echo": True},
    {"stop": ["the", "q"]},
]


def make_body(index: int) -> dict[str, Any]:
    """Return the request with this index. Its prompt begins with one of a few shared documents."""
    rng = random.Random(index)
    document_length = rng.choice([0, 40, 130, 200])
    document = random.Random(index % NUM_DOCUMENTS).choices(TOKEN_IDS, k=document_length)
    question = rng.choices(TOKEN_IDS, k=rng.randint(1, 60))
    return {
        "prompt": document + question,
        "stream": True,
        "max_tokens": rng.randint(1, 120),
        "seed": index,
        "ignore_eos": True,
        "logprobs": 0,
        **FEATURES[index % len(FEATURES)],
    }


class Chaos:
    """The clients that load a fleet and check its answers, and the faults that it suffers."""

    def __init__(self, fleet: Fleet, http: httpx.AsyncClient, seed: int) -> None:
        self._fleet = fleet
        self._http = http
        self._rng = random.Random(seed)
        self._workers = fleet.workers
        self._expected_answers: list[object] = []
        self._victims: set[Member] = set()  # the workers whose faults are still going on
        self.request_counts: Counter[str] = Counter()
        self.fault_counts: Counter[str] = Counter()
        self.problems: list[str] = []

    @property
    def num_answered(self) -> int:
        return self.request_counts["answered"]

    async def record_expected_answers(self) -> None:
        await self.wait_until_idle()
        self._expected_answers = [
            await self._complete(make_body(index)) for index in range(NUM_BODIES)
        ]

    async def send_load(self, until: Callable[[], bool]) -> None:
        async def client() -> None:
            while not until():
                await self._check_one_request()

        await asyncio.gather(*(client() for _ in range(NUM_CLIENTS)))

    async def inject_faults(self, num_faults: int) -> None:
        """Inject faults that may overlap. Every kind comes to each role in turn."""
        faults = NETWORK_FAULTS + PROCESS_FAULTS if self._fleet.namespaces else PROCESS_FAULTS
        turns = zip(itertools.cycle(faults), itertools.cycle(["decode", "prefill"]))
        async with asyncio.TaskGroup() as tasks:
            for fault, role in itertools.islice(turns, num_faults):
                await asyncio.sleep(self._rng.uniform(0.5, 3))
                while not (candidates := await self._possible_victims(role, fault)):
                    await asyncio.sleep(POLL_SECONDS)
                tasks.create_task(self._inject(fault, self._rng.choice(candidates)))

    async def wait_until_idle(self) -> None:
        """Wait until every worker is up, and has no page held or in quarantine."""
        deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
        while True:
            statuses = await self._worker_statuses()
            page_counts = [status["pages"] for status in statuses]
            busy = any(pages["held"] or pages["quarantined"] for pages in page_counts)
            if len(statuses) == len(self._workers) and not busy:
                return
            if time.monotonic() > deadline:
                raise SystemExit(f"the fleet did not come to rest: {statuses}")
            await asyncio.sleep(POLL_SECONDS)

    def _restart_aborted(self, worker: Member) -> None:
        """Restart a worker that UCX aborted, as Kubernetes would. Any other death ends the run."""
        exit_code = worker.process.returncode
        log_tail = worker.log.read_text()[-2000:]
        # The abort comes from native code in another process, so its log is the only evidence.
        if exit_code != -signal.SIGABRT or not log_tail.rstrip().endswith(UCX_ABORT):
            raise SystemExit(f"{worker.name} exited with {exit_code}:\n{log_tail}")
        print(f"UCX aborted {worker.name}, which is restarted")
        worker.start()

    async def _worker_statuses(self) -> list[Any]:
        """Return the gateway's list of workers, after handling deaths that no fault explains."""
        for worker in set(self._workers) - self._victims:
            if worker.process.poll() is not None:
                self._restart_aborted(worker)
        try:
            response = await self._http.get("/server_info")
        except httpx.ConnectError:
            return []
        return list(response.json()["workers"])

    async def _possible_victims(self, role: str, fault: str) -> list[Member]:
        live_addresses = {status["address"] for status in await self._worker_statuses()}
        if fault in NETWORK_FAULTS and self._victims:
            return []  # One change to the bridge at a time.
        return [
            worker
            for worker in self._workers
            if worker.role == role
            and worker.address in live_addresses
            and worker not in self._victims
        ]

    async def _inject(self, fault: str, victim: Member) -> None:
        self._victims.add(victim)
        self.fault_counts[fault] += 1
        if fault == "kill":
            await self._stop_and_restart(victim, signal.SIGKILL, expected_code=-signal.SIGKILL)
        elif fault == "drain":
            await self._stop_and_restart(victim, signal.SIGTERM, expected_code=0)
        elif fault == "freeze":
            victim.process.send_signal(signal.SIGSTOP)
            await self._let_fault_last()
            victim.process.send_signal(signal.SIGCONT)
        elif fault == "cut off":
            self._fleet.plug(victim, connected=False)
            await self._let_fault_last()
            self._fleet.plug(victim, connected=True)
        else:
            self._fleet.isolate_workers(isolated=True)
            await self._let_fault_last()
            self._fleet.isolate_workers(isolated=False)
        self._victims.remove(victim)

    async def _stop_and_restart(
        self, victim: Member, signal_number: int, expected_code: int
    ) -> None:
        exit_code = await asyncio.to_thread(victim.stop, signal_number)
        if exit_code == expected_code:
            victim.start()  # Otherwise it died of something else, which `_worker_statuses` judges.

    async def _let_fault_last(self) -> None:
        await asyncio.sleep(self._rng.uniform(1, 6))

    async def _check_one_request(self) -> None:
        """Send a random request and check its answer, or sometimes cancel it early."""
        rng = self._rng
        index = rng.randrange(NUM_BODIES)
        body = make_body(index) | {"cache_salt": str(rng.randrange(3))}
        timeout = rng.uniform(0, 0.3) if rng.random() < CANCELLED_SHARE else None
        try:
            async with asyncio.timeout(timeout):
                answer = await self._complete(body)
        except TimeoutError:
            self.request_counts["cancelled"] += 1
        except (httpx.HTTPError, KeyError) as error:
            self.problems.append(f"a request was lost: {error!r}")
        else:
            self.request_counts["answered"] += 1
            if answer != self._expected_answers[index]:
                self.problems.append(f"an answer changed: {body}")

    async def _complete(self, body: dict[str, Any]) -> object:
        """Stream a completion, and return each choice's text, logprobs and finish reason."""
        choices: dict[int, dict[str, Any]] = {}
        async with self._http.stream("POST", "/v1/completions", json=body) as reply:
            async for line in reply.raise_for_status().aiter_lines():
                if not line.startswith("data: {"):
                    continue
                event = json.loads(line.removeprefix("data: "))
                if "error" in event:
                    raise KeyError(event["error"]["message"])
                (delta,) = event["choices"]
                logprobs = delta["logprobs"]
                choice = choices.setdefault(delta["index"], {"text": "", "scores": []})
                choice["text"] += delta["text"]
                choice["scores"] += zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
                choice["finish"] = delta["finish_reason"]
        return choices


def resident_bytes(fleet: Fleet) -> dict[str, int]:
    """Return each member's resident memory, by its name."""
    return {
        member.name: psutil.Process(member.process.pid).memory_info().rss
        for member in fleet.members
    }


def problems_in_logs(fleet: Fleet) -> list[str]:
    """Return a line for each member that logged an exception or a leak."""
    problems = []
    for member in fleet.members:
        log = member.log.read_text()
        problems += [
            f"{member.name} logged {word}" for word in ("Traceback", "leaked") if word in log
        ]
    return problems


async def run(fleet: Fleet, gateway: Member, args: argparse.Namespace) -> list[str]:
    """Load the fleet before, during and after the faults, and return the problems."""
    base_url = f"http://{gateway.address}"
    async with httpx.AsyncClient(base_url=base_url, timeout=150, trust_env=False) as http:
        chaos = Chaos(fleet, http, args.seed)

        async def memory_after_calm_round() -> dict[str, int]:
            goal = chaos.num_answered + args.requests // 4
            await chaos.send_load(until=lambda: chaos.num_answered >= goal or bool(chaos.problems))
            await chaos.wait_until_idle()
            return resident_bytes(fleet)

        await chaos.record_expected_answers()
        initial_memory = await memory_after_calm_round()

        counts_before = chaos.request_counts.copy()
        goal = chaos.num_answered + args.requests
        injecting = asyncio.create_task(chaos.inject_faults(args.faults))
        await chaos.send_load(
            until=lambda: injecting.done() and chaos.num_answered + len(chaos.problems) >= goal
        )
        await injecting
        print(f"under {dict(chaos.fault_counts)}: {dict(chaos.request_counts - counts_before)}")
        await chaos.wait_until_idle()

        # A restarted worker's memory says nothing of the one before, so workers get two rounds.
        before = await memory_after_calm_round()
        before[gateway.name] = initial_memory[gateway.name]
        after = await memory_after_calm_round()
        growth = {name: after[name] - before[name] for name in after}
        growth_mib = {name: round(num_bytes / 2**20, 1) for name, num_bytes in growth.items()}
        print("memory grew by, in MiB:", growth_mib)

        metrics = (await http.get("/metrics")).text.splitlines()
        shown = ("splitserve_failovers_total", "splitserve_worker_preemptions_total")
        print("\n".join(line for line in metrics if line.startswith(shown)))
    grown = [f"{name} grew" for name, num_bytes in growth.items() if num_bytes > MAX_GROWTH_BYTES]
    return [*chaos.problems, *grown, *problems_in_logs(fleet)]


def start_members(fleet: Fleet, model: Path) -> Member:
    """Start the four workers and the gateway, and return the gateway."""
    workers = [fleet.add(role) for role in ("prefill", "prefill", "decode", "decode")]
    for worker in workers:
        worker.start(f"--model={model}", *WORKER_FLAGS)
    gateway = fleet.add("gateway")
    worker_flags = [f"--{worker.role}-workers={worker.address}" for worker in workers]
    gateway.start(f"--model={model}", "--grpc-port=0", "--worker-timeout=2", *worker_flags)
    return gateway


def main() -> None:
    """Run the check, and print up to twenty of its problems."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--requests", type=int, default=2000, help="the fewest requests to send during the faults"
    )
    parser.add_argument("--faults", type=int, default=30, help="the number of faults")
    parser.add_argument("--namespaces", action="store_true", help="add network partitions")
    parser.add_argument("--model", help="a model to serve in place of the tiny random one")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the requests and faults")
    parser.add_argument("--logs", type=Path, help="a folder to keep the processes' logs in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.model:
            model = fetch_model(args.model, weights=True)
        else:
            from tests.support.checkpoints import save_tiny

            model = save_tiny("llama", Path(scratch, "model"))
        log_folder = args.logs or Path(scratch)
        log_folder.mkdir(parents=True, exist_ok=True)
        with Fleet(log_folder, namespaces=args.namespaces) as fleet:
            gateway = start_members(fleet, model)
            problems = asyncio.run(run(fleet, gateway, args))
    if problems:
        print("\n".join(problems[:20]))
        raise SystemExit(1)
    print("no request lost, no token changed, no page leaked")


if __name__ == "__main__":
    main()
