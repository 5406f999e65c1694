"""Chooses among workers by weighing the prefix that each holds against its load.

Costs are in tokens. The router has no clock and does no input or output.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.gateway.cluster.prefix_index import PrefixIndex

# A token that is made again also pushes another out of a cache, and delays those behind it. In
# benchmarks/routing.py a weight of 4 loses 8% of the hits, this one 2%, and more gains little.
_MISS_WEIGHT = 16
# What a live sequence counts as, besides its prompt. A stream stays for all its output.
_SEQUENCE_TOKENS = {"prefill": 256, "decode": 2048}


@dataclass(eq=False)
class _Worker:
    slot: int
    sequence_tokens: int
    # Its row of the router's table, which lets a decision look at all workers at once.
    row: NDArray[np.int64]
    held: set[bytes] = field(default_factory=set)
    credits: Counter[bytes] = field(default_factory=Counter)
    # Credits of requests that have ended. They last until the worker's own word is surely here.
    expiring: list[list[Sequence[bytes]]] = field(default_factory=lambda: [[], []])
    # By a prefix's last page: how many new pages have been sent here to follow it.
    attracted: Counter[bytes] = field(default_factory=Counter)

    @property
    def bit(self) -> int:
        return 1 << self.slot


# The load from this gateway, the rest of the load as last reported, and all the work ever given.
_OURS, _OTHERS, _ASSIGNED = range(3)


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
        worker.row[_OURS] += backlog + self._streams
        worker.row[_ASSIGNED] += backlog + self._streams

    def prompt_done(self) -> None:
        if self._backlog:
            self._worker.row[_OURS] -= self._backlog
            self._backlog = 0

    def close(self) -> None:
        self._worker.row[_OURS] -= self._backlog + self._streams
        self._worker.expiring[-1].append(self._credit)


class Router:
    def __init__(self) -> None:
        self._workers: dict[str, _Worker] = {}
        self._slots: dict[str, int] = {}
        self._table = np.zeros((8, 3), np.int64)
        self._index, self._bits = PrefixIndex(), 0
        # Once a prefix has drawn more work to a worker than it is worth, others may as well have
        # it too. Or a system prompt would keep a quiet fleet on one worker, and in one cache.
        self._spent = PrefixIndex()

    def reset(self, address: str, role: str) -> None:
        """A worker is new, or a snapshot of its cache follows."""
        if worker := self._workers.get(address):
            self.update(address, (), list(worker.held), 0, 0)
            return
        slot = next(slot for slot in count() if not self._bits >> slot & 1)
        if slot == len(self._table):
            self._table = np.concatenate([self._table] * 2)
            for each in self._workers.values():
                each.row = self._table[each.slot]
        self._table[slot] = 0, 0, min((w.row[_ASSIGNED] for w in self._workers.values()), default=0)
        self._workers[address] = _Worker(slot, _SEQUENCE_TOKENS[role], self._table[slot])
        self._slots[address], self._bits = slot, self._bits | 1 << slot

    def forget(self, address: str) -> None:
        if worker := self._workers.pop(address, None):
            self._drop(worker, [*worker.held, *worker.credits])
            self._bits &= ~worker.bit
            del self._slots[address]
            worker.row = worker.row.copy()  # Its bookings outlive it, and its slot is reused.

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
        self._drop(
            worker, [n for n in doubtful if n not in worker.held and n not in worker.credits]
        )
        reported = sequences * worker.sequence_tokens + backlog_tokens
        worker.row[_OTHERS] = max(0, reported - worker.row[_OURS])

    def rank(
        self, addresses: Sequence[str], names: Sequence[bytes], page_size: int, most: int = 1
    ) -> list[Placement]:
        """The best few, best first. Of equals, the one that has been given the least."""
        depths, counted = np.zeros((2, len(self._table)), np.int64)
        for depth, bits in self._index.depths(self._bits, names):
            if depth:
                depths[self._members(bits)] = depth
                counted[self._members(bits & ~self._spent.holders(names[depth - 1]))] = depth
        slots = np.fromiter(map(self._slots.__getitem__, addresses), np.int64)
        ours, others, assigned = self._table[slots].T
        costs = ours + others - _MISS_WEIGHT * page_size * counted[slots]
        best = np.lexsort((assigned, costs))[:most]
        return [Placement(addresses[index], int(depths[slots[index]])) for index in best]

    def holder(
        self, addresses: Collection[str], names: Sequence[bytes], beyond: int
    ) -> Placement | None:
        """The worker that says that it holds the most of a chain, if more than `beyond` pages."""
        if beyond >= len(names) or not self._index.holders(names[beyond]):
            return None
        having = [each for each in addresses if names[beyond] in self._workers[each].held]
        bits = {self._workers[address].bit: address for address in having}
        for depth, deepest in list(self._index.depths(sum(bits), names))[-1:]:
            return Placement(bits[deepest & -deepest], depth)
        return None

    def book(
        self, place: Placement, names: Sequence[bytes], page_size: int, branches: int
    ) -> Booking:
        worker, missing = self._workers[place.address], len(names) - place.pages
        credit = [name for name in names if name not in worker.held]
        worker.credits.update(credit)
        self._index.add(worker.bit, credit)
        if place.pages:
            last = names[place.pages - 1]
            worker.attracted[last] += missing
            if worker.attracted[last] > _MISS_WEIGHT * place.pages:
                self._spent.add(worker.bit, [last])
        return Booking(worker, credit, missing * page_size, branches)

    def _members(self, bits: int) -> NDArray[np.bool_]:
        packed = np.frombuffer(bits.to_bytes(len(self._table) // 8, "little"), np.uint8)
        return np.unpackbits(packed, bitorder="little").view(np.bool_)

    def _drop(self, worker: _Worker, names: Sequence[bytes]) -> None:
        self._index.remove(worker.bit, names)
        self._spent.remove(worker.bit, (n for n in names if worker.attracted.pop(n, None)))
