"""The CPU's sampling, against the reference and against the distribution that it should have."""

import math

import pytest
import torch

from splitserve.kernels.reference import ReferenceKernels
from tests.support.kernels import assert_same_samples, cpu, draw, random, random_logit_edits

SCORE_ONE_TOKEN = {"temperature": 0, "ids": (77, 78)}


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 0.7, "top_k": 20},
        {"temperature": 1.3, "top_p": 0.8},
        {"temperature": 1, "top_k": 50, "top_p": 0.5},
        {"temperature": 1, "top_k": 1},
        {"temperature": 1, "top_p": 0},
        {"temperature": 1e-30},
        {"temperature": 100, "top_k": 5000},
        {"temperature": 2, "min_p": 0.2},
        {"temperature": 3, "ids": (5, 700)},
        SCORE_ONE_TOKEN,
    ],
)
@pytest.mark.parametrize(
    "logit_edits", [None, random_logit_edits(64, 1003)], ids=["plain", "edited"]
)
def test_samples_match_the_reference(settings, logit_edits):
    logits = random(64, 1003) * 3
    if logit_edits and settings == SCORE_ONE_TOKEN:  # A scored token has no mask.
        logit_edits = logit_edits._replace(masks=logit_edits.masks | -1)
    actual = draw(cpu(2), logits, logit_edits=logit_edits, **settings)
    expected = draw(ReferenceKernels(), logits, logit_edits=logit_edits, **settings)
    assert_same_samples(actual, expected)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [0.4, 0.3, 0.15, 0.1, 0.05]),
        ({"temperature": 0.5}, [0.16, 0.09, 0.0225, 0.01, 0.0025]),
        ({"temperature": 1, "top_k": 3}, [0.4, 0.3, 0.15, 0, 0]),
        ({"temperature": 1, "top_p": 0.9}, [0.4, 0.3, 0.15, 0.1, 0]),
        ({"temperature": 1, "min_p": 0.3}, [0.4, 0.3, 0.15, 0, 0]),
        ({"temperature": 1, "ids": (1, 4)}, [0, 0.3, 0.15, 0.1, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, [0.4, 0.3, 0, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_they_should(settings, weights):
    num_draws = 40_000
    logits = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05]).log().expand(num_draws, 5)
    counts = draw(cpu(2), logits, **settings).tokens.bincount(minlength=5)
    for count, weight in zip(counts.tolist(), weights, strict=True):
        mean = num_draws * weight / sum(weights)
        assert abs(count - mean) <= 4 * math.sqrt(mean)


@pytest.mark.parametrize("bad_logit", [math.nan, math.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_give_a_nan_logprob(bad_logit, temperature):
    logits = torch.zeros(2, 40)
    logits[0, 17] = bad_logit
    assert draw(cpu(1), logits, temperature).logprobs.isnan().tolist() == [True, False]


def test_logit_edits_change_the_draw_and_not_the_logprobs():
    logits = random(30, 1003)
    logit_edits = random_logit_edits(30, 1003)
    samples = draw(cpu(1), logits, temperature=1, logit_edits=logit_edits)
    assert not torch.equal(samples.tokens, draw(cpu(1), logits, temperature=1).tokens)
    for row, words in zip(logit_edits.mask_rows, logit_edits.masks, strict=True):
        token = samples.tokens[row].item()
        assert (words[token // 32] >> (token % 32)) & 1
    expected = logits.log_softmax(dim=1)
    torch.testing.assert_close(samples.logprobs.float(), expected[range(30), samples.tokens])
    torch.testing.assert_close(samples.top_logprobs.float(), expected[1::2].topk(20).values)
