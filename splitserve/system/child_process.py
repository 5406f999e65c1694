"""How a process that `serve` or an `Engine` started stays tied to it."""

import os
import sys

from splitserve.system.host import die_with_parent

_VARIABLE = "SPLITSERVE_SUPERVISOR"


def child_environment(failure_fd: int) -> dict[str, str]:
    return {**os.environ, _VARIABLE: f"{os.getpid()} {failure_fd}"}


def die_with_supervisor() -> None:
    if _VARIABLE in os.environ:
        die_with_parent()
        if os.getppid() != int(os.environ[_VARIABLE].split()[0]):
            sys.exit(1)  # It died before the request.


def report_failure(message: str) -> None:
    """Every child may fail for one cause, so they tell the supervisor, which prints it once."""
    line = " ".join(message.splitlines())
    if _VARIABLE in os.environ:
        os.write(int(os.environ[_VARIABLE].split()[1]), line.encode()[:4000])
    else:
        print(f"splitserve: error: {line}", file=sys.stderr)
