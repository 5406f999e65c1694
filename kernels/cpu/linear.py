"""Products with weight matrices, which stay in their stored type."""

from typing import Any

import torch
from numba import types
from numba.extending import overload

from splitserve.kernels.cpu.jit import Pointer, kernel
from splitserve.kernels.cpu.op import Op, floats, row_of
from splitserve.kernels.cpu.quantized import embed_int8, multiply_fp8, multiply_integers
from splitserve.kernels.cpu.simd import at, blocks, lane, load
from splitserve.kernels.cpu.storage import LANES
from splitserve.kernels.cpu.tile import COLUMNS, PANELS, TILE_ROWS, Strided, multiply, packed

_BLOCK_ROWS = 96  # A block of activations stays in the second-level cache.
_TASK_GROUPS = 64  # A task starts with nothing prefetched, so they are few and long.
SCRATCH_SIZE = (_BLOCK_ROWS + 1) * COLUMNS


def pack(weight: torch.Tensor, panels: torch.Tensor) -> None:
    """Copy `[out, in]` into zeroed `[panel, in, 16]`, the order in which the tile reads it."""
    whole, rest = divmod(len(weight), LANES)
    panels[:whole] = weight[: whole * LANES].unflatten(0, (whole, LANES)).transpose(1, 2)
    if rest:
        panels[whole, :, :rest] = weight[-rest:].T


@kernel
def _embed_floats(op: Op, weights: Pointer, row: int, token: int) -> None:
    """Read a token's row out of a packed matrix, so that a tied output head needs no copy."""
    out = row_of(op.out, row)
    panel = at(weights, token // LANES * LANES * op.out.width)
    for column in range(op.out.width):
        out[column] = lane(load(panel, column * LANES), token % LANES)


@kernel
def linear_tasks(op: Op, rows: int, threads: int) -> int:
    groups = blocks(op.out.width, COLUMNS)
    column_runs = min(groups, threads * blocks(groups, threads * _TASK_GROUPS))
    return blocks(rows, _BLOCK_ROWS) * column_runs


@kernel
def linear(op: Op, weights: Pointer, rows: int, task: int, tasks: int, scratch: Pointer) -> None:
    """A task is a block of rows times a run of columns. To be even, runs may share a group."""
    row_blocks, groups = blocks(rows, _BLOCK_ROWS), blocks(op.out.width, COLUMNS)
    runs = tasks // row_blocks
    block, run = divmod(task, runs)
    top = rows * block // row_blocks
    height = rows * (block + 1) // row_blocks - top
    tiles = blocks(height, TILE_ROWS)  # in each group
    first_tile, end_tile = groups * tiles * run // runs, groups * tiles * (run + 1) // runs
    for group in range(first_tile // tiles, blocks(end_tile, tiles)):
        first = top + height * max(0, first_tile - group * tiles) // tiles
        end = top + height * min(tiles, end_tile - group * tiles) // tiles
        left = Strided(row_of(op.x, first), op.x.stride)
        column, panel = group * COLUMNS, group * PANELS
        out = Strided(at(row_of(op.out, first), column), op.out.stride)
        bias, start = (
            Strided(at(floats(op.bias), column), 0),
            at(weights, panel * op.matrix.panel_size),
        )
        _multiply(op, out, bias, left, start, panel, end - first, scratch)


# These are chosen by the weights' type as they are compiled.


def embed(op: Op, weights: Pointer, row: int, token: int) -> None:
    raise NotImplementedError("only compiled code can call this")


def _multiply(*args: Any) -> None:
    raise NotImplementedError("only compiled code can call this")


@overload(embed, strict=False, inline="always")
def _choose_embed(op: Any, weights: Any, row: Any, token: Any) -> Any:
    if weights.dtype in (types.int8, types.uint32):
        return lambda op, weights, row, token: None  # No embedding is FP8 or int4.
    chosen = embed_int8 if weights.dtype == types.uint8 else _embed_floats
    return lambda op, weights, row, token: chosen(op, weights, row, token)


@overload(_multiply, strict=False, inline="always")
def _choose_multiply(
    op: Any, out: Any, bias: Any, left: Any, start: Any, panel: Any, rows: Any, scratch: Any
) -> Any:
    by_type = {
        types.int8: multiply_fp8,
        types.uint8: multiply_integers,
        types.uint32: multiply_integers,
    }
    chosen = by_type.get(start.dtype, _multiply_plain)
    return lambda op, out, bias, left, start, panel, rows, scratch: chosen(
        op, out, bias, left, start, panel, rows, scratch
    )


@kernel
def _multiply_plain(
    op: Op,
    out: Strided,
    bias: Strided,
    left: Strided,
    start: Pointer,
    _: int,
    rows: int,
    __: Pointer,
) -> None:
    multiply(out, bias, left, packed(start, op.matrix.panel_size, rows), rows, op.matrix.depth)
