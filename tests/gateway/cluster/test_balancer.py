"""Roles follow the demand, within their minimums and without flapping."""

import random
from itertools import pairwise

import pytest

from splitserve.gateway.cluster.advice import advise
from splitserve.gateway.cluster.balancer import Balancer, Demand, Sample


def play(demands, *, num_prefill=4, minimums=(1, 1), fixed=()):
    """Give eight workers a demand each second, and return how many prefill after each."""
    balancer = Balancer(*minimums)
    roles = {str(index): "prefill" if index < num_prefill else "decode" for index in range(8)}
    prompt_seconds = 0
    decode_seconds = 0
    counts = []
    for now, (prompts, streams) in enumerate(demands):
        prompt_seconds += prompts / 8
        decode_seconds += streams / 8
        samples = {
            address: Sample(
                role=role,
                can_change=address not in fixed,
                prompt_seconds=prompt_seconds,
                decode_seconds=decode_seconds,
                backlog_seconds=0,
                max_decode_share=1,
                fullness=0,
            )
            for address, role in roles.items()
        }
        balancer.observe(samples, now)
        roles |= balancer.changes()
        counts.append(list(roles.values()).count("prefill"))
    return counts


def test_roles_follow_a_swing():
    counts = play([(5, 1.5)] * 100 + [(1, 6)] * 300)
    assert counts[99] == 5
    assert counts[140] == 3
    assert counts[-1] <= 2  # A small gain does not undo a recent change, so this takes longer.


def test_minimums_hold_and_a_worker_that_cannot_change_keeps_its_role():
    assert max(play([(8, 0)] * 100, num_prefill=1)) > 3
    assert max(play([(8, 0)] * 100, num_prefill=1, minimums=(1, 5))) in (2, 3)
    assert play([(0, 0)] * 9, num_prefill=0, minimums=(2, 1))[-1] == 2
    assert max(play([(8, 0)] * 100, fixed=("4", "5", "6"))) == 5


def test_noise_and_idleness_change_little():
    rng = random.Random(0)
    counts = play([(rng.uniform(1, 6), rng.uniform(1, 6)) for _ in range(1000)])
    assert sum(a != b for a, b in pairwise(counts)) <= 4
    assert set(play([(2, 0.1)] * 100)) == {4}


@pytest.mark.parametrize(
    ("demand", "counts", "sentence"),
    [
        (Demand(0, 0), (1, 1), "The fleet is idle."),
        (Demand(0.3, 0.3), (1, 1), "The fleet has room to spare."),
        (Demand(1.2, 0.1), (1, 1), "Prefill is the bottleneck: add a prefill worker."),
        (Demand(2.8, 0.1), (1, 3), "Prefill is the bottleneck: give that role to a decode worker."),
        (Demand(0.1, 2), (1, 2), "Decode is the bottleneck: add a decode worker."),
        (Demand(0, 0), (1, 0), "No decode worker is ready, so no request can be served."),
    ],
)
def test_the_advice(demand, counts, sentence):
    assert advise(demand, *counts) == sentence
