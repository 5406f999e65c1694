"""Delivers tokens at once, or in batches while the gateway is short of CPU time.

Sending a client several tokens in one event costs about as much as sending one.
"""

import asyncio
import time
from collections.abc import Callable

_ADJUST_SECONDS = 0.05  # how often the interval between deliveries is adjusted
_BUSY_UTILIZATION = 0.85  # of the event loop's thread
_MIN_INTERVAL_SECONDS = 0.005
_MAX_INTERVAL_SECONDS = 0.2
_INTERVAL_GROWTH = 1.5
_INTERVAL_DECAY = 0.9


class TokenCoalescer:
    """Calls `deliver` when there are tokens, and spaces those calls out while the CPU is busy."""

    def __init__(self, deliver: Callable[[], None]) -> None:
        self._deliver = deliver
        self._interval = 0.0
        self._delivered_at = 0.0
        self._adjusted_at = time.monotonic()
        self._cpu_time_at_adjustment = time.thread_time()
        self._timer: asyncio.TimerHandle | None = None

    def schedule_delivery(self) -> None:
        """Deliver now, or as soon as the interval since the last delivery has passed."""
        if self._timer:
            return
        delay = self._delivered_at + self._interval - time.monotonic()
        if delay > 0:
            self._timer = asyncio.get_running_loop().call_later(delay, self._deliver_now)
        else:
            self._deliver_now()

    def _deliver_now(self) -> None:
        self._timer = None
        self._delivered_at = time.monotonic()
        elapsed = self._delivered_at - self._adjusted_at
        if elapsed > _ADJUST_SECONDS:
            cpu_time = time.thread_time()
            utilization = (cpu_time - self._cpu_time_at_adjustment) / elapsed
            self._interval = _next_interval(self._interval, utilization, elapsed)
            self._adjusted_at = self._delivered_at
            self._cpu_time_at_adjustment = cpu_time
        self._deliver()


def _next_interval(interval: float, utilization: float, elapsed: float) -> float:
    """Return the next interval between deliveries, in seconds.

    It grows if the event loop was busy in the last `elapsed` seconds. Otherwise it decays to 0.
    """
    if utilization > _BUSY_UTILIZATION:
        longer = max(_MIN_INTERVAL_SECONDS, _INTERVAL_GROWTH * interval)
        return min(_MAX_INTERVAL_SECONDS, longer)
    shorter = interval * _INTERVAL_DECAY ** (elapsed / _ADJUST_SECONDS)
    return shorter if shorter >= _MIN_INTERVAL_SECONDS else 0.0
