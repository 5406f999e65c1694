"""The time that a request may take, counted from when its headers arrive."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from splitserve.errors import DeadlineError

# gRPC rounds a timeout up on the wire, so its caller gives up to this much before we would.
_ROUNDING_SECONDS = 0.05
_ROUNDING_FRACTION = 0.01


class Deadline:
    """A time limit that starts now, and is the shortest of the given timeouts.

    They are in seconds, and a timeout of None is no limit.
    """

    def __init__(self, *timeouts: float | None) -> None:
        self._timeout = min((timeout for timeout in timeouts if timeout is not None), default=None)
        self._started_at = time.monotonic()

    @property
    def remaining_seconds(self) -> float | None:
        """Return the time that is left, or None if there is no limit."""
        if self._timeout is None:
            return None
        return max(0, self._started_at + self._timeout - time.monotonic())

    @property
    def is_nearly_over(self) -> bool:
        """Return whether the time is up, or so nearly up that a gRPC caller may have timed out.

        A cancellation at this point most likely means that the caller's own deadline has passed.
        """
        if self._timeout is None:
            return False
        margin = _ROUNDING_SECONDS + _ROUNDING_FRACTION * self._timeout
        return time.monotonic() - self._started_at > self._timeout - margin

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        """Cancel the block when the time is up, and raise `DeadlineError`."""
        try:
            async with asyncio.timeout(self.remaining_seconds):
                yield
        except TimeoutError:
            raise DeadlineError(f"the request took more than {self._timeout:.3g} s") from None
