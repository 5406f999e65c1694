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
from splitserve.errors import SplitserveError, StartupError
from splitserve.version import VERSION

# Named one by one, so that the key cannot be among them.
_RECORDED = "seed rounds rate requests time_scale length_scale first_token_ms per_token_ms"


def bench(args: argparse.Namespace) -> None:
    _check_combination(args)
    args.seed = random.randrange(2**32) if args.seed is None else args.seed
    args.rounds = args.rounds or (1 if args.trace else 3)
    targets = parse_targets(args.servers, args.model, _api_key(args))
    loads, outputs = _loads(args), Outputs(args.json, args.plot)
    outputs.check(args.trace)
    targets = [uvloop.run(connection.checked(target)) for target in targets]
    _allow_many_connections()
    report = _begin_report(args, targets)
    try:
        for load in loads:
            _measure(args, targets, load, report, outputs)
        report["complete"] = True
    finally:
        if report["workloads"]:
            outputs.save(report)
    if failed := sum(
        row["failed"] for rows in report["workloads"].values() for row in rows.values()
    ):
        raise SplitserveError(f"{failed} of the requests failed")


def _check_combination(args: argparse.Namespace) -> None:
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
    if args.trace:
        entries = trace.read(args.trace)[: args.requests]
        time_scale = 1 if args.time_scale is None else args.time_scale
        return [trace.replay(entries, time_scale, args.length_scale or 1)]
    names = dict.fromkeys(args.workload or workloads.WORKLOADS)
    if args.rate:
        return [workloads.poisson(name, args.rate, args.requests) for name in names]
    return [workloads.closed_loop(name) for name in names]


def _allow_many_connections() -> None:
    """Arrivals pile up on a slow server, and the usual limit of 1024 would be blamed on it."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _begin_report(args: argparse.Namespace, targets: list[Target]) -> Json:
    for target in targets:
        print(f"{target.name}: {target.model} at {target.url}")
    print(
        f"Rounds: {args.rounds}. Seed: {args.seed}. Goodput: the first token within"
        f" {args.first_token_ms:g} ms, then {args.per_token_ms:g} ms a token.",
        flush=True,
    )
    recorded = {name: getattr(args, name) for name in _RECORDED.split()}
    return {
        "version": VERSION,
        "complete": False,
        "settings": recorded | {"trace": args.trace and str(args.trace)},
        "servers": {target.name: {"url": target.url, "model": target.model} for target in targets},
        "workloads": {},
    }


def _measure(
    args: argparse.Namespace, targets: list[Target], load: Load, report: Json, outputs: Outputs
) -> None:
    def record(rows: dict[str, Json]) -> None:
        report["workloads"][load.name] = rows
        outputs.checkpoint(report)

    goal = Goal(args.first_token_ms, args.per_token_ms)
    try:
        uvloop.run(take_turns(targets, load, goal, args.rounds, args.seed, record))
    finally:  # After Ctrl-C too.
        if load.name in report["workloads"]:
            display.show(load.name, report["workloads"][load.name])
