"""Shares a worker among jobs. A job is all the sequences of one API call.

Jobs take turns: every job's first sequence goes before any job's second, and so on. That order
decides who is admitted, who is in a step, and who is preempted. So a lone job gets the whole
worker, every job keeps its first turn, and jobs of one sequence are served in the policy's order.
"""

from bisect import insort
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from heapq import heapify, heappop, heapreplace
from itertools import chain

from splitserve.engine.scheduling.sequence import Sequence

MAX_CANDIDATES = 128
"""Admission considers only this many waiting sequences, so that a long queue slows no step."""


class JobQueue:
    """The waiting sequences, in a queue for each job with the oldest first."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, list[Sequence]] = {}
        self._heads: list[Sequence] = []  # the first of each queue, with the oldest first
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self._queues.values())

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence in order of arrival."""
        queue = self._queues.setdefault(sequence.job, [])
        insort(queue, sequence, key=arrival_time)
        self._length += 1
        if queue[0] is sequence:
            if len(queue) > 1:
                self._heads.remove(queue[1])
            insort(self._heads, sequence, key=arrival_time)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out of its job's queue."""
        queue = self._queues[sequence.job]
        if queue[0] is sequence:
            self._heads.remove(sequence)
            if len(queue) > 1:
                insort(self._heads, queue[1], key=arrival_time)
        queue.remove(sequence)
        self._length -= 1
        if not queue:
            del self._queues[sequence.job]

    def next_turn(self, admitted: Iterable[Sequence]) -> int:
        """Return the earliest turn that a waiting sequence has, after those of `admitted`."""
        num_admitted = _count_by_job(admitted)
        if not self._queues.keys() <= num_admitted.keys():
            return 0
        return min(num_admitted[job] for job in self._queues)

    def candidates(self, admitted: Iterable[Sequence]) -> list[Sequence]:
        """Return the sequences whose turns come next, after the turns that `admitted` have."""
        num_admitted = _count_by_job(admitted)
        # These include enough jobs that are at their first turn, so no later job can be chosen.
        heads = self._heads[: MAX_CANDIDATES + len(num_admitted)]
        queues = [self._queues[head.job] for head in heads]
        # Each entry is a job's next turn, that sequence's arrival, and where to find it.
        heap = [
            (num_admitted.get(queue[0].job, 0), queue[0].arrival_time, queue_index, 0)
            for queue_index, queue in enumerate(queues)
        ]
        heapify(heap)
        candidates: list[Sequence] = []
        while heap and len(candidates) < MAX_CANDIDATES:
            turn, _, queue_index, position = heap[0]
            queue = queues[queue_index]
            candidates.append(queue[position])
            if position + 1 < len(queue):
                arrival = queue[position + 1].arrival_time
                heapreplace(heap, (turn + 1, arrival, queue_index, position + 1))
            else:
                heappop(heap)
        return candidates


def turns(sequences: Iterable[Sequence], earlier: Iterable[Sequence] = ()) -> dict[Sequence, int]:
    """Return each sequence's turn: how many of its job come before it, here or in `earlier`."""
    counts = _count_by_job(earlier)
    turn_of = {}
    for sequence in sequences:
        turn = counts.get(sequence.job, 0)
        turn_of[sequence] = turn
        counts[sequence.job] = turn + 1
    return turn_of


def in_turns(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Return the sequences sorted by their turns. Those of one turn keep their order."""
    turn_of = turns(sequences)
    return sorted(turn_of, key=turn_of.__getitem__)


def num_ahead(turn: int, sequences: Iterable[Sequence]) -> int:
    """Return how many of these sequences go before a newcomer that has this turn."""
    counts = _count_by_job(sequences).values()
    return sum([count if count <= turn else turn + 1 for count in counts])


def arrival_time(sequence: Sequence) -> float:
    """Return the key that sorts the oldest sequence first."""
    return sequence.arrival_time


def _count_by_job(sequences: Iterable[Sequence]) -> Counter[Hashable]:
    """Return how many of these sequences each job has."""
    return Counter([sequence.job for sequence in sequences])
