"""The flags that say where a role listens."""

import argparse

from splitserve.cli.flags.help_text import explain
from splitserve.cli.flags.server_command import SERVE, ServerCommand
from splitserve.cli.flags.values import MAX_PORT, PORT
from splitserve.config import RoleConfig
from splitserve.errors import StartupError


def add_flags(parser: argparse.ArgumentParser, command: ServerCommand) -> None:
    """Add the group "Addresses"."""
    group = parser.add_argument_group("Addresses")
    host_help = "Listen on this address. Give 0.0.0.0 to be reachable from other machines."
    if command is SERVE:
        host_help += " Workers stay on 127.0.0.1 unless they span several machines."
    if command.runs_gateway:
        port_help = "Serve the HTTP API on this port."
    else:
        host_help += " That needs --cluster-token or --allow-unauthenticated."
        port_help = "Answer gateways and other workers on this port, over gRPC."
    group.add_argument(
        "--host", default=RoleConfig.host, help=explain(host_help, default=RoleConfig.host)
    )
    group.add_argument(
        "--port",
        type=PORT,
        default=command.default_port,
        help=explain(f"{port_help} Give 0 for any free port.", default=command.default_port),
    )
    if command.runs_gateway:
        group.add_argument(
            "--grpc-port",
            type=PORT,
            metavar="PORT",
            help=explain(
                "Serve the gRPC API, which the Python client and `splitserve chat` use, on this"
                " port.",
                default="--port plus 1, or any free port if --port is 0",
            ),
        )


def grpc_port(args: argparse.Namespace) -> int:
    """Return the gateway's gRPC port, where 0 stands for any free port."""
    if args.grpc_port is not None:
        return int(args.grpc_port)
    if args.port == MAX_PORT:
        raise StartupError(f"--port {MAX_PORT} leaves no next port for gRPC: give --grpc-port")
    return int(args.port + 1) if args.port else 0
