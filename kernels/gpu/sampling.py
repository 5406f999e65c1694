"""Masking and sampling on the device. The reference back end defines the results."""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.kernels.interface import Samples

_BLOCK = 4096


def steer(logits: Tensor, logit_edits: Mapping[str, Tensor]) -> Tensor:
    """A copy of the logits for the draw. `logit_edits` has the edits' fields, on the device."""
    steered = logits.to(torch.float32, copy=True)
    if len(scales := logit_edits["edit_scales"]):
        where = logit_edits["edit_rows"], logit_edits["edit_tokens"]
        old = steered[where]
        steered[where] = (
            torch.where(old > 0, old / scales, old * scales) + logit_edits["edit_offsets"]
        )
    if len(masks := logit_edits["masks"]):
        vocabulary = logits.shape[1]
        _mask[len(masks), triton.cdiv(vocabulary, _BLOCK)](
            steered, logit_edits["mask_rows"], masks, steered.stride(0), masks.stride(0),
            vocabulary, BLOCK=_BLOCK,
        )  # fmt: skip
    return steered


@triton.jit
def _mask(logits, rows, masks, stride, mask_stride, vocabulary, BLOCK: tl.constexpr):
    index, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(masks + index * mask_stride + tokens // 32, tokens < vocabulary, -1)
    row = tl.load(rows + index).to(tl.int64)
    tl.store(logits + row * stride + tokens, -float("inf"), (words >> tokens % 32 & 1) == 0)


def sample(logits: Tensor, steered: Tensor, how: Mapping[str, Tensor]) -> Samples:
    """Draw from `steered`, and score under `logits`. `how` has a `Sampling`'s fields."""
    rows, vocabulary = logits.shape
    tokens, logprobs = (logits.new_empty(rows, dtype=kind) for kind in (torch.int32, torch.float32))
    _sample[(rows,)](
        tokens, logprobs, logits, logits.stride(0), steered, steered.stride(0), vocabulary,
        how["temperature"], how["top_k"], how["top_p"], how["min_p"], how["noise_keys"],
        how["first_ids"], how["end_ids"], BLOCK=_BLOCK, num_warps=16,
    )  # fmt: skip
    return Samples(tokens, logprobs)


@triton.jit
def _load(logits, start, vocabulary, BLOCK: tl.constexpr):
    tokens = start + tl.arange(0, BLOCK)
    return tl.load(logits + tokens, tokens < vocabulary, -float("inf")).to(tl.float32)


@triton.jit
def _weights(logits, start, vocabulary, peak, temperature, BLOCK: tl.constexpr):
    return tl.exp((_load(logits, start, vocabulary, BLOCK) - peak) / temperature)


@triton.jit
def _best(scores, starts, BLOCK: tl.constexpr):
    """The largest of the lanes' best scores, and the first token that has it."""
    top = tl.max(scores)
    return top, tl.min(tl.where(scores == top, starts + tl.arange(0, BLOCK), 2**31 - 1))


@triton.jit
def _kept(logits, vocabulary, peak, temperature, floor, BLOCK: tl.constexpr):
    """The number and the sum of the weights at or above `floor`."""
    number, mass = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, vocabulary, BLOCK):
        weights = _weights(logits, start, vocabulary, peak, temperature, BLOCK)
        number += tl.where(weights < floor, 0, 1)
        mass += tl.where(weights < floor, 0.0, weights)
    return tl.sum(number), tl.sum(mass)


@triton.jit
def _highest_floor(logits, vocabulary, peak, temperature, number, mass, BLOCK: tl.constexpr):
    """Weights lie between 0 and 1, where floats are ordered like their bits: set those in turn."""
    bits = tl.zeros([], tl.int32)
    for place in range(30):
        trial = bits | (1 << 29) >> place
        floor = trial.to(tl.float32, bitcast=True)
        kept_number, kept_mass = _kept(logits, vocabulary, peak, temperature, floor, BLOCK)
        bits = tl.where((kept_number >= number) & (kept_mass >= mass), trial, bits)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _scramble(bits):
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


@triton.jit
def _noise(tokens, key):
    bits = _scramble(
        _scramble(tokens.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32)
    )
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-32
    # Small noise wins the race, and 1 - uniform would lose its digits.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return tl.where(uniform < 0.03, series, -tl.log(1 - uniform))


@triton.jit
def _largest(logits, count, BLOCK: tl.constexpr):
    best, starts = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        values = _load(logits, start, count, BLOCK)
        best, starts = tl.where(values > best, values, best), tl.where(values > best, start, starts)
    return _best(best, starts, BLOCK)


@triton.jit
def _race(logits, count, peak, temperature, floor, key, first, BLOCK: tl.constexpr):
    best, starts = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        weights = _weights(logits, start, count, peak, temperature, BLOCK)
        noise = _noise(first + start + tl.arange(0, BLOCK), key)
        scores = tl.where(weights < floor, 0.0, weights) / noise
        best, starts = tl.where(scores > best, scores, best), tl.where(scores > best, start, starts)
    return _best(best, starts, BLOCK)[1]


@triton.jit
def _sample(
    tokens, logprobs, all_logits, stride, all_steered, steered_stride, vocabulary,
    temperatures, top_ks, top_ps, min_ps, noise_keys, first_ids, end_ids, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    first, temperature = tl.load(first_ids + row), tl.load(temperatures + row)
    steered, count = all_steered + row * steered_stride + first, tl.load(end_ids + row) - first
    peak, token = _largest(steered, count, BLOCK)
    if temperature > 0:
        top_k, top_p, floor = tl.load(top_ks + row), tl.load(top_ps + row), tl.zeros([], tl.float32)
        if top_k > 0:
            floor = _highest_floor(steered, count, peak, temperature, top_k, 0.0, BLOCK)
        if top_p < 1:
            mass = _kept(steered, count, peak, temperature, floor, BLOCK)[1]
            nucleus = _highest_floor(steered, count, peak, temperature, 1, top_p * mass, BLOCK)
            floor = tl.maximum(floor, nucleus)
        floor, key = tl.maximum(floor, tl.load(min_ps + row)), tl.load(noise_keys + row)
        token = _race(steered, count, peak, temperature, floor, key, first, BLOCK)

    # Even from broken logits the token is a real one, because the next step may already use it.
    token = first + tl.minimum(token, count - 1)
    logits = all_logits + row * stride
    own_peak = _largest(logits, vocabulary, BLOCK)[0]
    total = _kept(logits, vocabulary, own_peak, 1.0, 0.0, BLOCK)[1]
    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.load(logits + token).to(tl.float32) - own_peak - tl.log(total))
