"""Decides what each step computes, and which pages each sequence holds.

There are no phases: under one budget, each sequence's scheduled tokens catch up with its tokens.
The scheduler has no tensors, threads or clock of its own.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable

from splitserve.cache import RadixCache
from splitserve.engine.fill import Delivery, Fill, Filler
from splitserve.engine.policy import Policy
from splitserve.engine.sequence import Event, Listener, Sequence, Stage
from splitserve.engine.step import Sampled, Slice, Step
from splitserve.errors import SplitserveError, UnavailableError
from splitserve.request import Token


class Scheduler:
    def __init__(
        self, cache: RadixCache, policy: Policy, filler: Filler | None, clock: Callable[[], float]
    ) -> None:
        self.cache, self._policy, self._filler, self._clock = cache, policy, filler, clock
        self.waiting: list[Sequence] = []
        self.admitted: list[Sequence] = []  # filling or running
        self.events: list[tuple[Listener, Event]] = []  # for the caller to take
        self._in_flight: deque[Step] = deque()
        self._fills: dict[Sequence, Fill] = {}
        self._unended: set[Fill] = set()  # includes cancelled fills, which still hold pages
        self._abandoned: set[Sequence] = set()  # cancelled, but filling pages that others await

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.admitted or self._in_flight or self._unended)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        """Idempotent. A fill goes on for as long as another sequence waits for its pages."""
        if sequence.stage is Stage.FILLING:
            self._abandoned.add(sequence)
        else:
            self._finish(sequence)

    # The step.

    def schedule(self) -> Step | None:
        self._stop_unwanted_fills()
        self._grow()
        self._admit()
        slices = dict(self._plan())
        if not slices:
            return None
        self._in_flight.append(Step(slices))
        return self._in_flight[-1]

    def commit(self, samples: Iterable[Sampled]) -> None:
        """The oldest step in flight is done. There is a sample for each slice that asked."""
        step, samples = self._in_flight.popleft(), iter(samples)
        for sequence, part in step.slices.items():
            sampled = next(samples) if part.sample else None
            if sequence.stage is Stage.RUNNING:
                self._advance(sequence, part.end, cached_end=0)
                if sampled:
                    self._accept(sequence, sampled)
        for pages in step.inherited:
            self.cache.release(pages)

    def fail_step(self, error: SplitserveError) -> None:
        """The oldest step in flight could not be run."""
        step = self._in_flight[0]
        for sequence in step.slices:
            self._fail(sequence, error)
        self.commit(Sampled(0, math.nan) for _ in step.slices)

    def _grow(self) -> None:
        """Find a page for each sequence that has filled its last. The newest make way."""
        if not any(map(self._pages_short, self._running())):
            return
        for sequence in sorted(self._running(), key=lambda each: each.arrived):
            while sequence.stage is Stage.RUNNING and (short := self._pages_short(sequence)):
                if short <= self.cache.available():
                    sequence.pages += self.cache.allocate(short)
                elif self._in_flight:
                    return  # A victim's pages would come free only when the step ends.
                else:
                    self._requeue(max(reversed(self.admitted), key=lambda each: each.arrived))

    def _plan(self) -> Iterable[tuple[Sequence, Slice]]:
        now, policy, running = self._clock(), self._policy, self._running()
        streams = [each for each in running if each.decoding]
        prompts = sorted(
            (each for each in running if not each.decoding),
            key=lambda each: policy.order(each, now),
        )
        budget = policy.prompt_budget_beside_streams if streams else policy.prompt_budget
        for sequence in streams:
            if sequence.scheduled < len(sequence.tokens) and not self._pages_short(sequence):
                yield sequence, self._slice(sequence, 1, now)
        for sequence in prompts:
            if count := min(budget, len(sequence.tokens) - sequence.scheduled):
                budget -= count
                yield sequence, self._slice(sequence, count, now)

    def _slice(self, sequence: Sequence, count: int, now: float) -> Slice:
        generating = sequence.decoding and sequence.scheduled >= sequence.prompt_length
        sequence.meter.enter("decode" if generating else "prefill", now)
        start, end = sequence.scheduled, sequence.scheduled + count
        sequence.scheduled = end
        pages = sequence.pages[: self.cache.pages_for(end)]
        sample = sequence.params if end == len(sequence.tokens) else None
        return Slice(sequence.tokens[start:end], start, pages, sample)

    def _advance(self, sequence: Sequence, end: int, cached_end: int) -> None:
        """The tokens before `end` are in the pool: name the pages that they complete."""
        sequence.computed, sequence.scheduled = end, max(end, sequence.scheduled)
        sequence.meter.cover(end, cached_end)
        for index in range(sequence.published, end // self.cache.page_size):
            own = sequence.pages[index]
            sequence.pages[index] = self.cache.publish(own, sequence.names[index])
            if sequence.pages[index] != own:
                self._release([own])
        sequence.published = end // self.cache.page_size
        if sequence.params is None:
            self.events.append((sequence.listener, sequence.progress()))

    def _accept(self, sequence: Sequence, sampled: Sampled) -> None:
        if math.isnan(sampled.logprob):
            self._fail(sequence, SplitserveError("the model's logits are not finite"))
            return
        finish = sequence.append(sampled.token)
        sequence.meter.enter("decode", self._clock())
        self.events.append((sequence.listener, Token(*sampled, finish, sequence.meter.trace())))
        if finish:
            self._finish(sequence)

    # Admission.

    def _admit(self) -> None:
        if not self.waiting or len(self.admitted) >= self._policy.max_running:
            return
        now = self._clock()
        for sequence in self.waiting:
            sequence.matched = self.cache.depth(sequence.borrowable_names) * self.cache.page_size
        for sequence in sorted(self.waiting, key=lambda each: self._policy.order(each, now)):
            if len(self.admitted) >= self._policy.max_running:
                return
            if self._awaited_by(sequence):
                continue
            prefix = self.cache.match(sequence.borrowable_names)
            if self._fits(sequence, prefix):
                self._start(sequence, prefix, now)
            elif self.admitted or self._in_flight or self._unended:
                return  # Those behind it wait too, or small requests would starve a large one.
            else:
                message = "the pool has too few usable pages: a stalled transfer holds the rest"
                self._fail(sequence, UnavailableError(message))

    def _awaited_by(self, sequence: Sequence) -> object | None:
        """Who is making the first page that this sequence lacks."""
        names = sequence.borrowable_names
        depth = self.cache.depth(names)
        return self.cache.producer(names[depth]) if depth < len(names) else None

    def _fits(self, sequence: Sequence, prefix: list[int]) -> bool:
        """Whether there is room for all the rest of its tokens, without squeezing the others."""
        wanted = self.cache.pages_for(len(sequence.tokens)) - len(prefix)
        holders = [each for each in self.admitted if not self._unreserved(each)]
        if holders:
            wanted += sum(map(self._headroom, [sequence, *holders]))
            wanted += sum(map(self._pages_short, holders))
        return wanted <= self.cache.available(after_holding=prefix)

    def _headroom(self, sequence: Sequence) -> int:
        length, pages_for = len(sequence.tokens), self.cache.pages_for
        growth = min(self._policy.headroom_tokens, sequence.tokens_left)
        return pages_for(length + growth) - pages_for(length)

    def _start(self, sequence: Sequence, prefix: list[int], now: float) -> None:
        self.waiting.remove(sequence)
        self.admitted.append(sequence)
        self.cache.hold(prefix)
        self.cache.promise(sequence.borrowable_names[len(prefix) :], sequence)
        have = len(prefix) * self.cache.page_size
        sequence.pages, sequence.published = prefix, len(prefix)
        self._advance(sequence, have, cached_end=have)
        missing = sequence.borrowable - have
        if self._filler and sequence.sources and missing >= self._policy.min_fill_tokens:
            tokens = tuple(sequence.tokens[: sequence.borrowable])
            fill = Fill(sequence.sources[0], sequence.namespace, tokens, have, sequence)
            sequence.stage, self._fills[sequence] = Stage.FILLING, fill
            sequence.meter.enter("prefill", now)
            self._unended.add(fill)
            self._filler.start(fill)
        else:
            sequence.stage = Stage.RUNNING
            sequence.pages += self.cache.allocate(self._pages_short(sequence))

    # What a filler calls. A fill may have been cancelled by the time that its call arrives.

    def reserve_fill(self, fill: Fill) -> list[int] | None:
        """The pages to write, all of them. With no room, the sequence waits and tries again."""
        sequence = fill.sequence
        if self._fills.get(sequence) is not fill:
            return None
        if not self._fits(sequence, sequence.pages):
            self._requeue(sequence)
            return None
        sequence.pages += self.cache.allocate(self._pages_short(sequence))
        fill.undelivered = sequence.pages[sequence.published :][: self._undelivered(fill)]
        self.cache.hold(fill.undelivered)
        return list(fill.undelivered)

    def deliver_fill(self, fill: Fill, delivery: Delivery) -> None:
        sequence, now = fill.sequence, self._clock()
        if self._fills.get(sequence) is not fill:
            return
        sequence.meter.transferred += delivery.end - sequence.computed
        sequence.meter.charge("queue", delivery.queue_seconds)
        sequence.meter.charge("transfer", delivery.transfer_seconds)
        sequence.meter.enter("prefill", now)
        count = self.cache.pages_for(delivery.end) - sequence.published
        self.cache.release(fill.undelivered[:count])
        del fill.undelivered[:count]
        self._advance(sequence, delivery.end, delivery.cached)
        if delivery.end == len(fill.tokens):
            del self._fills[sequence]
            sequence.stage = Stage.RUNNING
            if sequence in self._abandoned:
                self._finish(sequence)

    def end_fill(self, fill: Fill) -> None:
        """If the fill is incomplete it is only a cache miss: the next source is tried."""
        self._unended.remove(fill)
        self.cache.release(fill.undelivered)
        if self._fills.get(fill.sequence) is fill:
            del self._fills[fill.sequence]
            fill.sequence.sources.remove(fill.source)
            self._requeue(fill.sequence)

    def _undelivered(self, fill: Fill) -> int:
        return self.cache.pages_for(len(fill.tokens) - fill.start)

    def _unreserved(self, sequence: Sequence) -> bool:
        return sequence.stage is Stage.FILLING and self._pages_short(sequence) > 0

    def _stop_unwanted_fills(self) -> None:
        if self._abandoned:
            for sequence in self._abandoned - set(map(self._awaited_by, self.waiting)):
                self._finish(sequence)

    # Leaving.

    def _requeue(self, sequence: Sequence) -> None:
        if sequence in self._abandoned:
            self._finish(sequence)
            return
        self._vacate(sequence)
        sequence.stage = Stage.WAITING
        sequence.meter.enter("queue", self._clock())
        self.waiting.append(sequence)

    def _fail(self, sequence: Sequence, error: SplitserveError) -> None:
        if sequence.stage is not Stage.DONE:
            self.events.append((sequence.listener, error))
            self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        if sequence.stage is Stage.WAITING:
            self.waiting.remove(sequence)
        elif sequence.stage is not Stage.DONE:
            self._vacate(sequence)
        self._abandoned.discard(sequence)
        sequence.stage = Stage.DONE

    def _vacate(self, sequence: Sequence) -> None:
        """Give up everything that admission granted."""
        self.admitted.remove(sequence)
        if self._filler and (fill := self._fills.pop(sequence, None)):
            self._filler.cancel(fill)
        self.cache.withdraw(sequence.names[sequence.published :], sequence)
        self._release(sequence.pages)
        sequence.pages = []
        sequence.scheduled = sequence.computed = sequence.published = 0

    def _release(self, pages: list[int]) -> None:
        if self._in_flight:
            self._in_flight[-1].inherited.append(pages)
        else:
            self.cache.release(pages)

    def _running(self) -> list[Sequence]:
        return [each for each in self.admitted if each.stage is Stage.RUNNING]

    def _pages_short(self, sequence: Sequence) -> int:
        return self.cache.pages_for(len(sequence.tokens)) - len(sequence.pages)
