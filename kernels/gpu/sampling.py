"""Logit edits, grammar masks and sampling on the device. `reference.py` defines the results.

Logits are [row, token]. The sampling kernel's grid is [row], and a program makes several passes
over its row, a block of tokens at a time. Nothing is sorted:

- A token's *weight* is `exp((logit - max_logit) / temperature)`, so the largest weight is 1.
- Top-k, top-p and min-p each become a *threshold* on the weight. A binary search finds those of
  top-k and top-p, with one pass for each bit.
- The token with the largest `weight / noise` is drawn. The noise is exponentially distributed, so
  each token wins with a probability in proportion to its weight.

The mask kernel's grid is [mask, token block]. A mask has one bit for each token, in 32-bit words.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.common.arithmetic import ceil_div
from splitserve.kernels.interface import Samples

_BLOCK_SIZE = 4096


def apply_logit_edits(logits: Tensor, edits: Mapping[str, Tensor]) -> Tensor:
    """Return an edited float32 copy of the logits. `edits` is a `LogitEdits` on the device."""
    edited = logits.to(torch.float32, copy=True)
    scales = edits["edit_scales"]
    if len(scales):
        indices = (edits["edit_rows"], edits["edit_tokens"])
        old = edited[indices]
        edited[indices] = torch.where(old > 0, old / scales, old * scales) + edits["edit_offsets"]
    masks = edits["masks"]
    if len(masks):
        vocab_size = logits.shape[1]
        _apply_mask[len(masks), ceil_div(vocab_size, _BLOCK_SIZE)](
            logits_ptr=edited,
            mask_rows_ptr=edits["mask_rows"],
            masks_ptr=masks,
            logits_stride=edited.stride(0),
            mask_stride=masks.stride(0),
            vocab_size=vocab_size,
            BLOCK_SIZE=_BLOCK_SIZE,
        )
    return edited


@triton.jit
def _apply_mask(
    logits_ptr,
    mask_rows_ptr,
    masks_ptr,
    logits_stride,
    mask_stride,
    vocab_size,
    BLOCK_SIZE: tl.constexpr,
):
    """Set a logit to minus infinity wherever its bit is clear, in one block of one mask."""
    mask_index = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    word_ptrs = masks_ptr + mask_index * mask_stride + tokens // 32
    # Tokens past the end read as allowed, so nothing is stored for them.
    words = tl.load(word_ptrs, tokens < vocab_size, other=-1)
    row = tl.load(mask_rows_ptr + mask_index).to(tl.int64)
    logit_ptrs = logits_ptr + row * logits_stride + tokens
    forbidden = ((words >> (tokens % 32)) & 1) == 0
    tl.store(logit_ptrs, -float("inf"), forbidden)


def sample(logits: Tensor, edited_logits: Tensor, settings: Mapping[str, Tensor]) -> Samples:
    """Draw a token from each row of `edited_logits`, and take its logprob from `logits`.

    `settings` is a `Sampling` on the device.
    """
    num_rows, vocab_size = logits.shape
    tokens = logits.new_empty(num_rows, dtype=torch.int32)
    logprobs = logits.new_empty(num_rows, dtype=torch.float32)
    _sample[(num_rows,)](
        tokens_ptr=tokens,
        logprobs_ptr=logprobs,
        logits_ptr=logits,
        logits_stride=logits.stride(0),
        edited_logits_ptr=edited_logits,
        edited_stride=edited_logits.stride(0),
        vocab_size=vocab_size,
        temperature_ptr=settings["temperature"],
        top_k_ptr=settings["top_k"],
        top_p_ptr=settings["top_p"],
        min_p_ptr=settings["min_p"],
        noise_keys_ptr=settings["noise_keys"],
        first_ids_ptr=settings["first_ids"],
        end_ids_ptr=settings["end_ids"],
        BLOCK_SIZE=_BLOCK_SIZE,
        num_warps=16,
    )
    return Samples(tokens, logprobs)


@triton.jit
def _load_logits(row_ptr, start, num_tokens, BLOCK_SIZE: tl.constexpr):
    """Load a block of logits as float32, with minus infinity past the end."""
    tokens = start + tl.arange(0, BLOCK_SIZE)
    return tl.load(row_ptr + tokens, tokens < num_tokens, other=-float("inf")).to(tl.float32)


@triton.jit
def _load_weights(row_ptr, start, num_tokens, max_logit, temperature, BLOCK_SIZE: tl.constexpr):
    logits = _load_logits(row_ptr, start, num_tokens, BLOCK_SIZE)
    return tl.exp((logits - max_logit) / temperature)


@triton.jit
def _best_of_lanes(best_scores, best_starts, BLOCK_SIZE: tl.constexpr):
    """Finish a blockwise argmax: return the best score, and the first token that has it.

    For each offset within a block, called a lane, `best_scores` has the best score of any block,
    and `best_starts` has the first token of that block.
    """
    NO_TOKEN: tl.constexpr = 2**31 - 1
    max_score = tl.max(best_scores)
    is_best = best_scores == max_score
    return max_score, tl.min(tl.where(is_best, best_starts + tl.arange(0, BLOCK_SIZE), NO_TOKEN))


@triton.jit
def _count_and_sum(
    row_ptr, num_tokens, max_logit, temperature, threshold, BLOCK_SIZE: tl.constexpr
):
    """Return the number and the sum of the weights at or above `threshold`."""
    counts = tl.zeros([BLOCK_SIZE], tl.int32)
    sums = tl.zeros([BLOCK_SIZE], tl.float32)
    for start in range(0, num_tokens, BLOCK_SIZE):
        weights = _load_weights(row_ptr, start, num_tokens, max_logit, temperature, BLOCK_SIZE)
        counts += tl.where(weights < threshold, 0, 1)
        sums += tl.where(weights < threshold, 0.0, weights)
    return tl.sum(counts), tl.sum(sums)


@triton.jit
def _find_threshold(
    row_ptr, num_tokens, max_logit, temperature, min_count, min_sum, BLOCK_SIZE: tl.constexpr
):
    """Return the highest threshold that keeps `min_count` tokens and a weight of `min_sum`.

    A token is kept if its weight is at or above the threshold. Floats between 0 and 1 are ordered
    like their bits, and use only the low 30 bits. So the search tries to set each of those bits,
    from the highest down.
    """
    bits = tl.zeros([], tl.int32)
    for step in range(30):
        trial_bits = bits | ((1 << 29) >> step)
        threshold = trial_bits.to(tl.float32, bitcast=True)
        kept_count, kept_sum = _count_and_sum(
            row_ptr, num_tokens, max_logit, temperature, threshold, BLOCK_SIZE
        )
        bits = tl.where((kept_count >= min_count) & (kept_sum >= min_sum), trial_bits, bits)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _scramble(bits):
    """Hash 32-bit integers, with the multipliers of MurmurHash3's finalizer."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _noise(tokens, noise_key):
    """Return exponentially distributed noise that depends on the token and the 64-bit key alone."""
    bits = _scramble(tokens.to(tl.uint32) ^ noise_key.to(tl.uint32))
    bits = _scramble(bits ^ (noise_key >> 32).to(tl.uint32))
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-32
    # Small noise decides the draw, and there `1 - uniform` would lose its digits. So small values
    # use the Taylor series of the logarithm.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return tl.where(uniform < 0.03, series, -tl.log(1 - uniform))


