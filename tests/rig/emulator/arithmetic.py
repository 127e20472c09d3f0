"""Instructions that touch only a thread's own registers. The approximate ones are computed exactly."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from .ptx import Instruction, Unsupported
from .registers import INTEGERS, TYPES, Registers

Formula = tuple[Callable[..., ndarray], str, list[str]]  # the function, its result's type, its operands' types


def _quotient(a: ndarray, b: ndarray) -> ndarray:
    return (a - np.fmod(a, b)) // b  # towards zero


def _extract(a: ndarray, start: ndarray, length: ndarray) -> ndarray:
    bits = 8 * a.itemsize
    start, length = (start & 255).astype(a.dtype), (length & 255).astype(a.dtype)
    end = np.minimum(start + length, bits)
    return np.where(length == 0, 0, a << bits - end >> bits - end + start)


def _insert(a: ndarray, b: ndarray, start: ndarray, length: ndarray) -> ndarray:
    field = (np.ones_like(a) << (length & 255)) - 1 << (start & 255)
    return b & ~field | a << (start & 255) & field


def _permute(a: ndarray, b: ndarray, selector: ndarray) -> ndarray:
    nibbles = selector[:, None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(np.stack([a, b], 1).view("i1"), nibbles & 7, 1)
    return np.where(nibbles & 8, picked >> 7, picked).view("u4").ravel()


_ANY: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
}
_INTEGER = _ANY | {
    "mad": lambda a, b, c: a * b + c,
    "div": _quotient,
    "rem": np.fmod,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "prmt": _permute,
}
_FLOAT = _ANY | {
    "fma": lambda a, b, c: a.astype("f8") * b + c,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: a.astype("f8") ** -0.5,
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "copysign": lambda a, b: np.copysign(b, a),
}
_SHIFTS: dict[str, Any] = {
    "shl": lambda a, b: a << np.minimum(b, 64).astype(a.dtype),
    "bfe": _extract,
    "shr": lambda a, b: a >> np.minimum(b, 64).astype(a.dtype),
    "bfi": _insert,
}
_ORDERED = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
}
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _compare(op: Instruction) -> Formula:
    test, kind = op.modifiers[0], op.modifiers[-1]
    op.allow([*_ORDERED, *_OPPOSITES, "ftz", kind.removesuffix("x2")])
    return _ORDERED.get(test) or (lambda a, b: ~_ORDERED[_OPPOSITES[test]](a, b)), "pred", [kind, kind]


def _convert(op: Instruction) -> Formula:
    result, kind = op.modifiers[-2:]
    op.allow(["rn", "ftz", *_TO_WHOLE, *TYPES])
    whole = _TO_WHOLE.get(op.modifiers[0], np.asarray)
    if result.endswith("x2"):
        return lambda high, low: np.stack([low, high], 1), result, [kind, kind]
    if result in INTEGERS and kind not in INTEGERS:
        limits = np.iinfo(TYPES[result])
        return lambda a: np.nan_to_num(whole(a).astype(np.longdouble)).clip(limits.min, limits.max), result, [kind]
    return whole, result, [kind]


def _formula(op: Instruction) -> Formula:
    name, kind, count = op.name, op.modifiers[-1], len(op.operands) - 1
    if name in ("setp", "cvt"):
        return _compare(op) if name == "setp" else _convert(op)
    if name == "selp":
        op.allow([kind])
        return lambda a, b, first: np.where(first, a, b), kind, [kind, kind, "pred"]
    if name in _SHIFTS:
        op.allow([kind])
        return _SHIFTS[name], kind, ([kind] * (1 + (name == "bfi")) + ["u32", "u32"])[:count]
    if name in ("mul", "mad") and op.modifiers[0] in ("wide", "hi") and kind[1:] in ("16", "32"):
        op.allow(["wide", kind] if name == "mad" else ["wide", "hi", kind])
        wide = f"{kind[0]}{2 * int(kind[1:])}"
        if op.modifiers[0] == "hi":
            return lambda a, b: a.astype(TYPES[wide]) * b >> 8 * a.itemsize, kind, [kind, kind]
        return lambda a, b, c=0: a.astype(TYPES[wide]) * b + c, wide, [kind, kind, wide][:count]
    whole = kind in INTEGERS or kind == "pred"
    function = (_INTEGER if whole else _FLOAT).get(name)
    if function is None or (name in ("min", "max") and count != 2):
        raise Unsupported(f"unknown instruction `{op.text}`")
    op.allow([kind, "lo"] if whole else [kind, "rn", "approx", "full", "ftz", "NaN"])
    if "NaN" in op.modifiers:
        function = np.minimum if name == "min" else np.maximum
    return function, kind, [kind] * count


def _flush(value: ndarray) -> ndarray:
    return np.where(np.abs(value) < 2.0**-126, value * 0, value) if value.dtype.kind == "f" else value


def _move(op: Instruction) -> Callable[[Registers], None]:
    (target, source), kind = op.operands, op.modifiers[-1]
    op.allow([kind])
    if isinstance(source, list):
        part = f"b{int(kind[1:]) // len(source)}"
        return lambda registers: registers.unpack([target], kind, registers.pack(source, part))
    if isinstance(target, list):
        part = f"b{int(kind[1:]) // len(target)}"
        return lambda registers: registers.unpack(target, part, registers.pack([source], kind))
    return lambda registers: registers.write(target, kind, registers.read(source, kind))


def decode(op: Instruction) -> Callable[[Registers], None]:
    if not op.modifiers or op.modifiers[-1] not in TYPES:
        raise Unsupported(f"unknown instruction `{op.text}`")
    if op.name == "mov":
        return _move(op)
    function, result, kinds = _formula(op)
    target, sources, flush = op.operands[0], list(zip(op.operands[1:], kinds, strict=True)), "ftz" in op.modifiers

    def run(registers: Registers) -> None:
        values = [registers.read(name, kind) for name, kind in sources]
        registers.write(target, result, _flush(function(*map(_flush, values))) if flush else function(*values))

    return run
