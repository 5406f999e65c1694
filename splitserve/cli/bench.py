"""`splitserve bench`: the same load on several servers, side by side."""

import argparse
import contextlib
import os
import random
import resource

import uvloop

from splitserve.bench import connection, display, trace, workloads
from splitserve.bench.figures import Goal
from splitserve.bench.load import Json, Load
from splitserve.bench.outputs import Outputs
from splitserve.bench.rounds import take_turns
from splitserve.bench.target import Target, parse_targets
from splitserve.cli import settings
from splitserve.cli.flags.bench import DEFAULT_ROUNDS, DEFAULT_TRACE_ROUNDS
from splitserve.errors import SplitserveError, StartupError
from splitserve.version import VERSION

# The flags that the report records. They are named one by one, so the key cannot be among them.
_RECORDED_FLAGS = (
    "seed",
    "rounds",
    "rate",
    "requests",
    "time_scale",
    "length_scale",
    "first_token_ms",
    "per_token_ms",
)


def bench(args: argparse.Namespace) -> None:
    """Measure each workload on each server, and print the figures. Raise if any request failed."""
    _check_combination(args)
    if args.seed is None:
        args.seed = random.randrange(2**32)
    if args.rounds is None:
        args.rounds = DEFAULT_TRACE_ROUNDS if args.trace else DEFAULT_ROUNDS
    targets = parse_targets(args.servers, args.model, _api_key(args))
    loads = _loads(args)
    outputs = Outputs(args.json, args.plot)
    outputs.check(args.trace)
    targets = [uvloop.run(connection.checked(target)) for target in targets]
    _allow_many_connections()

    _print_heading(args, targets)
    report = _empty_report(args, targets)
    try:
        for load in loads:
            _measure(load, targets, args=args, report=report, outputs=outputs)
        report["complete"] = True
    finally:
        if report["workloads"]:
            outputs.save(report)

    num_failed = 0
    for rows in report["workloads"].values():
        num_failed += sum(row["failed"] for row in rows.values())
    if num_failed:
        raise SplitserveError(f"{num_failed} of the requests failed")


def _check_combination(args: argparse.Namespace) -> None:
    """Refuse a flag that would have no effect, given which other flags are set."""
    if args.trace and (args.workload or args.rate):
        raise StartupError("--trace has its own requests and times: drop --workload and --rate")
    if not args.trace and (args.time_scale is not None or args.length_scale):
        raise StartupError("--time-scale and --length-scale need --trace")
    if args.requests and not (args.trace or args.rate):
        raise StartupError("--requests needs --rate or --trace")


def _api_key(args: argparse.Namespace) -> str | None:
    key = settings.secret(args, "api_key") or os.environ.get("OPENAI_API_KEY", "").strip()
    if not key.isascii() or not key.isprintable():
        raise StartupError("OPENAI_API_KEY must be printable ASCII")
    return key or None


def _loads(args: argparse.Namespace) -> list[Load]:
    """Return the loads to measure: the trace, or each chosen workload once."""
    if args.trace:
        entries = trace.read(args.trace)[: args.requests]
        time_scale = 1 if args.time_scale is None else args.time_scale
        return [trace.replay(entries, time_scale, args.length_scale or 1)]
    names = dict.fromkeys(args.workload or workloads.WORKLOADS)
    if args.rate:
        return [workloads.poisson(name, args.rate, args.requests) for name in names]
    return [workloads.closed_loop(name) for name in names]


def _allow_many_connections() -> None:
    """Raise the limit on open files as far as it goes.

    Requests pile up on a slow server, which would be blamed for failures at the usual limit.
    """
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _print_heading(args: argparse.Namespace, targets: list[Target]) -> None:
    for target in targets:
        print(f"{target.name}: {target.model} at {target.url}")
    print(
        f"Rounds: {args.rounds}. Seed: {args.seed}. Goodput: the first token within"
        f" {args.first_token_ms:g} ms, then {args.per_token_ms:g} ms a token.",
        flush=True,
    )


def _empty_report(args: argparse.Namespace, targets: list[Target]) -> Json:
    """Return what `--json` writes, before any workload has been measured."""
    recorded = {name: getattr(args, name) for name in _RECORDED_FLAGS}
    recorded["trace"] = str(args.trace) if args.trace else None
    return {
        "version": VERSION,
        "complete": False,
        "settings": recorded,
        "servers": {target.name: {"url": target.url, "model": target.model} for target in targets},
        "workloads": {},
    }


def _measure(
    load: Load, targets: list[Target], *, args: argparse.Namespace, report: Json, outputs: Outputs
) -> None:
    """Run all rounds of one load, add its figures to the report as they come, and print them."""

    def record(rows: dict[str, Json]) -> None:
        report["workloads"][load.name] = rows
        outputs.checkpoint(report)

    goal = Goal(args.first_token_ms, args.per_token_ms)
    try:
        uvloop.run(take_turns(targets, load, goal, args.rounds, args.seed, record))
    finally:  # After Ctrl-C too, the rounds that have ended are shown.
        if load.name in report["workloads"]:
            display.show(load.name, report["workloads"][load.name])
