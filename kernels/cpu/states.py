"""Hidden states, kept in the pool beside their tokens' keys and values."""

from typing import Any

import numpy as np

from splitserve.kernels.cpu.jit import Pointer, kernel
from splitserve.kernels.cpu.op import Op, row_of
from splitserve.kernels.cpu.rowwise import clear
from splitserve.kernels.cpu.simd import at, load, pointer, store
from splitserve.kernels.cpu.storage import LANES, narrow
from splitserve.kernels.interface import Batch


@kernel
def _slot(states: Any, batch: Batch, row: int, position: int) -> Pointer:
    index, slot = divmod(position, states.page_size)
    page = batch.pages[batch.page_starts[batch.sequences[row]] + index]
    return at(pointer(states.address, np.int16), page * states.page_stride + slot * states.columns)


@kernel
def store_states(op: Op, batch: Batch, row: int) -> None:
    x, slot = row_of(op.x, row), _slot(op.states, batch, row, batch.positions[row])
    for start in range(0, op.x.width, op.states.columns):
        part = at(slot, start // op.states.columns * op.states.part_stride)
        for column in range(min(op.states.columns, op.x.width - start)):
            part[column] = narrow(x[start + column], part)


@kernel
def previous_states(op: Op, batch: Batch, row: int) -> None:
    out, position = row_of(op.out, row), batch.positions[row]
    if not position:
        clear(out, op.out.width)
        return
    slot = _slot(op.states, batch, row, position - 1)
    for start in range(0, op.out.width, op.states.columns):
        part = at(slot, start // op.states.columns * op.states.part_stride)
        # A vector may run past its part, into columns that the next part then writes.
        for column in range(0, min(op.states.columns, op.out.width - start), LANES):
            store(out, start + column, load(part, column))
