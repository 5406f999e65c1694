"""Chooses each step's drafts: which drafter proposes for each sequence, and how many tokens."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from weakref import WeakKeyDictionary

from splitserve.decode.speculative.cost_model import (
    AcceptanceRate,
    Draft,
    DraftCandidate,
    StepCost,
    choose_draft_lengths,
)
from splitserve.decode.speculative.draft_model import ModelDrafter
from splitserve.decode.speculative.lookups import Lookup
from splitserve.engine.scheduling.sequence import Sequence

logger = logging.getLogger(__name__)

# Some of a draft model's work gains nothing at once: catching up on a sequence's tokens, and
# probing whether its acceptance rate has improved. That work has a budget of time, which earns
# this share of every decode step, and half of the time that drafts save.
_BUDGET_SHARE_OF_STEP = 0.015
# The budget's first and largest values, in multiples of a step's time.
_INITIAL_BUDGET_STEPS = 4
_MAX_BUDGET_STEPS = 50

# After this many steps without a draft, the scheduler waits for drafts only once in each interval.
_MAX_STEPS_WITHOUT_DRAFTS = 8
_RETRY_INTERVAL_STEPS = 16

# How many trials the acceptance rates remember.
_WORKER_WINDOW = 200
_SEQUENCE_WINDOW = 16


@dataclass
class _SequenceState:
    """A sequence's own acceptance rates, and its latest draft, which will update those rates."""

    acceptance: AcceptanceRate
    last_draft: Draft = field(default_factory=Draft)
    last_draft_start: int = 0  # the position of that draft's first token


