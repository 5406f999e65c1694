"""The compact form of bfloat16 weights, which takes 12 bits each without loss, and its unpacking.

The high byte of a bfloat16 is its sign and most of its exponent, and takes few values in a matrix.
So each strip has a table of its 16 commonest high bytes, and a weight is stored as an index of
four bits and its low byte. The few weights whose high byte is not in the table are listed apart,
as exceptions. An FP8 weight is a bfloat16 whose lowest four bits are zero, so it takes 8 bits.

Unpacked, a strip is a series of steps for the tile. It is stored in units of 64 weights:

    bfloat16   32 bytes of indices, with those of the last 32 weights in the high nibbles,
               and then the 64 low bytes
    FP8        64 bytes, each a low byte whose low nibble is the index

`compact_packing.py` writes them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from splitserve.kernels.cpu.instructions import (
    BYTE_VECTOR,
    INT16_VECTOR,
    TABLE_SIZE,
    VECTOR_BYTES,
    emit_lookup,
    emit_shuffle,
)
from splitserve.kernels.cpu.jit import Pointer
from splitserve.kernels.cpu.products.tile import emit_loop, emit_tile
from splitserve.kernels.cpu.storage import LANES, compile_time_constant, stored_name

UNIT_SIZE = VECTOR_BYTES
# An exception is an int64: its place in the unpacked strip, above the weight's 16 bits.
EXCEPTION_PLACE_SHIFT = 16
END_OF_EXCEPTIONS = 1 << 62  # This follows each strip's.
# [half, weight]: where each of a unit's weights is stored. Its halves alternate in runs of eight,
# because x86 and Arm can then interleave the low and the high bytes in one instruction.
STORED_ORDER = np.arange(UNIT_SIZE).reshape(-1, 2, 8).swapaxes(0, 1).reshape(2, -1)
_INDEX = ir.IntType(64)
_BITS = ir.IntType(16)


class Source(NamedTuple):
    """Where to go on unpacking a strip."""

    units: Pointer  # The strip's first.
    table: Pointer
    unit: int
    exceptions: Pointer  # The first that is not before `unit`.


def bytes_per_unit(layout: str) -> int:
    """Return how many bytes a unit takes. The intrinsic below gives a kernel the same."""
    return UNIT_SIZE if "fp8" in layout else UNIT_SIZE * 3 // 2


@intrinsic
def unit_bytes(typing_context: Any, units: Any) -> Any:
    return compile_time_constant(bytes_per_unit(stored_name(units.dtype)), units)


@intrinsic
def unpack(typing_context: Any, block: Any, source: Any, num_steps: Any) -> Any:
    """Unpack some steps into a block of scratch memory, and return the source of the next ones."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        block_value, source_value, num_steps_value = args

        def emit_steps(unpack_step: Callable[[Any], None]) -> None:
            with emit_loop(builder, num_steps_value) as step:
                unpack_step(step)

        return _Unpacker(builder, block_value, source_value, source).run(
            num_steps_value, emit_steps
        )

    return source(block, source, types.intp), generate


