"""The flags of `splitserve plan`."""

import argparse
from pathlib import Path

from splitserve.cli.flags import clients
from splitserve.cli.flags.help_text import explain
from splitserve.cli.flags.roles import MILLISECONDS
from splitserve.cli.flags.values import COUNT, number, token_count

_POSITIVE = number(float, 1e-9, 1e12)
_FROM_FLEET = "that of the running server's workers"
_LENGTH = number(int, 1, 10_000_000)
# The flags that describe a worker: each one's converter, its value's name, and what it says.
_WORKER_FLAGS = {
    "--step-ms": (_POSITIVE, "MS", "A step with no work in it takes this long."),
    "--decode-token-ms": (_POSITIVE, "MS", "Each stream adds this much to a step."),
    "--prompt-token-ms": (_POSITIVE, "MS", "Each token of a prompt adds this much to a step."),
    "--decode-key-ms": (_POSITIVE, "MS", "A stream adds this much for each token of its context."),
    "--prompt-key-ms": (_POSITIVE, "MS", "A prompt's token adds this much for each one before it."),
    "--link-tokens-per-second": (_POSITIVE, "N", "The KV cache moves between workers this fast."),
    "--max-total-tokens": (token_count, "TOKENS", "A worker's KV cache holds this many tokens."),
    "--max-running-requests": (COUNT, "N", "A worker runs this many requests at once."),
    "--chunked-prefill-size": (token_count, "TOKENS", "A step has up to this many prompt tokens."),
}
WORKER_FIELDS = tuple(flag[2:].replace("-", "_") for flag in _WORKER_FLAGS)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add all the flags of `plan`."""
    _add_traffic_flags(parser.add_argument_group("Traffic"))
    _add_goal_flags(parser.add_argument_group("Targets and results"))
    group = parser.add_argument_group(
        "Workers",
        "Without --step-ms, the workers are like those of a running server, which should have"
        " served some traffic. With it, no server is asked, and --prompt-token-ms is required.",
    )
    for flag, (converter, metavar, text) in _WORKER_FLAGS.items():
        help_text = explain(text, default=_FROM_FLEET)
        group.add_argument(flag, type=converter, metavar=metavar, help=help_text)
    clients.add_admin_flags(parser)


def _add_traffic_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help=explain(
            "Simulate the requests in this file, which has Mooncake's format, as for `bench`.",
            default="none, so the three flags below are required",
        ),
    )
    for flag, text in (("--input-length", "prompt"), ("--output-length", "reply")):
        group.add_argument(
            flag,
            type=_LENGTH,
            metavar="TOKENS",
            help=explain(
                f"Give a {text} this many tokens on average, and from half to one and a half times"
                " as many.",
                default="those of --trace",
            ),
        )
    group.add_argument(
        "--rate",
        type=number(float, 0.001, 100_000),
        metavar="PER_SECOND",
        help=explain("Send this many requests a second.", default="the rate of --trace"),
    )
    group.add_argument(
        "--requests",
        type=number(int, 10),
        default=1000,
        metavar="N",
        help=explain("Simulate this many requests. More take longer.", default=1000),
    )


def _add_goal_flags(group: argparse._ArgumentGroup) -> None:
    for flag, default, text in (
        ("--first-token-ms", 1000, "A request's first token must come within this time."),
        ("--per-token-ms", 100, "Its later tokens must take at most this long, on average."),
    ):
        help_text = explain(text, default=default)
        group.add_argument(flag, type=MILLISECONDS, default=default, metavar="MS", help=help_text)
    group.add_argument(
        "--attainment",
        type=number(float, 0.01, 1),
        default=0.9,
        metavar="SHARE",
        help=explain("This share of the requests must meet both targets.", default=0.9),
    )
    group.add_argument(
        "--max-workers",
        type=number(int, 1, 4096),
        default=64,
        metavar="N",
        help=explain("Try no fleet that is larger than this.", default=64),
    )
    group.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help=explain(
            "Draw the fleets that were tried in this .png, .svg or .pdf file. It needs matplotlib,"
            " which splitserve's plot extra installs.",
            default="none",
        ),
    )
