"""Products with weight matrices, and embedding lookups in them.

A matrix of plain floats is packed as `[panel, in, 16]`: a panel has the weights of 16
outputs, and gives one vector for each input. Four panels make a strip, which is the width of the
tile that multiplies them (`tile.py`). A matrix is padded with zeros to whole strips, and a stack
is its matrices one after another. Compact and quantized matrices are in such strips too.

Threads share a product by rows and by columns, and never split a sum. Its rows are cut into
blocks, or for a stack into the members of each group. A task is one share of the columns of one
block or group. A stack may also have a matrix for each head of a row, and a head is then like a
group that has all the rows.
"""

from typing import Any

from numba.extending import overload

from splitserve.kernels.cpu.jit import Pointer, ceil_div, kernel
from splitserve.kernels.cpu.op import Op, floats, integers, row_of
from splitserve.kernels.cpu.products.compact import BLOCK_SIZE, embed_compact, multiply_compact
from splitserve.kernels.cpu.products.quantized import embed_int8, multiply_integers
from splitserve.kernels.cpu.products.tile import (
    TILE_COLUMNS,
    TILE_PANELS,
    TILE_ROWS,
    Strided,
    multiply,
    weight_panels,
)
from splitserve.kernels.cpu.simd import advance, lane, load
from splitserve.kernels.cpu.storage import LANES, steps_per_lane, stored_name

_MAX_BLOCK_ROWS = 264  # This takes a whole chunk of a prompt, so weights are unpacked only once.
_MAX_TASK_STRIPS = 64  # A task starts with nothing prefetched, so we keep tasks few and long.
# A compact product needs a block of weights, a row of zeros, and for FP8 a block of unscaled sums.
LINEAR_SCRATCH_SIZE = BLOCK_SIZE + (_MAX_BLOCK_ROWS + 1) * TILE_COLUMNS


@kernel
def count_linear_tasks(op: Op, num_rows: int, num_threads: int) -> int:
    """Return how many tasks a matrix product is cut into, for the threads to share."""
    num_strips = ceil_div(op.matrix.width, TILE_COLUMNS)
    shares_per_thread = ceil_div(num_strips, num_threads * _MAX_TASK_STRIPS)
    num_shares = min(num_strips, num_threads * shares_per_thread)
    return _count_row_ranges(op, num_rows) * num_shares if num_rows else 0


@kernel
def _count_row_ranges(op: Op, num_rows: int) -> int:
    if op.rows_are_members:
        return op.groups.num_groups
    return op.num_heads if op.num_heads else ceil_div(num_rows, _MAX_BLOCK_ROWS)


@kernel
def linear(
    op: Op, weights: Pointer, num_rows: int, task: int, num_tasks: int, scratch: Pointer
) -> None:
    """Run one task of a matrix product, which computes part of the output for a range of rows.

    The range is a block of the batch's rows. With a stack of matrices, it is the rows of one group.
    """
    num_row_ranges = _count_row_ranges(op, num_rows)
    num_shares = num_tasks // num_row_ranges
    row_range, share = divmod(task, num_shares)
    first_row = num_rows * row_range // num_row_ranges
    end_row = num_rows * (row_range + 1) // num_row_ranges
    matrix_index = 0
    if op.rows_are_members:
        group_starts = integers(op.groups.group_starts)
        first_row = group_starts[row_range]
        end_row = group_starts[row_range + 1]
        matrix_index = row_range
    elif op.num_heads:
        first_row = 0
        end_row = num_rows
        matrix_index = row_range
    for block_start in range(first_row, end_row, _MAX_BLOCK_ROWS):
        _multiply_block(
            op,
            weights,
            matrix_index=matrix_index,
            block_start=block_start,
            block_height=min(_MAX_BLOCK_ROWS, end_row - block_start),
            share=share,
            num_shares=num_shares,
            scratch=scratch,
        )


