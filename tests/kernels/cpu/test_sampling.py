import math

import pytest
import torch

from splitserve.kernels.reference import ReferenceKernels
from tests.support.kernels import assert_same_samples, cpu, draw, random, random_logit_edits


@pytest.mark.parametrize(
    "how",
    [
        (0,),
        (1,),
        (0.7, 20),
        (1.3, 0, 0.8),
        (1, 50, 0.5),
        (1, 1),
        (1, 0, 0),
        (1e-30,),
        (100, 5000),
        (2, 0, 1, 0.2),
        (3, 0, 1, 0, (5, 700)),
        (0, 0, 1, 0, (77, 78)),
    ],
)
@pytest.mark.parametrize("steering", [None, random_logit_edits(64, 1003)], ids=["plain", "steered"])
def test_samples_match_the_reference(how, logit_edits):
    logits = torch.randn(64, 1003, generator=torch.Generator().manual_seed(0)) * 3
    if logit_edits and len(how) == 5 and not how[0]:
        logit_edits = logit_edits._replace(
            masks=logit_edits.masks | -1
        )  # A scored token has no mask.
    kernels = cpu(2), ReferenceKernels()
    assert_same_samples(*(draw(each, logits, *how, logit_edits=logit_edits) for each in kernels))


@pytest.mark.parametrize(
    ("how", "weights"),
    [
        ((1,), [0.4, 0.3, 0.15, 0.1, 0.05]),
        ((0.5,), [0.16, 0.09, 0.0225, 0.01, 0.0025]),
        ((1, 3), [0.4, 0.3, 0.15, 0, 0]),
        ((1, 0, 0.9), [0.4, 0.3, 0.15, 0.1, 0]),
        ((1, 0, 1, 0.3), [0.4, 0.3, 0.15, 0, 0]),
        ((1, 0, 1, 0, (1, 4)), [0, 0.3, 0.15, 0.1, 0]),
        ((1, 3, 0.8), [0.4, 0.3, 0, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_they_should(how, weights):
    draws = 40_000
    logits = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05]).log().expand(draws, 5)
    counts = draw(cpu(2), logits, *how).tokens.bincount(minlength=5)
    for count, weight in zip(counts.tolist(), weights, strict=True):
        mean = draws * weight / sum(weights)
        assert abs(count - mean) <= 4 * math.sqrt(mean)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_give_a_nan_logprob(bad, temperature):
    logits = torch.zeros(2, 40)
    logits[0, 17] = bad
    assert draw(cpu(1), logits, temperature).logprobs.isnan().tolist() == [True, False]


def test_steering_changes_the_draw_and_not_the_logprobs():
    logits, logit_edits = random(30, 1003), random_logit_edits(30, 1003)
    samples, expected = draw(cpu(1), logits, 1, logit_edits=logit_edits), logits.log_softmax(dim=1)
    assert not torch.equal(samples.tokens, draw(cpu(1), logits, 1).tokens)
    for row, words in zip(logit_edits.mask_rows, logit_edits.masks, strict=True):
        token = samples.tokens[row].item()
        assert words[token // 32] >> token % 32 & 1
    torch.testing.assert_close(samples.logprobs.float(), expected[range(30), samples.tokens])
    torch.testing.assert_close(samples.top_logprobs.float(), expected[1::2].topk(20).values)
