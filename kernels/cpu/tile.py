"""The register tile behind every product: weights, attention scores and attention values.

Each output is one chain of multiply-adds over the depth, in order. How rows and panels are
grouped into registers therefore changes the speed and never the bits.
"""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from splitserve.kernels.cpu.jit import HAS_AVX512, Pointer, kernel
from splitserve.kernels.cpu.simd import (
    at,
    blocks,
    emit_fma,
    emit_prefetch,
    emit_splat,
    emit_store,
)
from splitserve.kernels.cpu.storage import LANES, emit_load

PANELS = 4
COLUMNS = PANELS * LANES
# How many vectors of sums fit in the registers beside the operands.
_SUMS = 24 if HAS_AVX512 else 6
TILE_ROWS = 6


class Strided(NamedTuple):
    """Rows of float32."""

    data: Pointer
    stride: int


class Panels(NamedTuple):
    """The right-hand side of a product: four panels, each of 16 columns."""

    starts: tuple[Pointer, ...]
    stride: int  # from one step of the depth to the next
    spacing: int  # of the panels' columns in the output; below 16, a later panel wins
    upcoming: tuple[Pointer, ...]  # four more panels, to be fetched into the cache meanwhile


@kernel
def adjacent(first: Pointer, distance: int) -> tuple[Pointer, ...]:
    return first, at(first, distance), at(first, 2 * distance), at(first, 3 * distance)


@kernel
def packed(start: Pointer, size: int, rows: int) -> Panels:
    """Weights. One row reads all four panels at once, and so looks less far ahead in each."""
    ahead = at(start, (16 if rows == 1 else 96) * LANES)
    return Panels(adjacent(start, size), LANES, LANES, adjacent(ahead, size))


@kernel
def multiply(
    out: Strided, addend: Strided, left: Strided, right: Panels, rows: int, depth: int
) -> None:
    """out[rows, 64] = addend[rows, 64] + left[rows, depth] @ right[depth, 64]"""
    height = blocks(rows, blocks(rows, TILE_ROWS))
    for row in range(0, rows, height):
        _tile(rows_from(out, row), rows_from(addend, row), rows_from(left, row), right,
              min(height, rows - row), depth)  # fmt: skip


@kernel
def rows_from(matrix: Strided, row: int) -> Strided:
    return Strided(at(matrix.data, row * matrix.stride), matrix.stride)


@intrinsic
def _tile(typing: Any, out: Any, addend: Any, left: Any, right: Any, rows: Any, depth: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emitter = _Emitter(builder, args, right[0].dtype.dtype)
        for height in range(1, TILE_ROWS + 1):
            width = next(width for width in (4, 2, 1) if width * height <= _SUMS)
            with builder.if_then(builder.icmp_signed("==", args[4], args[4].type(height))):
                for first in range(0, PANELS, width):
                    emitter.sweep(range(height), range(first, first + width))

    return types.void(out, addend, left, right, types.intp, types.intp), generate


class _Emitter:
    """Writes the tile's loops, unrolled over rows and panels."""

    def __init__(self, builder: Any, args: Any, dtype: Any) -> None:
        self.builder, self.dtype, self.depth = builder, dtype, args[5]
        self.out, self.addend, self.left = (
            Strided(*cgutils.unpack_tuple(builder, arg)) for arg in args[:3]
        )
        starts, stride, spacing, upcoming = cgutils.unpack_tuple(builder, args[3])
        starts, upcoming = (cgutils.unpack_tuple(builder, each) for each in (starts, upcoming))
        self.right = Panels(starts, stride, spacing, upcoming)

    def sweep(self, rows: range, panels: range) -> None:
        """One pass over the depth, with these rows' sums for these panels in registers."""
        builder, right = self.builder, self.right
        sums = {
            (row, panel): cgutils.alloca_once_value(
                builder, emit_load(builder, self._columns(self.addend, row, panel))
            )
            for row in rows
            for panel in panels
        }
        with cgutils.for_range(builder, self.depth) as loop:
            offset = [builder.mul(loop.index, right.stride)]
            weights = {}
            for panel in panels:
                emit_prefetch(builder, builder.gep(right.upcoming[panel], offset))
                address = builder.gep(right.starts[panel], offset)
                weights[panel] = emit_load(builder, address, self.dtype)
            for row in rows:
                x = emit_splat(builder, builder.load(self._cell(self.left, row, loop.index)))
                for panel in panels:
                    total = sums[row, panel]
                    builder.store(emit_fma(builder, x, weights[panel], builder.load(total)), total)
        for (row, panel), total in sums.items():
            emit_store(builder, self._columns(self.out, row, panel), builder.load(total))

    def _cell(self, matrix: Strided, row: int, column: Any) -> Any:
        start = self.builder.mul(matrix.stride, self.depth.type(row))
        return self.builder.gep(matrix.data, [self.builder.add(start, column)])

    def _columns(self, matrix: Strided, row: int, panel: int) -> Any:
        return self._cell(matrix, row, self.builder.mul(self.right.spacing, self.depth.type(panel)))
