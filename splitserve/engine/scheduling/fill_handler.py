"""The scheduler's side of a fill: reserves its pages, and records them as they arrive."""

from collections.abc import Iterable

from splitserve.engine.scheduling.admission import AdmissionController
from splitserve.engine.scheduling.fill import TIERS, Delivery, Fill
from splitserve.engine.scheduling.sequence_table import SequenceTable


class FillHandler:
    """Applies what a `Filler` reports about its fills. It runs on the engine's thread.

    A fill may have been cancelled by the time that a call about it arrives.
    """

    def __init__(self, table: SequenceTable, admission: AdmissionController) -> None:
        self._table = table
        self._cache = table.cache
        self._admission = admission

    def reserve(self, fill: Fill) -> list[int] | None:
        """Allocate and return all the pages that a fill will write, or None if it must stop.

        A fill gets all its pages or none, because two fills that each had half would deadlock.
        """
        sequence = fill.sequence
        if not self._is_wanted(fill):
            return None
        if not self._admission.can_reserve(sequence):
            self._table.requeue(sequence)
            return None
        self._table.allocate_missing_pages(sequence)
        end_page = self._cache.num_pages_for(len(fill.tokens))
        fill.undelivered_pages = sequence.page_table[
            sequence.num_published_pages : end_page
        ].tolist()
        self._cache.hold(fill.undelivered_pages)
        return list(fill.undelivered_pages)

    def record_hits(self, fill: Fill, cached: int, recomputed: int = 0) -> None:
        """Record how many of a fill's tokens its source did not have to compute.

        `recomputed` is how many more matched there, but had no snapshot.
        """
        if not self._is_wanted(fill):
            return
        sequence = fill.sequence
        first_miss = max(cached, sequence.num_matched_tokens)
        sequence.stats.record_miss(first_miss)
        if fill.source.computes:
            sequence.stats.record_recomputed(first_miss, max(fill.start, cached + recomputed))

    def reserve_states(self, fill: Fill, end: int, offered: Iterable[int]) -> dict[int, int] | None:
        """Do as `States.reserve` does, unless the fill must stop."""
        return self._table.states.reserve(fill, end, offered) if self._is_wanted(fill) else None

    def deliver(self, fill: Fill, delivery: Delivery) -> None:
        """Record that a chunk has arrived. After the last one, the sequence starts running."""
        if not self._is_wanted(fill):
            return
        sequence = fill.sequence
        sequence.scores += delivery.scores
        sequence.is_foreign |= delivery.is_foreign

        stats = sequence.stats
        if fill.source is not TIERS:
            stats.num_transferred_tokens += delivery.end - sequence.num_computed_tokens
        stats.tier_tokens.update(delivery.tier_tokens)
        stats.encode_seconds += delivery.encode_seconds
        stats.reassign("queue", delivery.queue_seconds)
        stats.reassign("transfer", delivery.transfer_seconds)

        num_pages = self._cache.num_pages_for(delivery.end) - sequence.num_published_pages
        self._cache.release(fill.undelivered_pages[:num_pages])
        del fill.undelivered_pages[:num_pages]
        usable_end = self._table.states.accept(fill, delivery)
        num_new_tokens = stats.count_prompt_tokens(usable_end, cached_end=usable_end)
        self._table.mark_decoded(sequence, delivery.end)

        totals = self._table.totals
        if fill.source is not TIERS:
            totals.peer_tokens += num_new_tokens
        elif "host" in delivery.tier_tokens:
            totals.host_tokens += num_new_tokens
        else:
            totals.storage_tokens += num_new_tokens

        if usable_end == len(fill.tokens):
            self._table.start_running(sequence)

    def end(self, fill: Fill) -> None:
        """Release the pages that a fill still holds, now that it will write no more.

        An incomplete fill is only a cache miss: its sequence is queued to try its next source.
        """
        self._table.open_fills.remove(fill)
        self._cache.release(fill.undelivered_pages)
        self._table.states.end_fill(fill)
        if self._is_wanted(fill):
            del self._table.fill_of[fill.sequence]
            fill.sequence.sources.remove(fill.source)
            self._table.requeue(fill.sequence)

    def finish_cancelled(self) -> None:
        """End the sequences that were cancelled during a fill, unless others wait for its pages."""
        cancelled = [sequence for sequence in self._table.fill_of if sequence.is_cancelled]
        if not cancelled:
            return
        candidates = self._table.waiting.candidates(self._table.working)
        awaited = set(map(self._table.awaited_producer, candidates))
        for sequence in cancelled:
            # Its pixels have gone with its request, so the rest of such a fill might never come.
            if sequence not in awaited or sequence.images_left:
                self._table.finish(sequence)

    def _is_wanted(self, fill: Fill) -> bool:
        """Return whether the fill's sequence is still waiting for it."""
        return self._table.fill_of.get(fill.sequence) is fill