class Speculator:
    """The scheduler's `DraftProposer`. It tries each `Lookup` first, and then a draft model."""

    def __init__(
        self,
        lookups: list[Lookup],
        model_drafter: ModelDrafter | None,
        max_rows: int,
        target_cost: StepCost | None,
        min_speedup: float = 1.0,
    ) -> None:
        """Draft up to `max_rows` tokens a step, if the expected speed-up reaches `min_speedup`.

        Without a `target_cost`, speculation is not adaptive: every draft is verified in full.
        """
        self._lookups = lookups
        self._model_drafter = model_drafter
        self._max_rows = max_rows
        self._target_cost = target_cost
        self._min_speedup = min_speedup
        self._acceptance = AcceptanceRate(window=_WORKER_WINDOW)
        self._states = WeakKeyDictionary[Sequence, _SequenceState]()
        self._num_steps_without_drafts = 0
        self._budget_seconds = math.inf
        if target_cost:
            self._budget_seconds = _INITIAL_BUDGET_STEPS * target_cost.step_seconds(1)

    def can_draft(self, sequences: list[Sequence]) -> bool:
        """Return whether it can ever have a draft for one of these sequences."""
        if self._model_drafter:
            return True
        return any(any(map(lookup.applies_to, sequences)) for lookup in self._lookups)

    def wants_to_wait(self) -> bool:
        """Return whether to delay the next step until the one in flight ends, to allow drafts.

        A draft must follow the tokens that the step in flight samples. But waiting stops steps from
        overlapping, so while no draft pays off, this seldom returns True.
        """
        self._num_steps_without_drafts += 1
        num_steps = self._num_steps_without_drafts
        is_due = num_steps < _MAX_STEPS_WITHOUT_DRAFTS or num_steps % _RETRY_INTERVAL_STEPS == 0
        return is_due or not self._target_cost

    def draft(
        self, sequences: list[Sequence], allocate: Callable[[Sequence, int], int]
    ) -> dict[Sequence, list[int]]:
        """Return the draft tokens for the next step. If drafting fails, the step has none."""
        try:
            drafts: dict[Sequence, Draft] = {}
            for sequence in sequences:
                if draft := self._propose(sequence):
                    drafts[sequence] = draft
            lengths: dict[Sequence, int] = {}
            for sequence, wanted_length in self._choose_lengths(drafts, sequences).items():
                if length := allocate(sequence, wanted_length):
                    lengths[sequence] = length
            self._run_draft_model(drafts, lengths)
        except Exception:
            logger.exception("drafting failed")
            return {}
        if lengths:
            self._num_steps_without_drafts = 0
        return {
            sequence: _before_end_token(sequence, drafts[sequence].tokens[:length])
            for sequence, length in lengths.items()
        }

    def _propose(self, sequence: Sequence) -> Draft | None:
        """Update a sequence's acceptance rates, and return its longest next draft, or None."""
        lookups = [lookup for lookup in self._lookups if lookup.applies_to(sequence)]
        if not lookups and not self._model_drafter:
            return None
        if sequence.logits_processor and sequence.logits_processor.is_slow:
            return None
        state = self._states.get(sequence)
        if not state:
            state = _SequenceState(AcceptanceRate(window=_SEQUENCE_WINDOW, parent=self._acceptance))
            self._states[sequence] = state
        # The tokens that followed show how good the last draft was, even if no step verified it.
        start = state.last_draft_start
        state.acceptance.update(state.last_draft, sequence.tokens[start : start + self._max_rows])

        draft = self._first_draft(sequence, lookups)
        state.last_draft = draft
        state.last_draft_start = len(sequence.tokens)
        del draft.kinds[sequence.num_tokens_left - 1 :]  # A step yields a draft plus one token.
        return draft if draft.kinds else None

    def _first_draft(self, sequence: Sequence, lookups: list[Lookup]) -> Draft:
        """Return the draft of the first lookup that has one, or else the draft model's."""
        for lookup in lookups:
            draft = lookup.propose(sequence)
            if draft.kinds:
                return draft
        return self._model_drafter.empty_draft() if self._model_drafter else Draft()

    def _choose_lengths(
        self, drafts: dict[Sequence, Draft], sequences: list[Sequence]
    ) -> Counter[Sequence]:
        """Return how many tokens of each draft to verify. `sequences` lists the whole step."""
        if not drafts and not self._model_drafter:
            return Counter()
        if self._target_cost:
            return self._adaptive_lengths(drafts, sequences, self._target_cost)
        # Take every draft's first token, then every second token, and so on while there are rows.
        rows = [
            (depth, sequence)
            for sequence, draft in drafts.items()
            for depth in range(len(draft.kinds))
        ]
        rows.sort(key=lambda row: row[0])
        return Counter(sequence for _, sequence in rows[: self._max_rows])

    def _adaptive_lengths(
        self, drafts: dict[Sequence, Draft], sequences: list[Sequence], target_cost: StepCost
    ) -> Counter[Sequence]:
        """Return the draft lengths that the cost model expects to be fastest.

        This also updates the time budget for the draft model's catching up and probing.
        """
        need_model = [sequence for sequence, draft in drafts.items() if not draft.tokens]
        catch_up_seconds = self._catch_ups_within_budget(need_model)
        candidates = {}
        for sequence, draft in drafts.items():
            if draft.tokens or sequence in catch_up_seconds:
                probs = self._states[sequence].acceptance.acceptance_probs(draft.kinds)
                candidates[sequence] = DraftCandidate(probs, len(sequence.tokens), draft.cost)
        context_lengths = [len(sequence.tokens) for sequence in sequences]
        lengths, speedup = choose_draft_lengths(
            candidates, context_lengths, target_cost, max_rows=self._max_rows
        )
        if speedup < self._min_speedup:
            lengths = Counter()
            speedup = 1

        step_seconds = target_cost.step_seconds(len(sequences), sum(context_lengths))
        earned_seconds = step_seconds * (_BUDGET_SHARE_OF_STEP + (speedup - 1) / 2)
        max_budget_seconds = _MAX_BUDGET_STEPS * step_seconds
        self._budget_seconds = min(self._budget_seconds + earned_seconds, max_budget_seconds)

        if self._model_drafter and catch_up_seconds and not lengths:
            # Probe with one token, since only a draft can show that the rate has improved.
            probed = next(iter(catch_up_seconds))
            probe_seconds = self._model_drafter.cost.step_seconds(1, len(probed.tokens))
            probe_seconds += target_cost.row_seconds(len(probed.tokens))
            if catch_up_seconds[probed] + probe_seconds <= self._budget_seconds:
                lengths[probed] = 1
                self._budget_seconds -= probe_seconds
        self._budget_seconds -= sum(catch_up_seconds.get(sequence, 0) for sequence in lengths)
        return lengths

    def _catch_ups_within_budget(self, sequences: list[Sequence]) -> dict[Sequence, float]:
        """Choose the sequences whose missing tokens the draft model can compute within its budget.

        Return the seconds that each of them would take.
        """
        catch_up_seconds = {}
        seconds_left = self._budget_seconds
        for sequence in sequences:
            assert self._model_drafter
            seconds = self._model_drafter.catch_up_seconds(sequence)
            if seconds <= max(0, seconds_left):
                catch_up_seconds[sequence] = seconds
                seconds_left -= seconds
        return catch_up_seconds

    def _run_draft_model(self, drafts: dict[Sequence, Draft], lengths: dict[Sequence, int]) -> None:
        """Run the draft model to generate the tokens of the chosen drafts that have none yet."""
        model_lengths = {
            sequence: length for sequence, length in lengths.items() if not drafts[sequence].tokens
        }
        if self._model_drafter and model_lengths:
            for sequence, tokens in self._model_drafter.propose(model_lengths).items():
                drafts[sequence].tokens = tokens


def _before_end_token(sequence: Sequence, tokens: list[int]) -> list[int]:
    """Cut a draft before its first end token, since no token needs to be sampled after that."""
    end_tokens = sequence.params.end_tokens if sequence.params else ()
    return list(takewhile(lambda token: token not in end_tokens, tokens))
