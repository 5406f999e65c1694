"""`splitserve gateway`, `splitserve prefill` and `splitserve decode`: one role in this process."""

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

from splitserve.cli import preflight, settings
from splitserve.cli.ranks import start_ranks
from splitserve.config import GatewayConfig, WorkerConfig
from splitserve.observability import tracing
from splitserve.system import numa

_LoadedRole: TypeAlias = Callable[[asyncio.Event], Awaitable[None]]
"""A function that serves until it has drained, which it begins to do when the event is set."""

_EXIT_SECONDS = 5  # How long a role may take to exit, once it should have stopped serving.
_NOT_INSTALLED: Any = None  # In `sys.modules`, this makes a package look as if it were missing.


def run_role(args: argparse.Namespace) -> NoReturn:
    """Load the role that the command names, serve until a signal, and exit."""
    prepare_for_imports()
    # A container's first process ignores a signal that it does not handle.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    config: GatewayConfig | WorkerConfig
    if args.command == "gateway":
        config = settings.gateway_config(args)
    else:
        config = settings.worker_config(args, args.command)
    preflight.check_can_listen(config)

    if isinstance(config, GatewayConfig):
        role = _load_gateway(config)
    else:
        role = _load_worker(args.command, config)
    gc.freeze()  # A full collection over torch's and transformers' objects would stall every reply.
    gc.enable()

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        with tracing.exporting(args.command, config.otlp_traces_endpoint):
            runner.run(_serve_until_signalled(role, config.drain_timeout))
        # Tearing down torch and UCX saves nothing, and on a busy machine it outlasts _EXIT_SECONDS.
        # So may closing the loop, which waits for any thread that is downloading an adapter.
        os._exit(0)


def prepare_for_imports() -> None:
    """Make a role's imports cheaper. Garbage collection stays off until the role has loaded."""
    # Idle BLAS threads cost memory and time at start, and no role uses them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # Imports leave little garbage, and searching for it is a fifth of their time.


def _load_gateway(config: GatewayConfig) -> _LoadedRole:
    # transformers imports torch if it can, which would double a gateway's memory and its start.
    sys.modules.setdefault("torch", _NOT_INSTALLED)
    from splitserve.gateway.main import load

    return load(config)


def _load_worker(role: str, config: WorkerConfig) -> _LoadedRole:
    config = start_ranks(role, config)
    if config.device != "cuda":
        (nodes,) = numa.divide(config.numa_nodes, num_processes=1)
        numa.bind(nodes)
    import_transformers_without_torch()
    if config.rank:
        from splitserve.engine.startup.loading import load_model
        from splitserve.worker.follower import serve_follower

        return partial(serve_follower, load_model(config))

    from splitserve.worker.main import load

    return load(role, config)


def import_transformers_without_torch() -> None:
    """Import transformers while torch is hidden from it.

    A worker needs it only for configs and tokenizers. If it saw torch, it would import sympy and
    much more of torch.
    """
    if "torch" not in sys.modules:
        sys.modules["torch"] = _NOT_INSTALLED
        from transformers import AutoConfig, AutoTokenizer  # noqa: F401

        del sys.modules["torch"]


async def _serve_until_signalled(role: _LoadedRole, drain_timeout: float) -> None:
    """Run a role until SIGTERM has drained it, or SIGINT stops it at once."""
    drain = asyncio.Event()
    task = asyncio.ensure_future(role(drain))

    def begin_draining() -> None:
        if not drain.is_set():
            drain.set()
            _exit_within(drain_timeout + _EXIT_SECONDS)

    def stop() -> None:
        task.cancel()
        _exit_within(_EXIT_SECONDS)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, begin_draining)
    loop.add_signal_handler(signal.SIGINT, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await task


def _exit_within(seconds: float) -> None:
    """Make the process exit after this time even if a thread is stuck, and print all stacks.

    An alarm would not do, because a container's first process ignores SIGALRM.
    """
    faulthandler.dump_traceback_later(seconds, exit=True)
