"""Pointers and a 16-lane float32 vector for numba, as portable LLVM instructions.

LLVM maps a vector to one AVX-512 register, two AVX2 registers, or four SSE or NEON registers.
The lane count is the same everywhere, and so is the order of every sum.

numba has no 16-bit floats, so a pointer to uint16 means bfloat16 and one to int16 means float16.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from splitserve.kernels.cpu.jit import HAS_FLOAT16, Float32, Pointer, Vector, kernel

LANES = 16
BFLOAT16, FLOAT16 = types.uint16, types.int16
FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


_VECTOR = _VectorType("float32x16")


def emit_call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(FLOATS(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _WORDS(0))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


def emit_store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(address, FLOATS.as_pointer()), align=4)


def emit_load(builder: Any, address: Any, dtype: Any = types.float32) -> Any:
    """Load 16 values of any stored type, widened exactly."""
    stored = FLOATS if dtype == types.float32 else ir.VectorType(ir.IntType(16), LANES)
    raw = builder.load(builder.bitcast(address, stored.as_pointer()), align=2)
    if dtype == types.float32:
        return raw
    if dtype == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(raw, _WORDS), _WORDS(16)), FLOATS)
    if HAS_FLOAT16:
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Move the sign, exponent and fraction into place, then correct the exponent's bias.
    moved = builder.and_(builder.shl(builder.sext(raw, _WORDS), _WORDS(13)), _WORDS(0x8FFFE000))
    return builder.fmul(builder.bitcast(moved, FLOATS), FLOATS(2.0**112))


def _lanewise(emit: Callable[..., Any], *kinds: Any, result: Any = _VECTOR) -> Any:
    """The signature and code of an operation on vectors. A number stands for 16 copies."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def widen(value: Any, kind: Any) -> Any:
            if kind == _VECTOR:
                return value
            return emit_splat(builder, context.cast(builder, value, kind, types.float32))

        return emit(builder, *map(widen, args, signature.args))

    return result(*kinds), generate


def _define_operator(python: Any, instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        return _lanewise(lambda builder, x, y: getattr(builder, instruction)(x, y), a, b)

    overload(python, strict=False)(
        lambda a, b: (lambda a, b: apply(a, b)) if _VECTOR in (a, b) else None
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def pointer(typing: Any, address: Any, like: Any) -> Any:
    """A pointer to `address`. `like` is a scalar type, or an array of that type."""
    result = types.CPointer(like.dtype)
    return result(address, like), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(result)
    )


@intrinsic
def at(typing: Any, base: Any, offset: Any) -> Any:
    """The pointer `offset` elements on."""
    return base(base, types.intp), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def load(typing: Any, base: Any, offset: Any) -> Any:
    return _VECTOR(base, types.intp), lambda _, builder, __, args: emit_load(
        builder, builder.gep(args[0], [args[1]]), base.dtype
    )


@intrinsic
def store(typing: Any, base: Any, offset: Any, vector: Any) -> Any:
    return types.void(base, types.intp, vector), lambda _, builder, __, args: emit_store(
        builder, builder.gep(args[0], [args[1]]), args[2]
    )


@intrinsic
def lane(typing: Any, vector: Any, index: Any) -> Any:
    return types.float32(vector, index), lambda _, builder, __, args: builder.extract_element(*args)


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    return _lanewise(lambda _, vector: vector, number)


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanewise(emit_fma, a, b, c)


@intrinsic
def if_less(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, x: Any, y: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", x, y), *choices)

    return _lanewise(emit, a, b, then, otherwise)


@intrinsic
def if_bits(typing: Any, bits: Any, then: Any, otherwise: Any) -> Any:
    """Each lane chooses by its own one of an integer's low bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low = builder.trunc(args[0], ir.IntType(LANES))
        other = emit_splat(builder, context.cast(builder, args[2], otherwise, types.float32))
        chosen = builder.bitcast(low, ir.VectorType(ir.IntType(1), LANES))
        return builder.select(chosen, args[1], other)

    return _VECTOR(bits, then, otherwise), generate


@intrinsic
def lane_numbers(typing: Any) -> Any:
    return _lanewise(lambda _: FLOATS([float(number) for number in range(LANES)]))


@intrinsic
def _low_bits_as_exponent(typing: Any, vector: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(x, _WORDS), _WORDS(23)), FLOATS)

    return _lanewise(emit, vector)


@kernel
def sum_lanes(vector: Vector) -> Float32:
    total = lane(vector, 0)
    for index in range(1, LANES):
        total += lane(vector, index)
    return total


@kernel
def largest(values: Pointer, start: int, end: int) -> Float32:
    """The maximum of a range that is a whole number of vectors."""
    best = splat(-np.inf)
    for offset in range(start, end, LANES):
        vector = load(values, offset)
        best = if_less(best, vector, vector, best)
    result = lane(best, 0)
    for index in range(1, LANES):
        result = max(result, lane(best, index))
    return result


# Adding this rounds a float32 to an integer and leaves it, as a biased exponent, in the low bits.
_ROUNDER = 1.5 * 2**23 + 127


@kernel
def exp(x: Vector) -> Vector:
    """e to the x within two ulps, for x up to 88. Exactly 0 below -87."""
    x = if_less(88.0, x, 88.0, x)
    rounded = fma(x, 1.4426950408889634, _ROUNDER)
    twos = rounded - _ROUNDER
    # ln 2 in two parts, the first short enough for its product to be exact.
    rest = fma(twos, 2.1219444005469057e-4, fma(twos, -0.693359375, x))
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, coefficient)
    return if_less(x, -87.0, 0.0, series * _low_bits_as_exponent(rounded))


@kernel
def _bits(value: Float32) -> Any:
    return np.int64(np.float32(value).view(np.uint32))


@kernel
def _to_bfloat16(value: Float32) -> int:
    bits = _bits(value)
    return 0x7FC0 if np.isnan(value) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@kernel
def _to_float16(value: Float32) -> int:
    if np.isnan(value):
        return 0x7E00
    size = min(abs(value), np.float32(65504))
    if size < 2.0**-14:  # Subnormal: the addition does the rounding.
        magnitude = _bits(size + np.float32(0.5)) - _bits(0.5)
    else:
        magnitude = (_bits(size) + 0xFFF + (_bits(size) >> 13 & 1) - (112 << 23)) >> 13
    return magnitude | (_bits(value) >> 16 & 0x8000)


def narrow(value: Float32, like: Pointer) -> Any:
    """Round to the nearest value of the type that `like` points to. float16 saturates."""
    raise NotImplementedError("only compiled code can call this")


@overload(narrow, strict=False)
def _narrow(value: Any, like: Any) -> Any:
    convert = {BFLOAT16: _to_bfloat16, FLOAT16: _to_float16}.get(like.dtype, np.float32)
    return lambda value, like: convert(value)


@kernel
def blocks(count: int, size: int) -> int:
    """How many blocks of `size` cover `count`."""
    return (count + size - 1) // size
