"""Products with weight matrices, which stay in their stored type and widen as they are used."""

from typing import Any

import numpy as np
import torch

from splitserve.kernels.cpu.jit import Pointer, kernel
from splitserve.kernels.cpu.op import Op, floats, row_of
from splitserve.kernels.cpu.simd import (
    at,
    blocks,
    fma,
    lane,
    load,
    load_weights,
    pointer,
    splat,
    store,
)
from splitserve.kernels.cpu.storage import LANES, is_coded, per_element
from splitserve.kernels.cpu.tile import (
    COLUMNS,
    PANELS,
    TILE_ROWS,
    Panels,
    Strided,
    adjacent,
    multiply,
)

_BLOCK_ROWS = 96  # A block of activations stays in the second-level cache.
_TASKS_PER_THREAD = 2
_WIDENED_DEPTH = 128
SCRATCH_SIZE = (_WIDENED_DEPTH + 2) * COLUMNS


def pack(weight: torch.Tensor, panels: torch.Tensor) -> None:
    """Copy `[out, in]` into zeroed `[panel, in, 16]`, the order in which the tile reads it."""
    whole, rest = divmod(len(weight), LANES)
    panels[:whole] = weight[: whole * LANES].unflatten(0, (whole, LANES)).transpose(1, 2)
    if rest:
        panels[whole, :, :rest] = weight[-rest:].T


@kernel
def embed(op: Op, weights: Pointer, row: int, token: int) -> None:
    """Read a token's row out of a packed matrix, so that a tied output head needs no copy."""
    out, depth, panel = row_of(op.out, row), op.out.width, token // LANES
    start = at(weights, panel * LANES * depth // per_element(weights))
    for first in range(0, depth, op.matrix.group):
        scale, offset = splat(1.0), splat(-0.0)
        if is_coded(weights):
            scale, offset = _scale_and_offset(op.matrix, depth, panel, first)
        for column in range(first, min(depth, first + op.matrix.group)):
            out[column] = lane(fma(load_weights(start, column), scale, offset), token % LANES)


@kernel
def linear_tasks(op: Op, rows: int, threads: int) -> int:
    column_runs = min(blocks(op.out.width, COLUMNS), threads * _TASKS_PER_THREAD)
    return blocks(rows, _BLOCK_ROWS) * column_runs


@kernel
def linear(op: Op, weights: Pointer, rows: int, task: int, tasks: int, scratch: Pointer) -> None:
    """A task is a block of rows times a run of columns."""
    row_blocks, groups, depth = blocks(rows, _BLOCK_ROWS), blocks(op.out.width, COLUMNS), op.x.width
    runs, panel_size = tasks // row_blocks, LANES * depth // per_element(weights)
    block, run = divmod(task, runs)
    first, end = rows * block // row_blocks, rows * (block + 1) // row_blocks
    left = Strided(row_of(op.x, first), op.x.stride)
    for group in range(groups * run // runs, groups * (run + 1) // runs):
        column, start = group * COLUMNS, at(weights, group * PANELS * panel_size)
        out = Strided(at(row_of(op.out, first), column), op.out.stride)
        addend = Strided(at(floats(op.bias), column), 0)
        done = 0
        while done < depth:
            run_end = min(depth, (done // op.matrix.group + 1) * op.matrix.group)
            own = at(start, done * LANES // per_element(weights))
            upcoming = adjacent(at(own, PANELS * panel_size), panel_size)
            right = Panels(adjacent(own, panel_size), LANES, LANES, upcoming, scratch)
            part = Strided(at(left.data, done), left.stride)
            if is_coded(weights):
                _set_scales(scratch, op.matrix, depth, group * PANELS, done)
            if is_coded(weights) and end - first > TILE_ROWS:
                run_end = min(run_end, done + _WIDENED_DEPTH)
                _multiply_widened(out, addend, part, right, end - first, run_end - done)
            else:
                multiply(out, addend, part, right, end - first, run_end - done)
            done, addend = run_end, out


@kernel
def _scale_and_offset(matrix: Any, depth: int, panel: int, column: int) -> tuple[Any, Any]:
    cell = (panel * blocks(depth, matrix.group) + column // matrix.group) * LANES
    scale = load(floats(matrix.scales), cell)
    return scale, (0.0 - scale) * load(pointer(matrix.zeros, np.uint8), cell)


@kernel
def _set_scales(scales: Pointer, matrix: Any, depth: int, first_panel: int, column: int) -> None:
    for panel in range(PANELS):
        scale, offset = _scale_and_offset(matrix, depth, first_panel + panel, column)
        store(scales, panel * LANES, scale)
        store(scales, COLUMNS + panel * LANES, offset)


@kernel
def _multiply_widened(
    out: Strided, addend: Strided, left: Strided, right: Panels, rows: int, depth: int
) -> None:
    """Many rows share one widening, to the very values that the tile would have made."""
    widened = at(right.scales, 2 * COLUMNS)
    for panel in range(PANELS):
        scale = load(right.scales, panel * LANES)
        offset = load(right.scales, COLUMNS + panel * LANES)
        for step in range(depth):
            weights = fma(load_weights(right.starts[panel], step), scale, offset)
            store(widened, (panel * depth + step) * LANES, weights)
    starts = adjacent(widened, depth * LANES)
    multiply(out, addend, left, Panels(starts, LANES, LANES, right.upcoming, widened), rows, depth)
