"""Quantized weights: their layout, and 64 columns of a product with them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from splitserve.kernels.cpu.integer_tile import NIBBLE_ORDER, STEPS, Run, integer_tile
from splitserve.kernels.cpu.jit import Pointer, kernel
from splitserve.kernels.cpu.op import Op, floats, row_of
from splitserve.kernels.cpu.simd import at, blocks, fma, load, pointer, splat, store
from splitserve.kernels.cpu.storage import LANES
from splitserve.kernels.cpu.tile import (
    COLUMNS,
    TILE_ROWS,
    Strided,
    multiply,
    packed,
    rows_from,
)
from splitserve.kernels.quantized import Quantized

_LONGEST_RUN = 256  # A longer one's sums could overflow.
_LARGEST = 32767
_LEAST_PEAK_BITS = 1 << 28  # 2 ** -95, so that a run of zeros has a finite scale


def in_words(weight: Quantized) -> torch.Tensor:
    """`[out, word]`. A word has the steps of the depth that the tile takes together."""
    if weight.code == "fp8":
        return weight.codes
    codes = torch.nn.functional.pad(weight.codes, (0, -weight.shape[1] % STEPS)).contiguous()
    if weight.code == "int8":
        return codes.view(torch.int16)
    codes = codes.view(len(codes), -1, STEPS)[..., NIBBLE_ORDER].flatten(1)
    return replace(weight, codes=codes).stored()


def run_length(group: int, depth: int) -> int:
    if group >= depth:
        return _LONGEST_RUN
    return group if group <= _LONGEST_RUN else math.gcd(group, _LONGEST_RUN)


def rounded_width(depth: int, run: int) -> int:
    """A rounded row has its pairs, and then each run's scale and sum."""
    return -(-depth // STEPS) * STEPS // 2 + 2 * -(-depth // run)


@kernel
def round_row(op: Op, row: int) -> None:
    x, out, depth = row_of(op.x, row), row_of(op.out, row), op.x.width
    padded, shorts = blocks(depth, STEPS) * STEPS, pointer(op.out.address, np.int16)
    bits = at(pointer(op.x.address, np.int32), row * op.x.stride)
    shorts = at(shorts, 2 * row * op.out.stride)
    for index, start in enumerate(range(0, depth, op.run)):
        # Sizes are ordered like their bits, and NaN is the largest.
        end, peak_bits, total = min(depth, start + op.run), np.int32(0), np.int32(0)
        for column in range(start, end):
            peak_bits = np.int32(max(peak_bits, np.int32(bits[column] & 0x7FFFFFFF)))
        peak = np.int32(np.maximum(peak_bits, _LEAST_PEAK_BITS)).view(np.float32)
        scale = np.float32(_LARGEST) / peak
        for column in range(start, end if np.isfinite(peak) else start):
            rounded = np.int32(np.rint(x[column] * scale))
            shorts[column], total = rounded, np.int32(total + rounded)
        out[padded // 2 + 2 * index] = peak / np.float32(_LARGEST)
        out[padded // 2 + 2 * index + 1] = total
    for column in range(depth, padded):
        shorts[column] = 0


@kernel
def _cell(matrix: Any, panel: int, step: int) -> int:
    """Where a panel's zeros and scales are, for a step of the depth."""
    return (panel * blocks(matrix.depth, matrix.group) + step // matrix.group) * LANES


@kernel
def embed_int8(op: Op, codes: Pointer, row: int, token: int) -> None:
    out, matrix, (panel, lane) = row_of(op.out, row), op.matrix, divmod(token, LANES)
    own = at(codes, panel * matrix.panel_size + 2 * lane)
    for step in range(matrix.depth):
        cell = _cell(matrix, panel, step) + lane
        code, zero = own[step // 2 * 2 * LANES + step % 2], pointer(matrix.zeros, np.uint8)[cell]
        out[step] = (np.float32(code) - np.float32(zero)) * floats(matrix.scales)[cell]


@kernel
def multiply_integers(
    op: Op,
    out: Strided,
    bias: Strided,
    left: Strided,
    codes: Pointer,
    panel: int,
    rows: int,
    _: Pointer,
) -> None:
    matrix, turns = op.matrix, blocks(op.matrix.depth, STEPS)
    height, each_turn = blocks(rows, blocks(rows, TILE_ROWS)), matrix.panel_size // turns
    first_cell, stride = _cell(matrix, panel, 0), _cell(matrix, 1, 0)
    for row in range(0, rows, height):
        own, addend, x = rows_from(out, row), bias, rows_from(left, row)
        sums, cell, group_end = at(x.data, turns * STEPS // 2), first_cell, matrix.group
        for step in range(0, matrix.depth, op.run):
            if step >= group_end:
                cell, group_end = cell + LANES, group_end + matrix.group
            run = Run(
                Strided(at(x.data, step // 2), x.stride),
                sums,
                at(codes, step // STEPS * each_turn),
                matrix.panel_size,
                at(pointer(matrix.zeros, np.uint8), cell),
                at(floats(matrix.scales), cell),
                stride,
                min(op.run // STEPS, turns - step // STEPS),
            )
            integer_tile(own, addend, run, min(height, rows - row))
            addend, sums = own, at(sums, 2)


@kernel
def multiply_fp8(
    op: Op,
    out: Strided,
    addend: Strided,
    left: Strided,
    codes: Pointer,
    panel: int,
    rows: int,
    scratch: Pointer,
) -> None:
    """FP8 goes through the float tile, a group at a time."""
    matrix, zeros, unscaled = op.matrix, Strided(scratch, 0), Strided(at(scratch, COLUMNS), COLUMNS)
    for column in range(0, COLUMNS, LANES):
        store(scratch, column, splat(0.0))
    for step in range(0, matrix.depth, matrix.group):
        right = packed(at(codes, step * LANES), matrix.panel_size, rows)
        part = Strided(at(left.data, step), left.stride)
        depth = min(matrix.group, matrix.depth - step)
        multiply(unscaled, zeros, part, right, rows, depth)
        for column in range(0, COLUMNS, LANES):
            scale = load(floats(matrix.scales), _cell(matrix, panel + column // LANES, step))
            for row in range(rows):
                before = load(addend.data, row * addend.stride + column)
                total = fma(load(unscaled.data, row * COLUMNS + column), scale, before)
                store(out.data, row * out.stride + column, total)
        addend = out
