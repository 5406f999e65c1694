"""The register tile behind every product: weights, attention scores and attention values.

Each output is one chain of multiply-adds over the depth, in order. How rows and panels are
grouped into registers therefore changes the speed and never the bits.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from splitserve.kernels.cpu.jit import HAS_AVX512, Pointer, kernel
from splitserve.kernels.cpu.simd import (
    at,
    blocks,
    emit_call,
    emit_fma,
    emit_splat,
    emit_store,
)
from splitserve.kernels.cpu.storage import LANES, codes_in, emit_load, has_scales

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
    scales: Pointer | None  # if its type has them: the columns' 64 scales, and then their offsets


@kernel
def adjacent(first: Pointer, distance: int) -> tuple[Pointer, ...]:
    return first, at(first, distance), at(first, 2 * distance), at(first, 3 * distance)


@kernel
def multiply(
    out: Strided, addend: Strided, left: Strided, right: Panels, rows: int, depth: int
) -> None:
    """out[rows, 64] = addend[rows, 64] + left[rows, depth] @ right[depth, 64]"""
    height = blocks(rows, blocks(rows, TILE_ROWS))
    for row in range(0, rows, height):
        _tile(_from(out, row), _from(addend, row), _from(left, row), right,
              min(height, rows - row), depth)  # fmt: skip


@kernel
def _from(matrix: Strided, row: int) -> Strided:
    return Strided(at(matrix.data, row * matrix.stride), matrix.stride)


@intrinsic
def _tile(typing: Any, out: Any, addend: Any, left: Any, right: Any, rows: Any, depth: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        dtype = right[0].dtype.dtype
        scaled = has_scales(dtype) and right[4] != types.none
        emitter = _Emitter(builder, args, dtype, scaled=scaled)
        for height in range(1, TILE_ROWS + 1):
            width = next(
                width for width in (4, 2, 1) if width * (height + 2 * scaled) <= _SUMS or width == 1
            )
            with builder.if_then(builder.icmp_signed("==", args[4], args[4].type(height))):
                for first in range(0, PANELS, width):
                    emitter.sweep(range(height), range(first, first + width))

    return types.void(out, addend, left, right, types.intp, types.intp), generate


class _Emitter:
    """Writes the tile's loops, unrolled over rows and panels."""

    def __init__(self, builder: Any, args: Any, dtype: Any, *, scaled: bool) -> None:
        self.builder, self.dtype, self.depth, self.scaled = builder, dtype, args[5], scaled
        self.out, self.addend, self.left = (
            Strided(*cgutils.unpack_tuple(builder, arg)) for arg in args[:3]
        )
        starts, stride, spacing, upcoming, scales = cgutils.unpack_tuple(builder, args[3])
        starts, upcoming = (cgutils.unpack_tuple(builder, each) for each in (starts, upcoming))
        self.right = Panels(starts, stride, spacing, upcoming, scales)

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
        scaling = {panel: self._scale_and_offset(panel) for panel in panels if self.scaled}
        number, each = self.depth.type, codes_in(self.dtype)
        with cgutils.for_range(builder, builder.udiv(self.depth, number(each))) as loop:
            offset = [builder.mul(loop.index, right.stride)]
            for panel in panels:
                self._prefetch(builder.gep(right.upcoming[panel], offset))
            for nibble in range(each):
                step, weights = (
                    builder.add(builder.mul(loop.index, number(each)), number(nibble)),
                    {},
                )
                for panel in panels:
                    address = builder.gep(right.starts[panel], offset)
                    weights[panel] = emit_load(builder, address, self.dtype, ir.IntType(32)(nibble))
                    if self.scaled:
                        weights[panel] = emit_fma(builder, weights[panel], *scaling[panel])
                for row in rows:
                    x = emit_splat(builder, builder.load(self._cell(self.left, row, step)))
                    for panel in panels:
                        total = sums[row, panel]
                        builder.store(
                            emit_fma(builder, x, weights[panel], builder.load(total)), total
                        )
        for (row, panel), total in sums.items():
            emit_store(builder, self._columns(self.out, row, panel), builder.load(total))

    def _scale_and_offset(self, panel: int) -> list[Any]:
        starts = (self.depth.type(first + panel * LANES) for first in (0, COLUMNS))
        return [emit_load(self.builder, self.builder.gep(self.right.scales, [at])) for at in starts]

    def _cell(self, matrix: Strided, row: int, column: Any) -> Any:
        start = self.builder.mul(matrix.stride, self.depth.type(row))
        return self.builder.gep(matrix.data, [self.builder.add(start, column)])

    def _columns(self, matrix: Strided, row: int, panel: int) -> Any:
        return self._cell(matrix, row, self.builder.mul(self.right.spacing, self.depth.type(panel)))

    def _prefetch(self, address: Any) -> None:
        read, second_level, data = (ir.IntType(32)(value) for value in (0, 2, 1))
        address = self.builder.bitcast(address, cgutils.voidptr_t)
        emit_call(
            self.builder, "llvm.prefetch.p0", ir.VoidType(), address, read, second_level, data
        )
