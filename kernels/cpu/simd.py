"""Pointers and a 16-lane float32 vector for numba, as portable LLVM instructions.

LLVM maps a vector to one AVX-512 register, two AVX2 registers, or four SSE or NEON registers.
The lane count is the same everywhere, and so is the order of every sum.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from splitserve.kernels.cpu.jit import Float32, Pointer, Vector, kernel
from splitserve.kernels.cpu.storage import FLOATS, LANES, WORDS, emit_load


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
    return builder.shuffle_vector(first, first, WORDS(0))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


def emit_prefetch(builder: Any, address: Any) -> None:
    read, second_level, data = (ir.IntType(32)(value) for value in (0, 2, 1))
    address = builder.bitcast(address, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, second_level, data)


def emit_store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(address, FLOATS.as_pointer()), align=4)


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
        return builder.bitcast(builder.shl(builder.bitcast(x, WORDS), WORDS(23)), FLOATS)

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
def blocks(count: int, size: int) -> int:
    """How many blocks of `size` cover `count`."""
    return (count + size - 1) // size
