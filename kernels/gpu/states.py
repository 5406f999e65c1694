"""The hidden states that a draft head reads, kept in the pool beside their tokens' keys and values.

The states are laid out as [page, segment, token, column]: a row of activations is cut into segments
of equal width, which lie apart in the page. One kernel copies in either direction, and its grid is
[row, column block].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.common.arithmetic import ceil_div
from splitserve.kernels.gpu.float8 import saturate
from splitserve.kernels.gpu.staging import StagedBatch

_BLOCK_SIZE = 1024


def move_states(x: Tensor, states: Tensor, inputs: StagedBatch, *, store: bool) -> None:
    """Copy hidden states between `x` and the pool.

    With `store`, each row of `x` is written as the state of its token. Without it, each row is
    filled with the state of the preceding token, or with zeros at position 0.
    """
    num_rows, width = x.shape
    _, _, page_size, segment_width = states.shape
    _move_states[num_rows, ceil_div(width, _BLOCK_SIZE)](
        x_ptr=x,
        states_ptr=states,
        positions_ptr=inputs.positions,
        sequences_ptr=inputs.sequences,
        page_starts_ptr=inputs.page_starts,
        pages_ptr=inputs.pages,
        num_real_rows_ptr=inputs.num_real_rows,
        width=width,
        segment_width=segment_width,
        page_size=page_size,
        page_stride=states.stride(0),
        segment_stride=states.stride(1),
        max_state_value=torch.finfo(states.dtype).max,
        STORE=store,
        BLOCK_SIZE=_BLOCK_SIZE,
    )


@triton.jit
def _move_states(
    x_ptr,
    states_ptr,
    positions_ptr,
    sequences_ptr,
    page_starts_ptr,
    pages_ptr,
    num_real_rows_ptr,
    width,
    segment_width,
    page_size,
    page_stride,
    segment_stride,
    max_state_value,
    STORE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Copy one block of columns of one row, to or from the pool."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    position = tl.load(positions_ptr + row)
    if not STORE:
        position -= 1
    has_state = (position >= 0) & (row < tl.load(num_real_rows_ptr))
    position = tl.maximum(position, 0)

    sequence = tl.load(sequences_ptr + row)
    page_table_ptr = pages_ptr + tl.load(page_starts_ptr + sequence)
    page = tl.load(page_table_ptr + position // page_size).to(tl.int64)
    page_ptr = states_ptr + page * page_stride
    column_offsets = columns // segment_width * segment_stride + columns % segment_width
    state_ptrs = page_ptr + position % page_size * segment_width + column_offsets
    x_ptrs = x_ptr + row * width + columns
    mask = columns < width
    if STORE:
        values = tl.load(x_ptrs, mask, other=0.0).to(tl.float32)
        tl.store(state_ptrs, saturate(values, max_state_value), mask & has_state)
    else:
        values = tl.load(state_ptrs, mask & has_state, other=0.0).to(tl.float32)
        tl.store(x_ptrs, values, mask)
