"""Replays a recorded forward pass in one call. Each op is a stage for the team."""

from numba import literal_unroll

from splitserve.kernels.cpu.attention import attend, rope_and_store
from splitserve.kernels.cpu.bundles import Bundles, bundle_up
from splitserve.kernels.cpu.groups import (
    choose_adapter,
    choose_top,
    combine,
    member_count,
    sort_members,
    spread,
)
from splitserve.kernels.cpu.jit import Array, Pointer, entry_point, kernel
from splitserve.kernels.cpu.linear import embed, linear, linear_tasks
from splitserve.kernels.cpu.op import Kind, Op, floats, row_of
from splitserve.kernels.cpu.quantized import round_row
from splitserve.kernels.cpu.rowwise import add_rms_norm, clear, copy, join, reorder, silu_mul
from splitserve.kernels.cpu.simd import blocks, pointer
from splitserve.kernels.cpu.states import previous_states, store_states
from splitserve.kernels.cpu.storage import item_type
from splitserve.kernels.cpu.thread_pool import TASKS, Seat, claim, finish
from splitserve.kernels.interface import Batch

_ROWS_PER_TASK = 8


@kernel
def _row_count(op: Op, batch: Batch) -> int:
    return len(batch.output_rows) if op.outputs_only else len(batch.tokens)


@entry_point
def plan_tasks(board: Array, tape: Array, batch: Batch, bundles: Bundles, threads: int) -> None:
    attention_tasks = 0
    for stage, op in enumerate(tape):
        rows = _row_count(op, batch)
        if op.kind == Kind.LINEAR:
            board[stage, TASKS] = linear_tasks(op, rows, threads)
        elif op.kind == Kind.ATTEND:
            if not attention_tasks:  # A tape's layers have the same heads and pages.
                layer = op.attention
                attention_tasks = bundle_up(bundles, batch, layer, threads) * layer.kv_heads
            board[stage, TASKS] = attention_tasks
        elif op.kind == Kind.SORT_MEMBERS:
            board[stage, TASKS] = 1
        else:  # How many members there are is known only once they have been sorted.
            most = rows * op.groups.top if op.of_members else rows
            board[stage, TASKS] = blocks(most, _ROWS_PER_TASK)


@entry_point
def replay(
    board: Array,
    seat: Seat,
    tape: Array,
    batch: Batch,
    bundles: Bundles,
    types: tuple[tuple[Array, ...], Array],
    scratch: Array,
) -> None:
    """`types` has an empty array of each type of the tape's matrices, and one of the pool's."""
    own = floats(scratch.ctypes.data)
    for stage, op in enumerate(tape):
        kv, tasks, done = pointer(op.attention.kv, types[1]), board[stage, TASKS], 0
        task = claim(board, stage, seat)
        while task < tasks:
            if op.matrix.address:
                _run_with_matrix(op, types[0], batch, task, tasks, own)
            elif op.kind == Kind.ATTEND:
                attend(op, kv, batch, bundles, task, own)
            elif op.kind == Kind.SORT_MEMBERS:
                sort_members(op, _row_count(op, batch))
            else:
                for row in _rows_of(op, batch, task):
                    _run_row(op, kv, batch, row, own)
            task, done = claim(board, stage, seat), done + 1
        if not finish(board, stage, done, seat):
            return


@kernel
def _rows_of(op: Op, batch: Batch, task: int) -> range:
    rows = member_count(op) if op.of_members else _row_count(op, batch)
    return range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK))


@kernel
def _run_with_matrix(
    op: Op, types: tuple[Array, ...], batch: Batch, task: int, tasks: int, own: Pointer
) -> None:
    for like in literal_unroll(types):
        if item_type(like) == op.matrix.item_type:
            _run_typed(op, pointer(op.matrix.address, like), batch, task, tasks, own)


@kernel
def _run_typed(op: Op, weights: Pointer, batch: Batch, task: int, tasks: int, own: Pointer) -> None:
    if op.kind == Kind.LINEAR:
        linear(op, weights, _row_count(op, batch), task, tasks, own)
    else:
        for row in _rows_of(op, batch, task):
            token = batch.tokens[row] - op.vocabulary.first
            if 0 <= token < op.vocabulary.count:
                embed(op, weights, row, token)
            else:
                clear(row_of(op.out, row), op.out.width)


@kernel
def _run_row(op: Op, kv: Pointer, batch: Batch, row: int, own: Pointer) -> None:
    if op.kind == Kind.ADD_RMS_NORM:
        add_rms_norm(op, row)
    elif op.kind == Kind.ROPE_AND_STORE:
        rope_and_store(op, kv, batch, row, own)
    elif op.kind == Kind.SILU_MUL:
        silu_mul(op, row)
    elif op.kind == Kind.OUTPUT_ROWS:
        copy(row_of(op.out, row), row_of(op.x, batch.output_rows[row]), op.x.width)
    elif op.kind == Kind.JOIN:
        join(op, row)
    elif op.kind == Kind.REORDER:
        reorder(op, row)
    elif op.kind == Kind.STORE_STATES:
        store_states(op, batch, row)
    elif op.kind == Kind.PREVIOUS_STATES:
        previous_states(op, batch, row)
    elif op.kind == Kind.ROUND:
        round_row(op, row)
    elif op.kind == Kind.CHOOSE_TOP:
        choose_top(op, row, own)
    elif op.kind == Kind.CHOOSE_ADAPTER:
        choose_adapter(op, batch, row)
    elif op.kind == Kind.SPREAD:
        spread(op, row)
    elif op.kind == Kind.COMBINE:
        combine(op, row)
