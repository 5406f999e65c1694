"""Every live sequence, and the only code that moves one between stages or gives up its pages."""

from bisect import insort
from collections import deque
from collections.abc import Callable

from splitserve.engine.scheduling.fill import Fill, Filler
from splitserve.engine.scheduling.load import Totals
from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.retention import Retainer
from splitserve.engine.scheduling.sequence import Event, Listener, Sequence, SequenceStatus
from splitserve.engine.scheduling.step import Step
from splitserve.errors import SplitserveError


class SequenceTable:
    def __init__(
        self, cache: RadixCache, filler: Filler | None, clock: Callable[[], float]
    ) -> None:
        self.cache, self.clock, self._filler = cache, clock, filler
        self.waiting: list[Sequence] = []  # oldest first
        self.admitted: list[Sequence] = []  # filling or running
        self.in_flight: deque[Step] = deque()
        self.fill_of: dict[Sequence, Fill] = {}
        self.open_fills: set[Fill] = set()  # includes cancelled ones, which still hold pages
        self.events: list[tuple[Listener, Event]] = []  # for the engine to take
        self.totals = Totals()
        # Is told of a namespace's pages when they get their names, and when they have been used.
        self.note_pages: Callable[[bytes, list[bytes]], None] | None = None
        self.retainer = Retainer(cache)

    @property
    def running(self) -> list[Sequence]:
        return [each for each in self.admitted if each.status is SequenceStatus.RUNNING]

    @property
    def pages_in_use(self) -> bool:
        return bool(self.admitted or self.in_flight or self.open_fills)

    @property
    def releasing(self) -> bool:
        """Whether a step or a cancelled fill may hold pages that it will soon let go."""
        cancelled = self.open_fills.difference(self.fill_of.values())
        return bool(self.in_flight) or any(fill.undelivered for fill in cancelled)

    def adapters_in_use(self) -> set[str]:
        stepping = (sequence for step in self.in_flight for sequence in step.slices)
        return {each.adapter for each in (*self.waiting, *self.admitted, *stepping)}

    def pages_short(self, sequence: Sequence) -> int:
        return max(0, self.cache.pages_for(sequence.length) - len(sequence.pages))

    def awaited_by(self, sequence: Sequence) -> object | None:
        """Who is making the first page that a waiting sequence lacks."""
        page_hashes = sequence.cacheable_hashes
        depth = self.cache.depth(page_hashes)
        return self.cache.producer(page_hashes[depth]) if depth < len(page_hashes) else None

    def admit(self, sequence: Sequence, prefix: list[int], min_fill_tokens: int) -> None:
        """Pin the cached prefix, promise the rest, and either fill it or compute it here."""
        self.waiting.remove(sequence)
        self.admitted.append(sequence)
        self.cache.hold(prefix)
        self.cache.promise(sequence.prefix_hashes[len(prefix) :], sequence)
        have = len(prefix) * self.cache.page_size
        sequence.pages, sequence.published = prefix, len(prefix)
        self.totals.cache_tokens += self.advance(sequence, have, cached_end=have)
        useful = (s for s in sequence.sources if sequence.tokens_from(s) - have >= min_fill_tokens)
        if self._filler and (source := next(useful, None)):
            tokens = tuple(sequence.tokens[: sequence.tokens_from(source)])
            scoring = sequence.unscored(have, len(tokens))
            fill = Fill(source, sequence.namespace, tokens, have, scoring, sequence)
            sequence.status, self.fill_of[sequence] = SequenceStatus.FILLING, fill
            sequence.stats.enter("prefill", self.clock())
            self.open_fills.add(fill)
            self._filler.start(fill)
        else:
            self.run(sequence)

    def run(self, sequence: Sequence) -> None:
        self.fill_of.pop(sequence, None)
        sequence.status = SequenceStatus.RUNNING
        self.extend(sequence)
        self._announce(sequence)
        if sequence.abandoned:
            self.finish(sequence)

    def extend(self, sequence: Sequence) -> None:
        """Give it pages for all its tokens. The caller has seen that there are enough."""
        sequence.pages += self.cache.allocate(self.pages_short(sequence))

    def room_for_draft(self, sequence: Sequence, tokens: int) -> int:
        """How many of them it has pages for. It gets more only if nobody could miss them."""
        short = self.cache.pages_for(len(sequence.tokens) + tokens) - len(sequence.pages)
        if 0 < short <= self.cache.available() - len(self.admitted):
            sequence.pages += self.cache.allocate(short)
        return min(tokens, len(sequence.pages) * self.cache.page_size - len(sequence.tokens))

    def advance(self, sequence: Sequence, end: int, cached_end: int = 0) -> int:
        """The tokens before `end` are in the pool: name the pages that they complete.

        Returns how many prompt tokens are there for the first time.
        """
        sequence.computed, sequence.scheduled = end, max(end, sequence.scheduled)
        new = sequence.stats.cover(end, cached_end)
        for index in range(sequence.published, end // self.cache.page_size):
            own = sequence.pages[index]
            sequence.pages[index] = self.cache.publish(own, sequence.page_hashes[index])
            if sequence.pages[index] != own:
                self._release([own])
        self._note(sequence, sequence.published, end // self.cache.page_size)
        sequence.published = end // self.cache.page_size
        self._announce(sequence)
        return new

    def tell(self, sequence: Sequence, event: Event) -> None:
        self.events.append((sequence.listener, event))

    def requeue(self, sequence: Sequence) -> None:
        """Its full pages stay in the cache, so it usually resumes where it stopped."""
        self._vacate(sequence)
        sequence.status = SequenceStatus.WAITING
        sequence.stats.enter("queue", self.clock())
        insort(self.waiting, sequence, key=lambda each: each.arrived)
        if sequence.abandoned:
            self.finish(sequence)

    def release_program(self, program: str) -> None:
        """A program that is cancelled says so before its sequences have ended."""
        self.retainer.release(program)
        for sequence in (*self.waiting, *self.admitted):
            if sequence.retention and sequence.retention.program == program:
                sequence.retention = None

    def fail(self, sequence: Sequence, error: SplitserveError) -> None:
        if sequence.status is not SequenceStatus.DONE:
            self.tell(sequence, error)
            self.finish(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Idempotent, from any stage."""
        # Set first: a lease is confirmed, on another thread, only while its stage is RUNNING.
        status, sequence.status = sequence.status, SequenceStatus.DONE
        if status is SequenceStatus.WAITING:
            self.waiting.remove(sequence)
        elif status is not SequenceStatus.DONE:
            self._note(sequence, 0, sequence.published)
            if sequence.retention:
                chain = sequence.page_hashes[
                    : min(sequence.published, self.cache.depth(sequence.page_hashes))
                ]
                self.retainer.keep(sequence.retention, chain, self.clock())
            self._vacate(sequence)

    def _note(self, sequence: Sequence, start: int, end: int) -> None:
        if self.note_pages and start < end:
            self.note_pages(sequence.namespace, sequence.page_hashes[start:end])

    def _announce(self, sequence: Sequence) -> None:
        """Not while it is filling: a fill that fails gives up the sequence's pages."""
        if sequence.params is None and sequence.status is SequenceStatus.RUNNING:
            self.tell(sequence, sequence.progress())

    def _vacate(self, sequence: Sequence) -> None:
        self.admitted.remove(sequence)
        if self._filler and (fill := self.fill_of.pop(sequence, None)):
            self._filler.cancel(fill)
        self.cache.withdraw(sequence.page_hashes[sequence.published :], sequence)
        self._release(sequence.pages)
        sequence.pages = []
        sequence.scheduled = sequence.computed = sequence.published = 0

    def _release(self, pages: list[int]) -> None:
        if self.in_flight:
            self.in_flight[-1].inherited.append(pages)
        else:
            self.cache.release(pages)
