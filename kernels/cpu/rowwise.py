"""The kernels that work on one row at a time: copies, RMSNorm and SiLU.

A row is float32, and is padded. So a loop over whole vectors may run past the row's width, as
long as what it finds there never enters a sum.
"""

from typing import Any

import numpy as np

from splitserve.kernels.cpu.jit import Pointer, kernel
from splitserve.kernels.cpu.op import Op, floats, integers, row_of
from splitserve.kernels.cpu.simd import advance, exp, fma, load, splat, store, sum_lanes
from splitserve.kernels.cpu.storage import LANES


@kernel
def copy(out: Pointer, x: Pointer, width: int) -> None:
    """Copy exactly `width` values."""
    for column in range(width):
        out[column] = x[column]


@kernel
def clear(out: Pointer, width: int) -> None:
    """Set exactly `width` values to zero."""
    for column in range(width):
        out[column] = 0


@kernel
def join(op: Op, row: int) -> None:
    """Write a row of `left` and a row of `x` side by side."""
    out = row_of(op.out, row)
    copy(out, row_of(op.left, row), op.left.width)
    copy(advance(out, op.left.width), row_of(op.x, row), op.x.width)


@kernel
def reorder(op: Op, row: int) -> None:
    """Permute a row's columns, for a quantized matrix whose inputs are stored out of order."""
    out = row_of(op.out, row)
    x = row_of(op.x, row)
    order = integers(op.order)
    for column in range(op.x.width):
        out[column] = x[order[column]]


@kernel
def rms_norm(out: Pointer, x: Pointer, width: int, norm: Any) -> None:
    """Write the RMSNorm of `width` values to `out`."""
    squares = splat(0.0)
    vectors_end = width // LANES * LANES
    for column in range(0, vectors_end, LANES):
        squares = fma(load(x, column), load(x, column), squares)
    sum_of_squares = sum_lanes(squares)
    for column in range(vectors_end, width):
        sum_of_squares += x[column] * x[column]
    scale = np.float32(1) / np.sqrt(sum_of_squares / np.float32(width) + norm.eps)
    weight = floats(norm.weight)
    for column in range(width):
        out[column] = x[column] * scale * weight[column]


@kernel
def add_rms_norm(op: Op, row: int) -> None:
    """Add a row to its residual in place, if it has one, and write the RMSNorm of the sum."""
    x = row_of(op.x, row)
    total = x
    if op.residual.address:
        total = row_of(op.residual, row)
        for column in range(0, op.x.width, LANES):
            store(total, column, load(total, column) + load(x, column))
    rms_norm(row_of(op.out, row), total, op.x.width, op.norm)


@kernel
def silu_mul(op: Op, row: int) -> None:
    """Write the SiLU of a row's first half, times its second half."""
    gate_up = row_of(op.x, row)
    out = row_of(op.out, row)
    width = op.out.width
    for column in range(0, width, LANES):
        gate = load(gate_up, column)
        silu = gate / (1.0 + exp(0.0 - gate))
        store(out, column, silu * load(gate_up, width + column))
