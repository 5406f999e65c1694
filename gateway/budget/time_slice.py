"""Keeps requests with much to do from holding the event loop for long."""

import asyncio
import time

from splitserve.gateway.budget.account import current_account

_SLICE_SECONDS = 0.002


class TimeSlice:
    """A short stretch of time on the event loop, which starts now."""

    def __init__(self) -> None:
        self._ends_at = time.monotonic() + _SLICE_SECONDS

    async def yield_if_over(self) -> None:
        """If the slice is used up, let other tasks run, and then start a new one.

        Only one such task goes on in each pass of the loop, so a pass stays short however many
        there are.
        """
        if time.monotonic() > self._ends_at:
            async with current_account().budget.next_slice:
                await asyncio.sleep(0)
            self._ends_at = time.monotonic() + _SLICE_SECONDS
