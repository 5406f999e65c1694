"""The engine's half of a fill: what a `Filler` calls, on the engine's thread.

A fill may have been cancelled by the time that a call about it arrives.
"""

from splitserve.engine.scheduling.admission import Admission
from splitserve.engine.scheduling.fill import TIERS, Delivery, Fill
from splitserve.engine.scheduling.sequence_table import Roster


class Filling:
    def __init__(self, roster: Roster, admission: Admission) -> None:
        self._roster, self._cache, self._admission = roster, roster.cache, admission

    def reserve(self, fill: Fill, cached: int) -> list[int] | None:
        """All the pages to write, or none: two fills that each had half would deadlock.

        `cached` is how many of the fill's tokens the source did not have to compute.
        """
        sequence = fill.sequence
        if not self._is_wanted(fill):
            return None
        sequence.meter.note_miss(max(cached, fill.start))
        if not self._admission.can_reserve(sequence):
            self._roster.requeue(sequence)
            return None
        self._roster.extend(sequence)
        end = self._cache.pages_for(len(fill.tokens))
        fill.undelivered = sequence.pages[sequence.published : end]
        self._cache.hold(fill.undelivered)
        return list(fill.undelivered)

    def deliver(self, fill: Fill, delivery: Delivery) -> None:
        sequence, meter = fill.sequence, fill.sequence.meter
        if not self._is_wanted(fill):
            return
        sequence.scores += delivery.scores
        if fill.source is not TIERS:
            meter.transferred += delivery.end - sequence.computed
        meter.tier_tokens.update(delivery.tier_tokens)
        meter.charge("queue", delivery.queue_seconds)
        meter.charge("transfer", delivery.transfer_seconds)
        count = self._cache.pages_for(delivery.end) - sequence.published
        self._cache.release(fill.undelivered[:count])
        del fill.undelivered[:count]
        arrived = self._roster.advance(sequence, delivery.end, cached_end=delivery.end)
        totals = self._roster.totals
        if fill.source is not TIERS:
            totals.peer_tokens += arrived
        elif "host" in delivery.tier_tokens:
            totals.host_tokens += arrived
        else:
            totals.storage_tokens += arrived
        if delivery.end == len(fill.tokens):
            self._roster.run(sequence)

    def end(self, fill: Fill) -> None:
        """An incomplete fill is only a cache miss: the sequence tries its next source."""
        self._roster.open_fills.remove(fill)
        self._cache.release(fill.undelivered)
        if self._is_wanted(fill):
            del self._roster.fill_of[fill.sequence]
            fill.sequence.sources.remove(fill.source)
            self._roster.requeue(fill.sequence)

    def stop_abandoned(self) -> None:
        """A fill outlives its own request only while another waits for its pages."""
        if abandoned := [each for each in self._roster.fill_of if each.abandoned]:
            awaited = set(map(self._roster.awaited_by, self._roster.waiting))
            for sequence in abandoned:
                if sequence not in awaited:
                    self._roster.finish(sequence)

    def _is_wanted(self, fill: Fill) -> bool:
        return self._roster.fill_of.get(fill.sequence) is fill
