"""The flags for running a fleet: limits, timeouts, keys, and what can be seen of it."""

import argparse

from splitserve.cli.flags.values import COUNT, PORT, SECONDS, number
from splitserve.config import GatewayConfig, RoleConfig, WorkerConfig


def add_for_every_role(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("every role").add_argument
    add(
        "--probe-port",
        type=PORT,
        metavar="PORT",
        help="serve /health, /ready and /metrics here, with no key",
    )
    add(
        "--drain-timeout",
        type=number(float, 0, 86400),
        metavar="SECONDS",
        help=f"how long SIGTERM lets work finish (default: {RoleConfig.drain_timeout:g})",
    )
    add(
        "--cluster-token",
        metavar="TOKEN",
        help="what workers require of their callers; better as SPLITSERVE_CLUSTER_TOKEN",
    )
    add(
        "--cluster-tls",
        metavar="FOLDER",
        help="mutual TLS between roles, from tls.crt, tls.key and ca.crt",
    )
    add("--log-format", choices=("text", "json"))
    add("--log-level", type=str.lower, choices=("debug", "info", "warning", "error"))
    add(
        "--otlp-traces-endpoint",
        metavar="HOST:PORT",
        help="send OpenTelemetry spans here, over gRPC",
    )


def add_for_gateway(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the gateway").add_argument
    add("--api-key", metavar="KEY", help="better as SPLITSERVE_API_KEY")
    add(
        "--admin-api-key",
        metavar="KEY",
        help="for the administrative routes; better as SPLITSERVE_ADMIN_API_KEY",
    )
    add("--ssl-certfile", metavar="FILE", help="TLS for HTTP and gRPC")
    add("--ssl-keyfile", metavar="FILE")
    add(
        "--max-queued-requests",
        type=number(int, 0),
        metavar="N",
        help="beyond those that can run (default: 4 times as many)",
    )
    add(
        "--max-queued-tokens",
        type=COUNT,
        metavar="N",
        help="of prompts with no token yet (default: 4 times the decode pools)",
    )
    add("--request-timeout", type=SECONDS, metavar="SECONDS", help="default: none")
    add(
        "--worker-timeout",
        type=SECONDS,
        metavar="SECONDS",
        help=f"give up on a silent worker (default: {GatewayConfig.worker_timeout:g})",
    )


def add_for_worker(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("each worker, in a fleet").add_argument
    add(
        "--transfer-timeout",
        type=SECONDS,
        metavar="SECONDS",
        help=f"give up on a silent peer (default: {WorkerConfig.transfer_timeout:g})",
    )
    add(
        "--transfer-interface",
        metavar="NAMES",
        help="the network devices that NIXL may use (default: that of --host)",
    )
    add(
        "--watchdog-timeout",
        type=SECONDS,
        metavar="SECONDS",
        help=f"a longer step fails liveness (default: {WorkerConfig.watchdog_timeout:g})",
    )
    add(
        "--allow-unauthenticated",
        action="store_true",
        help="listen beyond loopback with no cluster token",
    )


def add_for_client(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--api-key", metavar="KEY", help="default: SPLITSERVE_API_KEY")
    parser.add_argument(
        "--tls",
        nargs="?",
        const=True,
        default=False,
        metavar="CA_FILE",
        help="use TLS, trusting this file or the system's authorities",
    )
