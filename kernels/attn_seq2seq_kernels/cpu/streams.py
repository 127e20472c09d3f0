"""The backward thin product for processors without AVX-512.

Their caches are small and have few ways, so rows of the weight that lie 4 KB apart evict each other before a tile has
met them all. So here the weight is what stays in registers: a vector from each of five *streams*, which are read once
and in order. The sums pass by them, two rows at a time, from a buffer of (inputs / LANES, rows, LANES).
"""

from typing import Any

from .blocks import fill, padded
from .compiler import device_function
from .launch import Kernel
from .simd import LANES, floats, fma, load, load_within, offset, prefetch, store, store_within
from .thin_arguments import ThinArguments, read_arguments

_STREAMS = 5  # ten of AVX2's registers; the sums take four, and their factors two
_FACTORS_PER_ROW = LANES // 2  # room for them, so that a pair of rows fills a vector
_AHEAD = 4 * LANES  # floats by which the prefetch leads. The kernel was timed on a Zen 3; no other lead is recorded


@device_function
def _whole_pairs(rows: int) -> int:
    return rows + rows % 2


@device_function
def scratch_floats(rows: int, inputs: int) -> int:
    """The factors, and then the sums."""
    return _whole_pairs(rows) * (_FACTORS_PER_ROW + padded(inputs))  # type: ignore[no-any-return]


@device_function
def _add_streams(sums: Any, factors: Any, given: ThinArguments, first: int, gap: int) -> None:
    """For the weight's rows first, first + gap, and so on."""
    rows, inputs = _whole_pairs(given.rows), given.inputs
    for row in range(given.rows):
        for stream in range(_STREAMS):
            factors[row * _FACTORS_PER_ROW + stream] = floats(given.given, row * given.outputs + first)[stream * gap]
    weight = floats(given.weight, first * inputs)
    stride = gap * inputs
    for at in range(0, inputs, LANES):
        part0 = load_within(weight, at, inputs)
        part1 = load_within(offset(weight, stride), at, inputs)
        part2 = load_within(offset(weight, 2 * stride), at, inputs)
        part3 = load_within(offset(weight, 3 * stride), at, inputs)
        part4 = load_within(offset(weight, 4 * stride), at, inputs)
        for stream in range(_STREAMS):
            prefetch(weight, stream * stride + at + _AHEAD)
        for row in range(0, rows, 2):
            pair = offset(sums, at * rows + row * LANES)
            above = offset(factors, row * _FACTORS_PER_ROW)
            below = offset(above, _FACTORS_PER_ROW)
            upper, lower = load(pair, 0), load(pair, LANES)
            upper, lower = fma(part0, above[0], upper), fma(part0, below[0], lower)
            upper, lower = fma(part1, above[1], upper), fma(part1, below[1], lower)
            upper, lower = fma(part2, above[2], upper), fma(part2, below[2], lower)
            upper, lower = fma(part3, above[3], upper), fma(part3, below[3], lower)
            upper, lower = fma(part4, above[4], upper), fma(part4, below[4], lower)
            store(pair, 0, upper)
            store(pair, LANES, lower)


@device_function
def _add_one(sums: Any, given: ThinArguments, output: int) -> None:
    for at in range(0, given.inputs, LANES):
        part = load_within(floats(given.weight, output * given.inputs), at, given.inputs)
        column = offset(sums, at * _whole_pairs(given.rows))
        for row in range(given.rows):
            factor = floats(given.given, row * given.outputs)[output]
            store(column, row * LANES, fma(part, factor, load(column, row * LANES)))


@Kernel
def stream_backward(first_task: int, last_task: int, pointer: Any) -> None:
    """result (tasks, rows, inputs) = given @ weight, each task over its own outputs"""
    given = read_arguments(pointer)
    rows, inputs = _whole_pairs(given.rows), given.inputs
    size = scratch_floats(rows, inputs)
    factors = floats(given.scratch, first_task * size)
    sums = offset(factors, rows * _FACTORS_PER_ROW)
    for task in range(first_task, last_task):
        start = given.outputs * task // given.tasks
        stop = given.outputs * (task + 1) // given.tasks
        gap = (stop - start) // _STREAMS
        fill(factors, size, 0.0)
        for first in range(start, start + gap):
            _add_streams(sums, factors, given, first, gap)
        for output in range(start + _STREAMS * gap, stop):
            _add_one(sums, given, output)
        for row in range(given.rows):
            result = floats(given.result, (task * given.rows + row) * inputs)
            for at in range(0, inputs, LANES):
                store_within(result, at, inputs, load(sums, at * rows + row * LANES))
