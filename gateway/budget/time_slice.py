"""Keeps one request from holding the event loop for long."""

import asyncio
import time

_SLICE_SECONDS = 0.002


class TimeSlice:
    """A short stretch of time on the event loop, which starts now."""

    def __init__(self) -> None:
        self._ends_at = time.monotonic() + _SLICE_SECONDS

    async def yield_if_over(self) -> None:
        """If the slice is used up, let other tasks run, and then start a new one."""
        if time.monotonic() > self._ends_at:
            await asyncio.sleep(0)
            self._ends_at = time.monotonic() + _SLICE_SECONDS
