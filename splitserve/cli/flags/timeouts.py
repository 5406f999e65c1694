"""The flags that bound a fleet's queues and waits."""

import argparse

from splitserve.cli.flags.help_text import explain
from splitserve.cli.flags.server_command import ServerCommand
from splitserve.cli.flags.values import COUNT, COUNT_OR_ZERO, SECONDS, SECONDS_PER_DAY, number
from splitserve.config import DEFAULT_QUEUE_FACTOR, GatewayConfig, RoleConfig, WorkerConfig


def add_flags(parser: argparse.ArgumentParser, command: ServerCommand) -> None:
    """Add the group "Queues and timeouts", which for a worker alone is "Timeouts"."""
    group = parser.add_argument_group("Queues and timeouts" if command.runs_gateway else "Timeouts")
    if command.runs_gateway:
        _add_gateway_flags(group)
    if command.runs_workers:
        _add_worker_flags(group)
    group.add_argument(
        "--drain-timeout",
        type=number(float, 0, SECONDS_PER_DAY),
        metavar="SECONDS",
        help=explain(
            "After SIGTERM, give the requests in progress this many seconds to finish. SIGINT"
            " (Ctrl-C) stops at once.",
            default=RoleConfig.drain_timeout,
        ),
    )


def _add_gateway_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--max-queued-requests",
        type=COUNT_OR_ZERO,
        metavar="N",
        help=explain(
            "Let this many requests wait beyond those that the decode workers can run, and refuse"
            " further ones with status 429. A request for n choices counts n times.",
            default=f"{DEFAULT_QUEUE_FACTOR} times the sum of the decode workers'"
            " --max-running-requests",
        ),
    )
    group.add_argument(
        "--max-queued-tokens",
        type=COUNT,
        metavar="TOKENS",
        help=explain(
            "Refuse a request with status 429 if the prompts that are waiting for their first"
            " output token would then add up to more than this many tokens.",
            default=f"{DEFAULT_QUEUE_FACTOR} times the sum of the decode workers' KV cache pools",
        ),
    )
    group.add_argument(
        "--request-memory",
        type=number(float, 0.01, 1000),
        metavar="GB",
        help=explain(
            "Let all requests together hold this many gigabytes of the gateway's memory, for their"
            " bodies, tokens and replies. When it runs short, the largest get status 429. One"
            " request may have four fifths of it.",
            default=GatewayConfig.request_memory,
        ),
    )
    group.add_argument(
        "--request-timeout",
        type=SECONDS,
        metavar="SECONDS",
        help=explain(
            "End a request with status 504 once it has taken this many seconds. A client can ask"
            " for less with the header X-Request-Timeout.",
            default="no limit",
        ),
    )
    group.add_argument(
        "--worker-timeout",
        type=SECONDS,
        metavar="SECONDS",
        help=explain(
            "Treat a worker as lost once the gateway has heard nothing from it for this many"
            " seconds, and resume its requests on another.",
            default=GatewayConfig.worker_timeout,
        ),
    )


def _add_worker_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--transfer-timeout",
        type=SECONDS,
        metavar="SECONDS",
        help=explain(
            "Stop fetching a prompt's KV cache from a worker that has been silent for this many"
            " seconds. The prompt is then computed elsewhere.",
            default=WorkerConfig.transfer_timeout,
        ),
    )
    group.add_argument(
        "--watchdog-timeout",
        type=SECONDS,
        metavar="SECONDS",
        help=explain(
            "Report a worker as unhealthy once one forward pass has taken this many seconds. The"
            " worker exits at twice that time.",
            default=WorkerConfig.watchdog_timeout,
        ),
    )
