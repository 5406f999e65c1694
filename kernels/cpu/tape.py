"""Replays a tape, which is a recorded list of ops, in one compiled call on each thread.

Each op is one stage of the thread pool's job, so it is finished before the next begins. A stage
is cut into tasks that the threads claim. For most ops a task is some rows, while products,
attention and recurrences cut their work in their own ways. At each step, `count_tasks` runs first
on one thread, and then `replay` runs on all of them.
"""

from numba import literal_unroll

from splitserve.kernels.batch import NO_ROW, Batch
from splitserve.kernels.cpu.attention import attend
from splitserve.kernels.cpu.bundles import Bundles, make_bundles, of_plan
from splitserve.kernels.cpu.groups import (
    choose_adapter,
    choose_top,
    combine,
    count_members,
    sort_members,
    spread,
)
from splitserve.kernels.cpu.indexer import select_keys
from splitserve.kernels.cpu.jit import Array, Pointer, entry_point, kernel
from splitserve.kernels.cpu.op import Kind, Op, floats, row_of
from splitserve.kernels.cpu.products.linear import count_linear_tasks, embed, linear
from splitserve.kernels.cpu.products.rounding import round_row
from splitserve.kernels.cpu.recurrence import keep_inputs, recur
from splitserve.kernels.cpu.rope import rope_and_store, rotate, store_keys
from splitserve.kernels.cpu.rowwise import (
    activate,
    add_rms_norm,
    clear,
    copy,
    group_norm,
    join,
    load_row,
    qk_mean_squares,
    qk_norm,
    reorder,
    scale_add,
)
from splitserve.kernels.cpu.simd import pointer
from splitserve.kernels.cpu.states import previous_states, store_states
from splitserve.kernels.cpu.storage import item_type
from splitserve.kernels.cpu.thread_pool import NUM_TASKS, CorePermit, claim_task, finish_stage

_ROW_TASKS_PER_THREAD = 2


@entry_point
def count_tasks(
    board: Array, tape: Array, batch: Batch, bundles: Bundles, num_threads: int
) -> None:
    """Prepare a replay: count each op's tasks into `board`, and fill in attention's `bundles`."""
    for stage, op in enumerate(tape):
        num_rows = _count_rows(op, batch)
        if op.kind == Kind.LINEAR:
            board[stage, NUM_TASKS] = count_linear_tasks(op, num_rows, num_threads)
        elif op.kind == Kind.ATTEND:
            board[stage, NUM_TASKS] = _count_attention_tasks(
                board, tape, stage, batch, bundles, num_threads
            )
        elif op.kind == Kind.SORT_MEMBERS:
            board[stage, NUM_TASKS] = 1
        elif op.recurrence.states:
            tasks_per_group = op.recurrence.num_heads if op.kind == Kind.RECUR else 1
            num_groups = (len(batch.row_starts) - 1) * op.recurrence.num_groups
            board[stage, NUM_TASKS] = num_groups * tasks_per_group
        else:
            # Members are counted only when they are sorted, so allow for as many as there can be.
            max_rows = num_rows * op.groups.top_k if op.rows_are_members else num_rows
            board[stage, NUM_TASKS] = min(max_rows, _ROW_TASKS_PER_THREAD * num_threads)


@entry_point
def replay(
    board: Array,
    permit: CorePermit,
    tape: Array,
    batch: Batch,
    bundles: Bundles,
    matrix_types: tuple[Array, ...],
    kv_type: Array,
    thread_scratch: Array,
) -> None:
    """Do one thread's share of a tape's tasks.

    `matrix_types` has an empty array for each type of weights on the tape, and `kv_type` is an
    empty array of the KV pool's type. They let numba compile the kernels for just those types.
    """
    scratch = floats(thread_scratch.ctypes.data)
    for stage, op in enumerate(tape):
        kv = pointer(op.attention.kv, kv_type)
        num_tasks = board[stage, NUM_TASKS]
        num_done = 0
        task = claim_task(board, stage, permit)
        while task < num_tasks:
            if op.matrix.panels:
                _dispatch_on_matrix_type(op, matrix_types, batch, task, num_tasks, scratch)
            elif op.kind == Kind.ATTEND:
                attend(op, kv, batch, of_plan(bundles, op.plan), task, num_tasks, scratch)
            elif op.kind == Kind.SORT_MEMBERS:
                sort_members(op, _count_rows(op, batch))
            elif op.kind == Kind.RECUR:
                recur(op, batch, task, scratch)
            elif op.kind == Kind.KEEP_INPUTS:
                keep_inputs(op, batch, task)
            else:
                for row in _rows_of_task(op, batch, task, num_tasks):
                    _run_row(op, kv, batch, row, scratch)
                    if op.rounding:
                        round_row(op, row)
            task = claim_task(board, stage, permit)
            num_done += 1
        if not finish_stage(board, stage, num_done, permit):
            return


