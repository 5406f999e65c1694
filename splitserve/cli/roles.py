"""`splitserve gateway`, `splitserve prefill` and `splitserve decode`."""

import argparse
import asyncio
import contextlib
import gc
import os
import signal
from collections.abc import Coroutine

import uvloop

from splitserve import network
from splitserve.cli import flags
from splitserve.config import GatewayConfig, WorkerConfig


def run_role(args: argparse.Namespace) -> None:
    # Idle BLAS threads cost memory and time at start, and no role uses them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    network.bind(args.host, args.port, "--port").close()  # Fail now, not after a long load.
    role = (
        _gateway(args)
        if args.command == "gateway"
        else _worker(args.command, flags.worker_config(args))
    )
    # A full collection over torch's and transformers' objects would stall every stream.
    gc.freeze()
    uvloop.run(_until_signalled(role))


def _gateway(args: argparse.Namespace) -> Coroutine[None, None, None]:
    from splitserve.gateway.main import run

    config = GatewayConfig(
        model=args.model,
        host=args.host,
        port=args.port,
        grpc_port=flags.grpc_port(args),
        decode_workers=tuple(args.decode_workers),
        prefill_workers=tuple(args.prefill_workers),
        served_model_name=args.served_model_name,
        load_format=args.load_format,
        chat_template=args.chat_template,
        grammar_backend=args.grammar_backend,
        wait_for_workers=args.wait_for_workers,
    )
    return run(config)


def _worker(role: str, config: WorkerConfig) -> Coroutine[None, None, None]:
    from splitserve.engine.policy import arrival_order
    from splitserve.prefill.policy import longest_prefix_first

    if role == "prefill":
        from splitserve.prefill.main import load
    else:
        from splitserve.decode.main import load

    orders = {"lpm": longest_prefix_first, "fcfs": arrival_order}
    return load(config, orders[config.schedule_policy or ("lpm" if role == "prefill" else "fcfs")])


async def _until_signalled(role: Coroutine[None, None, None]) -> None:
    task = asyncio.create_task(role)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task
