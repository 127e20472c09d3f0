"""LLVM's instructions on vectors of floats, of any number of lanes. `simd.py` and `tiles.py` are built from these."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

_FLOAT = ir.FloatType()
_INT = ir.IntType(32)
_ALIGNMENT = 4  # bytes
_GROUP = 4  # lanes, within which a shuffle is cheapest


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def spread(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, _INT(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_INT, lanes)(None))


def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def lanes_below(builder: Any, count: Any, lanes: int) -> Any:
    """A mask."""
    numbers = ir.VectorType(_INT, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, spread(builder, builder.trunc(count, _INT), lanes))


def load(builder: Any, pointer: Any, index: Any, lanes: int, mask: Any = None) -> Any:
    """Lanes outside the mask are not read, and give zero."""
    kind = ir.VectorType(_FLOAT, lanes)
    place = builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer())
    if mask is None:
        return builder.load(place, align=_ALIGNMENT)
    return _call(builder, f"llvm.masked.load.v{lanes}f32.p0", kind, place, _INT(_ALIGNMENT), mask, kind(0.0))


def store(builder: Any, pointer: Any, index: Any, vector: Any, mask: Any = None) -> None:
    place = builder.bitcast(builder.gep(pointer, [index]), vector.type.as_pointer())
    if mask is None:
        builder.store(vector, place, align=_ALIGNMENT)
    else:
        name = f"llvm.masked.store.v{vector.type.count}f32.p0"
        _call(builder, name, ir.VoidType(), vector, place, _INT(_ALIGNMENT), mask)


def prefetch(builder: Any, pointer: Any, index: Any, level: int) -> None:
    """For reading, into that level of cache. No address can make it fault."""
    place = builder.bitcast(builder.gep(pointer, [index]), cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _INT(0), _INT(4 - level), _INT(1))


def opaque(builder: Any, pointer: Any) -> Any:
    """The same pointer, in a register of its own. LLVM would otherwise derive it from its neighbour inside a loop."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """Of a square. Each round interleaves the first half of its rows with the second."""
    lanes = len(vectors)
    half = lanes // 2
    zipped = [lane + shift for lane in range(lanes) for shift in (0, lanes)]
    picks = [ir.VectorType(_INT, lanes)(part) for part in (zipped[:lanes], zipped[lanes:])]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [builder.shuffle_vector(*pair, pick) for pair in pairs for pick in picks]
    return vectors


def totals(builder: Any, vectors: list[Any]) -> list[Any]:
    """The sum of each vector's lanes. Each round folds two vectors into one, so no lane of an addition is wasted."""
    count = len(vectors)
    lanes = vectors[0].type.count
    owners = [[index] * lanes for index in range(count)]  # which total each lane is a part of
    distance = lanes // 2
    while distance:
        lower = _lower_lanes(lanes, distance)
        picks = [ir.VectorType(_INT, lanes)([lane + shift for lane in lower]) for shift in (0, distance)]
        pairs = [(index, min(index + 1, len(vectors) - 1)) for index in range(0, len(vectors), 2)]
        halves = [[builder.shuffle_vector(vectors[a], vectors[b], pick) for pick in picks] for a, b in pairs]
        vectors = [builder.fadd(*pair) for pair in halves]
        owners = [[(owners[a] + owners[b])[lane] for lane in lower] for a, b in pairs]
        distance //= 2
    in_order = [owner for line in owners for owner in line]
    places = [divmod(in_order.index(owner), lanes) for owner in range(count)]
    return [builder.extract_element(vectors[index], _INT(lane)) for index, lane in places]


def _lower_lanes(lanes: int, distance: int) -> list[int]:
    """Of two vectors end to end, the lanes to which those `distance` further on are added."""
    lower = [lane for lane in range(2 * lanes) if not lane & distance]
    return sorted(lower, key=lambda lane: lane % lanes // _GROUP) if distance < _GROUP else lower
