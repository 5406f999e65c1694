"""Ties a child process to its supervisor: the `serve` command or the `Engine` that started it."""

import os
import sys
from typing import NamedTuple

from splitserve.system.host import die_with_parent

_SUPERVISOR_VARIABLE = "SPLITSERVE_SUPERVISOR"
_MAX_FAILURE_BYTES = 4000  # A pipe takes up to 4096 bytes in one atomic write.


class _Supervisor(NamedTuple):
    """What a child knows of its supervisor."""

    pid: int
    failure_fd: int  # a pipe to the supervisor, for the reason why the child cannot start


def child_environment(failure_fd: int) -> dict[str, str]:
    """Return the environment for a child, which names this process as its supervisor.

    The child must inherit `failure_fd`, the pipe on which it reports why it cannot start.
    """
    return {**os.environ, _SUPERVISOR_VARIABLE: f"{os.getpid()} {failure_fd}"}


def die_with_supervisor() -> None:
    """Have this process killed when its supervisor dies. Without a supervisor, do nothing."""
    if supervisor := _find_supervisor():
        die_with_parent()
        if os.getppid() != supervisor.pid:
            sys.exit(1)  # The supervisor died before the call above, so no signal will come.


def report_failure(message: str) -> None:
    """Tell the supervisor why this process cannot start, or print it if there is no supervisor.

    All children may fail for the same reason, and the supervisor prints it only once.
    """
    line = " ".join(message.splitlines())
    if supervisor := _find_supervisor():
        os.write(supervisor.failure_fd, line.encode()[:_MAX_FAILURE_BYTES])
    else:
        print(f"splitserve: error: {line}", file=sys.stderr)


def _find_supervisor() -> _Supervisor | None:
    if _SUPERVISOR_VARIABLE not in os.environ:
        return None
    pid, failure_fd = os.environ[_SUPERVISOR_VARIABLE].split()
    return _Supervisor(pid=int(pid), failure_fd=int(failure_fd))