@kernel
def _count_attention_tasks(
    board: Array, tape: Array, stage: int, batch: Batch, bundles: Bundles, num_threads: int
) -> int:
    """Count the tasks of an ATTEND op. The first op of each plan makes that plan's bundles."""
    op = tape[stage]
    for earlier in range(stage - 1, -1, -1):
        if tape[earlier].kind == Kind.ATTEND and tape[earlier].plan == op.plan:
            return board[earlier, NUM_TASKS]
    num_bundles = make_bundles(of_plan(bundles, op.plan), batch, op.attention, num_threads)
    return num_bundles * op.attention.num_kv_heads


@kernel
def _count_rows(op: Op, batch: Batch) -> int:
    return len(batch.output_rows) if op.outputs_only else len(batch.tokens)


@kernel
def _rows_of_task(op: Op, batch: Batch, task: int, num_tasks: int) -> range:
    num_rows = count_members(op) if op.rows_are_members else _count_rows(op, batch)
    return range(num_rows * task // num_tasks, num_rows * (task + 1) // num_tasks)


@kernel
def _dispatch_on_matrix_type(
    op: Op,
    matrix_types: tuple[Array, ...],
    batch: Batch,
    task: int,
    num_tasks: int,
    scratch: Pointer,
) -> None:
    """Run a task of an op that has a matrix, with the code compiled for that matrix's type."""
    for matrix_type in literal_unroll(matrix_types):
        if item_type(matrix_type) == op.matrix.item_type:
            weights = pointer(op.matrix.panels, matrix_type)
            _run_matrix_task(op, weights, batch, task, num_tasks, scratch)


@kernel
def _run_matrix_task(
    op: Op, weights: Pointer, batch: Batch, task: int, num_tasks: int, scratch: Pointer
) -> None:
    """Run a task of a LINEAR or an EMBED op."""
    if op.kind == Kind.LINEAR:
        num_rows = _count_rows(op, batch)
        linear(op, weights, num_rows, task, num_tasks, scratch)
    else:
        for row in _rows_of_task(op, batch, task, num_tasks):
            table_row = batch.tokens[row] - op.vocabulary.first_token
            if 0 <= table_row < op.vocabulary.num_tokens:
                embed(op, weights, row, table_row, scratch)
            else:
                clear(row_of(op.out, row), op.out.width)


@kernel
def _run_row(op: Op, kv: Pointer, batch: Batch, row: int, scratch: Pointer) -> None:
    """Run one row of an op whose rows are independent."""
    if op.kind == Kind.ADD_RMS_NORM:
        add_rms_norm(op, row)
    elif op.kind == Kind.ROPE_AND_STORE:
        rope_and_store(op, kv, batch, row, scratch)
    elif op.kind == Kind.ACTIVATE:
        activate(op, row)
    elif op.kind == Kind.SCALE_ADD:
        scale_add(op, row)
    elif op.kind == Kind.QK_MEAN_SQUARES:
        qk_mean_squares(op, row)
    elif op.kind == Kind.QK_NORM:
        qk_norm(op, row)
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
    elif op.kind == Kind.CHOOSE_TOP:
        choose_top(op, row, scratch)
    elif op.kind == Kind.CHOOSE_ADAPTER:
        choose_adapter(op, batch, row)
    elif op.kind == Kind.SPREAD:
        spread(op, row)
    elif op.kind == Kind.COMBINE:
        combine(op, row)
    elif op.kind == Kind.GROUP_NORM:
        group_norm(op, row)
    elif op.kind == Kind.LOAD_ROWS:
        load_row(op, row, batch.table_rows[row] if len(batch.table_rows) else NO_ROW)
    elif op.kind == Kind.STORE_ROWS:
        copy(row_of(op.table, batch.table_rows[row]), row_of(op.x, row), op.x.width)
    elif op.kind == Kind.ROTATE:
        rotate(op, batch, row)
    elif op.kind == Kind.STORE_KEYS:
        store_keys(op, kv, batch, row, scratch)
    elif op.kind == Kind.SELECT_KEYS:
        select_keys(op, kv, batch, row, scratch)
