"""The engine's half of a fill: what a `Filler` calls, on the engine's thread.

A fill may have been cancelled by the time that a call about it arrives.
"""

from splitserve.engine.scheduling.admission import Admission
from splitserve.engine.scheduling.fill import TIERS, Delivery, Fill
from splitserve.engine.scheduling.sequence_table import SequenceTable


class Filling:
    def __init__(self, table: SequenceTable, admission: Admission) -> None:
        self._table, self._cache, self._admission = table, table.cache, admission

    def reserve(self, fill: Fill, cached: int) -> list[int] | None:
        """All the pages to write, or none: two fills that each had half would deadlock.

        `cached` is how many of the fill's tokens the source did not have to compute.
        """
        sequence = fill.sequence
        if not self._is_wanted(fill):
            return None
        sequence.stats.note_miss(max(cached, fill.start))
        if not self._admission.can_reserve(sequence):
            self._table.requeue(sequence)
            return None
        self._table.extend(sequence)
        end = self._cache.pages_for(len(fill.tokens))
        fill.undelivered = sequence.pages[sequence.published : end]
        self._cache.hold(fill.undelivered)
        return list(fill.undelivered)

    def deliver(self, fill: Fill, delivery: Delivery) -> None:
        sequence, stats = fill.sequence, fill.sequence.stats
        if not self._is_wanted(fill):
            return
        sequence.scores += delivery.scores
        if fill.source is not TIERS:
            stats.transferred += delivery.end - sequence.computed
        stats.tier_tokens.update(delivery.tier_tokens)
        stats.charge("queue", delivery.queue_seconds)
        stats.charge("transfer", delivery.transfer_seconds)
        count = self._cache.pages_for(delivery.end) - sequence.published
        self._cache.release(fill.undelivered[:count])
        del fill.undelivered[:count]
        arrived = self._table.advance(sequence, delivery.end, cached_end=delivery.end)
        totals = self._table.totals
        if fill.source is not TIERS:
            totals.peer_tokens += arrived
        elif "host" in delivery.tier_tokens:
            totals.host_tokens += arrived
        else:
            totals.storage_tokens += arrived
        if delivery.end == len(fill.tokens):
            self._table.run(sequence)

    def end(self, fill: Fill) -> None:
        """An incomplete fill is only a cache miss: the sequence tries its next source."""
        self._table.open_fills.remove(fill)
        self._cache.release(fill.undelivered)
        if self._is_wanted(fill):
            del self._table.fill_of[fill.sequence]
            fill.sequence.sources.remove(fill.source)
            self._table.requeue(fill.sequence)

    def stop_abandoned(self) -> None:
        """A fill outlives its own request only while another waits for its pages."""
        if abandoned := [each for each in self._table.fill_of if each.abandoned]:
            awaited = set(map(self._table.awaited_by, self._table.waiting))
            for sequence in abandoned:
                if sequence not in awaited:
                    self._table.finish(sequence)

    def _is_wanted(self, fill: Fill) -> bool:
        return self._table.fill_of.get(fill.sequence) is fill
