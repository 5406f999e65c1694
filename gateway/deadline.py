"""The time that a request has, counted from its headers."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from splitserve.errors import DeadlineError


class Deadline:
    def __init__(self, *limits: float | None) -> None:
        self._seconds = min((each for each in limits if each is not None), default=None)
        self._began = time.monotonic()

    @property
    def remaining(self) -> float | None:
        if self._seconds is None:
            return None
        return max(0, self._began + self._seconds - time.monotonic())

    @property
    def due(self) -> bool:
        """gRPC rounds a timeout up on the wire, so its caller gives up a little before we do."""
        return self._seconds is not None and (self.remaining or 0) < 0.05 + self._seconds / 100

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.remaining):
                yield
        except TimeoutError:
            raise DeadlineError(f"the request took more than {self._seconds:.3g} s") from None
