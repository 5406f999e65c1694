"""Chooses among workers by weighing the prefix that each holds against its load.

Costs are in tokens. The router has no clock and does no input or output.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from splitserve.gateway.prefix_index import PrefixIndex

# A token that is made again also pushes another out of a cache, and delays those behind it. In
# benchmarks/routing.py a weight of 4 loses 8% of the hits, this one 2%, and more gains little.
_MISS_WEIGHT = 16
# What a live sequence counts as, besides its prompt. A stream stays for all its output.
_SEQUENCE_TOKENS = {"prefill": 256, "decode": 2048}


@dataclass(eq=False)
class _Worker:
    bit: int
    sequence_tokens: int
    assigned: int  # all the work that it has been given, which breaks ties
    held: set[bytes] = field(default_factory=set)
    credits: Counter[bytes] = field(default_factory=Counter)
    # Credits of requests that have ended. They last until the worker's own word is surely here.
    expiring: list[list[Sequence[bytes]]] = field(default_factory=lambda: [[], []])
    ours: int = 0  # the load from this gateway, which is known at once
    others: int = 0  # the rest of the load that it last reported


class Placement(NamedTuple):
    address: str
    pages: int  # of the prompt, that it has or has been sent


class Booking:
    """A request on a worker. Its prefix is credited at once, so that others like it follow it."""

    def __init__(
        self, worker: _Worker, credit: Sequence[bytes], backlog: int, branches: int
    ) -> None:
        self._worker, self._credit = worker, credit
        self._backlog, self._streams = backlog, branches * worker.sequence_tokens
        worker.ours += backlog + self._streams
        worker.assigned += backlog + self._streams

    def prompt_done(self) -> None:
        self._worker.ours -= self._backlog
        self._backlog = 0

    def close(self) -> None:
        """Idempotent."""
        self._worker.ours -= self._backlog + self._streams
        self._worker.expiring[-1].append(self._credit)
        self._backlog, self._streams, self._credit = 0, 0, ()


class Router:
    def __init__(self) -> None:
        self._workers: dict[str, _Worker] = {}
        self._index, self._bits = PrefixIndex(), 0

    def reset(self, address: str, role: str) -> None:
        """A worker is new, or a snapshot of its cache follows."""
        if worker := self._workers.get(address):
            self.update(address, (), list(worker.held), 0, 0)
            return
        bit = next(1 << place for place in count() if not self._bits >> place & 1)
        assigned = min((each.assigned for each in self._workers.values()), default=0)
        self._workers[address] = _Worker(bit, _SEQUENCE_TOKENS[role], assigned)
        self._bits |= bit

    def forget(self, address: str) -> None:
        if worker := self._workers.pop(address, None):
            self._index.remove(worker.bit, [*worker.held, *worker.credits])
            self._bits &= ~worker.bit

    def update(
        self,
        address: str,
        added: Sequence[bytes],
        removed: Sequence[bytes],
        sequences: int,
        backlog_tokens: int,
    ) -> None:
        worker = self._workers[address]
        worker.held.difference_update(removed)
        worker.held.update(added)
        self._index.add(worker.bit, added)
        doubtful = list(removed)
        worker.expiring.append([])
        for name in (name for credit in worker.expiring.pop(0) for name in credit):
            worker.credits[name] -= 1
            if not worker.credits[name]:
                del worker.credits[name]
                doubtful.append(name)
        gone = (name for name in doubtful if name not in worker.held and name not in worker.credits)
        self._index.remove(worker.bit, gone)
        worker.others = max(0, sequences * worker.sequence_tokens + backlog_tokens - worker.ours)

    def rank(
        self, addresses: Iterable[str], names: Sequence[bytes], page_size: int, most: int = 1
    ) -> list[Placement]:
        """The best few, best first."""
        depths = list(self._index.depths(self._bits, names))
        costs = []
        for address in addresses:
            worker = self._workers[address]
            for depth, bits in depths:  # noqa: B007 (the depth of the first that matches)
                if bits & worker.bit:
                    break
            cost = worker.ours + worker.others - _MISS_WEIGHT * page_size * depth
            costs.append((cost, worker.assigned, address, depth))
        return [Placement(*best[2:]) for best in heapq.nsmallest(most, costs)]

    def holder(
        self, addresses: Iterable[str], names: Sequence[bytes], beyond: int
    ) -> Placement | None:
        """The worker that says that it holds the most of a chain, if more than `beyond` pages."""
        if beyond >= len(names):
            return None
        having = [each for each in addresses if names[beyond] in self._workers[each].held]
        bits = {self._workers[address].bit: address for address in having}
        for depth, deepest in list(self._index.depths(sum(bits), names))[-1:]:
            return Placement(bits[deepest & -deepest], depth)
        return None

    def book(
        self, place: Placement, names: Sequence[bytes], page_size: int, branches: int
    ) -> Booking:
        worker = self._workers[place.address]
        credit = [name for name in names if name not in worker.held]
        worker.credits.update(credit)
        self._index.add(worker.bit, credit)
        return Booking(worker, credit, (len(names) - place.pages) * page_size, branches)
