"""Passes tokens on at once, or in bunches while the gateway is short of time.

Sending a stream its tokens costs much the same for one as for several.
"""

import asyncio
import time
from collections.abc import Callable

_REVIEW_SECONDS, _BUSY = 0.05, 0.85
_LEAST_GAP_SECONDS, _MAX_GAP_SECONDS = 0.005, 0.2


class TokenCoalescer:
    def __init__(self, deliver: Callable[[], None]) -> None:
        self._deliver, self._gap, self._delivered_at = deliver, 0.0, 0.0
        self._reviewed = time.monotonic(), time.thread_time()
        self._timer: asyncio.TimerHandle | None = None

    def ask(self) -> None:
        """There is something to deliver."""
        if self._timer:
            return
        if (wait := self._delivered_at + self._gap - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(wait, self._run)
        else:
            self._run()

    def _run(self) -> None:
        self._timer, self._delivered_at = None, time.monotonic()
        if (elapsed := self._delivered_at - self._reviewed[0]) > _REVIEW_SECONDS:
            worked = time.thread_time() - self._reviewed[1]
            self._gap = next_gap(self._gap, worked / elapsed, elapsed)
            self._reviewed = self._delivered_at, time.thread_time()
        self._deliver()


def next_gap(gap: float, busy: float, elapsed: float) -> float:
    """Between deliveries, after the event loop has been busy for this share of `elapsed`."""
    if busy > _BUSY:
        return min(_MAX_GAP_SECONDS, max(_LEAST_GAP_SECONDS, 1.5 * gap))
    gap *= 0.9 ** (elapsed / _REVIEW_SECONDS)
    return gap if gap >= _LEAST_GAP_SECONDS else 0.0
