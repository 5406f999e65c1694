"""The table of live sequences. No other code changes their status or releases their pages."""

from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import cast

from splitserve.engine.scheduling.encoder_cache import EncoderCache
from splitserve.engine.scheduling.fairness import Usage
from splitserve.engine.scheduling.fill import TIERS, Fill, Filler
from splitserve.engine.scheduling.job_queue import JobQueue
from splitserve.engine.scheduling.load import WorkerTotals
from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.retention import RetentionTracker
from splitserve.engine.scheduling.sequence import Event, Listener, Sequence, SequenceStatus
from splitserve.engine.scheduling.slice import new_page_table
from splitserve.engine.scheduling.states import States
from splitserve.engine.scheduling.step import Step
from splitserve.errors import SplitserveError
from splitserve.request import Source


class SequenceTable:
    """The scheduler's state, with the operations that keep sequences and the cache consistent.

    It makes no choices: `Scheduler` and `AdmissionController` decide, and call these methods.
    """

    def __init__(
        self, cache: RadixCache, states: States, filler: Filler | None, clock: Callable[[], float]
    ) -> None:
        self.cache = cache
        self.states = states
        self.clock = clock
        self.filler = filler
        self.waiting = JobQueue()
        self.admitted: list[Sequence] = []  # filling or running
        self.in_flight: deque[Step] = deque()  # scheduled and not yet committed, oldest first
        self.fill_of: dict[Sequence, Fill] = {}
        self.open_fills: set[Fill] = set()  # includes cancelled ones, which still hold pages
        self.events: list[tuple[Listener, Event]] = []  # for the engine to deliver
        self.totals = WorkerTotals()
        self.usage = Usage()
        self.images = EncoderCache()
        self.retention = RetentionTracker(cache, states)
        self.reserved_adapters: Counter[str] = Counter()  # for sequences that are yet to be added
        # Called with a namespace and page hashes when those pages are published, and again when
        # a sequence that used them finishes. The tiers save pages through it.
        self.on_pages_used: Callable[[bytes, list[bytes]], None] | None = None

    # Queries.

    @property
    def running(self) -> list[Sequence]:
        """The admitted sequences that are not waiting for a fill."""
        running = SequenceStatus.RUNNING  # This runs in every step, and an enum's lookup is slow.
        return [sequence for sequence in self.admitted if sequence.status is running]

    @property
    def working(self) -> list[Sequence]:
        """The admitted sequences that have something left to compute or to fetch."""
        return [sequence for sequence in self.admitted if sequence.has_work_left]

    @property
    def runnable(self) -> list[Sequence]:
        """The running sequences that have something left to compute. Each needs a place."""
        return [sequence for sequence in self.running if sequence.params or sequence.has_work_left]

    @property
    def may_hold_pages(self) -> bool:
        """True if there is any sequence, step or fill that may hold pages."""
        return bool(self.admitted or self.in_flight or self.open_fills)

    @property
    def may_release_pages_soon(self) -> bool:
        """True if pages may soon come free, when a step in flight or a cancelled fill ends."""
        cancelled_fills = self.open_fills.difference(self.fill_of.values())
        return bool(self.in_flight) or any(fill.undelivered_pages for fill in cancelled_fills)

    def pinned_tiles(self) -> set[bytes]:
        """Return the key of the tile that each running prompt needs next."""
        with_images = (sequence for sequence in self.running if sequence.images)
        return {span.key for sequence in with_images for span in sequence.images_left[:1]}

    def adapters_in_use(self) -> set[str]:
        """Return the digests of the adapters that a live sequence or a step in flight needs."""
        sequences = [*self.waiting, *self.admitted]
        for step in self.in_flight:
            sequences.extend(step.slices)
        return {sequence.adapter for sequence in sequences}.union(+self.reserved_adapters)

    def awaited_producer(self, sequence: Sequence) -> Sequence | None:
        """Return who is making the first page that a waiting sequence lacks, or its snapshot.

        It waits for no other tenant and no lower priority, whose turn may be far behind its own.
        """
        page_hashes = sequence.cacheable_hashes
        num_matched = self.cache.num_matched_pages(page_hashes)
        producer = None
        if num_matched < len(page_hashes):
            producer = cast(Sequence | None, self.cache.producer(page_hashes[num_matched]))
        if not producer and self.states.num_resumable_pages(page_hashes, num_matched) < num_matched:
            producer = self.states.producer(page_hashes[num_matched - 1])
        if (
            producer
            and producer.tenant == sequence.tenant
            and producer.priority >= sequence.priority
        ):
            return producer
        return None

    def num_resumable_pages(self, page_hashes: list[bytes]) -> int:
        """Return after how many of these pages the cache lets a sequence go on."""
        num_matched = self.cache.num_matched_pages(page_hashes)
        return self.states.num_resumable_pages(page_hashes, num_matched)

    def cached_prefix(self, sequence: Sequence, source: Source | None) -> list[int]:
        """Return the cached pages that a waiting sequence would start with.

        A fill brings its own snapshot, so it needs none here. But a lease has at least one page.
        """
        page_hashes = sequence.cacheable_hashes
        if not source:
            return self.cache.match(page_hashes[: self.num_resumable_pages(page_hashes)])
        max_tokens = sequence.tokens_from(source) - (source is not TIERS)
        return self.cache.match(page_hashes[: max_tokens // self.cache.page_size])

    def can_grow(self, sequence: Sequence, num_pages: int, *, spare_pages: int = 0) -> bool:
        """Return whether a sequence can have `num_pages` more pages, and leave some to spare."""
        has_pages = num_pages + spare_pages <= self.cache.num_available_pages()
        return has_pages and self.states.fits(sequence, len(sequence.page_table) + num_pages)

    # Changes of status.

    def admit(self, sequence: Sequence, prefix_pages: list[int], source: Source | None) -> None:
        """Take a sequence out of the queue with its cached prefix, and fill or compute the rest.

        The rest is filled if there is a `source`. Either way it is marked as pending, so that
        sequences with the same prefix wait for it.
        """
        self.waiting.remove(sequence)
        self.admitted.append(sequence)
        self.cache.hold(prefix_pages)
        self.cache.mark_pending(sequence.prefix_hashes[len(prefix_pages) :], sequence)
        sequence.page_table = new_page_table(prefix_pages)
        sequence.num_published_pages = len(prefix_pages)
        # The children of a foreign page are foreign, so the last page tells.
        sequence.is_foreign = bool(prefix_pages) and self.cache.is_foreign(prefix_pages[-1])
        prefix_end = len(prefix_pages) * self.cache.page_size
        self.mark_decoded(sequence, prefix_end)

        page_hashes = sequence.cacheable_hashes
        num_matched = max(len(prefix_pages), self.cache.num_matched_pages(page_hashes))
        usable_end = prefix_end
        if source:
            usable_end = self.num_resumable_pages(page_hashes) * self.cache.page_size
        sequence.num_matched_tokens = usable_end
        self.totals.cache_tokens += sequence.stats.count_prompt_tokens(usable_end, usable_end)
        self.states.admit(sequence, num_matched, will_fill=bool(source))
        if self.filler and source:
            self.filler.start(self._open_fill(sequence, source, prefix_end))
        else:
            sequence.stats.record_recomputed(prefix_end, num_matched * self.cache.page_size)
            self.start_running(sequence)

    def start_running(self, sequence: Sequence) -> None:
        """Let steps compute an admitted sequence, whose fill is complete if it had one."""
        self.fill_of.pop(sequence, None)
        sequence.status = SequenceStatus.RUNNING
        self.allocate_missing_pages(sequence)
        self._emit_progress(sequence)
        if sequence.is_cancelled:
            self.finish(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Release a sequence's pages, and put it back in the queue in order of arrival.

        Its full pages stay in the prefix cache, so it usually resumes where it stopped.
        """
        self._remove_admitted(sequence)
        sequence.status = SequenceStatus.WAITING
        sequence.stats.enter("queue", self.clock())
        self.waiting.add(sequence)
        if sequence.is_cancelled:
            self.finish(sequence)

    def fail(self, sequence: Sequence, error: SplitserveError) -> None:
        """End a sequence with an error, unless it has already ended."""
        if sequence.status is not SequenceStatus.DONE:
            self.emit(sequence, error)
            self.finish(sequence)

    def finish(self, sequence: Sequence) -> None:
        """End a sequence and release its pages. It may have any status, including DONE."""
        old_status = sequence.status
        # Set first: another thread confirms a lease only while its sequence is RUNNING.
        sequence.status = SequenceStatus.DONE
        if old_status is SequenceStatus.WAITING:
            self.waiting.remove(sequence)
        elif old_status is not SequenceStatus.DONE:
            self._report_pages(sequence, 0, sequence.num_published_pages)
            if sequence.retention:
                num_matched = self.cache.num_matched_pages(sequence.page_hashes)
                page_hashes = sequence.page_hashes[: min(sequence.num_published_pages, num_matched)]
                self.retention.retain(sequence.retention, page_hashes, self.clock())
            self._remove_admitted(sequence)

    # Changes of pages.

    def allocate_missing_pages(self, sequence: Sequence) -> None:
        """Give a sequence pages for all its tokens. The caller has checked that they exist."""
        self._allocate(sequence, sequence.num_missing_pages)

    def allocate_for_draft(self, sequence: Sequence, num_draft_tokens: int) -> int:
        """Try to give a sequence pages for a draft, and return how many draft tokens fit.

        It gets new pages only if the pool then still has a spare page for every admitted sequence.
        """
        length = len(sequence.tokens)
        num_missing = self.cache.num_pages_for(length + num_draft_tokens) - len(sequence.page_table)
        if num_missing > 0 and self.can_grow(sequence, num_missing, spare_pages=len(self.admitted)):
            self._allocate(sequence, num_missing)
        num_places = len(sequence.page_table) * self.cache.page_size - length
        return self.states.prepare(sequence, min(num_draft_tokens, num_places), is_draft=True)

    def mark_computed(self, sequence: Sequence, end: int) -> int:
        """Record that a step has computed the tokens before `end`, which may be the prompt's.

        Return how many of the prompt's tokens the sequence has in the pool for the first time.
        """
        num_new_tokens = sequence.stats.count_prompt_tokens(end, cached_end=0)
        self.mark_decoded(sequence, end)
        self._emit_progress(sequence)
        return num_new_tokens

    def mark_decoded(self, sequence: Sequence, end: int) -> None:
        """Record that the tokens before `end` are in the pool, and publish the pages now full."""
        sequence.num_computed_tokens = end
        if end > sequence.num_scheduled_tokens:
            sequence.num_scheduled_tokens = end
        num_full_pages = end // self.cache.page_size
        if num_full_pages > sequence.num_published_pages:
            self._publish(sequence, num_full_pages)

    def release_program(self, program: str) -> None:
        """Stop retaining a program's pages, including those of its sequences that are still live.

        Those sequences would otherwise retain pages as they end, since a cancelled program is
        released before they do.
        """
        self.retention.release(program)
        for sequence in (*self.waiting, *self.admitted):
            if sequence.retention and sequence.retention.program == program:
                sequence.retention = None

    def emit(self, sequence: Sequence, event: Event) -> None:
        """Queue an event for a sequence's listener."""
        self.events.append((sequence.listener, event))

    def _publish(self, sequence: Sequence, end_page: int) -> None:
        """Enter a sequence's pages before `end_page` in the prefix cache."""
        first_page = sequence.num_published_pages
        for index in range(first_page, end_page):
            page = sequence.page_table[index]
            published_page = self.cache.publish(
                page, sequence.page_hashes[index], is_foreign=sequence.is_foreign
            )
            sequence.is_foreign |= self.cache.is_foreign(published_page)
            sequence.page_table[index] = published_page
            if published_page != page:  # Another sequence computed the same page first.
                self._release([page])
        self._report_pages(sequence, first_page, end_page)
        sequence.num_published_pages = end_page
        if sequence.status is SequenceStatus.RUNNING:
            self.states.advance(sequence, first_page, self._defer)

    def _allocate(self, sequence: Sequence, num_pages: int) -> None:
        sequence.page_table.extend(self.cache.allocate(num_pages))
        self.states.grow(sequence)

    def _open_fill(self, sequence: Sequence, source: Source, start: int) -> Fill:
        tokens = tuple(sequence.tokens[: sequence.tokens_from(source)])
        fill = Fill(
            source=source,
            namespace=sequence.namespace,
            tokens=tokens,
            start=start,
            scoring=sequence.scoring_left(start, len(tokens)),
            sequence=sequence,
        )
        if sequence.tenant and fill.source.computes:
            self.usage.add_tokens(sequence, len(tokens) - start)
        sequence.status = SequenceStatus.FILLING
        sequence.stats.enter("prefill", self.clock())
        self.fill_of[sequence] = fill
        self.open_fills.add(fill)
        return fill

    def _report_pages(self, sequence: Sequence, first_page: int, end_page: int) -> None:
        if self.on_pages_used and first_page < end_page:
            self.on_pages_used(sequence.namespace, sequence.page_hashes[first_page:end_page])

    def _emit_progress(self, sequence: Sequence) -> None:
        """Tell a lease's reader which pages are ready.

        Nothing is sent during a fill, because a fill that fails releases the sequence's pages.
        """
        if sequence.kind == "prefill" and sequence.status is SequenceStatus.RUNNING:
            state_pages = {} if sequence.has_work_left else self.states.lend(sequence)
            self.emit(sequence, sequence.progress(state_pages))

    def _remove_admitted(self, sequence: Sequence) -> None:
        """Undo `admit`: cancel the sequence's fill, and release everything that it holds."""
        self.admitted.remove(sequence)
        fill = self.fill_of.pop(sequence, None)
        if self.filler and fill:
            self.filler.cancel(fill)
        self.cache.unmark_pending(sequence.page_hashes[sequence.num_published_pages :], sequence)
        self.states.remove(sequence, self._defer)
        self._release(sequence.page_table.tolist())
        sequence.page_table = new_page_table()
        sequence.num_scheduled_tokens = 0
        sequence.num_computed_tokens = 0
        sequence.num_published_pages = 0

    def _release(self, pages: list[int]) -> None:
        self._defer(partial(self.cache.release, pages))

    def _defer(self, release: Callable[[], None]) -> None:
        """Release pages now, or once the steps in flight have ended, as those may touch them."""
        if self.in_flight:
            self.in_flight[-1].deferred_releases.append(release)
        else:
            release()
