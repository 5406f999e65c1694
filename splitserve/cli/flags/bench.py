"""The flags of `splitserve bench`."""

import argparse
from pathlib import Path

from splitserve.bench.workloads import WORKLOADS
from splitserve.cli.flags.help_text import explain
from splitserve.cli.flags.server_command import SERVE
from splitserve.cli.flags.values import COUNT, SECONDS_PER_DAY, number
from splitserve.config import RoleConfig

DEFAULT_ROUNDS = 3
DEFAULT_TRACE_ROUNDS = 1
_DEFAULT_URL = f"http://{RoleConfig.host}:{SERVE.default_port}"
_DEFAULT_FIRST_TOKEN_MS = 1000.0
_DEFAULT_PER_TOKEN_MS = 100.0
_MILLISECONDS = number(float, 0, 1000 * SECONDS_PER_DAY)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the arguments and flags of `splitserve bench`."""
    _add_server_flags(parser)
    _add_load_flags(parser)
    _add_result_flags(parser)


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Servers")
    group.add_argument(
        "servers",
        nargs="*",
        default=[_DEFAULT_URL],
        metavar="[NAME=]URL",
        help=explain(
            "Measure the servers at these URLs. The others are compared with the first, and NAME"
            " labels a server in the results.",
            default=_DEFAULT_URL,
        ),
    )
    group.add_argument(
        "--model",
        metavar="NAME",
        help=explain(
            "Ask every server for the model with this name.",
            default="the first model that each server lists",
        ),
    )
    group.add_argument(
        "--api-key",
        metavar="KEY",
        help=explain(
            "Send this API key to every server. It is never shown or saved.",
            default="the variable SPLITSERVE_API_KEY, or else OPENAI_API_KEY, or else no key",
        ),
    )


def _add_load_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Load")
    group.add_argument(
        "--workload",
        type=_workload_names,
        action="extend",
        metavar="NAMES",
        help=explain(
            f"Run these built-in workloads, with commas between them: {', '.join(WORKLOADS)}.",
            default="all of them",
        ),
    )
    group.add_argument(
        "--rate",
        type=number(float, 0.001, 100_000),
        metavar="PER_SECOND",
        help=explain(
            "Send this many requests a second on average, at random (Poisson) times, however slow"
            " the server is.",
            default="none, so each of a workload's clients sends a request when its last one ends",
        ),
    )
    group.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help=explain(
            "Replay the requests in this file, which is in Mooncake's JSON Lines format, instead"
            " of running workloads.",
            default="none",
        ),
    )
    group.add_argument(
        "--requests",
        type=COUNT,
        metavar="N",
        help=explain(
            "Send this many requests in each round. It needs --rate or --trace.",
            default="as many as the workload or the trace has",
        ),
    )
    group.add_argument(
        "--time-scale",
        type=number(float, 0, 10_000),
        metavar="FACTOR",
        help=explain(
            "Multiply the arrival times in --trace by this: 2 is half as fast, and 0 sends all"
            " requests at once.",
            default=1,
        ),
    )
    group.add_argument(
        "--length-scale",
        type=number(float, 0.01, 1),
        metavar="FACTOR",
        help=explain(
            "Multiply the lengths of the prompts and replies in --trace by this, from 0.01 to 1.",
            default=1,
        ),
    )
    group.add_argument(
        "--rounds",
        type=COUNT,
        metavar="N",
        help=explain(
            "Repeat each measurement this many times, with fresh prompts, and report the median.",
            default=f"{DEFAULT_ROUNDS}, or {DEFAULT_TRACE_ROUNDS} with --trace",
        ),
    )
    group.add_argument(
        "--seed",
        type=int,
        metavar="N",
        help=explain(
            "Draw prompts and arrival times from this seed. Restart the servers before you repeat"
            " a seed, or they will have its prompts cached.",
            default="a new seed, which is printed",
        ),
    )


def _add_result_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "Results", "Goodput counts only the requests that meet both of the latency targets here."
    )
    group.add_argument(
        "--first-token-ms",
        type=_MILLISECONDS,
        default=_DEFAULT_FIRST_TOKEN_MS,
        metavar="MS",
        help=explain(
            "Count a request toward goodput only if its first token comes within this many"
            " milliseconds.",
            default=_DEFAULT_FIRST_TOKEN_MS,
        ),
    )
    group.add_argument(
        "--per-token-ms",
        type=_MILLISECONDS,
        default=_DEFAULT_PER_TOKEN_MS,
        metavar="MS",
        help=explain(
            "Count a request toward goodput only if its later tokens take at most this many"
            " milliseconds each, on average.",
            default=_DEFAULT_PER_TOKEN_MS,
        ),
    )
    group.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help=explain("Write every round's figures to this file, as JSON.", default="none"),
    )
    group.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help=explain(
            "Draw the results in this .png, .svg or .pdf file. It needs matplotlib, which"
            " splitserve's plot extra installs.",
            default="none",
        ),
    )


def _workload_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in WORKLOADS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(WORKLOADS)}")
    return names
