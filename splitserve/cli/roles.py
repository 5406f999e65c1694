"""`splitserve gateway`, `splitserve prefill` and `splitserve decode`."""

import argparse
import asyncio
import contextlib
import faulthandler
import gc
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn, TypeAlias

import uvloop

from splitserve.cli import settings
from splitserve.cli.preflight import check_doors
from splitserve.cli.ranks import start_ranks
from splitserve.config import GatewayConfig, WorkerConfig
from splitserve.observability import tracing

_Role: TypeAlias = Callable[[asyncio.Event], Awaitable[None]]
"""Serves until it has drained, which it begins when the event is set."""

_EXIT_SECONDS = 5
_ABSENT: Any = None


def run_role(args: argparse.Namespace) -> NoReturn:
    # Idle BLAS threads cost memory and time at start, and no role uses them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A container's first process ignores a signal that it does not handle.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    gateway = args.command == "gateway"
    config = (
        settings.gateway_config(args) if gateway else settings.worker_config(args, args.command)
    )
    check_doors(config)
    gc.disable()  # Imports leave little garbage, and searching for it is a fifth of their time.
    role = _gateway(config) if isinstance(config, GatewayConfig) else _worker(args.command, config)
    # A full collection over torch's and transformers' objects would stall every stream.
    gc.freeze()
    gc.enable()
    with tracing.exporting(args.command, config.otlp_traces_endpoint):
        uvloop.run(_until_signalled(role, config.drain_timeout))
    # Tearing down torch and UCX saves nothing, and on a busy machine it outlasts _EXIT_SECONDS.
    os._exit(0)


def _gateway(config: GatewayConfig) -> _Role:
    # transformers imports torch if it can, which would double a gateway's memory and its start.
    sys.modules.setdefault("torch", _ABSENT)
    from splitserve.gateway.main import load

    return load(config)


def _worker(role: str, config: WorkerConfig) -> _Role:
    config = start_ranks(role, config)
    _import_transformers_without_torch()
    if config.rank:
        from splitserve.engine.startup.loading import load_model
        from splitserve.worker.follower import serve_follower

        return partial(serve_follower, load_model(config))

    from splitserve.engine.scheduling.policy import arrival_order
    from splitserve.prefill.policy import longest_prefix_first

    if role == "prefill":
        from splitserve.prefill.main import load
    else:
        from splitserve.decode.main import load

    orders = {"lpm": longest_prefix_first, "fcfs": arrival_order}
    return load(config, orders[config.schedule_policy or ("lpm" if role == "prefill" else "fcfs")])


def _import_transformers_without_torch() -> None:
    """It only reads configs and tokenizers here, and would import sympy and much more of torch."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = _ABSENT
        from transformers import AutoConfig, AutoTokenizer  # noqa: F401

        del sys.modules["torch"]


async def _until_signalled(role: _Role, drain_timeout: float) -> None:
    """SIGTERM drains, and SIGINT stops at once."""
    drain, loop = asyncio.Event(), asyncio.get_running_loop()
    task = asyncio.ensure_future(role(drain))

    def begin_draining() -> None:
        if not drain.is_set():
            drain.set()
            _exit_within(drain_timeout + _EXIT_SECONDS)

    def stop() -> None:
        task.cancel()
        _exit_within(_EXIT_SECONDS)

    loop.add_signal_handler(signal.SIGTERM, begin_draining)
    loop.add_signal_handler(signal.SIGINT, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await task


def _exit_within(seconds: float) -> None:
    """Whatever thread is stuck, and says where. A container's first process ignores SIGALRM."""
    faulthandler.dump_traceback_later(seconds, exit=True)
