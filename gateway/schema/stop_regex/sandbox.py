"""Runs patterns that need backtracking in helper processes, under limits of time and memory.

The `regex` module holds the GIL while it compiles, lets a search's stack grow to gigabytes, and
measures its timeout in the CPU time of all threads. So it gets processes of its own.
"""

import concurrent.futures
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from splitserve.errors import UnavailableError, first_line
from splitserve.gateway import budget
from splitserve.system.helper_process import HelperDiedError, HelperProcess

T = TypeVar("T")

# A request starts with this much CPU time for matching. Each token earns a little of it back.
_MAX_SECONDS = 0.1
_SECONDS_PER_TOKEN = 0.0005
# What takes longer, or has a larger pattern, goes to a second helper, so that others need not wait.
_QUICK_SECONDS = 0.005
_MAX_QUICK_SIZE = 5000
_POLL_SECONDS = 0.005

# These limits include compiling, and the CPU limit also ends a search that misses its timeout.
_quick_helper = HelperProcess(cpu_seconds=1, memory_bytes=128 << 20)
_slow_helper = HelperProcess(cpu_seconds=2, memory_bytes=128 << 20)


class Sandbox:
    """One request's use of the helpers. All of its choices and patterns share one limit of time."""

    def __init__(self) -> None:
        self._seconds_left = _MAX_SECONDS

    def count_token(self) -> None:
        """Allow the time for one more token."""
        self._seconds_left = min(_MAX_SECONDS, self._seconds_left + _SECONDS_PER_TOKEN)

    def run(self, function: Callable[..., tuple[T, float]], *args: object, size: int) -> T:
        """Call a function of `backtracking` for a pattern of this size, and return its result.

        Raise ValueError if the pattern is invalid, or passes a limit.
        """
        tries = [(_slow_helper, self._seconds_left)]
        if size <= _MAX_QUICK_SIZE:
            tries.insert(0, (_quick_helper, min(_QUICK_SECONDS, self._seconds_left)))
        for helper, seconds in tries:
            try:
                result, used_seconds = _wait(helper.submit(function, *args, max(0, seconds)))
            except (TimeoutError, HelperDiedError):
                continue
            except MemoryError:
                raise ValueError("takes too much memory") from None
            except OSError as error:
                raise UnavailableError(f"cannot start a process for stop_regex: {error}") from error
            except Exception as error:
                reason = first_line(error)
                raise ValueError(f"is not a usable regular expression: {reason}") from error
            self._seconds_left -= used_seconds
            return result
        raise ValueError("takes too long to match")


def _wait(call: concurrent.futures.Future[T]) -> T:
    """Return a call's result. The wait takes up a turn, so it is charged as CPU time."""
    try:
        while not call.done():
            started_at = time.monotonic()
            concurrent.futures.wait([call], _POLL_SECONDS)
            with suppress(LookupError):  # Outside a request, there is no account.
                budget.current_account().cpu_seconds += time.monotonic() - started_at
            budget.checkpoint()
        return call.result()
    finally:
        call.cancel()
