"""The kernels that work on one row at a time: copies, RMSNorm and activations.

A row is float32, and is padded. So a loop over whole vectors may run past the row's width, as
long as what it finds there never enters a sum.
"""

from typing import Any

import numpy as np

from splitserve.common.activation import GELU_CUBIC, GELU_LINEAR
from splitserve.kernels.batch import NO_ROW
from splitserve.kernels.cpu.jit import Float32, Pointer, Vector, kernel
from splitserve.kernels.cpu.op import Function, Op, floats, integers, row_of
from splitserve.kernels.cpu.simd import advance, exp, fma, if_less, load, splat, store, sum_lanes
from splitserve.kernels.cpu.storage import LANES

# erfc(x) is about t * polynomial(t) * exp(-x * x), where t is 1 / (1 + p * x), to within 1.5e-7.
# This is formula 7.1.26 of Abramowitz and Stegun.
_ERFC_P = 0.3275911
_ERFC_COEFFICIENTS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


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
def load_row(op: Op, row: int, table_row: int) -> None:
    """Copy a row of the table, or else of `x` if the op has that, or else write zeros."""
    out = row_of(op.out, row)
    if table_row != NO_ROW:
        copy(out, row_of(op.table, table_row), op.out.width)
    elif op.x.address:
        copy(out, row_of(op.x, row), op.out.width)
    else:
        clear(out, op.out.width)


@kernel
def reorder(op: Op, row: int) -> None:
    """Copy some columns of a row, in a given order."""
    out = row_of(op.out, row)
    x = row_of(op.x, row)
    order = integers(op.order)
    for column in range(op.out.width):
        out[column] = x[order[column]]


@kernel
def scale_add(op: Op, row: int) -> None:
    """Write a row times a number, plus a row of `left` if the op has that."""
    x = row_of(op.x, row)
    out = row_of(op.out, row)
    for column in range(0, op.x.width, LANES):
        total = load(x, column) * op.scale
        if op.left.address:
            total = total + load(row_of(op.left, row), column)
        store(out, column, total)


@kernel
def mean_square(x: Pointer, width: int) -> Float32:
    """Return the mean of the squares of exactly `width` values."""
    squares = splat(0.0)
    vectors_end = width // LANES * LANES
    for column in range(0, vectors_end, LANES):
        squares = fma(load(x, column), load(x, column), squares)
    sum_of_squares = sum_lanes(squares)
    for column in range(vectors_end, width):
        sum_of_squares += x[column] * x[column]
    return sum_of_squares / np.float32(width)


@kernel
def _normalize(out: Pointer, x: Pointer, width: int, mean: Float32, norm: Any) -> None:
    scale = np.float32(1) / np.sqrt(mean + norm.eps)
    weight = floats(norm.weight)
    for column in range(width):
        out[column] = x[column] * scale * weight[column]


@kernel
def rms_norm(out: Pointer, x: Pointer, width: int, norm: Any) -> None:
    """Write the RMSNorm of `width` values to `out`."""
    _normalize(out, x, width, mean_square(x, width), norm)


@kernel
def group_norm(op: Op, row: int) -> None:
    """Normalize each group of a row's columns. With a bias, its mean is taken away first."""
    size = op.group_size
    for start in range(0, op.x.width, size):
        x = advance(row_of(op.x, row), start)
        out = advance(row_of(op.out, row), start)
        mean = _mean(x, size) if op.bias else np.float32(0)
        for column in range(size):
            out[column] = x[column] - mean
        scale = np.float32(1) / np.sqrt(mean_square(out, size) + op.norm.eps)
        weight = advance(floats(op.norm.weight), start)
        for column in range(size):
            out[column] = out[column] * scale * weight[column]
        if op.bias:
            bias = advance(floats(op.bias), start)
            for column in range(size):
                out[column] += bias[column]


@kernel
def _mean(x: Pointer, width: int) -> Float32:
    sums = splat(0.0)
    vectors_end = width // LANES * LANES
    for column in range(0, vectors_end, LANES):
        sums = sums + load(x, column)
    total = sum_lanes(sums)
    for column in range(vectors_end, width):
        total += x[column]
    return total / np.float32(width)


@kernel
def qk_mean_squares(op: Op, row: int) -> None:
    """Write the mean square of a row's queries, and that of its keys."""
    queries = row_of(op.x, row)
    out = row_of(op.out, row)
    out[0] = mean_square(queries, op.query_width)
    out[1] = mean_square(advance(queries, op.query_width), op.key_width)


@kernel
def qk_norm(op: Op, row: int) -> None:
    """Normalize a row's queries and its keys in place, given their mean squares."""
    queries = row_of(op.x, row)
    keys = advance(queries, op.query_width)
    mean_squares = row_of(op.left, row)
    _normalize(queries, queries, op.query_width, mean_squares[0], op.query_norm)
    _normalize(keys, keys, op.key_width, mean_squares[1], op.key_norm)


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
def activate(op: Op, row: int) -> None:
    """Write the activation of a row, or of its first half times its second half."""
    x = row_of(op.x, row)
    out = row_of(op.out, row)
    width = op.out.width
    for column in range(0, width, LANES):
        up = load(x, width + column) if op.activation.gated else splat(1.0)
        store(out, column, _gate(load(x, column), up, op.activation))


@kernel
def _gate(x: Vector, up: Vector, activation: Any) -> Vector:
    """Return the activation of `x`, times `up`."""
    limit = activation.limit
    if activation.function == Function.SILU:
        return times_sigmoid(x, x) * up
    if activation.function == Function.GELU_TANH:
        return times_sigmoid(x, x * fma(x * x, GELU_CUBIC, GELU_LINEAR)) * up
    if activation.function == Function.CLAMPED_SILU:
        x = if_less(limit, x, limit, x)
        up = if_less(limit, up, limit, if_less(up, -limit, -limit, up))
        return times_sigmoid(x, x * activation.alpha) * (up + 1.0)
    if activation.function == Function.SIGMOID:
        return times_sigmoid(up, x)
    if activation.function == Function.RELU2:
        return if_less(x, 0.0, 0.0, x * x) * up
    if activation.function == Function.GELU:
        return x * _normal_distribution(x) * up
    if activation.function == Function.CLAMP:
        return if_less(limit, x, limit, if_less(x, activation.alpha, activation.alpha, x)) * up
    # tanh(t) is 2 * sigmoid(2 * t) - 1.
    return (times_sigmoid(splat(2 * limit), x * (2 / limit)) - limit) * up


@kernel
def _normal_distribution(x: Vector) -> Vector:
    """Return the probability that a standard normal variable is below `x`."""
    distance = if_less(x, 0.0, 0.0 - x, x) * 0.5**0.5
    t = 1.0 / fma(distance, _ERFC_P, 1.0)
    series = splat(0.0)
    for coefficient in _ERFC_COEFFICIENTS:
        series = fma(series, t, coefficient)
    tail = series * t * exp(0.0 - distance * distance) * 0.5
    return if_less(x, 0.0, tail, 1.0 - tail)


@kernel
def times_sigmoid(factor: Vector, x: Vector) -> Vector:
    """Return `factor * sigmoid(x)`."""
    return factor / (1.0 + exp(0.0 - x))
