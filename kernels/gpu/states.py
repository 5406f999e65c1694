"""Hidden states, kept in the pool beside their tokens' keys and values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.kernels.gpu.rowwise import saturated
from splitserve.kernels.gpu.staging import Staged

_BLOCK = 1024


def move_states(rows: Tensor, states: Tensor, inputs: Staged, *, store: bool) -> Tensor:
    """Store each row at its position, or else load each from the position before."""
    width, (_, _, page_size, columns) = rows.shape[1], states.shape
    _move_states[len(rows), triton.cdiv(width, _BLOCK)](
        rows, states, inputs.positions, inputs.sequences, inputs.page_starts, inputs.pages,
        inputs.live_rows, width, columns, page_size, states.stride(0), states.stride(1),
        torch.finfo(states.dtype).max, STORE=store, BLOCK=_BLOCK,
    )  # fmt: skip
    return rows


@triton.jit
def _move_states(
    rows, states, positions, sequences, page_starts, pages, live_rows,
    width, part_width, page_size, page_stride, part_stride, largest,
    STORE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + row) - (0 if STORE else 1)
    present, position = (position >= 0) & (row < tl.load(live_rows)), tl.maximum(position, 0)
    table = pages + tl.load(page_starts + tl.load(sequences + row))
    page = states + tl.load(table + position // page_size).to(tl.int64) * page_stride
    cells = columns // part_width * part_stride + columns % part_width
    slots, own = page + position % page_size * part_width + cells, rows + row * width + columns
    inside = columns < width
    if STORE:
        values = tl.load(own, inside, 0.0).to(tl.float32)
        tl.store(slots, saturated(values, largest), inside & present)
    else:
        tl.store(own, tl.load(slots, inside & present, 0.0).to(tl.float32), inside)
