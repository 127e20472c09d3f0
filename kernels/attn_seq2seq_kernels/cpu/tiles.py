"""Tiles of a matrix product, whose sums stay in registers. Their code is generated for this processor's registers.

Each does result (rows, columns) = base + left (rows, inner) @ right (inner, columns).
A Python loop here is unrolled in the kernel, and a `for_range` is a loop there. Each count of rows has its own code.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..interface import MOST_THIN_ROWS
from . import emit
from .compiler import device_function
from .processor import HAS_AVX512

# The sums take 24 of AVX-512's 32 registers, or 12 of AVX2's 16. The operands take the rest.
# The tiles' sizes follow from that. No measurement of other values is recorded for `LARGEST_GROUP` or `PANEL_STEPS`.
REGISTER = 16 if HAS_AVX512 else 8  # floats
DOT_ROWS = 4
DOT_COLUMNS = 6 if HAS_AVX512 else 3
OUTER_ROWS = 8 if HAS_AVX512 else 4
OUTER_COLUMNS = 3 * REGISTER
LARGEST_GROUP = 64  # rows of the weight in backward, where many spread the cost of adding a tile to the result
PANEL_ROWS = 8 if HAS_AVX512 else 6
PANEL_COLUMNS = 2 * REGISTER
PANEL_STEPS = 2  # in each turn of its loop
BAND = 4  # rows, which fit in either kind of tile on any processor
BAND_COLUMNS = (4 if HAS_AVX512 else 3) * REGISTER  # of an outer tile of so few rows

_CACHE_LINE = 16  # floats
_INDEX = ir.IntType(64)
_REGISTER = ir.VectorType(ir.FloatType(), REGISTER)


class Matrix(NamedTuple):
    """A pointer to floats, and strides in elements."""

    start: Any
    row_stride: Any
    column_stride: Any


class Ahead(NamedTuple):
    """What a tile prefetches while it works: from `start`, and `pace` floats further on at each step of its loop."""

    start: Any
    pace: Any


class _Tile(NamedTuple):
    result: Matrix
    base: Matrix
    left: Matrix
    right: Matrix
    ahead: Ahead | None
    columns: Any
    inner: Any


@device_function
def divide_up(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def _element(builder: Any, matrix: Matrix, row: Any, column: Any) -> Any:
    row_start = builder.gep(matrix.start, [builder.mul(row, matrix.row_stride)])
    return builder.gep(row_start, [builder.mul(column, matrix.column_stride)])


def _row(builder: Any, matrix: Matrix, row: Any) -> Any:
    return _element(builder, matrix, row, _INDEX(0))


def _new_sums(builder: Any, rows: int, columns: int) -> list[list[Any]]:
    return [[cgutils.alloca_once_value(builder, _REGISTER(0.0)) for _ in range(columns)] for _ in range(rows)]


def _add_products(builder: Any, sums: list[list[Any]], left: Callable[[int], Any], right: Callable[[int], Any]) -> None:
    """sums[i][j] += left(i) * right(j). The shorter side stays in registers while the other passes through one."""
    rows = range(len(sums))
    columns = range(len(sums[0]))

    def add(row: int, column: int, a: Any, b: Any) -> None:
        builder.store(emit.fma(builder, a, b, builder.load(sums[row][column])), sums[row][column])

    if len(rows) <= len(columns):
        held = [left(row) for row in rows]
        for column in columns:
            passing = right(column)
            for row in rows:
                add(row, column, held[row], passing)
    else:
        held = [right(column) for column in columns]
        for row in rows:
            passing = left(row)
            for column in columns:
                add(row, column, passing, held[column])


def _prefetch(builder: Any, ahead: Ahead | None, step: Any, floats: int) -> None:
    if ahead is None:
        return
    place = builder.gep(ahead.start, [builder.mul(step, ahead.pace)])
    for line in range(0, floats, _CACHE_LINE):
        emit.prefetch(builder, place, _INDEX(line), level=2)


def _dot_tile(builder: Any, tile: _Tile, rows: int) -> None:
    """Lanes run along the inner axis, where both operands must be contiguous. A step takes a register of it."""
    last = builder.sub(tile.columns, _INDEX(1))
    columns = [_INDEX(column) for column in range(DOT_COLUMNS)]
    # Past the end, the last column is done again.
    columns = [builder.select(builder.icmp_signed("<", column, last), column, last) for column in columns]
    lefts = [_row(builder, tile.left, _INDEX(row)) for row in range(rows)]
    rights = [_element(builder, tile.right, _INDEX(0), column) for column in columns]
    sums = _new_sums(builder, rows, DOT_COLUMNS)

    def step(at: Any, mask: Any) -> None:
        def part_of(starts: list[Any]) -> Callable[[int], Any]:
            return lambda index: emit.load(builder, starts[index], at, REGISTER, mask)

        _add_products(builder, sums, part_of(lefts), part_of(rights))

    with cgutils.for_range(builder, builder.udiv(tile.inner, _INDEX(REGISTER))) as loop:
        step(builder.mul(loop.index, _INDEX(REGISTER)), None)
        _prefetch(builder, tile.ahead, loop.index, REGISTER)
    rest = builder.urem(tile.inner, _INDEX(REGISTER))
    with builder.if_then(builder.icmp_signed(">", rest, _INDEX(0)), likely=False):
        step(builder.sub(tile.inner, rest), emit.lanes_below(builder, rest, REGISTER))

    totals = iter(emit.totals(builder, [builder.load(total) for line in sums for total in line]))
    for row in range(rows):
        # All are read first, since the base may be the result, and a column may come twice.
        bases = [builder.load(_element(builder, tile.base, _INDEX(row), column)) for column in columns]
        for column, base in zip(columns, bases, strict=True):
            builder.store(builder.fadd(base, next(totals)), _element(builder, tile.result, _INDEX(row), column))


def _strip(
    builder: Any, tile: _Tile, lefts: list[Any], starts: list[Any], prefetched: int, mask: Any = None, unrolled: int = 1
) -> None:
    """Lanes run along the columns, where all but `left` must be contiguous. A step takes a row of `right`.

    `lefts` are the rows of `left`. Each `unrolled` steps prefetch so many floats, and `inner` is a multiple of those.
    """
    rows = len(lefts)
    sums = _new_sums(builder, rows, len(starts))

    def step(at: Any) -> None:
        def left(row: int) -> Any:
            factor = builder.load(builder.gep(lefts[row], [builder.mul(at, tile.left.column_stride)]))
            return emit.spread(builder, factor, REGISTER)

        def right(column: int) -> Any:
            return emit.load(builder, _row(builder, tile.right, at), starts[column], REGISTER, mask)

        _add_products(builder, sums, left, right)

    with cgutils.for_range_slice(builder, _INDEX(0), tile.inner, _INDEX(unrolled)) as (first, _):
        for later in range(unrolled):
            step(builder.add(first, _INDEX(later)))
        _prefetch(builder, tile.ahead, first, prefetched)
    for row in range(rows):
        base = _row(builder, tile.base, _INDEX(row))
        target = _row(builder, tile.result, _INDEX(row))
        for total, start in zip(sums[row], starts, strict=True):
            updated = builder.fadd(emit.load(builder, base, start, REGISTER, mask), builder.load(total))
            emit.store(builder, target, start, updated, mask)


def _whole_strip(builder: Any, tile: _Tile, lefts: list[Any], columns: int) -> None:
    """A prefetch costs as much as a load. So where several bands share the work of prefetching, a step makes one."""
    starts = [_INDEX(start) for start in range(0, columns, REGISTER)]
    if tile.ahead is None or len(lefts) < OUTER_ROWS:
        _strip(builder, tile, lefts, starts, columns)
        return
    with builder.if_else(builder.icmp_signed("<", tile.ahead.pace, _INDEX(columns))) as (shared, alone):
        with shared:
            _strip(builder, tile, lefts, starts, _CACHE_LINE)
        with alone:
            _strip(builder, tile, lefts, starts, columns)


def _outer_tile(builder: Any, tile: _Tile, rows: int, most_columns: int) -> None:
    lefts = [_row(builder, tile.left, _INDEX(row)) for row in range(rows)]
    with builder.if_else(builder.icmp_signed(">=", tile.columns, _INDEX(most_columns)), likely=True) as (whole, part):
        with whole:
            _whole_strip(builder, tile, lefts, most_columns)
        with part, cgutils.for_range_slice(builder, _INDEX(0), tile.columns, _INDEX(REGISTER)) as (start, _):
            mask = emit.lanes_below(builder, builder.sub(tile.columns, start), REGISTER)
            _strip(builder, tile, lefts, [start], most_columns, mask)


def _panel_tile(builder: Any, tile: _Tile, rows: int) -> None:
    lefts = [emit.opaque(builder, _row(builder, tile.left, _INDEX(row))) for row in range(rows)]
    starts = [_INDEX(start) for start in range(0, PANEL_COLUMNS, REGISTER)]
    _strip(builder, tile, lefts, starts, PANEL_STEPS * rows, unrolled=PANEL_STEPS)


def _define(write_tile: Callable[[Any, _Tile, int], None], row_counts: Sequence[int]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        *matrices, ahead, rows, columns, inner = values
        result, base, left, right = (Matrix(*cgutils.unpack_tuple(builder, matrix)) for matrix in matrices)
        ahead = None if types.none in signature.args else Ahead(*cgutils.unpack_tuple(builder, ahead))
        for count in row_counts:
            with builder.if_then(builder.icmp_signed("==", rows, _INDEX(count))):
                write_tile(builder, _Tile(result, base, left, right, ahead, columns, inner), count)

    @intrinsic
    def tile(
        _: Any, result: Any, base: Any, left: Any, right: Any, ahead: Any, rows: Any, columns: Any, inner: Any
    ) -> Any:
        """`rows` is one of the row counts. Of the columns it takes as many as fit. `ahead` may be None."""
        return types.void(result, base, left, right, ahead, types.int64, types.int64, types.int64), generate

    return tile


@intrinsic
def room_for_factors(_: Any) -> Any:
    """(MOST_THIN_ROWS, LARGEST_GROUP) floats, on the caller's stack."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.alloca_once(builder, ir.FloatType(), MOST_THIN_ROWS * LARGEST_GROUP)

    return types.CPointer(types.float32)(), generate


@intrinsic
def transpose_square(_: Any, target: Any, source: Any) -> Any:
    """`REGISTER` contiguous rows of as many floats."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        target, source = (Matrix(*cgutils.unpack_tuple(builder, matrix)) for matrix in values)
        rows = [emit.load(builder, _row(builder, source, _INDEX(row)), _INDEX(0), REGISTER) for row in range(REGISTER)]
        for row, vector in enumerate(emit.transposed(builder, rows)):
            emit.store(builder, _row(builder, target, _INDEX(row)), _INDEX(0), vector)

    return types.void(target, source), generate


dot_tile = _define(_dot_tile, range(1, DOT_ROWS + 1))
outer_tile = _define(partial(_outer_tile, most_columns=OUTER_COLUMNS), range(1, OUTER_ROWS + 1))
panel_tile = _define(_panel_tile, [PANEL_ROWS])
# For scratch memory, whose rows come in whole bands. These compile sooner.
dot_band = _define(_dot_tile, [BAND])
outer_band = _define(partial(_outer_tile, most_columns=BAND_COLUMNS), [BAND])
