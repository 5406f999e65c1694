"""Decides what each step computes.

There are no phases: under one budget, each sequence's scheduled tokens catch up with its tokens.
The scheduler and its parts have no tensors, threads or clock of their own.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Protocol, cast

from splitserve.engine.scheduling.admission import Admission
from splitserve.engine.scheduling.fill import Filler
from splitserve.engine.scheduling.fill_handler import Filling
from splitserve.engine.scheduling.policy import Policy
from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.sequence import Event, Listener, Sequence, SequenceStatus, Slice
from splitserve.engine.scheduling.sequence_table import SequenceTable
from splitserve.engine.scheduling.step import Step
from splitserve.errors import SplitserveError
from splitserve.request import Score, Token


class Drafting(Protocol):
    def wants_to_wait(self, streams: list[Sequence]) -> bool:
        """Whether to let the step in flight end, so that the next can have drafts."""

    def draft(
        self, streams: list[Sequence], make_room: Callable[[Sequence, int], int]
    ) -> dict[Sequence, list[int]]:
        """Guesses at their next tokens. Each leaves a token to go, and has been made room for."""


class Scheduler:
    def __init__(
        self,
        cache: RadixCache,
        policy: Policy,
        filler: Filler | None,
        clock: Callable[[], float],
        drafting: Drafting | None = None,
    ) -> None:
        self.cache, self._policy, self._drafting = cache, policy, drafting
        self.table = SequenceTable(cache, filler, clock)
        self._admission = Admission(self.table, policy)
        self.fills = Filling(self.table, self._admission)

    def add(self, sequence: Sequence) -> None:
        self.table.waiting.append(sequence)

    def lend(self, sequence: Sequence) -> None:
        """Pin what the cache has of a sequence. That takes no page and no step, so no turn."""
        prefix = self.cache.match(sequence.page_hashes)
        sequence.cut_to(len(prefix))
        self.add(sequence)
        self.table.admit(sequence, prefix, self._policy.min_fill_tokens)

    def cancel(self, sequence: Sequence) -> None:
        sequence.abandoned = True
        if sequence.status is not SequenceStatus.FILLING:
            self.table.finish(sequence)

    def schedule(self) -> Step | None:
        """The next step. Without a pipeline, at most one other may be in flight."""
        self.fills.stop_abandoned()
        self.table.retainer.expire(self.table.clock())
        if self.table.in_flight and self._waits_for_drafts():
            return None
        if not self._admission.grow() and self.table.in_flight:
            return None  # Nobody can be preempted until the steps in flight have drained.
        self._admission.admit()
        if not (slices := dict(self._plan())):
            return None
        if self._drafting and not self.table.in_flight and self._only_streams(slices):
            drafts = self._drafting.draft([*slices], self.table.room_for_draft)
            for sequence, draft in drafts.items():
                slices[sequence] = sequence.with_draft(slices[sequence], draft)
        self.table.in_flight.append(Step(slices))
        return self.table.in_flight[-1]

    def commit(self, outputs: Iterable[Score | SplitserveError]) -> None:
        """The oldest step in flight is done. There is an output for each position that asked."""
        step, outputs = self.table.in_flight.popleft(), iter(outputs)
        for sequence, part in step.slices.items():
            own = [next(outputs) for _ in part.output_positions]
            if sequence.status is SequenceStatus.RUNNING:
                self._commit_slice(sequence, part, own)
        for pages in step.inherited:
            self.cache.release(pages)

    def fail_step(self, error: SplitserveError) -> None:
        """The oldest step in flight could not be run."""
        for sequence in self.table.in_flight[0].slices:
            self.table.fail(sequence, error)
        self.commit(repeat(error))

    def take_events(self) -> list[tuple[Listener, Event]]:
        events, self.table.events = self.table.events, []
        return events

    def _waits_for_drafts(self) -> bool:
        """Where a sequence goes on after a draft is not known until its step has ended."""
        if not self._drafting:
            return False
        if any(part.drafted for part in self.table.in_flight[-1].slices.values()):
            return True
        running = self.table.running
        return all(each.decoding for each in running) and self._drafting.wants_to_wait(running)

    @staticmethod
    def _only_streams(slices: dict[Sequence, Slice]) -> bool:
        """Beside a prompt a step is already full, and a draft would cost what it saves."""
        return all(part.sample and len(part.tokens) == 1 for part in slices.values())

    def _plan(self) -> Iterator[tuple[Sequence, Slice]]:
        """One token for each stream, then as much of the prompts as the budget allows."""
        now, policy, running = self.table.clock(), self._policy, self.table.running
        streams = [each for each in running if each.decoding]
        prompts = policy.ranked([each for each in running if not each.decoding], now)
        carries = self.table.in_flight[-1].sample_indices() if self.table.in_flight else {}
        ready = [s for s in streams if s.scheduled < s.length and not self.table.pages_short(s)]
        if policy.stages > 1:  # The first cannot take a token that the last has yet to sample.
            share = -(-len(streams) // policy.stages)
            ready = [each for each in ready if each.scheduled < len(each.tokens)][:share]
        for sequence in ready:
            yield sequence, sequence.take_slice(1, now, carries.get(sequence))
        budget = policy.prompt_budget_beside_streams if streams else policy.prompt_budget
        scores = policy.score_budget
        for sequence in prompts:
            if count := sequence.tokens_within_budget(budget, scores):
                part = sequence.take_slice(count, now)
                budget -= count
                scores -= len(part.scoring.targets) if part.scoring else 0
                yield sequence, part

    def _commit_slice(
        self, sequence: Sequence, part: Slice, outputs: list[Score | SplitserveError]
    ) -> None:
        """A draft is kept for as long as it is what was sampled."""
        table, scored = self.table, len(part.scoring.targets) if part.scoring else 0
        if not all(self._is_sound(sequence, output) for output in outputs[: scored + 1]):
            return
        sequence.scores += cast(list[Score], outputs[:scored])
        table.totals.computed_tokens += table.advance(sequence, part.end - part.drafted)
        if not part.sample:
            return
        sequence.stats.drafted += part.drafted
        table.totals.drafted_tokens += part.drafted
        sampled = cast(Score, outputs[scored])
        self._accept(sequence, sampled)
        draft = part.tokens[len(part.tokens) - part.drafted :]
        for guess, output in zip(draft, outputs[scored + 1 :], strict=True):
            if guess != sampled.token or sequence.status is SequenceStatus.DONE:
                return
            if not self._is_sound(sequence, output):
                return
            sequence.stats.accepted += 1
            table.totals.accepted_tokens += 1
            table.advance(sequence, len(sequence.tokens))
            self._accept(sequence, sampled := cast(Score, output))

    def _is_sound(self, sequence: Sequence, output: Score | SplitserveError) -> bool:
        """If it is not, the sequence fails."""
        if isinstance(output, Score) and not math.isnan(output.logprob):
            return True
        broken = SplitserveError("the model's logits are not finite")
        self.table.fail(sequence, broken if isinstance(output, Score) else output)
        return False

    def _accept(self, sequence: Sequence, sampled: Score) -> None:
        scores = tuple(sequence.scores) if len(sequence.tokens) == sequence.prompt_length else ()
        finish = sequence.append(sampled.token)
        self.table.totals.generated_tokens += 1
        sequence.stats.enter("decode", self.table.clock())
        self.table.tell(sequence, Token(*sampled, finish, sequence.stats.trace(), scores))
        if finish:
            self.table.finish(sequence)
