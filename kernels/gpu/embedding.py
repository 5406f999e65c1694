"""Rows of a table. One launch finds them, widens them, and zeroes those of other ranks' tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.kernels.gpu.quantized import Coded

_ROWS, _COLUMNS = 16, 256


def embed(table: Tensor | Coded, tokens: Tensor, first: int, dtype: torch.dtype) -> Tensor:
    """Rows of codes are widened to `dtype`."""
    if isinstance(table, Coded):
        parts, group = table.parts, table.group
    else:
        parts, group, dtype = (table, table, table), 0, table.dtype
    rows, (length, width) = len(tokens), parts[0].shape
    out = tokens.new_empty(rows, width, dtype=dtype)
    _embed[triton.cdiv(rows, _ROWS), triton.cdiv(width, _COLUMNS)](
        out, tokens, *parts, rows, first, length, width, GROUP=group, ROWS=_ROWS, COLUMNS=_COLUMNS
    )
    return out


@triton.jit(do_not_specialize=["row_count"])
def _embed(
    out, tokens, table, zeros, scales, row_count, first, length, width,
    GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    own = tl.load(tokens + rows, rows < row_count, -1).to(tl.int64) - first
    held = (own >= 0) & (own < length) & (columns < width)
    values = tl.load(table + own * width + columns, held, 0.0)
    if GROUP:
        cells = own * tl.cdiv(width, GROUP) + columns // GROUP
        values = values.to(tl.float32) - tl.load(zeros + cells, held, 0)
        values *= tl.load(scales + cells, held, 0.0)
    tl.store(out + rows * width + columns, values, (rows < row_count) & (columns < width))
