"""Products with compact matrices, which hold bfloat16 or FP8 weights as `unpacking.py` describes.

A product takes its depth a block at a time. The first tile of rows unpacks the block into scratch
memory, which stays in the nearest cache for the other tiles. It holds pairs in the bfloat16 mode,
and is interleaved otherwise. Each sum goes on from block to block, so their size changes no bit.
For many rows, the block is then widened to float32, which spares each tile that work.
"""

from typing import Any

import numpy as np

from splitserve.kernels.cpu.instructions import TABLE_SIZE, VECTOR_BYTES
from splitserve.kernels.cpu.jit import WIDENS_FOR_FREE, Pointer, ceil_div, kernel
from splitserve.kernels.cpu.op import Op, floats, row_of
from splitserve.kernels.cpu.products.quantized import scales_offset
from splitserve.kernels.cpu.products.tile import (
    TILE_COLUMNS,
    TILE_PANELS,
    TILE_ROWS,
    Prefetch,
    Strided,
    block_panels,
    multiply_tile,
    panel_index,
    rows_from,
    rows_of_tile,
)
from splitserve.kernels.cpu.products.unpacking import Source, unit_bytes, unpack, unpacking_tile
from splitserve.kernels.cpu.simd import (
    advance,
    cast,
    first_of_pairs,
    fma,
    load,
    pointer,
    prefetch,
    second_of_pairs,
    splat,
    store,
)
from splitserve.kernels.cpu.storage import LANES, as_unpacked, steps_per_lane

# For one tile, a short block keeps the prefetching close. For more, a long one lets sums stay in
# the registers.
_SHORT_BLOCK_DEPTH = 32
_BLOCK_DEPTH_PER_TILE = 128
_MAX_BLOCK_DEPTH = 512
_MIN_TILES_TO_WIDEN = 8
_WIDE_BLOCK_DEPTH = 128
_PREFETCH_BYTES = 2048  # How far beyond the present block the prefetching starts.
BLOCK_SIZE = _MAX_BLOCK_DEPTH * TILE_COLUMNS // 2  # In float32 values.


