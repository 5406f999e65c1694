"""No split, cache hit, batch, chunk size or preemption changes a bit of an answer."""

from functools import partial

import pytest

from tests.support.checkpoints import logprob_error, real_ids, save_tiny
from tests.support.prompts import answer, prose
from tests.support.servers import Server, at_once

SAMPLING = [
    {"temperature": 0},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.8, "top_p": 0.9, "seed": -2},
    {"temperature": 1.2, "top_k": 30, "seed": 2**40},
]
LENGTHS = [1, 15, 16, 17, 18, 32, 33, 40, 48, 49, 64, 65, 80, 97, 130, 5]


def ask(server, index, max_tokens=12):
    """Prompts end on and around page boundaries, and some share a prefix."""
    prompt = server.client.tokenize(prose(index % 5, 200))[: LENGTHS[index]]
    how = SAMPLING[index % 4]
    return server.client.generate(prompt, max_tokens=max_tokens, ignore_eos=True, **how)


@pytest.fixture(scope="module")
def expected(plain):
    return [answer(ask(plain, index)) for index in range(16)]


def test_split_in_a_batch_cold_then_cached(split, expected):
    cold = at_once(partial(ask, split), range(16))
    assert list(map(answer, cold)) == expected
    assert sum(each.finish.trace.transferred for each in cold) > 200
    cached = at_once(partial(ask, split), range(16))
    assert list(map(answer, cached)) == expected
    assert [each.finish.trace.cached for each in cached] == [(n - 1) // 16 * 16 for n in LENGTHS]


def test_small_chunks_and_eviction(cramped, expected):
    assert list(map(answer, at_once(partial(ask, cramped), range(16)))) == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--prefill 0 --chunked-prefill-size 1 --page-size 1 --schedule-policy lpm",
        pytest.param(
            "--prefill 2 --decode 2 --chunked-prefill-size 50 --page-size 24 --disable-radix-cache",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_other_topologies(smol, expected, flags):
    with Server(smol, *flags.split()) as server:
        assert list(map(answer, at_once(partial(ask, server), range(16)))) == expected
        server.wait_until_idle()


def test_preempted(plain, cramped):
    # Each grows to 14 pages of the 24. Both are admitted, so one must make way.
    results = at_once(partial(ask, cramped, max_tokens=210), [1, 2])
    assert list(map(answer, results)) == [answer(ask(plain, index, 210)) for index in (1, 2)]
    # Its own prompt is 16 tokens at most: more than that moved means that it was resumed.
    assert max(each.finish.trace.transferred for each in results) > 16


def test_the_seed_matters(split):
    generate = partial(split.client.generate, "Once upon a time", max_tokens=16, temperature=1.0)
    assert generate(seed=1).token_ids != generate(seed=2).token_ids


# SmolLM is a Llama, and so is llama3 but for its table of rope angles, which tests/models checks.
@pytest.mark.parametrize(
    "family",
    ["smol", "mistral", *(pytest.param(f, marks=pytest.mark.thorough) for f in ("qwen2", "qwen3"))],
)
def test_split_logprobs_match_transformers(family, smol, tmp_path):
    folder = smol if family == "smol" else save_tiny(family, tmp_path)
    with Server(folder, "--kv-cache-dtype", "float32", "--chunked-prefill-size", 40) as server:
        prompt = server.client.tokenize(prose(0, 100))[:100]
        completion = server.client.generate(
            prompt, max_tokens=30, seed=0, ignore_eos=True, echo=True
        )
        hot = server.client.generate([5], max_tokens=150, temperature=100, seed=0, ignore_eos=True)
    assert max(hot.token_ids) < real_ids(folder)  # Padding is never sampled.
    assert completion.finish.trace.transferred == 99
    assert logprob_error(folder, prompt, completion) < 1e-3
