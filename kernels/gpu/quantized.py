"""Products with quantized weights, which are widened tile by tile on their way to the dot."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.kernels.gpu.float8 import widen
from splitserve.kernels.quantized import Code, Quantized


class Coded(NamedTuple):
    """A `Quantized` on the device."""

    code: Code
    codes: Tensor
    zeros: Tensor
    scales: Tensor
    group: int
    order: Tensor | None
    depth: int

    @classmethod
    def of(cls, weight: Quantized, device: torch.device) -> "Coded":
        parts = weight.stored().contiguous().view(torch.uint8), weight.zeros, weight.scales
        codes, zeros, scales = (part.to(device, copy=True).contiguous() for part in parts)
        order = None if weight.order is None else weight.order.to(device)
        return cls(weight.code, codes, zeros, scales, weight.group, order, weight.shape[1])


class _Tiling(NamedTuple):
    ROWS: int
    COLUMNS: int
    DEPTH: int
    num_warps: int
    num_stages: int


def _tiling(rows: int, group: int, deterministic: bool) -> _Tiling:
    """A step of the depth stays within one group, so it needs one scale for each column."""
    most = max(16, group & -group)
    if deterministic:
        return _Tiling(64, 64, min(most, 64), 4, 3)
    if rows <= 16:  # Memory is the limit, and narrow tiles put more of the GPU to reading it.
        return _Tiling(16, 32, min(most, 128), 4, 4)
    return _Tiling(64, 128, min(most, 64), 4, 3)


def coded_linear(x: Tensor, weight: Coded, bias: Tensor | None, *, deterministic: bool) -> Tensor:
    rows, width, tiling = len(x), len(weight.codes), _tiling(len(x), weight.group, deterministic)
    x, out = (
        x if weight.order is None else x.index_select(1, weight.order),
        x.new_empty(rows, width),
    )
    _coded_linear[triton.cdiv(rows, tiling.ROWS), triton.cdiv(width, tiling.COLUMNS)](
        out, x, weight.codes, weight.zeros, weight.scales, weight.scales if bias is None else bias,
        rows, width, weight.depth, weight.group,
        CODE=weight.code, BIAS=bias is not None, **tiling._asdict(),
        ALIGNED=weight.group % tiling.DEPTH == 0 or weight.group >= weight.depth,
    )  # fmt: skip
    return out


def coded_rows(table: Coded, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """A table has 8 bits."""
    parts = (part.index_select(0, tokens) for part in (table.codes, table.zeros, table.scales))
    codes, zeros, scales = parts
    return Quantized(table.code, codes, zeros, scales, table.group).widened().to(dtype)


@triton.jit(do_not_specialize=["row_count"])
def _coded_linear(
    out, x, codes, zeros, scales, bias, row_count, width, depth, group,
    CODE: tl.constexpr, BIAS: tl.constexpr, ALIGNED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    own, groups = tl.minimum(columns, width - 1)[:, None], tl.cdiv(depth, group)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, depth, DEPTH):
        steps = start + tl.arange(0, DEPTH)[None, :]
        left = tl.load(x + rows * depth + steps, (rows < row_count) & (steps < depth), 0.0)
        if CODE == "int4":
            halves = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
            pairs = tl.load(codes + own * (depth // 2) + halves, halves < depth // 2, 0)
            right = tl.interleave(pairs & 15, pairs >> 4)
        else:
            right = tl.load(codes + own * depth + steps, steps < depth, 0)
        if CODE == "fp8":
            right = widen(right)
        if ALIGNED:
            cells = own * groups + start // group
        else:
            cells = own * groups + tl.minimum(steps, depth - 1) // group
        right = (right.to(tl.float32) - tl.load(zeros + cells)) * tl.load(scales + cells)
        sums = tl.dot(left, tl.trans(right.to(left.dtype)), sums, input_precision="ieee")
    if BIAS:
        sums += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)[None, :]
    inside = (rows < row_count) & (columns[None, :] < width)
    tl.store(out + rows * width + columns[None, :], sums, inside)