@kernel
def multiply_compact(
    op: Op,
    out: Strided,
    bias: Strided,
    left: Strided,
    units: Pointer,
    first_panel: int,
    num_rows: int,
    scratch: Pointer,
) -> None:
    """Multiply rows by a strip of a compact matrix, and add the bias.

    With FP8, the partial products of the quantization groups are scaled and added in order.
    """
    matrix = op.matrix
    block = as_unpacked(scratch, units)
    zeros = Strided(advance(scratch, BLOCK_SIZE), 0)
    unscaled = Strided(advance(zeros.data, TILE_COLUMNS), TILE_COLUMNS)
    for column in range(0, TILE_COLUMNS, LANES):
        store(zeros.data, column, splat(0.0))
    lane_size = steps_per_lane(block)
    num_tiles = ceil_div(num_rows, TILE_ROWS)
    block_depth = min(_MAX_BLOCK_DEPTH, _BLOCK_DEPTH_PER_TILE * num_tiles)
    if num_tiles == 1:
        block_depth = _SHORT_BLOCK_DEPTH
    widens = not WIDENS_FOR_FREE and lane_size == 1 and num_tiles >= _MIN_TILES_TO_WIDEN
    wide_block = advance(scratch, _WIDE_BLOCK_DEPTH * TILE_COLUMNS // 2)
    if widens:
        block_depth = _WIDE_BLOCK_DEPTH
    # The tiles share the prefetching of the next block, so that memory is busy all the time.
    step_bytes = unit_bytes(units) * lane_size
    other_bytes = min(VECTOR_BYTES, step_bytes // num_tiles)
    first_bytes = step_bytes - other_bytes * (num_tiles - 1)

    source = _start_of_strip(matrix, units, first_panel // TILE_PANELS)
    scales_stride = scales_offset(matrix, panel=1, step=0)
    scales = advance(floats(matrix.scales), first_panel * scales_stride)
    sums = unscaled if matrix.scales else out
    # If a group is one block, its unscaled sums are used at once, so all tiles can share a place.
    shares_sums = matrix.scales != 0 and matrix.group_size <= block_depth
    for group_start in range(0, matrix.depth, matrix.group_size):
        group_end = min(matrix.depth, group_start + matrix.group_size)
        addend = zeros if matrix.scales else bias
        for start in range(group_start, group_end, block_depth):
            num_steps = min(block_depth, group_end - start) // lane_size
            inputs = Strided(advance(left.data, start // lane_size), left.stride)
            ahead = (start + block_depth) * unit_bytes(units) + _PREFETCH_BYTES
            later = advance(cast(units, np.uint8), ahead)
            prefetch(source.exceptions, LANES)
            for tile in range(num_tiles):
                row, height = rows_of_tile(tile, num_tiles, num_rows)
                tile_sums = sums if shares_sums else rows_from(sums, row)
                tile_addend = rows_from(addend, row)
                x = rows_from(inputs, row)
                if tile == 0:
                    third = first_bytes // 3
                    streams = later, advance(later, third), advance(later, 2 * third)
                    first = block_panels(block, Prefetch(streams, first_bytes))
                    source = unpacking_tile(
                        tile_sums, tile_addend, x, first, height, num_steps, source
                    )
                    later = advance(later, first_bytes * num_steps)
                    if widens:
                        _widen(wide_block, scratch, num_steps)
                elif widens:
                    wide = block_panels(wide_block, Prefetch((later,), other_bytes))
                    multiply_tile(tile_sums, tile_addend, x, wide, height, num_steps)
                    later = advance(later, other_bytes * num_steps)
                else:
                    other = block_panels(block, Prefetch((later,), other_bytes))
                    multiply_tile(tile_sums, tile_addend, x, other, height, num_steps)
                    later = advance(later, other_bytes * num_steps)
                if matrix.scales and start + block_depth >= group_end:
                    earlier = rows_from(out if group_start else bias, row)
                    tile_scales = Strided(scales, scales_stride)
                    _add_scaled(rows_from(out, row), earlier, tile_sums, tile_scales, height)
            addend = sums
        scales = advance(scales, LANES)


@kernel
def _widen(out: Pointer, interleaved: Pointer, num_steps: int) -> None:
    """Copy a block as float32. Each of its vectors has one step of two panels."""
    for index in range(0, num_steps * TILE_COLUMNS // 2, LANES):
        pairs = load(interleaved, index)
        store(out, 2 * index, first_of_pairs(pairs))
        store(out, 2 * index + LANES, second_of_pairs(pairs))


@kernel
def embed_compact(op: Op, units: Pointer, row: int, token: int, scratch: Pointer) -> None:
    """Write a token's row of a compact table to a row of the output."""
    matrix = op.matrix
    out_bits = cast(row_of(op.out, row), np.uint32)
    strip, column = divmod(token, TILE_COLUMNS)
    source = _start_of_strip(matrix, advance(units, strip * TILE_PANELS * matrix.panel_size), strip)
    block = as_unpacked(scratch, units)
    if steps_per_lane(block) == 1:
        panel, lane = divmod(column, LANES)
        column = (panel // 2 * LANES + lane) * 2 + panel % 2
    for start in range(0, matrix.depth, _BLOCK_DEPTH_PER_TILE):
        depth = min(_BLOCK_DEPTH_PER_TILE, matrix.depth - start)
        source = unpack(block, source, depth // steps_per_lane(block))
        for step in range(depth):
            bits = cast(block, np.uint16)[panel_index(block, step, column, TILE_COLUMNS)]
            out_bits[start + step] = bits << 16


@kernel
def _start_of_strip(matrix: Any, units: Pointer, strip: int) -> Source:
    first_exception = pointer(matrix.exception_starts, np.int64)[strip]
    return Source(
        units=units,
        table=advance(pointer(matrix.tables, np.uint8), strip * TABLE_SIZE),
        unit=np.int64(0),  # type: ignore[arg-type]
        exceptions=advance(pointer(matrix.exceptions, np.int64), first_exception),
    )


@kernel
def _add_scaled(
    out: Strided, addend: Strided, sums: Strided, scales: Strided, num_rows: int
) -> None:
    """Compute `out = addend + sums * scales`. A row of `scales` is a panel's, for one group."""
    for panel in range(TILE_PANELS):
        factors = load(scales.data, panel * scales.stride)
        prefetch(scales.data, panel * scales.stride + 2 * LANES)
        column = panel * LANES
        for row in range(num_rows):
            total = load(addend.data, row * addend.stride + column)
            total = fma(load(sums.data, row * sums.stride + column), factors, total)
            store(out.data, row * out.stride + column, total)
