"""Calls functions in a child process, where one that hangs, crashes or grows harms nothing else.

The child imports this module and each function's own, so both should be quick to import.
"""

import os
import pickle
import resource
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any, TypeVar

T = TypeVar("T")

# A child that gets no CPU time, as when it is stopped, would never reach its limit.
_WALL_SECONDS_PER_CPU_SECOND = 30


class HelperDiedError(Exception):
    """A call took too much CPU time, or crashed its process."""


class HelperProcess:
    """Runs one call at a time in a child, which starts at the first call and again after a death.

    A call may take `cpu_seconds`. It raises MemoryError if the child grows by `memory_bytes`. The
    child ends with this process.
    """

    def __init__(self, *, cpu_seconds: float, memory_bytes: int) -> None:
        self._cpu_seconds = cpu_seconds
        self._memory_bytes = memory_bytes
        self._thread = ThreadPoolExecutor(1, "helper")
        self._child: subprocess.Popen[bytes] | None = None

    def submit(self, function: Callable[..., T], *args: object) -> Future[T]:
        """Queue a call. The function, its arguments, and its result or error are pickled."""
        return self._thread.submit(self._call, function, args)

    def close(self) -> None:
        """Wait for the queued calls, and end the child."""
        self._thread.shutdown()
        self._end_child()

    def _call(self, function: Callable[..., T], args: tuple[object, ...]) -> T:
        if not self._child or self._child.poll() is not None:
            self._end_child()
            self._child = self._start_child()
        requests = self._child.stdin
        replies = self._child.stdout
        assert requests and replies
        try:
            pickle.dump((function, args), requests)
            requests.flush()
            if not _wait_readable(replies, _WALL_SECONDS_PER_CPU_SECOND * self._cpu_seconds):
                raise TimeoutError
            result: T | Exception = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._end_child()
            raise HelperDiedError from None
        if isinstance(result, Exception):
            raise result
        return result

    def _start_child(self) -> "subprocess.Popen[bytes]":
        code = f"from {__name__} import _serve; _serve({self._cpu_seconds}, {self._memory_bytes})"
        return subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # It misses the terminal's Ctrl-C.
        )

    def _end_child(self) -> None:
        if self._child:
            with suppress(BrokenPipeError), self._child:  # This closes its pipes, and reaps it.
                self._child.kill()
            self._child = None


def _wait_readable(pipe: IO[bytes], seconds: float) -> bool:
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return bool(poller.poll(seconds * 1e3))


def _serve(cpu_seconds: float, memory_bytes: int) -> None:
    """Answer calls on standard input, until the parent closes it."""
    with open("/proc/self/statm") as statm:
        max_bytes = int(statm.read().split()[0]) * resource.getpagesize() + memory_bytes
    with suppress(ValueError):  # The limit may be lower already.
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # The timer's signal then ends the process.
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            function, args = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            sys.stdout.buffer.write(pickle.dumps(_result_or_error(function, args)))
            sys.stdout.buffer.flush()
    os._exit(0)  # An ordinary exit would complain of a reply that could not be sent.


def _result_or_error(function: Callable[..., object], args: tuple[Any, ...]) -> object:
    try:
        return function(*args)
    except Exception as error:
        return error.with_traceback(None)  # Its frames may hold all the memory.
