"""Products with weight matrices, which stay in their stored type and widen in registers."""

import torch

from splitserve.kernels.cpu.jit import Pointer, kernel
from splitserve.kernels.cpu.op import Op, floats, row_of
from splitserve.kernels.cpu.simd import LANES, at, blocks, lane, load
from splitserve.kernels.cpu.tile import COLUMNS, Panels, Strided, adjacent, multiply

_BLOCK_ROWS = 96  # A block of activations stays in the second-level cache.
_TASKS_PER_THREAD = 2


def pack(weight: torch.Tensor, panels: torch.Tensor) -> None:
    """Copy `[out, in]` into zeroed `[panel, in, 16]`, the order in which the tile reads it."""
    whole, rest = divmod(len(weight), LANES)
    panels[:whole] = weight[: whole * LANES].unflatten(0, (whole, LANES)).transpose(1, 2)
    if rest:
        panels[whole, :, :rest] = weight[-rest:].T


@kernel
def embed(op: Op, weights: Pointer, row: int, token: int) -> None:
    """Read a token's row out of a packed matrix, so that a tied output head needs no copy."""
    out = row_of(op.out, row)
    panel = at(weights, token // LANES * LANES * op.out.width)
    for column in range(op.out.width):
        out[column] = lane(load(panel, column * LANES), token % LANES)


@kernel
def linear_tasks(op: Op, rows: int, threads: int) -> int:
    column_runs = min(blocks(op.out.width, COLUMNS), threads * _TASKS_PER_THREAD)
    return blocks(rows, _BLOCK_ROWS) * column_runs


@kernel
def linear(op: Op, weights: Pointer, rows: int, task: int, tasks: int) -> None:
    """A task is a block of rows times a run of columns."""
    row_blocks, groups, depth = blocks(rows, _BLOCK_ROWS), blocks(op.out.width, COLUMNS), op.x.width
    runs = tasks // row_blocks
    block, run = divmod(task, runs)
    first, end = rows * block // row_blocks, rows * (block + 1) // row_blocks
    left = Strided(row_of(op.x, first), op.x.stride)
    for group in range(groups * run // runs, groups * (run + 1) // runs):
        column = group * COLUMNS
        start = at(weights, column * depth)
        upcoming = adjacent(at(start, COLUMNS * depth), LANES * depth)
        right = Panels(adjacent(start, LANES * depth), LANES, LANES, upcoming)
        out = Strided(at(row_of(op.out, first), column), op.out.stride)
        multiply(out, Strided(at(floats(op.bias), column), 0), left, right, end - first, depth)
