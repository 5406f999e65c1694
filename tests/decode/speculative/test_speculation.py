"""Drafts change no answer, and cost little when they are wrong."""

import random

import pytest

from splitserve.decode.speculative.cost_model import (
    Draft,
    DraftCandidate,
    DraftKind,
    StepCost,
    choose_draft_lengths,
)
from splitserve.decode.speculative.lookups import NgramLookup
from splitserve.decode.speculative.speculator import Speculator
from tests.support.simulation import Simulation, expected_output

CPU = StepCost(fixed=6.5, per_row=2)
GPU = StepCost(fixed=6.5, per_row=0.01)
ORACLE_KINDS = [DraftKind("oracle", 0.7)] * 6


class Oracle:
    """Knows the simulated model's next tokens, and gets each right with a given chance."""

    def __init__(self, chance):
        self._chance = chance
        self._rng = random.Random(0)
        self.seconds = 0  # of simulated time, spent on drafting

    def tokens(self, sequence, count):
        right_tokens = expected_output(sequence.tokens, count)
        return [token + 1 if self._rng.random() > self._chance else token for token in right_tokens]


class OracleLookup(Oracle):
    """An oracle in the place of a `Lookup`."""

    def applies_to(self, sequence):
        return True

    def propose(self, sequence):
        return Draft(list(ORACLE_KINDS), self.tokens(sequence, len(ORACLE_KINDS)))


class OracleModel(Oracle):
    """An oracle in the place of a `ModelDrafter`."""

    def __init__(self, chance, cost):
        super().__init__(chance)
        self.cost = cost

    def empty_draft(self):
        return Draft(list(ORACLE_KINDS), cost=self.cost)

    def catch_up_seconds(self, sequence):
        return 0

    def propose(self, lengths):
        self.seconds += self.cost.fixed * max(lengths.values())
        self.seconds += self.cost.per_row * sum(lengths.values())
        return {sequence: self.tokens(sequence, count) for sequence, count in lengths.items()}


def speed_up(chance, drafter_cost, num_sequences, num_tokens=150):
    """Return the speed-up on a CPU in simulated time. A drafter with no cost is a lookup."""
    if drafter_cost:
        oracle = OracleModel(chance, drafter_cost)
        speculator = Speculator([], model_drafter=oracle, max_rows=64, target_cost=CPU)
    else:
        oracle = OracleLookup(chance)
        speculator = Speculator([oracle], model_drafter=None, max_rows=64, target_cost=CPU)
    sim = Simulation(2000, proposer=speculator, max_running=num_sequences)
    sim.check = lambda *args: None
    sequences = [sim.submit([token], num_tokens) for token in range(num_sequences)]
    target_seconds = 0
    while step := sim.step():
        num_rows = sum(len(slice_.tokens) for slice_ in step.slices.values())
        target_seconds += CPU.step_seconds(num_rows)
    assert sim.output(sequences[0]) == expected_output([0], num_tokens)
    plain_seconds = num_tokens * CPU.step_seconds(num_sequences)
    return plain_seconds / (target_seconds + oracle.seconds)


@pytest.mark.parametrize("num_sequences", [1, 3])
@pytest.mark.parametrize(
    "drafter_cost", [None, StepCost(fixed=2.5, per_row=0.7)], ids=["lookup", "model"]
)
@pytest.mark.parametrize("chance", [0, 0.3, 0.6])
def test_poor_drafts_cost_under_five_percent(chance, drafter_cost, num_sequences):
    assert speed_up(chance, drafter_cost, num_sequences, num_tokens=400 // num_sequences) > 0.95


@pytest.mark.parametrize(
    ("drafter_cost", "min_speed_up"), [(None, 2.5), (StepCost(fixed=0.3, per_row=0.1), 2.2)]
)
def test_good_drafts_are_used(drafter_cost, min_speed_up):
    assert speed_up(chance=1, drafter_cost=drafter_cost, num_sequences=1) > min_speed_up


def test_drafts_shorten_under_load_and_only_where_rows_cost():
    def length(num_sequences, cost, context_length=0):
        candidate = DraftCandidate([0.8**depth for depth in range(1, 9)], context_length)
        candidates = dict.fromkeys(range(num_sequences), candidate)
        lengths, _ = choose_draft_lengths(
            candidates, [context_length] * num_sequences, cost, max_rows=999
        )
        return lengths[0]

    assert [length(num_sequences, CPU) for num_sequences in (1, 4, 32)] == [4, 2, 0]
    assert length(32, GPU) == 8
    assert length(1, CPU._replace(per_key=0.001), context_length=20_000) == 1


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
    sequence = Simulation(9).submit(tokens, 9)
    assert NgramLookup(3).propose(sequence).tokens == expected
