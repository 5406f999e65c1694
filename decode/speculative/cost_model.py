"""Estimates how likely a draft token is to be accepted, and whether verifying it saves time."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_PRIOR_TRIALS = 4  # A prior counts for as much as this many trials.
# A step of few rows waits for memory, which hides all but a third of each further row's work.
_MEMORY_BOUND_DIVISOR = 3


class StepCost(NamedTuple):
    """Predicts how many seconds a model's step takes. A row is one token of the step."""

    fixed: float = 0
    per_row: float = 0
    per_key: float = 0  # for each earlier token that each row attends to
    single_row: float = 0  # the whole of a step that has only one row

    def step_seconds(self, num_rows: int, num_keys: int = 0) -> float:
        """Return the time of a step. `num_keys` sums the context lengths of all its rows."""
        memory_bound = self.single_row + self.per_row * (num_rows - 1) / _MEMORY_BOUND_DIVISOR
        compute_bound = self.fixed + self.per_row * num_rows
        return max(memory_bound, compute_bound) + self.per_key * num_keys

    def row_seconds(self, num_keys: int) -> float:
        """Return the time that one more row adds to a step."""
        return self.per_row + self.per_key * num_keys


class DraftKind(NamedTuple):
    """A class of draft tokens that are accepted about equally often, such as forced text."""

    name: str
    prior: float  # the acceptance rate to assume until it has been measured


@dataclass
class Draft:
    """The tokens that a drafter proposes for one sequence.

    A draft model needs a step of its own for each token. So in its drafts, `tokens` stays empty
    until the draft has been chosen, and `cost` predicts the time of those steps.
    """

    kinds: list[DraftKind] = field(default_factory=list)  # one for each token
    tokens: list[int] = field(default_factory=list)
    cost: StepCost = field(default_factory=StepCost)


class DraftCandidate(NamedTuple):
    """What `choose_draft_lengths` needs to know of a draft."""

    acceptance_probs: list[float]  # for each token, that it and all before it are accepted
    context_length: int  # the length of its sequence
    cost: StepCost = StepCost()  # of the draft model, if one has yet to make the tokens


class AcceptanceRate:
    """Tracks how often draft tokens of each kind are right, over about the last `window` trials."""

    def __init__(self, window: int, parent: "AcceptanceRate | None" = None) -> None:
        """Start with no trials. A trial is one draft token, compared with the real token.

        Each trial is also passed on to `parent`, whose rates serve as this object's priors.
        """
        self._decay = 1 - 1 / window
        self._parent = parent
        self._hits_and_trials: dict[DraftKind, tuple[float, float]] = {}

    def rate(self, kind: DraftKind) -> float:
        """Return the chance that a token of this kind is right, if those before it are."""
        hits, trials = self._hits_and_trials.get(kind, (0, 0))
        prior = self._parent.rate(kind) if self._parent else kind.prior
        return (hits + _PRIOR_TRIALS * prior) / (trials + _PRIOR_TRIALS)

    def acceptance_probs(self, kinds: list[DraftKind]) -> list[float]:
        """Return, for each token of a draft, the chance that it and all before it are accepted."""
        rates = {kind: self.rate(kind) for kind in set(kinds)}
        return list(accumulate([rates[kind] for kind in kinds], mul))

    def update(self, draft: Draft, actual_tokens: list[int]) -> None:
        """Update the rates from a draft and the tokens that really followed, until they differ."""
        for kind, drafted, actual in zip(draft.kinds, draft.tokens, actual_tokens, strict=False):
            hits, trials = self._hits_and_trials.get(kind, (0, 0))
            hit = 1 if drafted == actual else 0
            self._hits_and_trials[kind] = (hits * self._decay + hit, trials * self._decay + 1)
            if not hit:
                break
        if self._parent:
            self._parent.update(draft, actual_tokens)


def choose_draft_lengths(
    candidates: Mapping[T, DraftCandidate],
    context_lengths: list[int],
    target_cost: StepCost,
    max_rows: int,
) -> tuple[Counter[T], float]:
    """Choose how many tokens of each draft to verify, to generate the most tokens a second.

    Return those lengths, and the expected speed-up over a step without drafts. `context_lengths`
    are those of all the step's sequences, with a draft or without. Draft tokens are added one by
    one, from the most expected tokens per second to the least, and the best total along the way is
    chosen.
    """
    # Each draft token as (expected tokens per second, depth in its draft, probability, sequence).
    rows = []
    for sequence, candidate in candidates.items():
        length = candidate.context_length
        seconds = target_cost.row_seconds(length) + candidate.cost.row_seconds(length)
        for depth, probability in enumerate(candidate.acceptance_probs, start=1):
            rows.append((probability / seconds, depth, probability, sequence))
    rows.sort(key=lambda row: -row[0])

    num_sequences = len(context_lengths)
    num_keys = sum(context_lengths)
    expected_tokens = float(num_sequences)
    drafter_seconds = 0.0
    num_drafter_steps = 0
    plain_rate = expected_tokens / target_cost.step_seconds(num_sequences, num_keys)
    best_rate = plain_rate
    best_num_rows = 0
    for num_rows, (_, depth, probability, sequence) in enumerate(rows[:max_rows], start=1):
        _, context_length, drafter_cost = candidates[sequence]
        expected_tokens += probability
        num_keys += context_length
        drafter_seconds += drafter_cost.row_seconds(context_length)
        # One step of the draft model serves every sequence, so each depth is paid for once.
        if drafter_cost.per_row and depth > num_drafter_steps:
            drafter_seconds = drafter_seconds + drafter_cost.step_seconds(1) - drafter_cost.per_row
            num_drafter_steps = depth
        target_seconds = target_cost.step_seconds(num_sequences + num_rows, num_keys)
        rate = expected_tokens / (target_seconds + drafter_seconds)
        if rate > best_rate:
            best_rate = rate
            best_num_rows = num_rows
    lengths = Counter(sequence for _, _, _, sequence in rows[:best_num_rows])
    return lengths, best_rate / plain_rate
