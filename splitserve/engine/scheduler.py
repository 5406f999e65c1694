"""Decides what each step computes.

There are no phases: under one budget, each sequence's scheduled tokens catch up with its tokens.
The scheduler and its parts have no tensors, threads or clock of their own.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat

from splitserve.cache import RadixCache
from splitserve.engine.admission import Admission
from splitserve.engine.fill import Filler
from splitserve.engine.filling import Filling
from splitserve.engine.policy import Policy
from splitserve.engine.roster import Roster
from splitserve.engine.sequence import Event, Listener, Sequence, Slice, Stage
from splitserve.engine.step import Step
from splitserve.errors import SplitserveError
from splitserve.request import Score, Token


class Scheduler:
    def __init__(
        self, cache: RadixCache, policy: Policy, filler: Filler | None, clock: Callable[[], float]
    ) -> None:
        self.cache, self._policy = cache, policy
        self.roster = Roster(cache, filler, clock)
        self._admission = Admission(self.roster, policy)
        self.fills = Filling(self.roster, self._admission)

    def add(self, sequence: Sequence) -> None:
        self.roster.waiting.append(sequence)

    def lend(self, sequence: Sequence) -> None:
        """Pin what the cache has of a sequence. That takes no page and no step, so no turn."""
        prefix = self.cache.match(sequence.names)
        sequence.cut_to(len(prefix))
        self.add(sequence)
        self.roster.admit(sequence, prefix, self._policy.min_fill_tokens)

    def cancel(self, sequence: Sequence) -> None:
        sequence.abandoned = True
        if sequence.stage is not Stage.FILLING:
            self.roster.finish(sequence)

    def schedule(self) -> Step | None:
        """The next step. At most one other may be in flight."""
        self.fills.stop_abandoned()
        if not self._admission.grow() and self.roster.in_flight:
            return None  # Nobody can be preempted until the steps in flight have drained.
        self._admission.admit()
        if not (slices := dict(self._plan())):
            return None
        self.roster.in_flight.append(Step(slices))
        return self.roster.in_flight[-1]

    def commit(self, outputs: Iterable[Score | SplitserveError]) -> None:
        """The oldest step in flight is done. There is an output for each position that asked."""
        step, outputs = self.roster.in_flight.popleft(), iter(outputs)
        for sequence, part in step.slices.items():
            own = [next(outputs) for _ in part.output_positions]
            if sequence.stage is Stage.RUNNING:
                self._commit_slice(sequence, part, own)
        for pages in step.inherited:
            self.cache.release(pages)

    def fail_step(self, error: SplitserveError) -> None:
        """The oldest step in flight could not be run."""
        for sequence in self.roster.in_flight[0].slices:
            self.roster.fail(sequence, error)
        self.commit(repeat(error))

    def take_events(self) -> list[tuple[Listener, Event]]:
        events, self.roster.events = self.roster.events, []
        return events

    def _plan(self) -> Iterator[tuple[Sequence, Slice]]:
        """One token for each stream, then as much of the prompts as the budget allows."""
        now, policy, running = self.roster.clock(), self._policy, self.roster.running
        streams = [each for each in running if each.decoding]
        prompts = policy.ranked([each for each in running if not each.decoding], now)
        carries = self.roster.in_flight[-1].sample_indices() if self.roster.in_flight else {}
        for sequence in streams:
            if sequence.scheduled < sequence.length and not self.roster.pages_short(sequence):
                yield sequence, sequence.take_slice(1, now, carries.get(sequence))
        budget = policy.prompt_budget_beside_streams if streams else policy.prompt_budget
        scores = policy.score_budget
        for sequence in prompts:
            if count := sequence.affordable(budget, scores):
                part = sequence.take_slice(count, now)
                budget -= count
                scores -= len(part.scoring.targets) if part.scoring else 0
                yield sequence, part

    def _commit_slice(
        self, sequence: Sequence, part: Slice, outputs: list[Score | SplitserveError]
    ) -> None:
        scores = []
        for output in outputs:
            if isinstance(output, SplitserveError) or math.isnan(output.logprob):
                broken = SplitserveError("the model's logits are not finite")
                self.roster.fail(sequence, broken if isinstance(output, Score) else output)
                return
            scores.append(output)
        sampled = scores.pop() if part.sample else None
        sequence.scores += scores
        self.roster.totals.computed_tokens += self.roster.advance(sequence, part.end)
        if sampled:
            self._accept(sequence, sampled)

    def _accept(self, sequence: Sequence, sampled: Score) -> None:
        scores = tuple(sequence.scores) if len(sequence.tokens) == sequence.prompt_length else ()
        finish = sequence.append(sampled.token)
        self.roster.totals.generated_tokens += 1
        sequence.meter.enter("decode", self.roster.clock())
        self.roster.tell(sequence, Token(*sampled, finish, sequence.meter.trace(), scores))
        if finish:
            self.roster.finish(sequence)
