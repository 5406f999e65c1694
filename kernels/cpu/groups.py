"""Sorts rows into groups and adds them up again, for experts and for LoRA adapters.

A group is an expert or an adapter's slot, and has its own matrix. Each row makes `top_k` choices
of a group, numbered from `row * top_k`. A choice of a group on this rank becomes a member of that
group. Members are numbered group after group, so once `spread` has copied a row for each of them,
a group's product is an ordinary one over consecutive rows. `combine` then adds each row's members
by weight. The tables that relate choices, members and rows are listed in `op.py`.
"""

import numpy as np

from splitserve.kernels.cpu.jit import Pointer, kernel
from splitserve.kernels.cpu.op import Op, floats, integers, row_of
from splitserve.kernels.cpu.rowwise import clear, copy
from splitserve.kernels.cpu.simd import advance, exp, fma, load, store
from splitserve.kernels.cpu.storage import LANES
from splitserve.kernels.interface import Batch

_NO_GROUP = -1


def routing_scratch_size(num_experts: int) -> int:
    """Return how many float32 values of scratch memory `choose_top` needs.

    It keeps two arrays with an entry for each expert, and one vector of padding between them.
    """
    return 2 * num_experts + LANES


@kernel
def choose_top(op: Op, row: int, scratch: Pointer) -> None:
    """Choose a row's `top_k` experts from the router's logits, and weigh them by softmax.

    The chosen experts are listed by rising index, which is the order in which `combine` adds them.
    """
    groups = op.groups
    logits = row_of(op.x, row)
    num_experts = op.x.width
    choice_groups = advance(integers(groups.choice_groups), row * groups.top_k)
    choice_weights = advance(floats(groups.choice_weights), row * groups.top_k)
    exponentials = scratch
    is_chosen = advance(scratch, num_experts + LANES)

    peak = logits[0]
    for expert in range(num_experts):
        peak = max(peak, logits[expert])
        is_chosen[expert] = 0
    for expert in range(0, num_experts, LANES):
        store(exponentials, expert, exp(load(logits, expert) - peak))

    for _ in range(groups.top_k):
        best = -1
        for expert in range(num_experts):
            if not is_chosen[expert] and (best < 0 or logits[expert] > logits[best]):
                best = expert
        is_chosen[best] = 1

    denominator = np.float32(0)
    for expert in range(num_experts):
        if is_chosen[expert] or not groups.normalize:
            denominator += exponentials[expert]
    choice = 0
    for expert in range(num_experts):
        if is_chosen[expert]:
            group = expert - groups.first_expert
            choice_groups[choice] = group if 0 <= group < groups.num_groups else _NO_GROUP
            choice_weights[choice] = exponentials[expert] / denominator
            choice += 1


@kernel
def choose_adapter(op: Op, batch: Batch, row: int) -> None:
    """Put a row in the group of its adapter's slot, if it has an adapter, with a weight of 1."""
    batch_row = batch.output_rows[row] if op.outputs_only else row
    integers(op.groups.choice_groups)[row] = batch.adapters[batch_row]
    floats(op.groups.choice_weights)[row] = 1


@kernel
def sort_members(op: Op, num_rows: int) -> None:
    """Give each member its index, so that the members of a group are consecutive.

    This is a counting sort of the rows' choices by their group.
    """
    groups = op.groups
    num_choices = num_rows * groups.top_k
    choice_groups = integers(groups.choice_groups)
    group_starts = integers(groups.group_starts)
    # Count each group's members, and add up the counts to find where each group ends.
    for group in range(groups.num_groups + 1):
        group_starts[group] = 0
    for choice in range(num_choices):
        if choice_groups[choice] >= 0:
            group_starts[choice_groups[choice]] += 1
    for group in range(groups.num_groups):
        group_starts[group + 1] += group_starts[group]
    # Fill each group from its end, which leaves its counter at its start.
    for choice in range(num_choices - 1, -1, -1):
        if choice_groups[choice] >= 0:
            group_starts[choice_groups[choice]] -= 1
            member = group_starts[choice_groups[choice]]
            integers(groups.choice_members)[choice] = member
            integers(groups.member_rows)[member] = choice // groups.top_k


@kernel
def count_members(op: Op) -> int:
    """Return the number of members of all groups. `sort_members` must have run first."""
    return integers(op.groups.group_starts)[op.groups.num_groups]


@kernel
def spread(op: Op, member: int) -> None:
    """Copy the input row that a member stands for to the member's own row of the output."""
    out = row_of(op.out, member)
    row = integers(op.groups.member_rows)[member]
    copy(out, row_of(op.x, row), op.x.width)


@kernel
def combine(op: Op, row: int) -> None:
    """Add the weighted sum of a row's members to the row's residual, in place.

    If the op has no residual, the sum is written to its output instead.
    """
    groups = op.groups
    width = op.x.width
    total = row_of(op.residual, row) if op.residual.address else row_of(op.out, row)
    if not op.residual.address:
        clear(total, width)
    for choice in range(row * groups.top_k, (row + 1) * groups.top_k):
        if integers(groups.choice_groups)[choice] >= 0:
            member = row_of(op.x, integers(groups.choice_members)[choice])
            weight = floats(groups.choice_weights)[choice]
            for column in range(0, width, LANES):
                store(total, column, fma(load(member, column), weight, load(total, column)))
