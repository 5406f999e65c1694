"""The matrix product behind float weights, attention scores and attention values.

The product is `out = addend + left @ right`. Its depth is the dimension that is summed over, and
a step is one index of the depth. The right-hand side is read in panels. A panel is 16 columns,
laid out so that each step is one vector. A tile is the block of the output that is computed in
one go, with its sums in registers: up to six rows by four panels.

Each output is one chain of multiply-adds over the depth, in order. How rows and panels are
grouped into registers therefore changes the speed and never the bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from splitserve.kernels.cpu.jit import HAS_AVX512, Pointer, ceil_div, kernel
from splitserve.kernels.cpu.simd import advance, emit_fma, emit_prefetch, emit_splat, emit_store
from splitserve.kernels.cpu.storage import LANES, emit_load

TILE_ROWS = 6
TILE_PANELS = 4
TILE_COLUMNS = TILE_PANELS * LANES
# How many vectors of sums fit in the registers beside the operands.
_MAX_SUM_VECTORS = 24 if HAS_AVX512 else 6
# How far ahead weights are prefetched. A single row reads all four panels at once, and so looks
# less far ahead in each.
_PREFETCH_STEPS = 96
_SINGLE_ROW_PREFETCH_STEPS = 16


class Strided(NamedTuple):
    """Rows of float32 in memory. With a stride of 0, every row is the same one."""

    data: Pointer
    stride: int


class Panels(NamedTuple):
    """The right-hand side of a product: four panels of any stored type."""

    starts: tuple[Pointer, ...]
    step_stride: int  # The distance from one step of a panel to the next.
    # The distance between the panels' first columns in the output. If it is under 16, each panel
    # overwrites the last columns of the one before.
    out_spacing: int
    prefetch_starts: tuple[Pointer, ...]  # Four more panels, to load into the cache meanwhile.


@kernel
def panel_starts(first: Pointer, distance: int) -> tuple[Pointer, ...]:
    """Return pointers to four panels that lie `distance` items apart."""
    return (
        first,
        advance(first, distance),
        advance(first, 2 * distance),
        advance(first, 3 * distance),
    )


@kernel
def weight_panels(start: Pointer, panel_size: int, num_rows: int) -> Panels:
    """Describe four consecutive panels of a packed matrix, for a product with `num_rows` rows."""
    steps_ahead = _SINGLE_ROW_PREFETCH_STEPS if num_rows == 1 else _PREFETCH_STEPS
    prefetch_start = advance(start, steps_ahead * LANES)
    return Panels(
        starts=panel_starts(start, panel_size),
        step_stride=LANES,
        out_spacing=LANES,
        prefetch_starts=panel_starts(prefetch_start, panel_size),
    )


@kernel
def rows_from(matrix: Strided, row: int) -> Strided:
    """Return `matrix[row:]`."""
    return Strided(advance(matrix.data, row * matrix.stride), matrix.stride)


@kernel
def multiply(
    out: Strided, addend: Strided, left: Strided, right: Panels, num_rows: int, depth: int
) -> None:
    """Compute `out = addend + left[num_rows, depth] @ right[depth, 64]`."""
    num_tiles = ceil_div(num_rows, TILE_ROWS)
    tile_height = ceil_div(num_rows, num_tiles)  # Seven rows become four and three.
    for row in range(0, num_rows, tile_height):
        tile_out = rows_from(out, row)
        tile_addend = rows_from(addend, row)
        tile_left = rows_from(left, row)
        _tile(tile_out, tile_addend, tile_left, right, min(tile_height, num_rows - row), depth)


def emit_for_each_height(
    builder: Any, num_rows: Any, *, fits: Callable[[int, int], bool], emit_pass: Callable[..., None]
) -> None:
    """Emit a tile's code once for each height (number of rows), and a branch on `num_rows`.

    `fits(height, num_panels)` says whether the registers can hold that much. If they cannot hold
    all four panels, the tile makes several passes. `emit_pass(rows, panels)` emits one pass.
    """
    for height in range(1, TILE_ROWS + 1):
        panels_per_pass = next(num_panels for num_panels in (4, 2, 1) if fits(height, num_panels))
        with builder.if_then(builder.icmp_signed("==", num_rows, num_rows.type(height))):
            for first_panel in range(0, TILE_PANELS, panels_per_pass):
                emit_pass(range(height), range(first_panel, first_panel + panels_per_pass))


def unpack_strided(builder: Any, strided: Any) -> Strided:
    """Turn the LLVM value of a `Strided` into a `Strided` of LLVM values."""
    data, stride = cgutils.unpack_tuple(builder, strided)
    return Strided(data=data, stride=stride)


@intrinsic
def _tile(
    typing_context: Any, out: Any, addend: Any, left: Any, right: Any, num_rows: Any, depth: Any
) -> Any:
    """Compute one tile. This is `multiply` for at most `TILE_ROWS` rows."""
    starts_type = right[Panels._fields.index("starts")]
    stored_type = starts_type.dtype.dtype  # A tuple of pointers to it.

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emitter = _TileEmitter(builder, args, stored_type)
        emit_for_each_height(
            builder,
            emitter.num_rows,
            fits=lambda height, num_panels: height * num_panels <= _MAX_SUM_VECTORS,
            emit_pass=emitter.emit_pass,
        )

    return types.void(out, addend, left, right, types.intp, types.intp), generate


class _TileEmitter:
    """A writer of the tile's LLVM code.

    Its Python loops run while compiling, so the code is unrolled over rows and panels. Only the
    loop over the depth is left for run time.
    """

    def __init__(self, builder: Any, args: Any, stored_type: Any) -> None:
        out, addend, left, right, num_rows, depth = args
        self.builder = builder
        self.stored_type = stored_type
        self.num_rows = num_rows
        self.depth = depth
        self.constant = depth.type  # Calling it makes an LLVM integer of a Python one.
        self.out = unpack_strided(builder, out)
        self.addend = unpack_strided(builder, addend)
        self.left = unpack_strided(builder, left)
        starts, step_stride, out_spacing, prefetch_starts = cgutils.unpack_tuple(builder, right)
        self.right = Panels(
            starts=cgutils.unpack_tuple(builder, starts),
            step_stride=step_stride,
            out_spacing=out_spacing,
            prefetch_starts=cgutils.unpack_tuple(builder, prefetch_starts),
        )

    def emit_pass(self, rows: range, panels: range) -> None:
        """Emit one pass over the depth, with the sums of these rows and panels in registers."""
        builder = self.builder
        sums = {}  # Stack slots, which LLVM turns into registers.
        for row in rows:
            for panel in panels:
                addend = emit_load(builder, self._panel_address(self.addend, row, panel))
                sums[row, panel] = cgutils.alloca_once_value(builder, addend)
        with cgutils.for_range(builder, self.depth) as loop:
            weights = self._load_step(loop.index, panels)
            for row in rows:
                x = emit_splat(builder, builder.load(self._address(self.left, row, loop.index)))
                for panel in panels:
                    total = emit_fma(builder, x, weights[panel], builder.load(sums[row, panel]))
                    builder.store(total, sums[row, panel])
        for (row, panel), slot in sums.items():
            emit_store(builder, self._panel_address(self.out, row, panel), builder.load(slot))

    def _load_step(self, step: Any, panels: range) -> dict[int, Any]:
        """Emit the load of each panel's 16 values at one index of the depth, with a prefetch."""
        builder = self.builder
        offset = builder.mul(step, self.right.step_stride)
        vectors = {}
        for panel in panels:
            emit_prefetch(builder, builder.gep(self.right.prefetch_starts[panel], [offset]))
            address = builder.gep(self.right.starts[panel], [offset])
            vectors[panel] = emit_load(builder, address, self.stored_type)
        return vectors

    def _address(self, matrix: Strided, row: int, column: Any) -> Any:
        row_start = self.builder.mul(matrix.stride, self.constant(row))
        return self.builder.gep(matrix.data, [self.builder.add(row_start, column)])

    def _panel_address(self, matrix: Strided, row: int, panel: int) -> Any:
        column = self.builder.mul(self.right.out_spacing, self.constant(panel))
        return self._address(matrix, row, column)
