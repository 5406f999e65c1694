"""The flags of `splitserve bench`."""

import argparse
from pathlib import Path

from splitserve.bench.workloads import WORKLOADS
from splitserve.cli.flags.values import COUNT, number

_LOCAL = "http://127.0.0.1:30000"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "servers",
        nargs="*",
        default=[_LOCAL],
        metavar="[NAME=]URL",
        help=f"the first is the baseline (default: {_LOCAL})",
    )
    parser.add_argument("--model", metavar="NAME", help="default: the first that each server lists")
    parser.add_argument(
        "--api-key", metavar="KEY", help="default: SPLITSERVE_API_KEY, or else OPENAI_API_KEY"
    )
    _add_load_flags(parser)
    _add_result_flags(parser)


def _add_load_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the load").add_argument
    add(
        "--workload",
        type=_workloads,
        action="extend",
        metavar="NAMES",
        help=f"with commas between: {', '.join(WORKLOADS)} (default: all)",
    )
    add(
        "--rate",
        type=number(float, 0.001, 100_000),
        metavar="PER_SECOND",
        help="send the workload's requests as Poisson arrivals",
    )
    add("--trace", type=Path, metavar="FILE", help="replay a trace in Mooncake's format")
    add("--requests", type=COUNT, metavar="N", help="in a round, with --rate or --trace")
    add(
        "--time-scale",
        type=number(float, 0, 10_000),
        metavar="FACTOR",
        help="multiplies the trace's times: 2 is half as fast",
    )
    add(
        "--length-scale",
        type=number(float, 0.01, 1),
        metavar="FACTOR",
        help="multiplies the trace's prompt and reply lengths",
    )
    add("--rounds", type=COUNT, metavar="N", help="default: 3, or 1 with --trace")
    add("--seed", type=int, metavar="N", help="of prompts and arrivals (default: a new one)")


def _add_result_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the results").add_argument
    targets = {"first": (1000.0, "the first token"), "per": (100.0, "the mean of the later tokens")}
    for name, (default, subject) in targets.items():
        add(
            f"--{name}-token-ms",
            type=number(float, 0, 86_400_000),
            default=default,
            metavar="MS",
            help=f"goodput's target for {subject} (default: {default:g})",
        )
    add("--json", type=Path, metavar="FILE", help="write every round's figures")
    add("--plot", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf; needs matplotlib")


def _workloads(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in WORKLOADS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(WORKLOADS)}")
    return names
