"""Decides what each step computes, and applies each step's outputs.

There are no separate prefill and decode steps. A step has one token of each decoding sequence,
and then chunks of prompts up to a budget. The scheduler and its parts have no tensors, threads or
clock of their own.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, repeat
from typing import TYPE_CHECKING, Any, Protocol

from splitserve.common.rates import Rates
from splitserve.engine.scheduling.admission import AdmissionController
from splitserve.engine.scheduling.batching import placed, take_slices
from splitserve.engine.scheduling.fill import Filler
from splitserve.engine.scheduling.fill_handler import FillHandler
from splitserve.engine.scheduling.pacing import StepTimer, work_of_step
from splitserve.engine.scheduling.policy import Policy
from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.sequence import Event, Listener, Sequence, SequenceStatus
from splitserve.engine.scheduling.sequence_table import SequenceTable
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.scheduling.starvation import StarvationGuard
from splitserve.engine.scheduling.states import States
from splitserve.engine.scheduling.step import Step
from splitserve.errors import SplitserveError
from splitserve.request import Embedding, Score, Token

if TYPE_CHECKING:
    from splitserve.engine.executor import Output
    from splitserve.engine.pooler import Pooler

_UNMEASURED_RATES = Rates.guess(step=0.01, token=0.001)


class DraftProposer(Protocol):
    """The scheduler's source of draft tokens, for speculative decoding."""

    def can_draft(self, sequences: list[Sequence]) -> bool:
        """Return whether it can ever have a draft for one of these sequences."""

    def wants_to_wait(self) -> bool:
        """Return whether to delay the next step until the one in flight ends, to allow drafts."""

    def draft(
        self, sequences: list[Sequence], allocate: Callable[[Sequence, int], int]
    ) -> dict[Sequence, list[int]]:
        """Propose the next tokens of some of these decoding sequences.

        `allocate(sequence, num_tokens)` gives a sequence pages for a draft, and returns how many
        draft tokens fit. A draft must be no longer than that, and shorter than what its sequence
        may still generate.
        """


