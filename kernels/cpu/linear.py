"""Products with weight matrices, which stay in their stored type."""

from typing import Any

import torch
from numba import types
from numba.extending import overload

from splitserve.kernels.cpu.jit import Pointer, kernel
from splitserve.kernels.cpu.op import Op, floats, integers, row_of
from splitserve.kernels.cpu.quantized import embed_int8, multiply_fp8, multiply_integers
from splitserve.kernels.cpu.simd import at, blocks, lane, load
from splitserve.kernels.cpu.storage import LANES
from splitserve.kernels.cpu.tile import COLUMNS, PANELS, TILE_ROWS, Strided, multiply, packed

_BLOCK_ROWS = 96  # A block of activations stays in the second-level cache.
_TASK_STRIPS = 64  # A task starts with nothing prefetched, so they are few and long.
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
    """A task is a block of rows, or a group's members, times a run of columns."""
    strips = blocks(op.out.width, COLUMNS)
    column_runs = min(strips, threads * blocks(strips, threads * _TASK_STRIPS))
    return (op.groups.count if op.of_members and rows else blocks(rows, _BLOCK_ROWS)) * column_runs


@kernel
def linear(op: Op, weights: Pointer, rows: int, task: int, tasks: int, scratch: Pointer) -> None:
    parts = op.groups.count if op.of_members else blocks(rows, _BLOCK_ROWS)
    runs = tasks // parts
    part, run = divmod(task, runs)
    top, end, first_strip = rows * part // parts, rows * (part + 1) // parts, 0
    if op.of_members:  # A stack is its matrices side by side, each padded to whole strips.
        starts = integers(op.groups.starts)
        top, end, first_strip = starts[part], starts[part + 1], part * blocks(op.out.width, COLUMNS)
    for start in range(top, end, _BLOCK_ROWS):
        _block(op, weights, first_strip, start, min(_BLOCK_ROWS, end - start), run, runs, scratch)


@kernel
def _block(
    op: Op,
    weights: Pointer,
    first_strip: int,
    top: int,
    height: int,
    run: int,
    runs: int,
    scratch: Pointer,
) -> None:
    """A strip is a tile's width of columns. To be even, runs may share one."""
    strips, tiles = blocks(op.out.width, COLUMNS), blocks(height, TILE_ROWS)
    first_tile, end_tile = strips * tiles * run // runs, strips * tiles * (run + 1) // runs
    for strip in range(first_tile // tiles, blocks(end_tile, tiles)):
        first = top + height * max(0, first_tile - strip * tiles) // tiles
        end = top + height * min(tiles, end_tile - strip * tiles) // tiles
        left = Strided(row_of(op.x, first), op.x.stride)
        column, panel = strip * COLUMNS, (first_strip + strip) * PANELS
        out = Strided(at(row_of(op.out, first), column), op.out.stride)
        bias, start = Strided(at(floats(op.bias), column), 0), panel * op.matrix.panel_size
        _multiply(op, out, bias, left, at(weights, start), panel, end - first, scratch)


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
