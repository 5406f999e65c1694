"""Raw pointers and a float32 vector type for numba, as portable LLVM instructions.

A vector holds 16 values, and each place in it is a lane. LLVM maps a vector to one AVX-512
register, two AVX2 registers, or four SSE or NEON registers. The number of lanes is the same
everywhere, and so is the order of every sum. Vectors have `+ - * /` but not `+=`, and in
arithmetic a plain number stands for 16 copies of itself.

An `@intrinsic` runs while a kernel is being compiled. It is given the types of the arguments,
and returns a signature and a function that generates the code. Kernels call it without its first
parameter. The `emit_` functions are the pieces that such generators are made of.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from splitserve.kernels.cpu.instructions import (
    emit_call,
    emit_fma,
    emit_round_to_bfloat16,
    emit_split_pairs,
)
from splitserve.kernels.cpu.jit import Float32, Pointer, Vector, kernel
from splitserve.kernels.cpu.storage import (
    FLOAT32_BIAS,
    FLOAT32_FRACTION_BITS,
    FLOAT_VECTOR,
    INT32_VECTOR,
    LANES,
    MIN_PAIR_VALUE,
    emit_load,
)


class _VectorType(types.Type):
    """The type of a vector in numba."""


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """The form of a vector in LLVM."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOAT_VECTOR)


_VECTOR = _VectorType("float32x16")


