"""A matrix product whose rows do not depend on the batch.

cuBLAS picks a kernel, and with it an order of summation, by the number of rows. This has one
tile for every shape and never splits a sum.
"""

import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS, _DEPTH = 64, 64, 64


def invariant_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, (width, depth) = len(x), weight.shape
    out = x.new_empty(rows, width)
    _linear[triton.cdiv(rows, _ROWS), triton.cdiv(width, _COLUMNS)](
        out, x, weight, weight if bias is None else bias, rows, width, depth,
        BIAS=bias is not None, ROWS=_ROWS, COLUMNS=_COLUMNS, DEPTH=_DEPTH, num_stages=3,
    )  # fmt: skip
    return out


@triton.jit
def product(
    rows, real_rows, columns, real_columns, depth,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile. `rows` is [ROWS, 1] pointers to inputs, and `columns` [1, COLUMNS] to weights."""
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, depth, DEPTH):
        across, down = start + tl.arange(0, DEPTH)[None, :], start + tl.arange(0, DEPTH)[:, None]
        left = tl.load(rows + across, real_rows & (across < depth), 0.0)
        right = tl.load(columns + down, real_columns & (down < depth), 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["row_count"])
def _linear(
    out, x, weight, bias, row_count, width, depth,
    BIAS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    sums = product(
        x + rows * depth, rows < row_count, weight + columns * depth, columns < width, depth,
        ROWS, COLUMNS, DEPTH,
    )  # fmt: skip
    if BIAS:
        sums += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)
    tl.store(out + rows * width + columns, sums, (rows < row_count) & (columns < width))
