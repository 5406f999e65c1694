"""Drafts change no answer, and cost little when they are wrong."""

import random

import pytest

from splitserve.decode.speculative.cost_model import (
    Cost,
    Draft,
    DraftCandidate,
    DraftKind,
    best_lengths,
)
from splitserve.decode.speculative.lookups import Ngram
from splitserve.decode.speculative.speculator import Speculator
from tests.support.simulation import Simulation, expected_output

CPU, GPU = Cost(6.5, 2), Cost(6.5, 0.01)


class Oracle:
    """Each token that it guesses is right with this chance. It can also stand for a model."""

    def __init__(self, chance, cost=None):
        self.chance, self.cost, self._rng, self.seconds = chance, cost, random.Random(0), 0

    def tokens(self, sequence, count):
        right = expected_output(sequence.tokens, count)
        return [token + (self._rng.random() > self.chance) for token in right]

    def applies_to(self, sequence):
        return True

    def guess(self, sequence=None):
        clues = [DraftKind("oracle", 0.7)] * 6
        return Draft(clues, self.tokens(sequence, 6)) if sequence else Draft(clues, cost=self.cost)

    def seconds_behind(self, sequence):
        return 0

    def propose(self, lengths):
        self.seconds += self.cost.step * max(lengths.values())
        self.seconds += self.cost.row * sum(lengths.values())
        return {sequence: self.tokens(sequence, count) for sequence, count in lengths.items()}


def speed_up(oracle, streams, cost, tokens=150):
    """In simulated time."""
    drafters = ([], oracle) if oracle.cost else ([oracle], None)
    sim = Simulation(2000, drafting=Speculator(*drafters, 64, cost), max_running=streams)
    sim.check = lambda *args: None
    sequences, seconds = [sim.submit([n], tokens) for n in range(streams)], -oracle.seconds
    while step := sim.step():
        seconds += cost.of(sum(len(part.tokens) for part in step.slices.values()))
    assert sim.output(sequences[0]) == expected_output([0], tokens)
    return tokens * cost.of(streams) / (seconds + oracle.seconds)


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("drafter_cost", [None, Cost(2.5, 0.7)], ids=["lookup", "model"])
@pytest.mark.parametrize("chance", [0, 0.3, 0.6])
def test_poor_guesses_cost_under_five_percent(chance, drafter_cost, streams):
    assert speed_up(Oracle(chance, drafter_cost), streams, CPU, 400 // streams) > 0.95


@pytest.mark.parametrize(("drafter_cost", "least"), [(None, 2.5), (Cost(0.3, 0.1), 2.2)])
def test_good_guesses_are_used(drafter_cost, least):
    assert speed_up(Oracle(1, drafter_cost), 1, CPU) > least


def test_drafts_shorten_under_load_and_only_where_rows_cost():
    def length(streams, cost, keys=0):
        offers = dict.fromkeys(range(streams), DraftCandidate([0.8**n for n in range(1, 9)], keys))
        return best_lengths(offers, [keys] * streams, cost, 999)[0][0]

    assert [length(streams, CPU) for streams in (1, 4, 32)] == [4, 2, 0]
    assert length(32, GPU) == 8
    assert length(1, CPU._replace(key=0.001), keys=20_000) == 1


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], [3, 4, 5]),  # The longest match, and not the latest.
        ([1, 2, 1, 3, 4, 5, 1], [3, 4, 5]),
        ([7, 0xD800, 9, 0xD800, 9], [0xD800, 9, 0xD800]),
        ([1, 2, 3], []),
        ([1], []),
    ],
)
def test_ngram(tokens, expected):
    assert Ngram(3).guess(Simulation(9).submit(tokens, 9)).tokens == expected