@kernel
def _multiply_block(
    op: Op,
    weights: Pointer,
    matrix_index: int,
    block_start: int,
    block_height: int,
    share: int,
    num_shares: int,
    scratch: Pointer,
) -> None:
    """Compute part `share`, out of `num_shares`, of the output for a block of rows.

    The block's tiles are numbered strip after strip, and divided evenly among the shares. So two
    shares may each take some rows of the same strip. `matrix_index` is the matrix's place in its
    stack.
    """
    num_strips = ceil_div(op.matrix.width, TILE_COLUMNS)
    head = matrix_index if op.num_heads else 0
    head_start = head * op.matrix.depth // steps_per_lane(weights)
    tiles_per_strip = ceil_div(block_height, TILE_ROWS)
    first_tile = num_strips * tiles_per_strip * share // num_shares
    end_tile = num_strips * tiles_per_strip * (share + 1) // num_shares
    for strip in range(first_tile // tiles_per_strip, ceil_div(end_tile, tiles_per_strip)):
        first_tile_in_strip = max(0, first_tile - strip * tiles_per_strip)
        first_row = block_start + block_height * first_tile_in_strip // tiles_per_strip
        end_tile_in_strip = min(tiles_per_strip, end_tile - strip * tiles_per_strip)
        end_row = block_start + block_height * end_tile_in_strip // tiles_per_strip
        left = Strided(advance(row_of(op.x, first_row), head_start), op.x.stride)
        column = strip * TILE_COLUMNS
        first_panel = (matrix_index * num_strips + strip) * TILE_PANELS
        out_column = head * num_strips * TILE_COLUMNS + column
        out = Strided(advance(row_of(op.out, first_row), out_column), op.out.stride)
        bias = Strided(advance(floats(op.bias), matrix_index * op.bias_stride + column), 0)
        panels = advance(weights, first_panel * op.matrix.panel_size)
        _multiply_strip(op, out, bias, left, panels, first_panel, end_row - first_row, scratch)


# The next two functions are placeholders. While compiling, numba asks each one's `@overload` for
# the kernel that suits the type of the weights.


def embed(op: Op, weights: Pointer, row: int, token: int, scratch: Pointer) -> None:
    """Write a token's embedding to a row of the output.

    It is read out of a packed matrix, so that a tied output head needs no second copy.
    """
    raise NotImplementedError("only compiled code can call this")


def _multiply_strip(*args: Any) -> None:
    """Compute `out = bias + left @ panels` for one strip of 64 columns, from `first_panel` on."""
    raise NotImplementedError("only compiled code can call this")


@overload(embed, strict=False, inline="always")
def _choose_embed(op: Any, weights: Any, row: Any, token: Any, scratch: Any) -> Any:
    codes = stored_name(weights.dtype).split()[0]
    if codes in ("fp4", "int4"):
        return lambda op, weights, row, token, scratch: None  # No embedding table has these types.
    chosen = {"int8": embed_int8, "compact": embed_compact}.get(codes, _embed_floats)
    return lambda op, weights, row, token, scratch: chosen(op, weights, row, token, scratch)


@overload(_multiply_strip, strict=False, inline="always")
def _choose_multiply_strip(
    op: Any,
    out: Any,
    bias: Any,
    left: Any,
    panels: Any,
    first_panel: Any,
    num_rows: Any,
    scratch: Any,
) -> Any:
    kernels = {
        "compact": multiply_compact,
        "fp4": multiply_integers,
        "int4": multiply_integers,
        "int8": multiply_integers,
    }
    chosen = kernels.get(stored_name(panels.dtype).split()[0], _multiply_floats)
    return lambda op, out, bias, left, panels, first_panel, num_rows, scratch: chosen(
        op, out, bias, left, panels, first_panel, num_rows, scratch
    )


@kernel
def _embed_floats(op: Op, weights: Pointer, row: int, token: int, scratch: Pointer) -> None:
    out = row_of(op.out, row)
    panel = advance(weights, token // LANES * LANES * op.out.width)
    for column in range(op.out.width):
        out[column] = lane(load(panel, column * LANES), token % LANES)


@kernel
def _multiply_floats(
    op: Op,
    out: Strided,
    bias: Strided,
    left: Strided,
    panels: Pointer,
    first_panel: int,
    num_rows: int,
    scratch: Pointer,
) -> None:
    right = weight_panels(panels, op.matrix.panel_size, num_rows)
    multiply(out, addend=bias, left=left, right=right, num_rows=num_rows, depth=op.matrix.depth)
