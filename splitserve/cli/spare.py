"""A process that has done a worker's imports, and waits to replace one that dies.

Imports are half of the time that a worker with shared weights takes to start. The supervisor writes
the worker's arguments and environment to this process's standard input, as JSON.
"""

import importlib
import json
import os
import sys

from setproctitle import setproctitle

from splitserve.cli import interrupts
from splitserve.cli.main import main
from splitserve.system.child_process import die_with_supervisor

_MODULES = "worker.main", "kernels.cpu.backend"


def wait_and_run() -> None:
    """Import what a worker needs, and then run the command that arrives."""
    interrupts.exit_at_once()
    die_with_supervisor()
    os.environ["SPT_NOENV"] = "1"  # Or the title would overwrite /proc/PID/environ.
    from splitserve.cli.roles import import_transformers_without_torch, prepare_for_imports

    prepare_for_imports()
    import_transformers_without_torch()
    for module in _MODULES:
        importlib.import_module(f"splitserve.{module}")
    from numba.core.registry import cpu_target

    cpu_target.target_context.refresh()

    order = json.load(sys.stdin)
    os.environ.update(order["environment"])
    sys.argv[1:] = order["arguments"]
    setproctitle(f"splitserve {order['arguments'][0]}")
    main()


if __name__ == "__main__":
    wait_and_run()
