"""`splitserve serve`: a gateway and its workers, as processes of this machine."""

import argparse
import json
import shlex
import signal
import socket
import sys
from contextlib import ExitStack
from dataclasses import replace

from splitserve import checkpoint, network
from splitserve.cli import flags
from splitserve.cli.supervisor import Child, supervise
from splitserve.errors import StartupError
from splitserve.host import core_count

_WORKER_HOST = "127.0.0.1"


def serve(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
    if args.port and args.port == flags.grpc_port(args):
        raise StartupError("--port and --grpc-port must differ")
    with ExitStack() as reservations:

        def reserve(host: str, port: int, flag: str) -> int:
            """Held to the end, so that a restarted process finds its port free."""
            return int(reservations.enter_context(network.bind(host, port, flag)).getsockname()[1])

        port = reserve(args.host, args.port, "--port")
        grpc_port = reserve(args.host, flags.grpc_port(args), "--grpc-port")
        model = str(checkpoint.fetch(args.model, weights=True))
        name = args.served_model_name or args.model
        roles = ["decode"] * args.decode + ["prefill"] * args.prefill
        config = replace(flags.worker_config(args), model=model, host=_WORKER_HOST)
        config = replace(config, memory_share=args.memory_share or 1 / len(roles))
        gateway_flags = [f"--model={model}", f"--served-model-name={name}", f"--host={args.host}"]
        gateway_flags += [f"--port={port}", f"--grpc-port={grpc_port}"]
        workers = []
        for role, threads in zip(roles, share_cores(core_count(), len(roles)), strict=True):
            own = replace(
                config, port=reserve(_WORKER_HOST, 0, ""), threads=args.threads or threads
            )
            workers.append(Child(role, flags.worker_flags(own)))
            gateway_flags.append(f"--{role}-workers={network.address(_WORKER_HOST, own.port)}")
        host = network.reachable(args.host)
        supervise(
            [*workers, Child("gateway", gateway_flags, first_start_flags=("--wait-for-workers",))],
            is_ready=lambda: _listening(host, port) and _listening(host, grpc_port),
            on_ready=lambda: print(_greeting(name, host, port, grpc_port), flush=True),
        )


def share_cores(cores: int, workers: int) -> list[int]:
    each, spare = divmod(cores, workers)
    return [max(1, each + (index < spare)) for index in range(workers)]


def _listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True


def _greeting(model: str, host: str, port: int, grpc_port: int) -> str:
    url = f"http://{network.address(host, port)}"
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    body = shlex.quote(json.dumps({"model": model, "messages": messages, "max_tokens": 64}))
    return (
        f"\nsplitserve is ready: HTTP on {url}, gRPC on {network.address(host, grpc_port)}. Try:\n\n"
        f"curl {url}/v1/chat/completions -H 'Content-Type: application/json' -d {body}\n"
    )
