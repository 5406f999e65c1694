"""The router on a simulated fleet, against one ideal cache and against round robin."""

import random

from benchmarks.routing import BLOCK_TOKENS, Setup, imbalance, simulate


def conversations():
    """Return a trace of sixty conversations of six turns each, under one system prompt."""
    rng = random.Random(0)
    trace = []
    for user in range(1, 61):
        seconds = rng.uniform(0, 60)
        blocks = [0]
        for turn in range(6):
            new_blocks = [user * 1000 + turn * 10 + index for index in range(rng.randint(1, 6))]
            blocks = blocks + new_blocks
            seconds += rng.uniform(5, 20)
            trace.append((seconds, blocks))
    return trace


def test_four_caches_hit_almost_like_one_and_share_the_load():
    trace = conversations()
    cache_tokens = 300 * BLOCK_TOKENS
    ideal = simulate(trace, Setup(num_workers=1, cache_tokens=4 * cache_tokens, speed=4))
    routed = simulate(trace, Setup(num_workers=4, cache_tokens=cache_tokens))
    in_turn = simulate(trace, Setup(num_workers=4, cache_tokens=cache_tokens, round_robin=True))
    assert routed.num_hits >= 0.96 * ideal.num_hits
    assert imbalance(routed.computed_pages) <= 1.25
    assert in_turn.num_hits < 0.7 * ideal.num_hits
