"""The types that weights and the pool are stored in, and the way to and from float32.

numba has no floats of under 32 bits, so integer types stand in for them.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from splitserve.kernels.cpu.jit import HAS_FLOAT16, Float32, Pointer, kernel

LANES = 16
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(ir.IntType(32), LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES)

STAND_INS: dict[str, type] = {
    "float32": np.float32,
    "bfloat16": np.uint16,
    "float16": np.int16,
    "float8_e4m3fn": np.int8,
    "fp8": np.int8,
    "int8": np.uint8,
    "int4": np.uint32,  # eight steps of the depth in each
}
_BFLOAT16, _FLOAT16, _FLOAT8 = types.uint16, types.int16, types.int8


def emit_load(builder: Any, address: Any, dtype: Any = types.float32) -> Any:
    """Load 16 values of any stored type, widened exactly."""
    stored = FLOATS if dtype == types.float32 else ir.VectorType(ir.IntType(dtype.bitwidth), LANES)
    raw = builder.load(builder.bitcast(address, stored.as_pointer()), align=1)
    if dtype == types.float32:
        return raw
    if dtype == _BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(raw, WORDS), WORDS(16)), FLOATS)
    if dtype == types.uint8:
        return builder.sitofp(builder.zext(raw, WORDS), FLOATS)
    if dtype == _FLOAT8:  # With one more bit of exponent it is a float16, 256 times too small.
        half = builder.and_(builder.shl(builder.sext(raw, _SHORTS), _SHORTS(7)), _SHORTS(0xBFFF))
        return builder.fmul(_emit_from_half(builder, half), FLOATS(256.0))
    return _emit_from_half(builder, raw)


def _emit_from_half(builder: Any, raw: Any) -> Any:
    if HAS_FLOAT16:
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Move the sign, exponent and fraction into place, then correct the exponent's bias.
    moved = builder.and_(builder.shl(builder.sext(raw, WORDS), WORDS(13)), WORDS(0x8FFFE000))
    return builder.fmul(builder.bitcast(moved, FLOATS), FLOATS(2.0**112))


@intrinsic
def item_type(typing: Any, array: Any) -> Any:
    """numpy's number for the type of its items."""
    return types.intp(array), lambda *_: ir.IntType(64)(np.dtype(str(array.dtype)).num)


@kernel
def _bits(value: Float32) -> Any:
    return np.int64(np.float32(value).view(np.uint32))


@kernel
def _to_bfloat16(value: Float32) -> int:
    bits = _bits(value)
    return 0x7FC0 if np.isnan(value) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def _to_small_float(bits: int, fraction_bits: int, largest: float) -> Any:
    bias, dropped = (1 << bits - fraction_bits - 2) - 1, 23 - fraction_bits
    least_normal, rounder = 2.0 ** (1 - bias), 2.0 ** (1 - bias + dropped)

    @kernel
    def convert(value: Float32) -> int:
        if np.isnan(value):
            return (1 << bits - 1) - 1
        size = min(abs(value), np.float32(largest))
        if size < least_normal:  # The addition does the rounding.
            magnitude = _bits(size + np.float32(rounder)) - _bits(rounder)
        else:
            rounded = _bits(size) + (1 << dropped - 1) - 1 + (_bits(size) >> dropped & 1)
            magnitude = rounded - (127 - bias << 23) >> dropped
        return magnitude | _bits(value) >> 31 << bits - 1

    return convert


_NARROWERS = {
    _BFLOAT16: _to_bfloat16,
    _FLOAT16: _to_small_float(16, 10, 65504),
    _FLOAT8: _to_small_float(8, 3, 448),
}


def narrow(value: Float32, like: Pointer) -> Any:
    """Round to the nearest value of the type that `like` points to. Small types saturate."""
    raise NotImplementedError("only compiled code can call this")


@overload(narrow, strict=False)
def _narrow(value: Any, like: Any) -> Any:
    convert = _NARROWERS.get(like.dtype, np.float32)
    return lambda value, like: convert(value)
