"""Queues that let only a few jobs compute at once, and choose which goes next."""

import heapq
import itertools
import threading
from concurrent.futures import Future
from typing import TypeAlias

Turn: TypeAlias = Future[None]  # It is done once the job may run.


class Lane:
    """Gives out a fixed number of turns, first to the job that is due first. It is thread-safe."""

    def __init__(self, num_turns: int) -> None:
        self._num_free = num_turns
        self._waiting: list[tuple[float, int, Turn]] = []  # a heap
        self._tie_breakers = itertools.count()
        self._lock = threading.Lock()

    def request(self, due_at: float) -> Turn:
        """Queue for a turn. It must be passed to `end`, whether or not it has come."""
        turn = Turn()
        with self._lock:
            self._push(turn, due_at)
            self._give_turns()
        return turn

    def swap(self, due_at: float) -> Turn:
        """End a turn that has come, and queue for another.

        The new one comes at once, unless a waiting job is due sooner.
        """
        turn = Turn()
        with self._lock:
            self._push(turn, due_at)
            self._num_free += 1
            self._give_turns()
        return turn

    def end(self, turn: Turn) -> None:
        """Pass a turn on to the next job, or leave the queue if it has not come."""
        if turn.cancel():
            return
        with self._lock:
            self._num_free += 1
            self._give_turns()

    def _push(self, turn: Turn, due_at: float) -> None:
        heapq.heappush(self._waiting, (due_at, next(self._tie_breakers), turn))

    def _give_turns(self) -> None:
        while self._num_free and self._waiting:
            _, _, turn = heapq.heappop(self._waiting)
            if turn.set_running_or_notify_cancel():
                self._num_free -= 1
                turn.set_result(None)
