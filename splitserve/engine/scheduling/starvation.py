"""Bounds how long higher priorities can hold a sequence back, by raising it above them all.

Only a few of a tenant's sequences are raised at a time, the oldest first. If all that had waited
were raised, priorities would mean nothing under overload, which is when they matter.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from splitserve.common.arithmetic import ceil_div
from splitserve.engine.scheduling.fairness import arrival_time
from splitserve.engine.scheduling.sequence import Sequence, SequenceStatus
from splitserve.engine.scheduling.sequence_table import SequenceTable

MAX_STALL_SECONDS = 10.0
_PLACES_PER_RAISED = 8
_CHECK_SECONDS = 1.0


class _Progress(NamedTuple):
    """The furthest that a sequence has got, and when. Recomputing after a preemption is none."""

    num_tokens: int
    time: float


class StarvationGuard:
    """Watches the progress of the sequences that have a higher priority before them."""

    def __init__(self, table: SequenceTable) -> None:
        self._table = table
        self._progress: dict[Sequence, _Progress] = {}
        self._next_check = 0.0
        self._is_needed = False

    def note(self, sequence: Sequence) -> None:
        """Note a new sequence. Until one has a priority, there is nothing to watch."""
        self._is_needed |= sequence.priority != 0

    def raise_stalled(self, max_running: int, now: float) -> None:
        """Raise the sequences that have made no progress for `MAX_STALL_SECONDS`."""
        if not self._is_needed or now < self._next_check:
            return
        self._next_check = now + _CHECK_SECONDS
        live = [*self._table.waiting, *self._table.working]
        self._is_needed = any(sequence.priority for sequence in live)
        self._progress = {sequence: self._progress_of(sequence, now) for sequence in live}
        by_tenant: defaultdict[str, list[Sequence]] = defaultdict(list)
        for sequence in live:
            by_tenant[sequence.tenant].append(sequence)
        for sequences in by_tenant.values():
            self._raise_oldest(sequences, ceil_div(max_running, _PLACES_PER_RAISED), now)

    def _progress_of(self, sequence: Sequence, now: float) -> _Progress:
        progress = self._progress.get(sequence) or _Progress(0, sequence.arrival_time)
        if sequence.num_computed_tokens > progress.num_tokens:
            return _Progress(sequence.num_computed_tokens, now)
        return progress

    def _raise_oldest(self, sequences: list[Sequence], max_raised: int, now: float) -> None:
        unraised = [sequence for sequence in sequences if sequence.priority < math.inf]
        highest = max((sequence.priority for sequence in unraised), default=0)
        stalled = [
            sequence
            for sequence in unraised
            if sequence.priority < highest
            and now - self._progress[sequence].time >= MAX_STALL_SECONDS
        ]
        num_free = max(0, max_raised - (len(sequences) - len(unraised)))
        for sequence in sorted(stalled, key=arrival_time)[:num_free]:
            is_waiting = sequence.status is SequenceStatus.WAITING
            if is_waiting:
                self._table.waiting.remove(sequence)
            sequence.priority = math.inf
            if is_waiting:
                self._table.waiting.add(sequence)
