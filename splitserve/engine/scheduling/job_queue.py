"""The waiting sequences, kept so that those whose turns come next are quick to find."""

from bisect import insort
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from heapq import heapify, heappop, heapreplace
from itertools import chain

from splitserve.common.arithmetic import ceil_div
from splitserve.engine.scheduling.fairness import Turn, count_by_job
from splitserve.engine.scheduling.sequence import Sequence

MAX_CANDIDATES = 128
"""Admission considers only this many waiting sequences, so that a long queue slows no step."""


class JobQueue:
    """A queue for each job, in order of priority and then of arrival."""

    def __init__(self) -> None:
        self._queues: dict[tuple[str, Hashable], list[Sequence]] = {}  # by tenant and job
        self._heads: dict[str, list[Sequence]] = {}  # by tenant: its queues' first, in that order
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self._queues.values())

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. Its priority must not change until it is removed."""
        queue = self._queues.setdefault((sequence.tenant, sequence.job), [])
        heads = self._heads.setdefault(sequence.tenant, [])
        insort(queue, sequence, key=_queue_order)
        self._length += 1
        if queue[0] is sequence:
            if len(queue) > 1:
                heads.remove(queue[1])
            insort(heads, sequence, key=_queue_order)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out of its job's queue."""
        queue = self._queues[sequence.tenant, sequence.job]
        heads = self._heads[sequence.tenant]
        if queue[0] is sequence:
            heads.remove(sequence)
            if len(queue) > 1:
                insort(heads, queue[1], key=_queue_order)
        queue.remove(sequence)
        self._length -= 1
        if not queue:
            del self._queues[sequence.tenant, sequence.job]
        if not heads:
            del self._heads[sequence.tenant]

    def next_turns(self, admitted: Iterable[Sequence]) -> list[Turn]:
        """Return each waiting tenant's earliest turn, after the turns that `admitted` have."""
        num_admitted = count_by_job(admitted)
        return [_next_turn(heads, num_admitted) for heads in self._heads.values()]

    def candidates(self, admitted: Iterable[Sequence]) -> list[Sequence]:
        """Return the sequences whose turns come next, after the turns that `admitted` have."""
        num_admitted = count_by_job(admitted)
        candidates = []
        for heads in self._heads.values():
            count = ceil_div(MAX_CANDIDATES, len(self._heads))
            # These include enough jobs that are at their first turn, so no later job can be chosen.
            candidates += self._next_of(heads[: count + len(num_admitted)], num_admitted, count)
        return candidates

    def _next_of(
        self, heads: list[Sequence], num_admitted: Counter[Hashable], count: int
    ) -> list[Sequence]:
        queues = [self._queues[head.tenant, head.job] for head in heads]

        def entry(queue_index: int, position: int) -> tuple[float, int, float, int, int]:
            sequence = queues[queue_index][position]
            in_job = num_admitted.get(sequence.job, 0) + position
            return -sequence.priority, in_job, sequence.arrival_time, queue_index, position

        heap = [entry(queue_index, 0) for queue_index in range(len(queues))]
        heapify(heap)
        chosen: list[Sequence] = []
        while heap and len(chosen) < count:
            *_, queue_index, position = heap[0]
            chosen.append(queues[queue_index][position])
            if position + 1 < len(queues[queue_index]):
                heapreplace(heap, entry(queue_index, position + 1))
            else:
                heappop(heap)
        return chosen


def _queue_order(sequence: Sequence) -> tuple[float, float]:
    return -sequence.priority, sequence.arrival_time


def _next_turn(heads: list[Sequence], num_admitted: Counter[Hashable]) -> Turn:
    first = heads[0]
    in_job = num_admitted[first.job]
    for head in heads:
        if not in_job or head.priority < first.priority:
            break
        in_job = min(in_job, num_admitted[head.job])
    return Turn(first.tenant, first.priority, in_job)
