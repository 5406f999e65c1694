"""Starts the fleet of a chaos run, takes it through its rounds, and reports."""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks import chaos
from benchmarks.chaos.clients import Clients
from benchmarks.chaos.faults import Faults
from benchmarks.chaos.monitor import FleetError, Monitor
from benchmarks.chaos.roles import flip_forever
from benchmarks.chaos.workload import FIXED_ADAPTER, LORA_RANK, save_adapter
from benchmarks.fleet import Fleet
from splitserve.models.fetch import fetch_model

MAX_GROWTH_BYTES = 16 << 20
MAX_CALM_REQUESTS = 1000
NUM_ADAPTER_VERSIONS = 4  # With this many, a version is out of use for long enough to be freed.
REPORT_SECONDS = 60
# A run of this many requests fails unless the workers' totals show that it used every mechanism.
MIN_REQUESTS_TO_USE_ALL = 1000
MECHANISMS = ["peer_tokens", "host_tokens", "storage_tokens", "accepted_tokens"]
WORKER_FLAGS = [
    "--threads=1",
    "--poison-freed-pages",
    "--max-total-tokens=896",
    "--chunked-prefill-size=96",
    "--transfer-timeout=2",
    "--drain-timeout=0.2",
    "--enable-hierarchical-cache",
    "--hicache-storage-size=0.002",
    f"--max-lora-rank={LORA_RANK}",
    "--max-loras-per-batch=2",
]
QUANTIZATION_FLAGS = ["--quantization=int8", "--kv-cache-dtype=fp8_e4m3"]
# Drafts do not pay on a tiny model, so they must be forced.
DRAFT_FLAGS = ["--disable-adaptive-speculation", "--speculative-num-steps=3"]


def start_members(
    fleet: Fleet, model: Path, draft_model: Path, scratch: Path, more_flags: list[str]
) -> None:
    """Start the four workers and the two gateways."""
    adapter = save_adapter(model, scratch / FIXED_ADAPTER, seed=NUM_ADAPTER_VERSIONS)
    flags = [f"--model={model}", *WORKER_FLAGS, *more_flags]
    flags += [f"--hicache-storage={scratch / 'pages'}", f"--lora-paths={FIXED_ADAPTER}={adapter}"]
    for _ in range(2):
        fleet.add("prefill").start(*flags)
    fleet.add("decode").start(*flags, *DRAFT_FLAGS, "--speculative-algorithm=NGRAM")
    drafter = "--speculative-algorithm=STANDALONE", f"--speculative-draft-model-path={draft_model}"
    fleet.add("decode").start(*flags, *DRAFT_FLAGS, *drafter)
    addresses = [f"--{worker.role}-workers={worker.address}" for worker in fleet.workers]
    gateway_flags = [f"--model={model}", "--grpc-port=0", "--worker-timeout=2", *addresses]
    for placement in ("static", "load"):
        fleet.add("gateway").start(*gateway_flags, f"--placement={placement}")


async def run_rounds(
    fleet: Fleet, monitor: Monitor, clients: Clients, args: argparse.Namespace
) -> list[str]:
    """Load the fleet before, during and after the faults. Return what grew or went unused."""

    async def memory_after_calm_round() -> dict[str, int]:
        goal = clients.num_ended + min(args.requests // 10, MAX_CALM_REQUESTS)
        await clients.send_load(until=lambda: clients.num_ended >= goal)
        await monitor.wait_until_idle()
        return monitor.resident_bytes()

    await monitor.wait_until_idle()
    await clients.record_expected_answers()
    initial_memory = await memory_after_calm_round()

    counts_before = clients.counts.copy()
    num_ended_before = clients.num_ended

    def progress() -> float:
        return float((clients.num_ended - num_ended_before) / args.requests)

    faults = Faults(fleet, args.seed)
    async with asyncio.TaskGroup() as tasks:
        injecting = tasks.create_task(faults.inject(args.faults, progress))
        flipping = tasks.create_task(flip_forever(fleet, args.seed, faults.counts))
        await clients.send_load(
            until=lambda: injecting.done() and progress() >= 1 and "change of role" in faults.counts
        )
        flipping.cancel()
    print(f"under {dict(faults.counts)}: {dict(clients.counts - counts_before)}")
    await monitor.wait_until_idle()

    # A restarted process's memory says nothing of the one before, so those get two rounds.
    before = await memory_after_calm_round()
    lasting = fleet.gateways[0].name
    before[lasting] = initial_memory[lasting]
    after = await memory_after_calm_round()
    growth = {name: after[name] - before[name] for name in after}
    print("memory grew by, in MiB:", {name: round(growth[name] / 2**20, 1) for name in growth})
    print("the workers' totals:", dict(monitor.totals))

    problems = [f"{name} grew" for name in growth if growth[name] > MAX_GROWTH_BYTES]
    if args.requests >= MIN_REQUESTS_TO_USE_ALL:
        problems += [f"there were no {name}" for name in MECHANISMS if not monitor.totals[name]]
    return problems


async def report_forever(clients: Clients) -> None:
    started = time.monotonic()
    while True:
        await asyncio.sleep(REPORT_SECONDS)
        elapsed = time.monotonic() - started
        print(
            f"{elapsed:.0f} s: {dict(clients.counts)}, {len(clients.problems)} problems", flush=True
        )


async def run(fleet: Fleet, clients: Clients, args: argparse.Namespace) -> list[str]:
    """Do the rounds while the fleet is watched, and return all the problems."""
    monitor = Monitor(fleet)
    problems = []
    try:
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(monitor.watch_forever())
            reporting = tasks.create_task(report_forever(clients))
            problems = await run_rounds(fleet, monitor, clients, args)
            watching.cancel()
            reporting.cancel()
    except* FleetError as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        problems = [str(error)]
    return [*problems, *monitor.problems_in_logs(), *clients.problems]


def main() -> None:
    """Run the check, and print up to twenty of its problems."""
    parser = argparse.ArgumentParser(
        description=chaos.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--requests", type=int, default=2000, help="the fewest answers to check during the faults"
    )
    parser.add_argument("--faults", type=int, default=30, help="the number of faults")
    parser.add_argument("--namespaces", action="store_true", help="add network partitions")
    parser.add_argument(
        "--unquantized", action="store_true", help="save the time to compile quantized kernels"
    )
    parser.add_argument("--model", help="a model to serve in place of the tiny random one")
    parser.add_argument(
        "--family", default="llama", help="the tiny model's family, such as qwen3_next for a hybrid"
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the requests and faults")
    parser.add_argument("--logs", type=Path, help="a folder to keep the processes' logs in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        if args.model:
            model = draft_model = fetch_model(args.model, weights=True)
        else:
            from tests.support.checkpoints import save_tiny

            model = save_tiny(args.family, scratch / "model")
            draft_model = save_tiny("llama", scratch / "draft model")
        versions = [
            save_adapter(model, scratch / f"version-{seed}", seed)
            for seed in range(NUM_ADAPTER_VERSIONS)
        ]
        log_folder = args.logs or scratch
        log_folder.mkdir(parents=True, exist_ok=True)
        with Fleet(log_folder, namespaces=args.namespaces) as fleet:
            start_members(
                fleet, model, draft_model, scratch, [] if args.unquantized else QUANTIZATION_FLAGS
            )
            problems = uvloop.run(run(fleet, Clients(fleet.gateways, versions, args.seed), args))
    if problems:
        print("\n".join(problems[:20]))
        raise SystemExit(1)
    print("no request lost, no token changed, no page leaked, no process died")


if __name__ == "__main__":
    main()
