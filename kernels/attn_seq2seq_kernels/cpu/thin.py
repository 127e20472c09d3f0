"""A few rows times a large weight matrix, which is what every step of a loop does.

A BLAS first copies the weight into panels, a waste unless many rows use them. These read it once, where it lies,
a *group* of its rows at a time. Each *band* of the given rows meets that group in register tiles, while the next group
is prefetched. With very few rows that reading is all the cost, and a core reads several streams that lie far apart
faster than one, so there a group's rows are spread over the whole weight. Rows that fill whole registers go forward
by `panels.py`, and without AVX-512 all go backward by `streams.py`.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..interface import LARGE_WEIGHT, MOST_THIN_ROWS, UNCACHED_WEIGHT
from ..maker import IS_AMD
from . import panels, streams
from .blocks import fill
from .compiler import device_function
from .launch import Kernel, count_tasks
from .processor import HAS_AVX2, HAS_AVX512
from .simd import floats, offset
from .thin_arguments import NO_BIAS, NO_SCRATCH, pack_arguments, read_arguments
from .tiles import (
    DOT_COLUMNS,
    DOT_ROWS,
    LARGEST_GROUP,
    OUTER_COLUMNS,
    OUTER_ROWS,
    REGISTER,
    Ahead,
    Matrix,
    divide_up,
    dot_tile,
    outer_tile,
    room_for_factors,
)


class _Range(NamedTuple):
    """Where the kernels beat a BLAS, for weights of at least this size."""

    elements: int
    inputs: int  # with fewer, adding up the lanes of each result costs too much
    rows: range  # with more, a BLAS's copy is worth its cost


# MKL does one row as fast as a small weight can be read. On Intel's processors it does so for any weight, and for two
# rows; and it is faster backward, on any number, if the weight stays in the second level of cache.
# These ranges were timed against MKL on AMD's Zen 3 and on Intel. The layer sweep in docs/benchmarks.md crosses them.
_RANGES = (
    _Range(elements=1 << 19, inputs=256, rows=range(2 if IS_AMD else 3, 33)),
    _Range(elements=1 << 20, inputs=512, rows=range(1 if IS_AMD else 2, MOST_THIN_ROWS + 1)),
    _Range(elements=UNCACHED_WEIGHT, inputs=256, rows=range(1 if IS_AMD else 3, 33)),
    _Range(elements=LARGE_WEIGHT, inputs=512, rows=range(2, 33) if IS_AMD else range(0)),
)

# No measurement of other values is recorded for these five.
_VERY_FEW_ROWS = 4  # up to which reading the weight is all the cost
_LONGEST_SPAN = 1024  # inputs at a time in forward, so that a group stays in the first level of cache
_STREAMS = 6  # the size of a group in backward, with very few rows
_SMALL_GROUP = 1 << 15  # floats, so that it and the next stay in the second level of cache
_OUTPUTS_PER_TASK = 128  # in backward, where each task has sums of its own


@device_function
def _group(index: int, most: int, outputs: int, spread: bool) -> tuple[int, int, int]:
    """(its first row of the weight, the gap between its rows, how many it has)"""
    if spread:
        gap = divide_up(outputs, most)
        return index, gap, divide_up(outputs - index, gap)
    return index * most, 1, min(most, outputs - index * most)


@Kernel
def thin_forward(first_task: int, last_task: int, pointer: Any) -> None:
    """result (rows, outputs) = given @ weight.T + bias"""
    given = read_arguments(pointer)
    rows, outputs, inputs = given.rows, given.outputs, given.inputs
    start = outputs * first_task // given.tasks
    own_outputs = outputs * last_task // given.tasks - start
    spread = rows <= _VERY_FEW_ROWS
    spans = 1 if spread else divide_up(inputs, _LONGEST_SPAN)
    span = divide_up(inputs, spans * REGISTER) * REGISTER
    bands = divide_up(rows, DOT_ROWS)
    pace = 0 if spread else divide_up(DOT_COLUMNS * REGISTER, bands)  # the processor's own prefetch follows streams
    for index in range(divide_up(own_outputs, DOT_COLUMNS)):
        first, gap, count = _group(index, DOT_COLUMNS, own_outputs, spread)
        first += start
        bias = Matrix(floats(given.bias, first * given.bias_stride), 0, gap * given.bias_stride)
        prefetched = (first + DOT_COLUMNS) * inputs
        for at in range(0, inputs, span):
            inner = min(span, inputs - at)
            group = Matrix(floats(given.weight, first * inputs + at), 1, gap * inputs)
            for row in range(0, rows, DOT_ROWS):
                result = Matrix(floats(given.result, row * outputs + first), outputs, gap)
                band = Matrix(floats(given.given, row * inputs + at), inputs, 1)
                ahead = Ahead(floats(given.weight, prefetched), pace)
                base = bias if at == 0 else result
                dot_tile(result, base, band, group, ahead, min(DOT_ROWS, rows - row), count, inner)
                prefetched += inner // REGISTER * pace


@Kernel
def thin_backward(first_task: int, last_task: int, pointer: Any) -> None:
    """result (tasks, rows, inputs) = given @ weight, each task over its own outputs"""
    given = read_arguments(pointer)
    rows, outputs, inputs = given.rows, given.outputs, given.inputs
    spread = rows <= _VERY_FEW_ROWS
    fitting = max(_SMALL_GROUP // max(inputs, 1), LARGEST_GROUP // 2)
    most = _STREAMS if spread else min(fitting, 4 * rows, LARGEST_GROUP)
    pace = divide_up(OUTER_COLUMNS, divide_up(rows, OUTER_ROWS))
    factors = room_for_factors()  # a group's; with constant strides a tile needs one register for all of its rows
    for task in range(first_task, last_task):
        start = outputs * task // given.tasks
        own_outputs = outputs * (task + 1) // given.tasks - start
        sums = floats(given.result, task * rows * inputs)
        fill(sums, rows * inputs, 0.0)
        for index in range(divide_up(own_outputs, most)):
            first, gap, count = _group(index, most, own_outputs, spread)
            first += start
            prefetched = (first + most) * inputs
            for row in range(rows):
                for column in range(count):
                    factors[row * LARGEST_GROUP + column] = floats(given.given, row * outputs + first)[column * gap]
            for at in range(0, inputs, OUTER_COLUMNS):
                group = Matrix(floats(given.weight, first * inputs + at), gap * inputs, 1)
                for row in range(0, rows, OUTER_ROWS):
                    result = Matrix(offset(sums, row * inputs + at), inputs, 1)
                    band = Matrix(offset(factors, row * LARGEST_GROUP), LARGEST_GROUP, 1)
                    if spread:
                        ahead = Ahead(offset(group.start, inputs), group.row_stride)
                    else:
                        ahead = Ahead(floats(given.weight, prefetched), pace)
                    outer_tile(result, result, band, group, ahead, min(OUTER_ROWS, rows - row), inputs - at, count)
                    prefetched += count * pace


def suits(rows: Tensor, weight: Tensor) -> bool:
    """Whether the kernels take these, and beat a BLAS on them. `rows` is the inputs, or the result's gradient."""
    if rows.dim() == 0 or rows.shape[-1] not in weight.shape or rows.dtype != torch.float32 or not rows.is_cpu:
        return False
    return rows.shape[:-1].numel() in row_counts(weight)


