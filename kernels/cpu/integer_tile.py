"""The register tile for int8 and int4 weights, times activations rounded to 16 bits.

One instruction multiplies two steps of the depth, and no weight is converted to a float. Within a
run of the depth the sums are exact. Runs are scaled and added in order.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from splitserve.kernels.cpu.jit import HAS_AVX512, Pointer
from splitserve.kernels.cpu.simd import emit_fma, emit_prefetch, emit_splat, emit_store
from splitserve.kernels.cpu.storage import FLOATS, LANES, WORDS, emit_load
from splitserve.kernels.cpu.tile import PANELS, TILE_ROWS, Strided

STEPS = 8  # of the depth, in one turn of the loop. An int4 word has them in this order:
NIBBLE_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_VECTORS = 28 if HAS_AVX512 else 8  # that sums and weights may take
_PAIRS = ir.VectorType(ir.IntType(16), 2 * LANES)
_PRODUCTS = ir.VectorType(ir.IntType(32), 2 * LANES)
_CACHE_LINE = 64


class Run(NamedTuple):
    """A stretch of the depth with one scale for each column, and one for each row."""

    pairs: Strided  # of activations: two int16 in each word
    sums: Pointer  # in the first row: the activations' scale, and their sum
    codes: Pointer  # of the first panel: [depth / 2, 16, 2] bytes, or [depth / 8, 16] words
    codes_stride: int  # to the next panel
    zeros: Pointer
    scales: Pointer
    scales_stride: int
    turns: int


@intrinsic
def integer_tile(typing: Any, out: Any, addend: Any, run: Any, rows: Any) -> Any:
    """out[rows, 64] = addend[rows, 64] + the run's product"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emitter = _Emitter(builder, args, nibbles=run[2].dtype == types.uint32)
        for height in range(1, TILE_ROWS + 1):
            width = next(width for width in (4, 2, 1) if width * (height + 1) <= _VECTORS)
            with builder.if_then(builder.icmp_signed("==", args[3], args[3].type(height))):
                for first in range(0, PANELS, width):
                    emitter.sweep(range(height), range(first, first + width))

    return types.void(out, addend, run, types.intp), generate


class _Emitter:
    def __init__(self, builder: Any, args: Any, *, nibbles: bool) -> None:
        self.builder, self.nibbles, self.number = builder, nibbles, args[3].type
        self.out, self.addend = (Strided(*cgutils.unpack_tuple(builder, arg)) for arg in args[:2])
        pairs, *rest = cgutils.unpack_tuple(builder, args[2])
        self.run = Run(Strided(*cgutils.unpack_tuple(builder, pairs)), *rest)

    def sweep(self, rows: range, panels: range) -> None:
        builder, run = self.builder, self.run
        sums = {(r, p): cgutils.alloca_once_value(builder, WORDS(0)) for r in rows for p in panels}
        each_turn = LANES if self.nibbles else LANES * STEPS
        # One row is done too soon to fetch the next four panels meanwhile.
        ahead = self.number(each_turn) if len(rows) == 1 else run.codes_stride
        with cgutils.for_range(builder, run.turns) as loop:
            codes = self._at(run.codes, loop.index, each_turn)
            starts = {panel: self._at(codes, run.codes_stride, panel) for panel in panels}
            for start in starts.values():
                upcoming = self._at(start, ahead, PANELS)
                for line in range(1 if self.nibbles else 2):
                    emit_prefetch(builder, self._at(upcoming, self.number(line), _CACHE_LINE))
            pairs = self._at(run.pairs.data, loop.index, STEPS // 2)
            for pair in range(STEPS // 2):
                weights = {panel: self._weights(starts[panel], pair) for panel in panels}
                for row in rows:
                    word = builder.load(self._at(pairs, run.pairs.stride, row, pair))
                    x = builder.bitcast(emit_splat(builder, word), _PAIRS)
                    for panel in panels:
                        total = builder.add(
                            builder.load(sums[row, panel]), self._dot(x, weights[panel])
                        )
                        builder.store(total, sums[row, panel])
        for (row, panel), total in sums.items():
            self._add_scaled(row, panel, builder.sitofp(builder.load(total), FLOATS))

    def _at(self, base: Any, stride: Any, count: int, more: int = 0) -> Any:
        offset = self.builder.mul(stride, self.number(count))
        return self.builder.gep(base, [self.builder.add(offset, self.number(more))])

    def _weights(self, start: Any, pair: int) -> Any:
        builder = self.builder
        if self.nibbles:
            words = builder.load(builder.bitcast(start, WORDS.as_pointer()), align=1)
            both = builder.and_(builder.lshr(words, WORDS(4 * pair)), WORDS(0x000F000F))
            return builder.bitcast(both, _PAIRS)
        stored = ir.VectorType(ir.IntType(8), 2 * LANES).as_pointer()
        address = builder.gep(builder.bitcast(start, stored), [self.number(pair)])
        return builder.zext(builder.load(address, align=1), _PAIRS)

    def _dot(self, x: Any, weights: Any) -> Any:
        """In the form that LLVM knows as x86's pmaddwd."""
        builder = self.builder
        products = builder.mul(builder.sext(x, _PRODUCTS), builder.sext(weights, _PRODUCTS))
        halves = (WORDS(list(range(first, 2 * LANES, 2))) for first in (0, 1))
        return builder.add(*(builder.shuffle_vector(products, products, own) for own in halves))

    def _add_scaled(self, row: int, panel: int, total: Any) -> None:
        builder, run = self.builder, self.run
        row_scale, row_sum = (
            emit_splat(builder, builder.load(self._at(run.sums, run.pairs.stride, row, which)))
            for which in (0, 1)
        )
        zero = emit_load(builder, self._at(run.zeros, run.scales_stride, panel), types.uint8)
        scale = emit_load(builder, self._at(run.scales, run.scales_stride, panel))
        total = builder.fmul(emit_fma(builder, builder.fneg(zero), row_sum, total), scale)
        before, after = (
            self._at(own.data, own.stride, row, panel * LANES) for own in (self.addend, self.out)
        )
        emit_store(builder, after, emit_fma(builder, total, row_scale, emit_load(builder, before)))
