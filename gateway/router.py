"""Chooses among workers by weighing the prefix that each should hold against its load."""

from bisect import bisect_left
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class Router:
    """A prefix is credited to a worker at dispatch, so simultaneous requests for it follow it.

    Costs are in pages: those that a worker would have to make, and those that it is working on.
    """

    def __init__(self) -> None:
        self._credited: defaultdict[str, OrderedDict[bytes, None]] = defaultdict(OrderedDict)
        self._load: Counter[str] = Counter()

    def rank(self, workers: Sequence[str], names: Sequence[bytes]) -> list[str]:
        """Best first."""

        def cost(worker: str) -> tuple[int, int]:
            # A page that is moved again counts double: it also pushes another out of the cache.
            return 2 * self._missing(worker, names) + self._load[worker], len(
                self._credited[worker]
            )

        return sorted(workers, key=cost)

    @contextmanager
    def dispatch(self, worker: str, names: Sequence[bytes], capacity: int) -> Iterator[None]:
        """Count a request against a worker whose pool has `capacity` pages, while this is open."""
        work, credited = 1 + self._missing(worker, names), self._credited[worker]
        for name in reversed(names):  # As in the worker's cache, leaves are forgotten first.
            credited[name] = None
            credited.move_to_end(name)
        while len(credited) > capacity:
            credited.popitem(last=False)
        self._load[worker] += work
        try:
            yield
        finally:
            self._load[worker] -= work

    def _missing(self, worker: str, names: Sequence[bytes]) -> int:
        credited = self._credited[worker]
        return len(names) - bisect_left(names, True, key=lambda name: name not in credited)
