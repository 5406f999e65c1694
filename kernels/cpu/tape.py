"""Replays a recorded forward pass in one call. Each op is a stage for the team."""

from splitserve.kernels.cpu.attention import attend, rope_and_store
from splitserve.kernels.cpu.jit import Array, Pointer, entry_point, kernel
from splitserve.kernels.cpu.linear import embed, linear, linear_tasks
from splitserve.kernels.cpu.op import Kind, Op, floats, row_of
from splitserve.kernels.cpu.rowwise import add_rms_norm, copy, silu_mul
from splitserve.kernels.cpu.simd import blocks, pointer
from splitserve.kernels.cpu.team import TASKS, Seat, claim, finish
from splitserve.kernels.interface import Batch

_ROWS_PER_TASK = 8


@kernel
def _row_count(op: Op, batch: Batch) -> int:
    return len(batch.output_rows) if op.outputs_only else len(batch.tokens)


@entry_point
def count_tasks(board: Array, tape: Array, batch: Batch, threads: int) -> None:
    for stage, op in enumerate(tape):
        rows = _row_count(op, batch)
        if op.kind == Kind.LINEAR:
            board[stage, TASKS] = linear_tasks(op, rows, threads)
        elif op.kind == Kind.ATTEND:
            board[stage, TASKS] = rows * op.attention.kv_heads
        else:
            board[stage, TASKS] = blocks(rows, _ROWS_PER_TASK)


@entry_point
def replay(
    board: Array, seat: Seat, tape: Array, batch: Batch, stored: tuple[Array, Array], scratch: Array
) -> None:
    """The empty arrays in `stored` have the types of the weights and of the pool."""
    own = floats(scratch.ctypes.data)
    for stage, op in enumerate(tape):
        weights, kv = pointer(op.weight, stored[0]), pointer(op.attention.kv, stored[1])
        rows, tasks, done = _row_count(op, batch), board[stage, TASKS], 0
        task = claim(board, stage, seat)
        while task < tasks:
            if op.kind == Kind.LINEAR:
                linear(op, weights, rows, task, tasks)
            elif op.kind == Kind.ATTEND:
                attend(op, kv, batch, task, own)
            else:
                for row in range(task * _ROWS_PER_TASK, min(rows, (task + 1) * _ROWS_PER_TASK)):
                    _run_row(op, weights, kv, batch, row, own)
            task, done = claim(board, stage, seat), done + 1
        if not finish(board, stage, done, seat):
            return


@kernel
def _run_row(op: Op, weights: Pointer, kv: Pointer, batch: Batch, row: int, own: Pointer) -> None:
    if op.kind == Kind.EMBED:
        embed(op, weights, row, batch.tokens[row])
    elif op.kind == Kind.ADD_RMS_NORM:
        add_rms_norm(op, row)
    elif op.kind == Kind.ROPE_AND_STORE:
        rope_and_store(op, kv, batch, row, own)
    elif op.kind == Kind.SILU_MUL:
        silu_mul(op, row)
    elif op.kind == Kind.OUTPUT_ROWS:
        copy(row_of(op.out, row), row_of(op.x, batch.output_rows[row]), op.x.width)