@triton.jit
def _max_and_argmax(row_ptr, num_tokens, BLOCK_SIZE: tl.constexpr):
    """Return the largest logit, and the first token that has it."""
    best_logits = tl.full([BLOCK_SIZE], -float("inf"), tl.float32)
    best_starts = tl.zeros([BLOCK_SIZE], tl.int32)
    for start in range(0, num_tokens, BLOCK_SIZE):
        logits = _load_logits(row_ptr, start, num_tokens, BLOCK_SIZE)
        is_better = logits > best_logits
        best_logits = tl.where(is_better, logits, best_logits)
        best_starts = tl.where(is_better, start, best_starts)
    return _best_of_lanes(best_logits, best_starts, BLOCK_SIZE)


@triton.jit
def _draw(
    row_ptr,
    num_tokens,
    max_logit,
    temperature,
    threshold,
    noise_key,
    first_id,  # the id of the token at `row_ptr`
    BLOCK_SIZE: tl.constexpr,
):
    """Draw a token: return the offset from `row_ptr` of the largest `weight / noise`.

    Only tokens whose weight reaches `threshold` take part.
    """
    best_scores = tl.zeros([BLOCK_SIZE], tl.float32)
    best_starts = tl.zeros([BLOCK_SIZE], tl.int32)
    for start in range(0, num_tokens, BLOCK_SIZE):
        weights = _load_weights(row_ptr, start, num_tokens, max_logit, temperature, BLOCK_SIZE)
        noise = _noise(first_id + start + tl.arange(0, BLOCK_SIZE), noise_key)
        scores = tl.where(weights < threshold, 0.0, weights) / noise
        is_better = scores > best_scores
        best_scores = tl.where(is_better, scores, best_scores)
        best_starts = tl.where(is_better, start, best_starts)
    return _best_of_lanes(best_scores, best_starts, BLOCK_SIZE)[1]


