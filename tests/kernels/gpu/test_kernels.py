"""Each Triton kernel, and FlashInfer's tables, against the torch reference."""

import math
from functools import partial

import pytest
import torch

from splitserve.kernels.interface import Limits, Norm
from splitserve.kernels.reference import ReferenceKernels
from tests.support.gpu import HALVES, ON_GPU, assert_close, gpu
from tests.support.kernels import (
    assert_same_samples,
    attention,
    draw,
    on_rows,
    quantized_products,
    random,
    random_logit_edits,
)


def ragged(run):
    """Prompts, chunks over a prefix, and then decode steps that cross a page boundary."""
    prompts = run((0, 0, 63), (1, 0, 1), (2, 0, 14)), run((2, 14, 15), (0, 63, 67))
    return *prompts, run((0, 67, 68), (1, 1, 2), (2, 15, 16)), run((2, 16, 17))


GROUPS = [(1, None), (3, 40), (4, None), (7, 20)]
ATTENTIONS = [
    *(("triton", head_dim, *group) for head_dim in (64, 128) for group in GROUPS),
    # FlashInfer's tables depend on the group and the window. A head's size is only passed on.
    *(("flashinfer", 64, *group) for group in GROUPS),
    ("flashinfer", 128, 3, 40),
]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("backend", "head_dim", "group", "window"), ATTENTIONS)
def test_rope_and_attention(backend, head_dim, group, window, dtype):
    if ON_GPU and backend == "flashinfer" and (head_dim, dtype) != (64, torch.float16):
        pytest.skip("FlashInfer takes a minute to compile each variant")
    shape = group, head_dim, 16, window, dtype, dtype
    ours = ragged(attention(gpu(backend, dtype), *shape, graphs=True))
    assert_close(ours, ragged(attention(ReferenceKernels(), *shape)), dtype)


@pytest.mark.parametrize(("group", "head_dim", "page_size"), [(3, 80, 5), (20, 12, 1)])
def test_odd_shapes_in_float32(group, head_dim, page_size):
    shape = group, head_dim, page_size, 50, torch.float32, torch.float32
    ours = ragged(attention(gpu(), *shape, graphs=True))
    assert_close(ours, ragged(attention(ReferenceKernels(), *shape)), torch.float32)


def test_an_eight_bit_pool_is_rounded_and_read_as_torch_does():
    shape = 3, 64, 16, None, torch.float8_e4m3fn, torch.float32
    ours = ragged(attention(gpu(dtype=torch.float32), *shape, graphs=True))
    assert_close(ours, ragged(attention(ReferenceKernels(), *shape)), torch.float32)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("rows", "deterministic"), [(3, False), (20, False), (3, True)])
def test_quantized_products(rows, deterministic, dtype):
    ours = quantized_products(gpu(dtype=dtype, deterministic=deterministic), range(rows))
    assert_close(ours, quantized_products(ReferenceKernels(), range(rows)), dtype)


@pytest.mark.usefixtures("ordered_products")
def test_deterministic_attention_ignores_chunks_and_neighbours():
    shape = 4, 64, 16, 20, torch.float16, torch.float16
    whole = attention(gpu(deterministic=True), *shape)((0, 0, 90))
    run = attention(gpu(deterministic=True), *shape, graphs=True)
    parts = [run((1, 0, 3), (0, 0, 37))[3:], run((0, 37, 89)), run((0, 89, 90))]
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("width", [74, 2304])
def test_norm_and_silu(width, dtype):
    def results(kernels):
        norm = Norm(kernels.constant(random(width, seed=1)), 1e-5)

        def twice(own):
            return kernels.add_rms_norm(*kernels.add_rms_norm(own, None, norm), norm)

        functions = kernels.silu_mul, lambda own: twice(own)[0], lambda own: twice(own)[1]
        return [on_rows(kernels, random(5, width).to(dtype), each, range(5)) for each in functions]

    assert_close(results(gpu()), results(ReferenceKernels()), dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.usefixtures("ordered_products")
def test_the_invariant_product(dtype):
    x, weight = random(150, 200).to(dtype), (random(101, 200, seed=1) / 14).to(dtype)

    def product(kernels, rows):
        bias = kernels.constant(random(101, seed=2))
        linear = partial(kernels.linear, weight=kernels.matrix(weight), bias=bias)
        return on_rows(kernels, x, linear, rows)

    whole = product(gpu(deterministic=True), range(150))
    assert_close(whole, product(ReferenceKernels(), range(150)), dtype)
    for count in (1, 7, 70):
        assert torch.equal(product(gpu(deterministic=True), range(5, 5 + count)), whole[5:][:count])


def sample(logits, *how, **more):
    kernels = gpu()
    kernels.compile(None, Limits(1, len(logits), 1))
    return kernels.fence(draw(kernels, logits.to(kernels.device.torch), *how, **more)).wait()


@pytest.mark.parametrize(
    ("how", "steered"),
    [
        ((0,), False),
        ((0,), True),
        ((1,), True),
        ((0.7, 20), False),
        ((1.3, 0, 0.8), True),
        ((1, 50, 0.5), False),
        ((9, 10**5), False),
        ((3, 0, 1, 0.2, (5, 4100)), True),
        ((0, 0, 1, 0, (4777, 4778)), False),
    ],
)
def test_sampling(how, steered):
    logits, logit_edits = random(6, 5003) * 2, random_logit_edits(6, 5003) if steered else None
    expected = draw(ReferenceKernels(), logits, *how, logit_edits=logit_edits)
    assert_same_samples(sample(logits, *how, logit_edits=logit_edits), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_give_a_real_token_and_a_nan_logprob(temperature):
    logits = torch.zeros(4, 40)
    logits[0, 17], logits[1, 17], logits[2] = math.nan, math.inf, math.nan
    tokens, logprobs, *_ = sample(logits, temperature)
    assert logprobs.isnan().tolist() == [True, True, True, False]
    assert all(0 <= token < 40 for token in tokens.tolist())