@intrinsic
def unpacking_tile(
    typing_context: Any,
    out: Any,
    addend: Any,
    left: Any,
    right: Any,
    num_rows: Any,
    depth: Any,
    source: Any,
) -> Any:
    """Compute a tile, and meanwhile `unpack` each step into `right` just before it is read.

    The unpacking then uses parts of the processor that the multiplications leave idle.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        *tile_args, source_value = args
        *_, right_value, _, depth_value = tile_args
        block = builder.extract_value(right_value, (0, 0))

        def emit_steps(unpack_step: Callable[[Any], None]) -> None:
            emit_tile(builder, tile_args, right, before_step=unpack_step)

        return _Unpacker(builder, block, source_value, source).run(depth_value, emit_steps)

    return source(out, addend, left, right, types.intp, types.intp, source), generate


class _Unpacker:
    """A writer of the LLVM code that unpacks steps."""

    def __init__(self, builder: Any, block: Any, source: Any, source_type: Any) -> None:
        self.builder = builder
        self.block = builder.bitcast(block, _BITS.as_pointer())
        self.source_value = source
        self.source = Source._make(cgutils.unpack_tuple(builder, source))
        self.layout = stored_name(Source._make(source_type).units.dtype)
        self.units_per_step = 2 if self.layout.endswith("pairs") else 1
        self.table = self._load(self.source.table, 0, TABLE_SIZE)
        self.exceptions = cgutils.alloca_once_value(builder, self.source.exceptions)

    def run(self, num_steps: Any, emit_steps: Callable[[Callable[[Any], None]], None]) -> Any:
        """Have `emit_steps` emit a loop that unpacks, and return the `Source` that follows it."""
        builder = self.builder
        emit_steps(self._unpack_step)
        end_unit = builder.add(
            self.source.unit, builder.mul(num_steps, _INDEX(self.units_per_step))
        )
        source = builder.insert_value(self.source_value, end_unit, Source._fields.index("unit"))
        exceptions = builder.load(self.exceptions)
        return builder.insert_value(source, exceptions, Source._fields.index("exceptions"))

    def _unpack_step(self, step: Any) -> None:
        builder = self.builder
        unit = builder.mul(step, _INDEX(self.units_per_step))  # Counted from the block's start.
        for _ in range(self.units_per_step):
            out = builder.gep(self.block, [builder.mul(unit, _INDEX(UNIT_SIZE))])
            out = builder.bitcast(out, BYTE_VECTOR.as_pointer())
            for half, weights in enumerate(self._weights(builder.add(self.source.unit, unit))):
                builder.store(weights, builder.gep(out, [_INDEX(half)]), align=1)
            unit = builder.add(unit, _INDEX(1))
        self._patch_exceptions(builder.add(self.source.unit, unit))

    def _weights(self, unit: Any) -> list[Any]:
        """Emit a unit's weights, as two vectors of bfloat16."""
        builder = self.builder
        start = builder.gep(
            self.source.units, [builder.mul(unit, _INDEX(bytes_per_unit(self.layout)))]
        )
        if "fp8" in self.layout:
            indices = self._load(start, 0, UNIT_SIZE)
            lows = builder.and_(indices, BYTE_VECTOR(0xF0))
        else:
            nibbles = self._load(start, 0, UNIT_SIZE // 2)
            twice = emit_shuffle(builder, nibbles, nibbles, range(UNIT_SIZE))
            shifts = INT16_VECTOR([0] * LANES + [4] * LANES)
            shifted = builder.lshr(builder.bitcast(twice, INT16_VECTOR), shifts)
            indices = builder.bitcast(shifted, BYTE_VECTOR)
            lows = self._load(start, UNIT_SIZE // 2, UNIT_SIZE)
        highs = emit_lookup(builder, self.table, builder.and_(indices, BYTE_VECTOR(0x0F)))
        lanes = np.stack((STORED_ORDER, UNIT_SIZE + STORED_ORDER), axis=2).reshape(2, -1)
        return [emit_shuffle(builder, lows, highs, half) for half in lanes.tolist()]

    def _patch_exceptions(self, end_unit: Any) -> None:
        """Emit a loop that writes the exceptions before `end_unit` into the block."""
        builder = self.builder
        check, patch, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(check)
        with builder.goto_block(check):
            address = builder.load(self.exceptions)
            exception = builder.load(address)
            end = builder.mul(end_unit, _INDEX(UNIT_SIZE << EXCEPTION_PLACE_SHIFT))
            branch = builder.cbranch(builder.icmp_signed("<", exception, end), patch, done)
            branch.set_weights([1, 1000])
        with builder.goto_block(patch):
            place = builder.lshr(exception, _INDEX(EXCEPTION_PLACE_SHIFT))
            place = builder.sub(place, builder.mul(self.source.unit, _INDEX(UNIT_SIZE)))
            builder.store(builder.trunc(exception, _BITS), builder.gep(self.block, [place]))
            builder.store(builder.gep(address, [_INDEX(1)]), self.exceptions)
            builder.branch(check)
        builder.position_at_end(done)

    def _load(self, start: Any, offset: int, num_bytes: int) -> Any:
        address = self.builder.gep(start, [_INDEX(offset)])
        pointer_type = ir.VectorType(ir.IntType(8), num_bytes).as_pointer()
        return self.builder.load(self.builder.bitcast(address, pointer_type), align=1)
