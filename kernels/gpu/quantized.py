"""Products with quantized weights, which are widened tile by tile on their way to the dot."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.kernels.gpu.float8 import widen
from splitserve.kernels.quantized import QuantFormat, Quantized


class Coded(NamedTuple):
    """A `Quantized` on the device."""

    code: QuantFormat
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

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes, self.zeros, self.scales

    def aligned(self, step: int) -> bool:
        """Whether each step of the depth stays in one group, with one scale for each column."""
        return self.group % step == 0 or self.group >= self.depth


class Tiling(NamedTuple):
    ROWS: int
    COLUMNS: int
    DEPTH: int
    num_warps: int
    num_stages: int

    def within(self, group: int) -> "Tiling":
        """With steps that divide the group, if a dot can be that short."""
        return self._replace(DEPTH=min(self.DEPTH, max(16, group & -group)))


NARROW, WIDE = Tiling(16, 32, 128, 4, 4), Tiling(64, 128, 64, 4, 3)


def _tiling(rows: int, deterministic: bool) -> Tiling:
    if deterministic:
        return Tiling(64, 64, 64, 4, 3)
    # With few rows memory is the limit, and narrow tiles put more of the GPU to reading it.
    return NARROW if rows <= 16 else WIDE


def coded_linear(x: Tensor, weight: Coded, bias: Tensor | None, *, deterministic: bool) -> Tensor:
    rows, width = len(x), len(weight.codes)
    tiling = _tiling(rows, deterministic).within(weight.group)
    x = x if weight.order is None else x.index_select(1, weight.order)
    out = x.new_empty(rows, width)
    _coded_linear[triton.cdiv(rows, tiling.ROWS), triton.cdiv(width, tiling.COLUMNS)](
        out, x, *weight.parts, weight.scales if bias is None else bias,
        rows, width, weight.depth, weight.group,
        CODE=weight.code, BIAS=bias is not None, **tiling._asdict(),
        ALIGNED=weight.aligned(tiling.DEPTH),
    )  # fmt: skip
    return out


@triton.jit
def coded_product(
    rows, real_rows, codes, zeros, scales, own, depth, group,
    CODE: tl.constexpr, ALIGNED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One tile. `rows` is [ROWS, 1] pointers to inputs, and `own` [COLUMNS, 1] rows of codes."""
    sums, groups = tl.zeros([ROWS, COLUMNS], tl.float32), tl.cdiv(depth, group)
    for start in range(0, depth, DEPTH):
        steps = start + tl.arange(0, DEPTH)[None, :]
        left = tl.load(rows + steps, real_rows & (steps < depth), 0.0)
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
    return sums


@triton.jit(do_not_specialize=["row_count"])
def _coded_linear(
    out, x, codes, zeros, scales, bias, row_count, width, depth, group,
    CODE: tl.constexpr, BIAS: tl.constexpr, ALIGNED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    own = tl.minimum(columns, width - 1)[:, None]
    sums = coded_product(
        x + rows * depth, rows < row_count, codes, zeros, scales, own, depth, group,
        CODE, ALIGNED, ROWS, COLUMNS, DEPTH,
    )  # fmt: skip
    if BIAS:
        sums += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)[None, :]
    inside = (rows < row_count) & (columns[None, :] < width)
    tl.store(out + rows * width + columns[None, :], sums, inside)
