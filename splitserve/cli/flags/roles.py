"""The flags that let the split follow the load: where prompts go, and when roles change."""

import argparse

from splitserve.cli.flags.help_text import explain
from splitserve.cli.flags.server_command import ServerCommand
from splitserve.cli.flags.values import COUNT, COUNT_OR_ZERO, number
from splitserve.config import GatewayConfig
from splitserve.errors import StartupError

MILLISECONDS = number(float, 0.1, 3_600_000)


def add_flags(parser: argparse.ArgumentParser, command: ServerCommand) -> None:
    """Add the group "Placement and roles"."""
    group = parser.add_argument_group("Placement and roles")
    if command.runs_gateway:
        group.add_argument(
            "--placement",
            choices=("load", "static"),
            help=explain(
                "Compute each prompt where its first token comes soonest (load), or on a prefill"
                " worker whenever there is one (static).",
                default=GatewayConfig.placement,
            ),
        )
    if command.runs_workers:
        group.add_argument(
            "--target-itl-ms",
            type=MILLISECONDS,
            metavar="MS",
            help=explain(
                "Compute only as much of a prompt in a step as keeps the gap between a stream's"
                " tokens within this.",
                default="three measured steps with a quarter of --max-running-requests, or no"
                " target if there is no prefill worker",
            ),
        )
    if not command.runs_gateway:
        elastic_help = "Load a draft model even as a prefill worker, for when the role changes."
    else:
        elastic_help = "Change workers' roles as the load changes."
    group.add_argument("--elastic", action="store_true", help=explain(elastic_help, default="off"))
    if not command.runs_gateway:
        return
    for role, converter in (("prefill", COUNT_OR_ZERO), ("decode", COUNT)):
        group.add_argument(
            f"--min-{role}-workers",
            type=converter,
            metavar="N",
            help=explain(
                f"Under --elastic, keep at least this many {role} workers.",
                default=getattr(GatewayConfig, f"min_{role}_workers"),
            ),
        )


def check(config: GatewayConfig) -> None:
    """Refuse minimums that nothing would keep."""
    if not config.elastic and config.overrides("min_prefill_workers", "min_decode_workers"):
        raise StartupError("--min-prefill-workers and --min-decode-workers need --elastic")