class Scheduler:
    """Builds steps from the live sequences. The engine calls `schedule`, and later `commit`."""

    def __init__(
        self,
        cache: RadixCache,
        policy: Policy,
        filler: Filler | None,
        clock: Callable[[], float],
        proposer: DraftProposer | None = None,
        states: States | None = None,
        rates: Rates | None = None,
    ) -> None:
        """Start with no sequences. `rates` are a first guess, which the steps then correct."""
        self.cache = cache
        self.timer = StepTimer(rates or _UNMEASURED_RATES)
        self._proposer = proposer
        self.table = SequenceTable(cache, states or States(), filler, clock)
        self._admission = AdmissionController(self.table, policy)
        self._starvation = StarvationGuard(self.table)
        self.fills = FillHandler(self.table, self._admission)

    @property
    def policy(self) -> Policy:
        """The policy of the worker's present role."""
        return self._admission.policy

    def change_policy(self, policy: Policy) -> None:
        """Take another role's policy. The sequences that are here go on, and so does the cache."""
        self._admission.policy = policy
        # The workers that were to compute their prompts may now be waiting for this one.
        for sequence in list(self.table.waiting):
            sources = sequence.sources
            sequence.sources = [source for source in sources if not source.computes]
            self._admission.decline_lease(sequence)

    def add(self, sequence: Sequence) -> None:
        """Put a new sequence at the end of the queue."""
        self.table.waiting.add(sequence)
        self._starvation.note(sequence)
        self._admission.decline_lease(sequence)

    def lease_cached(self, sequence: Sequence) -> None:
        """Hold the pages of a sequence's cached prefix, for another worker to read.

        It needs no new page and no step, so it does not wait in the queue.
        """
        prefix_pages = self.table.cached_prefix(sequence, source=None)
        if not self.table.states.fits(sequence, len(prefix_pages)):
            prefix_pages = []
        sequence.truncate_to_lease(len(prefix_pages))
        self.table.waiting.add(sequence)
        self.table.admit(sequence, prefix_pages, source=None)

    def cancel(self, sequence: Sequence) -> None:
        """End a sequence. During a fill, it ends only once no other sequence awaits its pages."""
        sequence.is_cancelled = True
        if sequence.status is not SequenceStatus.FILLING:
            self.table.finish(sequence)

    def schedule(self) -> Step | None:
        """Return the next step, or None if nothing can be computed now.

        Without pipeline parallelism, call it only while at most one step is in flight.
        """
        table = self.table
        self.fills.finish_cancelled()
        now = table.clock()
        table.retention.expire(now)
        self._starvation.raise_stalled(self.policy.max_running, now)
        if table.in_flight and self._should_wait_for_drafts():
            return None
        # Nobody can be preempted until the steps in flight have ended.
        if not self._admission.grow_running() and table.in_flight:
            return None
        if not self._admission.admit_waiting() and table.in_flight:
            return None
        slices = take_slices(table, self.policy, self.timer.rates)
        if not slices:
            return None
        if self._proposer and not table.in_flight and _is_decode_only(slices):
            drafts = self._proposer.draft(list(slices), table.allocate_for_draft)
            for sequence, draft in drafts.items():
                slices[sequence] = sequence.with_draft(slices[sequence], draft)
        table.usage.add(slices, now)
        step = Step(slices, start_time=now)
        table.in_flight.append(step)
        return step

    def commit(self, outputs: Iterable["Output"]) -> None:
        """Apply the outputs of the oldest step in flight to its sequences.

        There is one output for each of `Slice.output_positions`, in the order of the slices.
        """
        step = self.table.in_flight.popleft()
        remaining_outputs: Iterator[Any] = iter(outputs)
        now = self.table.clock()
        self.timer.record(work_of_step(step.slices.values()), step.start_time, now)
        running = SequenceStatus.RUNNING  # An enum's lookup is slow.
        for sequence, slice_ in step.slices.items():
            if slice_.is_plain_decode:
                output = next(remaining_outputs)
                if sequence.status is running and self._check_output(sequence, output):
                    self.table.mark_decoded(sequence, slice_.end)
                    self._append_token(sequence, output, now)
            else:
                slice_outputs = list(islice(remaining_outputs, slice_.num_outputs))
                if sequence.status is not running:
                    continue
                if sequence.pooler:
                    self._commit_pooled(sequence, sequence.pooler, slice_.end, slice_outputs, now)
                else:
                    self._commit_slice(sequence, slice_, slice_outputs, now)
        for release in step.deferred_releases:
            release()

    def fail_step(self, error: SplitserveError) -> None:
        """Fail every sequence of the oldest step in flight, which could not be run."""
        for sequence in self.table.in_flight[0].slices:
            self.table.fail(sequence, error)
        self.commit(repeat(error))

    def flush(self) -> int:
        """Evict all that no sequence is using, and return how many KV pages that was."""
        self.table.states.pool.flush()
        self.table.images.flush(self.table.pinned_tiles())
        return self.cache.flush()

    def take_events(self) -> list[tuple[Listener, Event]]:
        """Return the events since the last call, each with the listener that it is for."""
        events = self.table.events
        self.table.events = []
        return events

    def _should_wait_for_drafts(self) -> bool:
        """Return whether speculation needs the step in flight to end before the next begins."""
        if not self._proposer:
            return False
        if any(slice_.num_draft_tokens for slice_ in self.table.in_flight[-1].slices.values()):
            return True  # Where a sequence goes on depends on how much of its draft is accepted.
        if not self._proposer.can_draft(self.table.admitted):
            return False  # The usual case, and quicker to tell than what follows.
        running = placed(self.table, self.policy)
        all_decoding = all(sequence.is_decoding for sequence in running)
        return all_decoding and self._proposer.can_draft(running) and self._proposer.wants_to_wait()

    def _commit_slice(
        self, sequence: Sequence, slice_: Slice, outputs: list[Any], now: float
    ) -> None:
        """Apply one slice's outputs, which are its prompt logprobs and then its samples."""
        table = self.table
        num_scores = len(slice_.scoring.targets) if slice_.scoring else 0
        for output in outputs[: num_scores + 1]:
            if not self._check_output(sequence, output):
                return
        sequence.scores += outputs[:num_scores]
        num_drafted = slice_.num_draft_tokens
        table.totals.computed_tokens += table.mark_computed(sequence, slice_.end - num_drafted)
        if not slice_.sampling_params:
            return
        if num_drafted:
            sequence.stats.count_draft_tokens(drafted=num_drafted, accepted=0)
            table.totals.drafted_tokens += num_drafted
        self._append_token(sequence, outputs[num_scores], now)
        if num_drafted:
            draft = slice_.tokens[-num_drafted:]
            self._verify_draft(sequence, draft, outputs[num_scores + 1 :], now)

    def _commit_pooled(
        self, sequence: Sequence, pooler: "Pooler", end: int, rows: list[Any], now: float
    ) -> None:
        """Pool the rows of a slice that stops at `end`, and after the last emit the embedding."""
        table = self.table
        for row in rows:
            pooler.add(row)
        table.totals.computed_tokens += table.mark_computed(sequence, end)
        if sequence.has_work_left:
            return
        result = pooler.result()
        if isinstance(result, SplitserveError):
            table.fail(sequence, result)
            return
        trace, _ = sequence.stats.token_trace(now)
        table.emit(sequence, Embedding(values=result, trace=trace))
        table.finish(sequence)

    def _verify_draft(
        self, sequence: Sequence, draft: list[int], outputs: list[Any], now: float
    ) -> None:
        """Accept draft tokens for as long as each equals the token sampled at its position.

        `outputs[i]` is the token that was sampled after `draft[i]`. It is appended to the sequence
        only if `draft[i]` is accepted.
        """
        for draft_token, output in zip(draft, outputs, strict=True):
            if draft_token != sequence.tokens[-1] or sequence.status is SequenceStatus.DONE:
                return
            if not self._check_output(sequence, output):
                return
            sequence.stats.count_draft_tokens(drafted=0, accepted=1)
            self.table.totals.accepted_tokens += 1
            self.table.mark_decoded(sequence, len(sequence.tokens))
            self._append_token(sequence, output, now)

    def _check_output(self, sequence: Sequence, output: Score | SplitserveError) -> bool:
        """Return whether an output is usable. An error or a NaN logprob fails the sequence."""
        if not isinstance(output, Score):
            self.table.fail(sequence, output)
            return False
        if math.isnan(output.logprob):
            self.table.fail(sequence, SplitserveError("the model's logits are not finite"))
            return False
        return True

    def _append_token(self, sequence: Sequence, sampled: Score, now: float) -> None:
        """Add a sampled token to a sequence, emit it, and finish the sequence if it is the last."""
        table = self.table
        token_id, logprob, top = sampled
        trace, untraced_ms = sequence.stats.token_trace(now)
        token = Token(token_id, logprob, trace, untraced_ms, top)
        if len(sequence.tokens) == sequence.prompt_length:
            token.prompt_scores = tuple(sequence.scores)
        token.finish = sequence.append(token_id)
        table.totals.generated_tokens += 1
        table.emit(sequence, token)
        if token.finish:
            table.finish(sequence)


def _is_decode_only(slices: dict[Sequence, Slice]) -> bool:
    """Return whether every slice computes just one token, and samples the next.

    Only such a step gets drafts. A step with a prompt in it is already full, so a draft would cost
    as much as it saves.
    """
    return all(slice_.sampling_params and len(slice_.tokens) == 1 for slice_ in slices.values())
