"""A few rows times a large weight matrix, which is what every step of a loop does.

A BLAS first copies the weight into panels, which pays only if many rows use them. These read it once, where it lies,
and send for the next part of it while they work on this one. With very few rows that reading is all the cost, and a
core reads several streams that lie far apart faster than one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..interface import LARGE_WEIGHT
from .launch import Kernel, address, count_tasks, record
from .simd import LANES, floats, fma, load, prefetch, splat, store, total

_ROWS = range(1, 33)  # with more, a BLAS's copy pays
_VERY_FEW_ROWS = 4
_OUTPUTS_PER_TASK = 128  # in backward, where each task has sums of its own
_ON_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")  # elsewhere a BLAS may have a matrix unit


class Arguments(NamedTuple):
    """All are contiguous."""

    rows: int
    outputs: int
    inputs: int  # a multiple of LANES
    tasks: int
    weight: int  # (outputs, inputs)
    given: int
    result: int


pack_arguments, read_arguments = record(Arguments)


@Kernel
def thin_forward(first_task: int, last_task: int, pointer: Any) -> None:
    """result (rows, outputs) = given @ weight.T, two rows by three outputs at a time."""
    given = read_arguments(pointer)
    rows, outputs, inputs = given.rows, given.outputs, given.inputs
    start, end = outputs * first_task // given.tasks, outputs * last_task // given.tasks
    gap, pace, firsts = 1, -(-3 * LANES // ((rows + 1) // 2)), range(start, end, 3)
    if rows <= _VERY_FEW_ROWS:  # the processor's own prefetch does better here
        gap, pace = -(-(end - start) // 3), 0
        firsts = range(start, start + gap, 1)
    for out0 in firsts:
        out1, out2 = min(out0 + gap, end - 1), min(out0 + 2 * gap, end - 1)  # past the end, the last is done again
        weight0, weight1 = floats(given.weight, out0 * inputs), floats(given.weight, out1 * inputs)
        weight2, ahead = floats(given.weight, out2 * inputs), 3 * inputs
        for upper in range(0, rows, 2):
            lower = min(upper + 1, rows - 1)
            above, below = floats(given.given, upper * inputs), floats(given.given, lower * inputs)
            above0 = above1 = above2 = below0 = below1 = below2 = splat(0)
            for at in range(0, inputs, LANES):
                from_above, from_below = load(above, at), load(below, at)
                part = load(weight0, at)
                above0, below0 = fma(part, from_above, above0), fma(part, from_below, below0)
                part = load(weight1, at)
                above1, below1 = fma(part, from_above, above1), fma(part, from_below, below1)
                part = load(weight2, at)
                above2, below2 = fma(part, from_above, above2), fma(part, from_below, below2)
                prefetch(weight0, ahead)
                ahead += pace
            row = floats(given.result, upper * outputs)
            row[out0], row[out1], row[out2] = total(above0), total(above1), total(above2)
            row = floats(given.result, lower * outputs)
            row[out0], row[out1], row[out2] = total(below0), total(below1), total(below2)


@Kernel
def thin_backward(first_task: int, last_task: int, pointer: Any) -> None:
    """result (tasks, inputs / LANES, rows, LANES) += given (outputs / 4, rows, 4) @ weight, an output per quarter."""
    given = read_arguments(pointer)
    rows, groups, inputs = given.rows, given.outputs // 4, given.inputs
    quarter = groups * inputs
    for task in range(first_task, last_task):
        for group in range(groups * task // given.tasks, groups * (task + 1) // given.tasks):
            weight, factors = floats(given.weight, group * inputs), floats(given.given, 4 * group * rows)
            for at in range(0, inputs, LANES):
                part0, part1 = load(weight, at), load(weight, at + quarter)
                part2, part3 = load(weight, at + 2 * quarter), load(weight, at + 3 * quarter)
                for stream in range(4):
                    prefetch(weight, stream * quarter + inputs + at)
                sums = floats(given.result, (task * inputs + at) * rows)
                for row in range(rows):
                    found = fma(part1, factors[4 * row + 1], fma(part0, factors[4 * row], load(sums, row * LANES)))
                    store(sums, row * LANES, fma(part3, factors[4 * row + 3], fma(part2, factors[4 * row + 2], found)))


def suits(rows: Tensor, weight: Tensor) -> bool:
    outputs, inputs = weight.shape
    return (
        _ON_X86
        and rows.shape[:-1].numel() in _ROWS
        and outputs * inputs >= LARGE_WEIGHT
        and inputs % LANES == outputs % 4 == 0
        and weight.is_contiguous()
        and rows.dtype == weight.dtype == torch.float32
        and rows.is_cpu
    )


def forward(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs @ weight.T"""
    inputs, result = inputs.contiguous(), inputs.new_empty(*inputs.shape[:-1], len(weight))
    rows, tasks = inputs.shape[:-1].numel(), count_tasks(len(weight), weight.numel())
    thin_forward(tasks, pack_arguments(rows, *weight.shape, tasks, *map(address, (weight, inputs, result))))
    return result


def backward(grad: Tensor, weight: Tensor) -> Tensor:
    """grad @ weight"""
    rows, (outputs, inputs) = grad.shape[:-1].numel(), weight.shape
    tasks = count_tasks(outputs // _OUTPUTS_PER_TASK, weight.numel())
    factors = grad.reshape(rows, 4, -1).permute(2, 0, 1).contiguous()
    sums = grad.new_zeros(tasks, inputs // LANES, rows, LANES)
    thin_backward(tasks, pack_arguments(rows, outputs, inputs, tasks, *map(address, (weight, factors, sums))))
    return (sums[0] if tasks == 1 else sums.sum(0)).transpose(0, 1).reshape(*grad.shape[:-1], inputs)
