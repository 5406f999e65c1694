"""How likely a guessed token is, and whether it is worth its row."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_PRIOR_WEIGHT = 4  # in trials


class Cost(NamedTuple):
    """Of one step of a model, in seconds."""

    step: float = 0
    row: float = 0
    key: float = 0  # for each earlier token that each row attends to
    alone: float = 0  # A step of few rows waits for memory, which hides most of their work.

    def of(self, rows: int, keys: int = 0) -> float:
        few = self.alone + self.row * (rows - 1) / 3
        return max(few, self.step + self.row * rows) + self.key * keys

    def of_row(self, keys: int) -> float:
        return self.row + self.key * keys


class DraftCandidate(NamedTuple):
    chances: list[float]  # of each token of a draft
    keys: int  # the length of its sequence
    cost: Cost = Cost()  # of making each


class DraftKind(NamedTuple):
    """Why a token was guessed. Tokens with the same clue are right about as often."""

    name: str
    prior: float


@dataclass
class Draft:
    clues: list[DraftKind]
    tokens: list[int] = field(default_factory=list)  # A model's are made only if they are wanted,
    cost: Cost = field(default_factory=Cost)  # because each takes a step of that model.


class AcceptanceRate:
    """How often each clue has been right, over about `memory` trials."""

    def __init__(self, memory: int, wider: "AcceptanceRate | None" = None) -> None:
        """Where it has seen little, it goes by the wider odds."""
        self._kept, self._wider = 1 - 1 / memory, wider
        self._records: dict[DraftKind, tuple[float, float]] = {}

    def of(self, clue: DraftKind) -> float:
        hits, trials = self._records.get(clue, (0, 0))
        prior = self._wider.of(clue) if self._wider else clue.prior
        return (hits + _PRIOR_WEIGHT * prior) / (trials + _PRIOR_WEIGHT)

    def chances(self, clues: list[DraftKind]) -> list[float]:
        """A token is accepted only if all before it are."""
        odds = {clue: self.of(clue) for clue in set(clues)}
        return list(accumulate(map(odds.__getitem__, clues), mul))

    def learn(self, guess: Draft, actual: list[int]) -> None:
        for clue, guessed, token in zip(guess.clues, guess.tokens, actual, strict=False):
            hits, trials = self._records.get(clue, (0, 0))
            self._records[clue] = hits * self._kept + (guessed == token), trials * self._kept + 1
            if guessed != token:
                break
        if self._wider:
            self._wider.learn(guess, actual)


def best_lengths(
    offers: Mapping[T, DraftCandidate], streams: list[int], target: Cost, most_rows: int
) -> tuple[Counter[T], float]:
    """How much of each offer gives the most tokens a second, and how many times plain decoding's.

    `streams` are the lengths of all the step's sequences.
    """
    rows = []
    for owner, offer in offers.items():
        seconds = target.of_row(offer.keys) + offer.cost.of_row(offer.keys)
        rows += [(p / seconds, depth, p, owner) for depth, p in enumerate(offer.chances, 1)]
    rows.sort(key=lambda row: -row[0])
    tokens, keys, drafting, paid_depth = float(len(streams)), sum(streams), 0.0, 0
    plain = best = tokens / target.of(len(streams), keys)
    taken = 0
    for count, (_, depth, chance, owner) in enumerate(rows[:most_rows], 1):
        _, own_keys, cost = offers[owner]
        tokens, keys, drafting = tokens + chance, keys + own_keys, drafting + cost.of_row(own_keys)
        if cost.row and depth > paid_depth:  # One step of the drafter serves every stream.
            drafting, paid_depth = drafting + cost.of(1) - cost.row, depth
        if (rate := tokens / (target.of(len(streams) + count, keys) + drafting)) > best:
            best, taken = rate, count
    return Counter(row[-1] for row in rows[:taken]), best / plain
