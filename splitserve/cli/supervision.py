"""How a process that `serve` started stays tied to it."""

import ctypes
import os
import signal
import sys

_VARIABLE = "SPLITSERVE_SUPERVISOR"
_PR_SET_PDEATHSIG = 1


def child_environment(failure_fd: int) -> dict[str, str]:
    # The supervisor has shown the download. Its children find the files in the cache.
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_OFFLINE": "1"}
    return {
        "GRPC_VERBOSITY": "ERROR",
        **os.environ,
        **quiet,
        _VARIABLE: f"{os.getpid()} {failure_fd}",
    }


def die_with_supervisor() -> None:
    """Have the kernel kill this process when its supervisor dies, even by SIGKILL."""
    if _VARIABLE in os.environ:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(os.environ[_VARIABLE].split()[0]):
            sys.exit(1)  # It died before the request.


def report_failure(message: str) -> None:
    """Every child may fail for one cause, so they tell the supervisor, which prints it once."""
    line = " ".join(message.splitlines())
    if _VARIABLE in os.environ:
        os.write(int(os.environ[_VARIABLE].split()[1]), line.encode()[:4000])
    else:
        print(f"splitserve: error: {line}", file=sys.stderr)
