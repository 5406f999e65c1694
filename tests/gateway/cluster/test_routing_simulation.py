import random

from benchmarks.routing import BLOCK_TOKENS, Setup, imbalance, simulate


def conversations():
    """Sixty of six turns each, under one system prompt."""
    rng, trace = random.Random(0), []
    for owner in range(1, 61):
        moment, blocks = rng.uniform(0, 60), [0]
        for turn in range(6):
            blocks = [
                *blocks,
                *(owner * 1000 + turn * 10 + own for own in range(rng.randint(1, 6))),
            ]
            trace.append((moment := moment + rng.uniform(5, 20), blocks))
    return trace


def test_four_caches_hit_almost_like_one_and_share_the_load():
    trace, size = conversations(), 300 * BLOCK_TOKENS
    ideal, routed = simulate(trace, Setup(1, 4 * size, speed=4)), simulate(trace, Setup(4, size))
    assert routed.hits >= 0.96 * ideal.hits
    assert imbalance(routed.computed) <= 1.25
    assert simulate(trace, Setup(4, size, round_robin=True)).hits < 0.7 * ideal.hits