def row_counts(weight: Tensor) -> frozenset[int]:
    """For how many rows they would."""
    is_readable = weight.dim() == 2 and weight.dtype == torch.float32 and weight.is_contiguous()
    return row_counts_for(*weight.shape) if is_readable else frozenset()


@functools.cache
def row_counts_for(outputs: int, inputs: int) -> frozenset[int]:
    if not HAS_AVX2:  # off x86, a BLAS may have a matrix unit
        return frozenset()
    ranges = [own.rows for own in _RANGES if outputs * inputs >= own.elements and inputs >= own.inputs]
    return frozenset().union(*ranges)


def forward(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs @ weight.T + bias. The bias is (outputs,), contiguous and in fp32."""
    outputs, width = weight.shape
    inputs = inputs.contiguous()
    *leading, _ = inputs.shape
    result = inputs.new_empty(*leading, outputs)
    tasks = count_tasks(outputs, outputs * width)
    rows = math.prod(leading)
    bias_fields = NO_BIAS if bias is None else (bias.data_ptr(), 1)
    fields = rows, outputs, width, tasks, weight.data_ptr(), *bias_fields, inputs.data_ptr(), result.data_ptr()
    if panels.suits(rows, outputs // tasks, width):
        scratch = inputs.new_empty(tasks, panels.scratch_floats(rows, width))
        panels.panel_forward(tasks, pack_arguments(*fields, scratch.data_ptr()))
    else:
        thin_forward(tasks, pack_arguments(*fields, NO_SCRATCH))
    return result


def backward(grad: Tensor, weight: Tensor) -> Tensor:
    """grad @ weight"""
    outputs, width = weight.shape
    grad = grad.contiguous()
    *leading, _ = grad.shape
    rows = math.prod(leading)
    if rows > MOST_THIN_ROWS:
        raise ValueError(f"the thin product takes up to {MOST_THIN_ROWS} rows, got {rows}")
    tasks = count_tasks(outputs // _OUTPUTS_PER_TASK, outputs * width)
    sums = grad.new_empty(*leading, width) if tasks == 1 else grad.new_empty(tasks, *leading, width)
    fields = rows, outputs, width, tasks, weight.data_ptr(), *NO_BIAS, grad.data_ptr(), sums.data_ptr()
    if HAS_AVX512:
        thin_backward(tasks, pack_arguments(*fields, NO_SCRATCH))
    else:
        scratch = grad.new_empty(tasks, streams.scratch_floats(rows, width))
        streams.stream_backward(tasks, pack_arguments(*fields, scratch.data_ptr()))
    return sums if tasks == 1 else sums.sum(0)
