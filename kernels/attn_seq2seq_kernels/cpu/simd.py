"""Vectors of 16 floats, and raw pointers, for Numba.

LLVM maps a vector to the registers that this processor has: one with AVX-512, two with AVX2, four with NEON. No
fast-math flag is set, so NaN and inf keep their meaning. Sums vectorise because they are written in lanes.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from . import emit

LANES = 16  # floats in the widest register, AVX-512's
_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _lanewise(compute: Callable[..., Any], *kinds: Any) -> Any:
    """An intrinsic's signature and code, for `compute(builder, *vectors)`. A number stands for a vector of it."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        vectors = [
            value if kind == VECTOR else emit.spread(builder, context.cast(builder, value, kind, types.float32), LANES)
            for kind, value in zip(kinds, values, strict=True)
        ]
        return compute(builder, *vectors)

    return VECTOR(*kinds), generate


def _define_operator(operation: Any, instruction: str) -> None:
    type_callable(operation)(lambda _: lambda left, right: VECTOR if left == VECTOR else None)

    @lower_builtin(operation, VECTOR, types.Any)
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, lower = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b), *signature.args)
        return lower(context, builder, signature, values)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return _lanewise(lambda builder, vector: vector, number)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c"""
    return _lanewise(emit.fma, a, b, c)


def _if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`otherwise` also where a or b is NaN."""
    return _lanewise(_if_less, a, b, then, otherwise)


def _polynomial(builder: Any, x: Any, *coefficients: float) -> Any:
    """From the constant term up."""
    result = _FLOATS(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = emit.fma(builder, result, x, _FLOATS(coefficient))
    return result


def _clamp(builder: Any, x: Any, low: float, high: float) -> Any:
    """NaN stays."""
    x = _if_less(builder, x, _FLOATS(low), _FLOATS(low), x)
    return _if_less(builder, _FLOATS(high), x, _FLOATS(high), x)


@intrinsic
def tanh(_: Any, x: Any) -> Any:
    """A rational fit, within 3.2e-7 relatively, near zero too. It reaches 1 at 9."""

    def compute(builder: Any, x: Any) -> Any:
        x = _clamp(builder, x, -9.0, 9.0)
        square = builder.fmul(x, x)
        above = _polynomial(builder, square, 1.0, 0.133839801, 0.00349899638, 2.06612676e-05, 1.34198279e-08)
        below = _polynomial(builder, square, 1.0, 0.46717301, 0.0258902069, 0.000329103874, 7.80473215e-07)
        return builder.fdiv(builder.fmul(x, above), below)

    return _lanewise(compute, x)


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """2**n * exp(x - n log 2). Zero where the result would be subnormal, which is slow; x counts as 88 at most."""

    def compute(builder: Any, given: Any) -> Any:
        x = _clamp(builder, given, -87.0, 88.0)
        rounder = _FLOATS(1.5 * 2**23 + 127)
        biased = emit.fma(builder, x, _FLOATS(1.44269504), rounder)  # its low bits are now n + 127
        n = builder.fsub(biased, rounder)
        rest = emit.fma(builder, n, _FLOATS(-1.42860677e-06), emit.fma(builder, n, _FLOATS(-0.693145752), x))
        series = _polynomial(builder, rest, 1.0, 1.0, 1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720, 1 / 5040)
        power = builder.bitcast(builder.shl(builder.bitcast(biased, _INTS), _INTS(23)), _FLOATS)
        return _if_less(builder, given, _FLOATS(-87.0), _FLOATS(0.0), builder.fmul(series, power))

    return _lanewise(compute, x)


def _reduction(combine: Callable[..., Any]) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        (vector,) = values
        while (half := vector.type.count // 2) > 0:
            picks = (ir.VectorType(_INT, half)(list(range(start, start + half))) for start in (0, half))
            vector = combine(builder, *(builder.shuffle_vector(vector, vector, pick) for pick in picks))
        return builder.extract_element(vector, _INT(0))

    return types.float32(VECTOR), generate


@intrinsic
def total(_: Any, vector: Any) -> Any:
    return _reduction(lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    return _reduction(lambda builder, a, b: _if_less(builder, a, b, b, a))


@intrinsic
def first_lanes(_: Any, vector: Any, count: Any, others: Any) -> Any:
    """The first `count` lanes of one vector, and the rest of the other."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.select(emit.lanes_below(builder, values[1], LANES), values[0], values[2])

    return VECTOR(VECTOR, types.int64, VECTOR), generate


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer, index = values
        return emit.load(builder, pointer, index, LANES)

    return VECTOR(pointer, types.int64), generate


@intrinsic
def store(_: Any, pointer: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        emit.store(builder, *values)

    return types.void(pointer, types.int64, VECTOR), generate


@intrinsic
def load_within(_: Any, pointer: Any, index: Any, width: Any) -> Any:
    """As `load`, but it reads nothing from `width` on, and gives zeros there."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer, index, width = values
        left = builder.sub(width, index)
        result = cgutils.alloca_once(builder, _FLOATS)
        with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(emit.load(builder, pointer, index, LANES), result)
            with part:
                builder.store(emit.load(builder, pointer, index, LANES, emit.lanes_below(builder, left, LANES)), result)
        return builder.load(result)

    return VECTOR(pointer, types.int64, types.int64), generate


@intrinsic
def store_within(_: Any, pointer: Any, index: Any, width: Any, vector: Any) -> Any:
    """As `store`, but it writes nothing from `width` on."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointer, index, width, vector = values
        left = builder.sub(width, index)
        with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), likely=True) as (whole, part):
            with whole:
                emit.store(builder, pointer, index, vector)
            with part:
                emit.store(builder, pointer, index, vector, emit.lanes_below(builder, left, LANES))

    return types.void(pointer, types.int64, types.int64, VECTOR), generate


def _prefetch_to(level: int) -> Any:
    @intrinsic
    def prefetch(_: Any, pointer: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
            pointer, index = values
            emit.prefetch(builder, pointer, index, level)

        return types.void(pointer, types.int64), generate

    return prefetch


prefetch = _prefetch_to(level=1)
prefetch_for_later = _prefetch_to(level=2)


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def pointer(_: Any, address: Any, index: Any) -> Any:
        """A pointer to element `index` of what lies at `address`."""

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.gep(builder.inttoptr(values[0], context.get_value_type(signature.return_type)), [values[1]])

        return types.CPointer(element)(types.int64, types.int64), generate

    return pointer


floats = _pointer_to(types.float32)
integers = _pointer_to(types.int64)
flags = _pointer_to(types.uint8)
pointers = _pointer_to(types.CPointer(types.float32))


@intrinsic
def offset(_: Any, pointer: Any, index: Any) -> Any:
    return pointer(pointer, types.int64), lambda _, builder, __, values: builder.gep(values[0], [values[1]])
