"""A GRU's gates, in one pass each way. This module is an `interface.Gates`; `gpu/gru.py` has the formula."""

from typing import Any

import torch
from torch import Tensor

from ..interface import GateGradients, State
from .compiler import device_function
from .gates import GateArguments, launch, narrow, own_rows, read, read_arguments, sigmoid, wide, write
from .launch import Kernel
from .simd import LANES, fma, splat, tanh


@device_function
def _gates(given: GateArguments, row: int, at: int) -> tuple[Any, Any, Any, Any]:
    first = 3 * row
    width = given.width
    reset = sigmoid(read(given.from_input, first, at, width) + read(given.from_hidden, first, at, width))
    update = sigmoid(read(given.from_input, first + 1, at, width) + read(given.from_hidden, first + 1, at, width))
    recalled = read(given.from_hidden, first + 2, at, width)
    candidate = tanh(fma(reset, recalled, read(given.from_input, first + 2, at, width)))
    return reset, update, recalled, candidate


@Kernel
def gru_forward(first_task: int, last_task: int, pointer: Any) -> None:
    given = read_arguments(pointer)
    width = given.width
    for row in own_rows(given, first_task, last_task):
        for at in range(0, width, LANES):
            _, update, _, candidate = _gates(given, row, at)
            previous = read(given.previous, row, at, width)
            write(given.new_hidden, row, at, width, fma(update, previous - candidate, candidate))


@Kernel
def gru_backward(first_task: int, last_task: int, pointer: Any) -> None:
    given = read_arguments(pointer)
    width = given.width
    one = splat(1)
    for row in own_rows(given, first_task, last_task):
        for at in range(0, width, LANES):
            reset, update, recalled, candidate = _gates(given, row, at)
            grad_new = read(given.new_hidden, row, at, width)
            grad_candidate = grad_new * (one - update) * (one - candidate * candidate)
            grad_update = grad_new * (read(given.previous, row, at, width) - candidate) * update * (one - update)
            grad_reset = grad_candidate * recalled * reset * (one - reset)
            for target in (given.grad_from_input, given.grad_from_hidden):
                write(target, 3 * row, at, width, grad_reset)
                write(target, 3 * row + 1, at, width, grad_update)
            write(given.grad_from_input, 3 * row + 2, at, width, grad_candidate)
            write(given.grad_from_hidden, 3 * row + 2, at, width, grad_candidate * reset)
            write(given.grad_previous, row, at, width, grad_new * update)


def forward(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    given = wide(from_input, from_hidden, *state)
    new_hidden = torch.empty_like(given[-1])
    launch(gru_forward, *given, new_hidden)
    return narrow(state[0].dtype, new_hidden)


def backward(from_input: Tensor, from_hidden: Tensor, state: State, upstream: State) -> GateGradients:
    given = wide(from_input, from_hidden, *state)
    results = [torch.empty_like(tensor) for tensor in given]
    launch(gru_backward, *given, *wide(*upstream), None, *results)
    grad_from_input, grad_from_hidden, grad_hidden = narrow(state[0].dtype, *results)
    return GateGradients(grad_from_input, grad_from_hidden, (grad_hidden,))
