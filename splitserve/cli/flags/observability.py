"""The flags for logs, health probes, metrics and traces."""

import argparse

from splitserve.cli.flags.help_text import explain
from splitserve.cli.flags.values import PORT
from splitserve.config import RoleConfig


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the group "Logs, metrics and traces"."""
    group = parser.add_argument_group("Logs, metrics and traces")
    group.add_argument(
        "--log-level",
        type=str.lower,
        choices=("debug", "info", "warning", "error"),
        help=explain(
            "Log messages of this level and above. At info the gateway logs a line for each"
            " request, and at debug the workers do too. Prompts and replies are never logged.",
            default=RoleConfig.log_level,
        ),
    )
    group.add_argument(
        "--log-format",
        choices=("text", "json"),
        help=explain(
            "Write the log to standard error as plain text, or as one JSON object on each line."
            " With json, no download bar is shown.",
            default=RoleConfig.log_format,
        ),
    )
    group.add_argument(
        "--probe-port",
        type=PORT,
        metavar="PORT",
        help=explain(
            "Serve /health, /ready and Prometheus /metrics on this extra port, in plain HTTP and"
            " with no key.",
            default="no such port",
        ),
    )
    group.add_argument(
        "--otlp-traces-endpoint",
        metavar="HOST:PORT",
        help=explain(
            "Send OpenTelemetry spans to the collector at this address, over gRPC. It needs"
            " splitserve's otel extra.",
            default="no tracing",
        ),
    )
