import math

import pytest
import torch

from splitserve.kernels.reference import ReferenceKernels
from tests.support.kernels import cpu, draw, mask_case


@pytest.mark.parametrize(
    "how",
    [(0,), (1,), (0.7, 20), (1.3, 0, 0.8), (1, 50, 0.5), (1, 1), (1, 0, 0), (1e-30,), (100, 5000)],
)
def test_samples_match_the_reference(how):
    logits = torch.randn(64, 1003, generator=torch.Generator().manual_seed(0)) * 3
    ours, expected = draw(cpu(2), logits, *how), draw(ReferenceKernels(), logits, *how)
    assert torch.equal(ours.tokens, expected.tokens)
    torch.testing.assert_close(ours.logprobs.float(), expected.logprobs)


@pytest.mark.parametrize(
    ("how", "weights"),
    [
        ((1,), [0.4, 0.3, 0.15, 0.1, 0.05]),
        ((0.5,), [0.16, 0.09, 0.0225, 0.01, 0.0025]),
        ((1, 3), [0.4, 0.3, 0.15, 0, 0]),
        ((1, 0, 0.9), [0.4, 0.3, 0.15, 0.1, 0]),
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


def test_mask():
    for kernels in (cpu(1), ReferenceKernels()):
        logits, allowed, expected = mask_case()
        kernels.mask(logits, allowed)
        assert torch.equal(logits, expected)