@triton.jit
def _sample(
    tokens_ptr,
    logprobs_ptr,
    logits_ptr,
    logits_stride,
    edited_logits_ptr,
    edited_stride,
    vocab_size,
    temperature_ptr,
    top_k_ptr,
    top_p_ptr,
    min_p_ptr,
    noise_keys_ptr,
    first_ids_ptr,
    end_ids_ptr,
    BLOCK_SIZE: tl.constexpr,
):
    """Draw one row's token from the ids that it allows, and store the token and its logprob."""
    row = tl.program_id(0).to(tl.int64)
    first_id = tl.load(first_ids_ptr + row)
    temperature = tl.load(temperature_ptr + row)
    row_ptr = edited_logits_ptr + row * edited_stride + first_id
    num_tokens = tl.load(end_ids_ptr + row) - first_id
    max_logit, offset = _max_and_argmax(row_ptr, num_tokens, BLOCK_SIZE)
    if temperature > 0:
        top_k = tl.load(top_k_ptr + row)
        top_p = tl.load(top_p_ptr + row)
        threshold = tl.zeros([], tl.float32)
        if top_k > 0:
            threshold = _find_threshold(
                row_ptr,
                num_tokens,
                max_logit,
                temperature,
                min_count=top_k,
                min_sum=0.0,
                BLOCK_SIZE=BLOCK_SIZE,
            )
        if top_p < 1:
            # Top-p is a share of the weight that top-k has kept.
            kept_sum = _count_and_sum(
                row_ptr, num_tokens, max_logit, temperature, threshold, BLOCK_SIZE
            )[1]
            top_p_threshold = _find_threshold(
                row_ptr,
                num_tokens,
                max_logit,
                temperature,
                min_count=1,
                min_sum=top_p * kept_sum,
                BLOCK_SIZE=BLOCK_SIZE,
            )
            threshold = tl.maximum(threshold, top_p_threshold)
        threshold = tl.maximum(threshold, tl.load(min_p_ptr + row))
        noise_key = tl.load(noise_keys_ptr + row)
        offset = _draw(
            row_ptr, num_tokens, max_logit, temperature, threshold, noise_key, first_id, BLOCK_SIZE
        )

    # Even from broken logits the token is a real one, because the next step may already use it.
    token = first_id + tl.minimum(offset, num_tokens - 1)

    # The logprob comes from the model's own logits, over the whole vocabulary.
    raw_row_ptr = logits_ptr + row * logits_stride
    raw_max_logit = _max_and_argmax(raw_row_ptr, vocab_size, BLOCK_SIZE)[0]
    weight_sum = _count_and_sum(
        raw_row_ptr,
        vocab_size,
        raw_max_logit,
        temperature=1.0,
        threshold=0.0,
        BLOCK_SIZE=BLOCK_SIZE,
    )[1]
    tl.store(tokens_ptr + row, token)
    logprob_ptr = logprobs_ptr + row
    raw_logit = tl.load(raw_row_ptr + token).to(tl.float32)
    tl.store(logprob_ptr, raw_logit - raw_max_logit - tl.log(weight_sum))
