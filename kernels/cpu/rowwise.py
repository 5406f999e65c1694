"""Kernels that work on one row at a time."""

from typing import Any

import numpy as np

from splitserve.kernels.cpu.jit import Pointer, kernel
from splitserve.kernels.cpu.op import Op, floats, row_of
from splitserve.kernels.cpu.simd import at, exp, fma, load, pointer, splat, store, sum_lanes
from splitserve.kernels.cpu.storage import LANES


@kernel
def copy(out: Pointer, x: Pointer, width: int) -> None:
    for column in range(width):
        out[column] = x[column]


@kernel
def clear(out: Pointer, width: int) -> None:
    for column in range(width):
        out[column] = 0


@kernel
def join(op: Op, row: int) -> None:
    out = row_of(op.out, row)
    copy(out, row_of(op.residual, row), op.residual.width)
    copy(at(out, op.residual.width), row_of(op.x, row), op.x.width)


@kernel
def reorder(op: Op, row: int) -> None:
    out, x, order = row_of(op.out, row), row_of(op.x, row), pointer(op.order, np.int32)
    for column in range(op.x.width):
        out[column] = x[order[column]]


@kernel
def rms_norm(out: Pointer, x: Pointer, width: int, norm: Any) -> None:
    squares, whole = splat(0.0), width // LANES * LANES
    for column in range(0, whole, LANES):
        squares = fma(load(x, column), load(x, column), squares)
    total = sum_lanes(squares)
    for column in range(whole, width):
        total += x[column] * x[column]
    scale = np.float32(1) / np.sqrt(total / np.float32(width) + norm.eps)
    weight = floats(norm.weight)
    for column in range(width):
        out[column] = x[column] * scale * weight[column]


@kernel
def add_rms_norm(op: Op, row: int) -> None:
    total = row_of(op.x, row)
    if op.residual.address:
        x, total = total, row_of(op.residual, row)
        for column in range(0, op.x.width, LANES):
            store(total, column, load(total, column) + load(x, column))
    rms_norm(row_of(op.out, row), total, op.x.width, op.norm)


@kernel
def silu_mul(op: Op, row: int) -> None:
    x, out, width = row_of(op.x, row), row_of(op.out, row), op.out.width
    for column in range(0, width, LANES):
        gate = load(x, column)
        store(out, column, gate / (1.0 + exp(0.0 - gate)) * load(x, width + column))
