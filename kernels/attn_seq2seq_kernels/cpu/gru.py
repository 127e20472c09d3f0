"""A GRU's gates, in one pass each way. This module is an `interface.Gates`; `gpu/gru.py` has the formula."""

import functools
from typing import Any

from .gates import Arguments, read, read_arguments, run_backward, run_forward, sigmoid, write
from .launch import Kernel, device_function
from .simd import LANES, fma, splat, tanh


@device_function
def _gates(given: Arguments, row: int, at: int) -> tuple[Any, Any, Any, Any]:
    first, width = 3 * row, given.width
    reset = sigmoid(read(given.from_input, first, at, width) + read(given.from_hidden, first, at, width))
    update = sigmoid(read(given.from_input, first + 1, at, width) + read(given.from_hidden, first + 1, at, width))
    recalled = read(given.from_hidden, first + 2, at, width)
    return reset, update, recalled, tanh(fma(reset, recalled, read(given.from_input, first + 2, at, width)))


@Kernel
def gru_forward(first_task: int, last_task: int, pointer: Any) -> None:
    given = read_arguments(pointer)
    width = given.width
    for row in range(given.rows * first_task // given.tasks, given.rows * last_task // given.tasks):
        for at in range(0, width, LANES):
            _, update, _, candidate = _gates(given, row, at)
            write(
                given.new_hidden, row, at, width, fma(update, read(given.hidden, row, at, width) - candidate, candidate)
            )


@Kernel
def gru_backward(first_task: int, last_task: int, pointer: Any) -> None:
    given = read_arguments(pointer)
    width, one = given.width, splat(1)
    for row in range(given.rows * first_task // given.tasks, given.rows * last_task // given.tasks):
        for at in range(0, width, LANES):
            reset, update, recalled, candidate = _gates(given, row, at)
            grad_new = read(given.new_hidden, row, at, width)
            grad_candidate = grad_new * (one - update) * (one - candidate * candidate)
            grad_update = grad_new * (read(given.hidden, row, at, width) - candidate) * update * (one - update)
            grad_reset = grad_candidate * recalled * reset * (one - reset)
            for target in (given.grad_from_input, given.grad_from_hidden):
                write(target, 3 * row, at, width, grad_reset)
                write(target, 3 * row + 1, at, width, grad_update)
            write(given.grad_from_input, 3 * row + 2, at, width, grad_candidate)
            write(given.grad_from_hidden, 3 * row + 2, at, width, grad_candidate * reset)
            write(given.grad_hidden, row, at, width, grad_new * update)


forward, backward = functools.partial(run_forward, gru_forward), functools.partial(run_backward, gru_backward)
