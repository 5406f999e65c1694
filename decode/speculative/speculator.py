"""Chooses each step's drafts."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from weakref import WeakKeyDictionary

from splitserve.decode.speculative.cost_model import (
    AcceptanceRate,
    Cost,
    Draft,
    DraftCandidate,
    best_lengths,
)
from splitserve.decode.speculative.draft_model import ModelDrafter
from splitserve.decode.speculative.lookups import Lookup
from splitserve.engine.scheduling.sequence import Sequence

logger = logging.getLogger(__name__)
# What a draft model does before it can pay, catching up or being tried again, comes out of
# savings. They are this share of all decoding, and half of what drafts gain.
_SAVED_SHARE = 0.015
_FIRST_SAVINGS, _MAX_SAVINGS = 4, 50  # in steps
_KEEN_STEPS, _RETRY_STEPS = 8, 16


@dataclass
class _Record:
    odds: AcceptanceRate
    guess: Draft
    position: int = 0  # where the guess begins


class Speculator:
    def __init__(
        self,
        lookups: list[Lookup],
        model: ModelDrafter | None,
        most_rows: int,
        cost: Cost | None,
        least_gain: float = 1.0,
    ) -> None:
        """`cost` is the target's. Without it every guess is checked in full."""
        self._lookups, self._model, self._most_rows = lookups, model, most_rows
        self._cost, self._least_gain = cost, least_gain
        self._odds, self._records = (
            AcceptanceRate(memory=200),
            WeakKeyDictionary[Sequence, _Record](),
        )
        self._savings = _FIRST_SAVINGS * cost.of(1) if cost else float("inf")
        self._idle_steps = 0

    def wants_to_wait(self, streams: list[Sequence]) -> bool:
        """A draft needs the token of the step in flight. While none pays, it seldom asks."""
        if not (self._model or any(own.applies_to(s) for own in self._lookups for s in streams)):
            return False
        self._idle_steps += 1
        keen = self._idle_steps < _KEEN_STEPS or self._idle_steps % _RETRY_STEPS == 0
        return keen or not self._cost

    def draft(
        self, streams: list[Sequence], make_room: Callable[[Sequence, int], int]
    ) -> dict[Sequence, list[int]]:
        try:
            guesses = {each: guess for each in streams if (guess := self._guess(each))}
            wanted = self._lengths(guesses, streams) if guesses or self._model else {}
            lengths = {each: room for each in wanted if (room := make_room(each, wanted[each]))}
            modelled = {each: n for each, n in lengths.items() if not guesses[each].tokens}
            if self._model and modelled:
                for sequence, tokens in self._model.propose(modelled).items():
                    guesses[sequence].tokens = tokens
        except Exception:
            logger.exception("drafting failed")
            return {}
        self._idle_steps *= not lengths
        return {each: _before_end(each, guesses[each].tokens[:n]) for each, n in lengths.items()}

    def _guess(self, sequence: Sequence) -> Draft | None:
        lookups = [each for each in self._lookups if each.applies_to(sequence)]
        if not (lookups or self._model) or (
            sequence.logits_processor and sequence.logits_processor.is_slow
        ):
            return None
        if not (record := self._records.get(sequence)):
            record = self._records[sequence] = _Record(AcceptanceRate(16, self._odds), Draft([]))
        # What came next tells of a guess even if it was not checked.
        record.odds.learn(record.guess, sequence.tokens[record.position :][: self._most_rows])
        found = (guess for each in lookups if (guess := each.guess(sequence)).clues)
        record.guess = next(found, self._model.guess() if self._model else Draft([]))
        record.position = len(sequence.tokens)
        del record.guess.clues[sequence.tokens_left - 1 :]
        return record.guess if record.guess.clues else None

    def _lengths(
        self, guesses: dict[Sequence, Draft], streams: list[Sequence]
    ) -> Counter[Sequence]:
        if not (cost := self._cost):
            rows = [(depth, each) for each in guesses for depth in range(len(guesses[each].clues))]
            return Counter(each for _, each in sorted(rows, key=lambda r: r[0])[: self._most_rows])
        behind = self._affordable([each for each, guess in guesses.items() if not guess.tokens])
        offers = {
            each: DraftCandidate(
                self._records[each].odds.chances(guess.clues), len(each.tokens), guess.cost
            )
            for each, guess in guesses.items()
            if guess.tokens or each in behind
        }
        contexts = [len(each.tokens) for each in streams]
        lengths, gain = best_lengths(offers, contexts, cost, self._most_rows)
        if gain < self._least_gain:
            lengths, gain = Counter(), 1
        step = cost.of(len(streams), sum(contexts))
        saved = step * (_SAVED_SHARE + (gain - 1) / 2)
        self._savings = min(self._savings + saved, _MAX_SAVINGS * step)
        if self._model and behind and not lengths:  # Only a trial can show better odds.
            tried = next(iter(behind))
            price = self._model.cost.of(1, len(tried.tokens)) + cost.of_row(len(tried.tokens))
            if behind[tried] + price <= self._savings:
                lengths[tried], self._savings = 1, self._savings - price
        self._savings -= sum(behind.get(each, 0) for each in lengths)
        return lengths

    def _affordable(self, sequences: list[Sequence]) -> dict[Sequence, float]:
        """Those that the savings can catch the model up with, and what each would take."""
        found, left = {}, self._savings
        for sequence in sequences:
            assert self._model
            if (seconds := self._model.seconds_behind(sequence)) <= max(0, left):
                found[sequence], left = seconds, left - seconds
        return found


def _before_end(sequence: Sequence, tokens: list[int]) -> list[int]:
    """Nothing follows an end token, so it needs no row."""
    ends = sequence.params.end_tokens if sequence.params else ()
    return list(takewhile(lambda token: token not in ends, tokens))
