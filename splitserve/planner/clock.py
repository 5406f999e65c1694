"""Simulated time."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    """Time that jumps from one scheduled action to the next."""

    def __init__(self) -> None:
        self.now = 0.0
        self._order = itertools.count()  # Actions of the same time run in the order scheduled.
        self._actions: list[tuple[float, int, Callable[[], None]]] = []

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        """Schedule an action."""
        heapq.heappush(self._actions, (self.now + seconds, next(self._order), action))

    def run(self) -> None:
        """Run the actions until none is left."""
        while self._actions:
            self.now, _, action = heapq.heappop(self._actions)
            action()
