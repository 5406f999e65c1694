"""Sorting rows into groups, and back. A group's members are then one block for the tile."""

import numpy as np

from splitserve.kernels.cpu.jit import Pointer, kernel
from splitserve.kernels.cpu.op import Op, floats, integers, row_of
from splitserve.kernels.cpu.rowwise import clear, copy
from splitserve.kernels.cpu.simd import at, exp, fma, load, store
from splitserve.kernels.cpu.storage import LANES
from splitserve.kernels.interface import Batch


@kernel
def choose_top(op: Op, row: int, scratch: Pointer) -> None:
    """Choices are listed in the order of their groups, which is the order of `combine`'s sum."""
    groups, logits, width = op.groups, row_of(op.x, row), op.x.width
    chosen = at(integers(groups.chosen), row * groups.top)
    weights = at(floats(groups.weights), row * groups.top)
    peak, taken = logits[0], at(scratch, width + LANES)
    for expert in range(width):
        peak, taken[expert] = max(peak, logits[expert]), 0
    for expert in range(0, width, LANES):
        store(scratch, expert, exp(load(logits, expert) - peak))
    for _ in range(groups.top):
        best = -1
        for expert in range(width):
            if not taken[expert] and (best < 0 or logits[expert] > logits[best]):
                best = expert
        taken[best] = 1
    total, count = np.float32(0), 0
    for expert in range(width):
        if taken[expert] or not groups.normalize:
            total += scratch[expert]
    for expert in range(width):
        if taken[expert]:
            group = expert - groups.first
            chosen[count] = group if 0 <= group < groups.count else -1
            weights[count], count = scratch[expert] / total, count + 1


@kernel
def choose_adapter(op: Op, batch: Batch, row: int) -> None:
    own = batch.output_rows[row] if op.outputs_only else row
    integers(op.groups.chosen)[row], floats(op.groups.weights)[row] = batch.adapters[own], 1


@kernel
def sort_members(op: Op, rows: int) -> None:
    """A counting sort. Each group fills from its end, which leaves its counter at its start."""
    groups, choices = op.groups, rows * op.groups.top
    chosen, starts = integers(groups.chosen), integers(groups.starts)
    for group in range(groups.count + 1):
        starts[group] = 0
    for choice in range(choices):
        if chosen[choice] >= 0:
            starts[chosen[choice]] += 1
    for group in range(groups.count):
        starts[group + 1] += starts[group]
    for choice in range(choices - 1, -1, -1):
        if chosen[choice] >= 0:
            starts[chosen[choice]] -= 1
            place = starts[chosen[choice]]
            integers(groups.places)[choice] = place
            integers(groups.rows)[place] = choice // groups.top


@kernel
def member_count(op: Op) -> int:
    return integers(op.groups.starts)[op.groups.count]


@kernel
def spread(op: Op, member: int) -> None:
    copy(row_of(op.out, member), row_of(op.x, integers(op.groups.rows)[member]), op.x.width)


@kernel
def combine(op: Op, row: int) -> None:
    groups, width = op.groups, op.x.width
    total = row_of(op.residual, row) if op.residual.address else row_of(op.out, row)
    if not op.residual.address:
        clear(total, width)
    for choice in range(row * groups.top, (row + 1) * groups.top):
        if integers(groups.chosen)[choice] >= 0:
            member = row_of(op.x, integers(groups.places)[choice])
            weight = floats(groups.weights)[choice]
            for column in range(0, width, LANES):
                store(total, column, fma(load(member, column), weight, load(total, column)))
