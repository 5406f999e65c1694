"""Sampling without a sort. The reference back end defines the result."""

import math

import numpy as np

from splitserve.kernels.cpu.jit import Array, Float32, Pointer, entry_point, kernel
from splitserve.kernels.cpu.op import floats
from splitserve.kernels.cpu.rowwise import copy
from splitserve.kernels.cpu.simd import (
    blocks,
    exp,
    if_bits,
    if_less,
    largest,
    load,
    splat,
    store,
    sum_lanes,
)
from splitserve.kernels.cpu.storage import LANES
from splitserve.kernels.cpu.thread_pool import TASKS, Seat, claim, finish
from splitserve.kernels.interface import LogitEdits, Sampling

_BITS_OF_ONE = 0x3F800000


@entry_point
def sample_rows(
    board: Array,
    seat: Seat,
    logits: tuple[int, int, int],
    how: Sampling,
    logit_edits: LogitEdits,
    out: Array,
    scratch: Array,
) -> None:
    """Fill `out[0]` with tokens and `out[1]` with logprobs. `logits` is address, width, stride."""
    address, vocabulary, stride = logits
    weights, padded = floats(scratch.ctypes.data), blocks(vocabulary, LANES) * LANES
    row, done = claim(board, 0, seat), 0
    while row < board[0, TASKS]:
        own = floats(address + 4 * row * stride)
        _copy_padded(weights, own, vocabulary, padded)
        peak = largest(weights, 0, padded)
        log_total = np.log(_exponentiate(weights, padded, peak, np.float32(1)))
        token, end = how.first_ids[row], how.end_ids[row]
        if end - token > 1:
            _copy_padded(weights, own, vocabulary, padded)
            _remove(weights, 0, token)
            _remove(weights, end, vocabulary)
            _edit(weights, logit_edits, row)
            _mask(weights, padded, logit_edits, row)
            token = _draw(weights, padded, how, row)
        out[0, row], out[1, row] = token, own[token] - peak - log_total
        row, done = claim(board, 0, seat), done + 1
    finish(board, 0, done, seat)


@kernel
def _remove(logits: Pointer, start: int, end: int) -> None:
    for token in range(start, end):
        logits[token] = -np.inf


@kernel
def _first_of(rows: Array, row: int) -> int:
    low, high = 0, len(rows)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if rows[middle] < row else (low, middle)
    return low


@kernel
def _edit(logits: Pointer, logit_edits: LogitEdits, row: int) -> None:
    for index in range(
        _first_of(logit_edits.edit_rows, row), _first_of(logit_edits.edit_rows, row + 1)
    ):
        token, scale = logit_edits.edit_tokens[index], logit_edits.edit_scales[index]
        old = logits[token]
        logits[token] = (old / scale if old > 0 else old * scale) + logit_edits.edit_offsets[index]


@kernel
def _mask(logits: Pointer, count: int, logit_edits: LogitEdits, row: int) -> None:
    for index in range(
        _first_of(logit_edits.mask_rows, row), _first_of(logit_edits.mask_rows, row + 1)
    ):
        for offset in range(0, count, LANES):
            bits = logit_edits.masks[index, offset // 32] >> offset % 32
            store(logits, offset, if_bits(bits, load(logits, offset), -np.inf))


@kernel
def _draw(logits: Pointer, count: int, how: Sampling, row: int) -> int:
    peak = largest(logits, 0, count)
    if how.temperature[row] == 0:
        return _find(logits, how.end_ids[row], peak)
    _exponentiate(logits, count, peak, how.temperature[row])
    floor = max(_floor(logits, count, how.top_k[row], how.top_p[row]), how.min_p[row])
    return _race(logits, how.end_ids[row], floor, how.noise_keys[row])


@kernel
def _copy_padded(out: Pointer, logits: Pointer, vocabulary: int, padded: int) -> None:
    store(out, padded - LANES, splat(-np.inf))
    copy(out, logits, vocabulary)


@kernel
def _exponentiate(values: Pointer, count: int, peak: Float32, temperature: Float32) -> Float32:
    total = splat(0.0)
    for offset in range(0, count, LANES):
        weights = exp((load(values, offset) - peak) / temperature)
        store(values, offset, weights)
        total = total + weights
    return sum_lanes(total)


@kernel
def _find(values: Pointer, count: int, wanted: Float32) -> int:
    for index in range(count):
        if values[index] == wanted:
            return index
    return 0


@kernel
def _kept(weights: Pointer, count: int, floor: Float32) -> tuple[Float32, Float32]:
    """The number and the sum of the weights at or above `floor`."""
    number, mass = splat(0.0), splat(0.0)
    for offset in range(0, count, LANES):
        vector = load(weights, offset)
        number = number + if_less(vector, floor, 0.0, 1.0)
        mass = mass + if_less(vector, floor, 0.0, vector)
    return sum_lanes(number), sum_lanes(mass)


@kernel
def _highest_floor(weights: Pointer, count: int, number: int, mass: Float32) -> Float32:
    """The highest floor that keeps this many tokens and this much weight.

    Weights lie between 0 and 1, where floats are ordered like their bits: bisect those.
    """
    low, high = 0, _BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        kept_number, kept_mass = _kept(weights, count, np.uint32(middle).view(np.float32))
        if kept_number >= number and kept_mass >= mass:
            low = middle
        else:
            high = middle - 1
    return np.uint32(low).view(np.float32)


@kernel
def _floor(weights: Pointer, count: int, top_k: int, top_p: Float32) -> Float32:
    floor = _highest_floor(weights, count, top_k, np.float32(0)) if top_k else np.float32(0)
    if top_p < 1:
        floor = max(
            floor, _highest_floor(weights, count, 1, top_p * _kept(weights, count, floor)[1])
        )
    return floor


@kernel
def _scramble(bits: int) -> int:
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return bits ^ bits >> 16


@kernel
def _race(weights: Pointer, count: int, floor: Float32, key: int) -> int:
    winner, best = 0, 0.0
    for token in range(count):
        weight = weights[token]
        if weight >= floor and weight > 0:
            bits = _scramble(_scramble(token ^ (key & 0xFFFFFFFF)) ^ (key >> 32 & 0xFFFFFFFF))
            uniform = (bits + 0.5) * 2.0**-32
            # The noise is at least `uniform`, which rules out most tokens without a logarithm.
            if weight > best * uniform:
                score = weight / -math.log1p(-uniform)
                if score > best:
                    winner, best = token, score
    return winner