def emit_splat(builder: Any, scalar: Any) -> Any:
    """Emit a vector with `scalar` in every lane."""
    in_first_lane = builder.insert_element(FLOAT_VECTOR(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(in_first_lane, in_first_lane, INT32_VECTOR(0))


def emit_prefetch(builder: Any, address: Any) -> None:
    """Emit a hint that loads `address` into the second-level cache. Any address is safe."""
    for_reading = ir.IntType(32)(0)
    second_level = ir.IntType(32)(2)
    data_cache = ir.IntType(32)(1)
    address = builder.bitcast(address, cgutils.voidptr_t)
    emit_call(
        builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, second_level, data_cache
    )


def emit_store(builder: Any, address: Any, vector: Any) -> None:
    """Emit a store of 16 float32 values."""
    builder.store(vector, builder.bitcast(address, FLOAT_VECTOR.as_pointer()), align=4)


def _lanewise(emit: Callable[..., Any], *arg_types: Any) -> Any:
    """Return the signature and generator of an intrinsic that maps vectors to a vector.

    `emit` takes the LLVM builder and the arguments. An argument that is a plain number is first
    copied into every lane of a vector.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def as_vector(value: Any, value_type: Any) -> Any:
            if value_type == _VECTOR:
                return value
            return emit_splat(builder, context.cast(builder, value, value_type, types.float32))

        return emit(builder, *map(as_vector, args, signature.args))

    return _VECTOR(*arg_types), generate


def _define_operator(python_operator: Any, instruction: str) -> None:
    """Make a Python operator apply an LLVM instruction if either operand is a vector."""

    def emit(builder: Any, left: Any, right: Any) -> Any:
        return getattr(builder, instruction)(left, right)

    @intrinsic
    def apply(typing_context: Any, left: Any, right: Any) -> Any:
        return _lanewise(emit, left, right)

    @overload(python_operator, strict=False)
    def choose(left: Any, right: Any) -> Any:
        if _VECTOR not in (left, right):
            return None
        return lambda left, right: apply(left, right)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def pointer(typing_context: Any, address: Any, like: Any) -> Any:
    """Return a pointer to `address`. `like` is the type of its items, or an array of that type."""
    pointer_type = types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer_type))

    return pointer_type(address, like), generate


@intrinsic
def advance(typing_context: Any, base: Any, offset: Any) -> Any:
    """Return the pointer that is `offset` items after `base`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        base_value, offset_value = args
        return builder.gep(base_value, [offset_value])

    return base(base, types.intp), generate


@intrinsic
def cast(typing_context: Any, base: Any, like: Any) -> Any:
    """Return a pointer to the same place as `base`, whose items have the type of `like`."""
    pointer_type = types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(pointer_type))

    return pointer_type(base, like), generate


@intrinsic
def prefetch(typing_context: Any, base: Any, offset: Any) -> Any:
    """Start to load `base[offset]` into the cache. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        base_value, offset_value = args
        emit_prefetch(builder, builder.gep(base_value, [offset_value]))

    return types.void(base, types.intp), generate


@intrinsic
def load(typing_context: Any, base: Any, offset: Any) -> Any:
    """Return the 16 items from `base[offset]` on as a vector, widened to float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        base_value, offset_value = args
        return emit_load(builder, builder.gep(base_value, [offset_value]), base.dtype)

    return _VECTOR(base, types.intp), generate


@intrinsic
def store(typing_context: Any, base: Any, offset: Any, vector: Any) -> Any:
    """Write a vector to the 16 float32 items from `base[offset]` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        base_value, offset_value, vector_value = args
        emit_store(builder, builder.gep(base_value, [offset_value]), vector_value)

    return types.void(base, types.intp, vector), generate


@intrinsic
def store_bfloat16(typing_context: Any, base: Any, offset: Any, vector: Any) -> Any:
    """Round a vector with no subnormal values, and write it from 16-bit item `offset` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        base_value, offset_value, vector_value = args
        halves = emit_round_to_bfloat16(builder, vector_value)
        first = builder.bitcast(base_value, ir.IntType(16).as_pointer())
        address = builder.gep(first, [offset_value])
        builder.store(halves, builder.bitcast(address, halves.type.as_pointer()), align=2)

    return types.void(base, types.intp, vector), generate


@intrinsic
def first_of_pairs(typing_context: Any, vector: Any) -> Any:
    """Return the first value of each pair, given a vector whose lanes hold the bits of pairs."""
    return _lanewise(lambda builder, pairs: emit_split_pairs(builder, pairs)[0], vector)


@intrinsic
def second_of_pairs(typing_context: Any, vector: Any) -> Any:
    """Return the second value of each pair, as `first_of_pairs` returns the first."""
    return _lanewise(lambda builder, pairs: emit_split_pairs(builder, pairs)[1], vector)


@intrinsic
def lane(typing_context: Any, vector: Any, index: Any) -> Any:
    """Return the value in one lane of a vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_value, index_value = args
        return builder.extract_element(vector_value, index_value)

    return types.float32(vector, index), generate


@intrinsic
def splat(typing_context: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""
    return _lanewise(lambda builder, vector: vector, number)


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`, lane by lane."""
    return _lanewise(emit_fma, a, b, c)


@intrinsic
def if_less(typing_context: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Return `then if left < right else otherwise`, lane by lane."""

    def emit(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)

    return _lanewise(emit, left, right, then, otherwise)


@intrinsic
def if_bits(typing_context: Any, bits: Any, then: Any, otherwise: Any) -> Any:
    """Return a vector whose lane i is `then[i]` if bit i of `bits` is set, or else `otherwise`.

    `then` is a vector, and `otherwise` is a number.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits_value, then_vector, otherwise_value = args
        low_bits = builder.trunc(bits_value, ir.IntType(LANES))
        otherwise_float = context.cast(builder, otherwise_value, otherwise, types.float32)
        otherwise_vector = emit_splat(builder, otherwise_float)
        mask = builder.bitcast(low_bits, ir.VectorType(ir.IntType(1), LANES))
        return builder.select(mask, then_vector, otherwise_vector)

    return _VECTOR(bits, then, otherwise), generate


@intrinsic
def _low_bits_as_exponent(typing_context: Any, vector: Any) -> Any:
    """Shift each lane's low bits into the exponent of a float32, which gives a power of two.

    The low bits must hold the exponent with its bias already added.
    """

    def emit(builder: Any, vector: Any) -> Any:
        bits = builder.bitcast(vector, INT32_VECTOR)
        shifted = builder.shl(bits, INT32_VECTOR(FLOAT32_FRACTION_BITS))
        return builder.bitcast(shifted, FLOAT_VECTOR)

    return _lanewise(emit, vector)


@intrinsic
def load_shifted_bytes(typing_context: Any, base: Any, offset: Any, shift: Any) -> Any:
    """Return the vector whose bits are the 16 bytes from `base[offset]` on, each shifted left."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        base_value, offset_value, shift_value = args
        octets_type = ir.VectorType(ir.IntType(8), LANES)
        address = builder.gep(base_value, [offset_value])
        octets = builder.load(builder.bitcast(address, octets_type.as_pointer()), align=1)
        shift_as_float = builder.bitcast(builder.trunc(shift_value, ir.IntType(32)), ir.FloatType())
        shifts = builder.bitcast(emit_splat(builder, shift_as_float), INT32_VECTOR)
        bits = builder.shl(builder.zext(octets, INT32_VECTOR), shifts)
        return builder.bitcast(bits, FLOAT_VECTOR)

    return _VECTOR(base, types.intp, types.intp), generate


@intrinsic
def _magnitude(typing_context: Any, vector: Any) -> Any:
    return _lanewise(lambda builder, x: emit_call(builder, "llvm.fabs.v16f32", x.type, x), vector)


@kernel
def store_pairs(base: Pointer, offset: int, vector: Vector) -> None:
    """Round a vector to 8 pairs, and write them from 16-bit item `offset` on."""
    store_bfloat16(base, offset, if_less(_magnitude(vector), MIN_PAIR_VALUE, 0.0, vector))


@kernel
def sum_lanes(vector: Vector) -> Float32:
    """Add up a vector's lanes, from first to last."""
    total = lane(vector, 0)
    for index in range(1, LANES):
        total += lane(vector, index)
    return total


@kernel
def largest(values: Pointer, start: int, end: int) -> Float32:
    """Return the maximum of `values[start:end]`, whose length must be a multiple of 16."""
    lane_maxima = splat(-np.inf)
    for offset in range(start, end, LANES):
        vector = load(values, offset)
        lane_maxima = if_less(lane_maxima, vector, vector, lane_maxima)
    maximum = lane(lane_maxima, 0)
    for index in range(1, LANES):
        maximum = max(maximum, lane(lane_maxima, index))
    return maximum


# Between these arguments, the result of `exp` is a normal float32.
_MIN_EXP_ARGUMENT = -87.0
_MAX_EXP_ARGUMENT = 88.0
_MIN_COARSE_ARGUMENT = math.ceil(math.log(MIN_PAIR_VALUE))
_LOG2_E = 1.4426950408889634
# ln 2 is the sum of these. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.1219444005469057e-4
# Adding this rounds a float32 to an integer and leaves it, as a biased exponent, in the low bits.
_ROUNDER = 1.5 * 2**FLOAT32_FRACTION_BITS + FLOAT32_BIAS


@kernel
def exp(x: Vector) -> Vector:
    """Return e to the x, within two ulps for x up to 88. Below -87 the result is exactly 0."""
    x = if_less(_MAX_EXP_ARGUMENT, x, _MAX_EXP_ARGUMENT, x)
    # Write x as exponent * ln 2 + remainder. Then e ** x is 2 ** exponent * e ** remainder.
    rounded = fma(x, _LOG2_E, _ROUNDER)
    exponent = rounded - _ROUNDER
    remainder = fma(exponent, -_LN2_HIGH, x)
    remainder = fma(exponent, -_LN2_LOW, remainder)
    # The remainder is small, so eight terms of the Taylor series are enough.
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, remainder, coefficient)
    return if_less(x, _MIN_EXP_ARGUMENT, 0.0, series * _low_bits_as_exponent(rounded))


@kernel
def coarse_exp(x: Vector) -> Vector:
    """Return e to an x of at most 0, to 14 bits. What would be too small for a pair is 0."""
    rounded = fma(x, _LOG2_E, _ROUNDER)
    remainder = fma(rounded - _ROUNDER, -1 / _LOG2_E, x)
    series = splat(1 / 24)
    for coefficient in (1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, remainder, coefficient)
    return if_less(x, _MIN_COARSE_ARGUMENT, 0.0, series * _low_bits_as_exponent(rounded))
