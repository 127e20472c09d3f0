"""An LSTM's gates, in one pass each way. This module is an `interface.Gates`; `gpu/lstm.py` has the formula."""

from typing import Any

import torch
from torch import Tensor

from ..interface import GateGradients, State
from .compiler import device_function
from .gates import GateArguments, launch, narrow, own_rows, read, read_arguments, sigmoid, wide, write
from .launch import Kernel
from .simd import LANES, fma, splat, tanh


@device_function
def _total(given: GateArguments, part: int, at: int) -> Any:
    return read(given.from_input, part, at, given.width) + read(given.from_hidden, part, at, given.width)


@device_function
def _gates(given: GateArguments, row: int, at: int) -> tuple[Any, Any, Any, Any]:
    input_gate = sigmoid(_total(given, 4 * row, at))
    forget_gate = sigmoid(_total(given, 4 * row + 1, at))
    candidate = tanh(_total(given, 4 * row + 2, at))
    output_gate = sigmoid(_total(given, 4 * row + 3, at))
    return input_gate, forget_gate, candidate, output_gate


@Kernel
def lstm_forward(first_task: int, last_task: int, pointer: Any) -> None:
    given = read_arguments(pointer)
    width = given.width
    for row in own_rows(given, first_task, last_task):
        for at in range(0, width, LANES):
            input_gate, forget_gate, candidate, output_gate = _gates(given, row, at)
            memory = fma(forget_gate, read(given.previous, row, at, width), input_gate * candidate)
            write(given.new_hidden, row, at, width, output_gate * tanh(memory))
            write(given.new_memory, row, at, width, memory)


@Kernel
def lstm_backward(first_task: int, last_task: int, pointer: Any) -> None:
    given = read_arguments(pointer)
    width = given.width
    grad_gates = given.grad_from_input
    one = splat(1)
    for row in own_rows(given, first_task, last_task):
        for at in range(0, width, LANES):
            input_gate, forget_gate, candidate, output_gate = _gates(given, row, at)
            previous = read(given.previous, row, at, width)
            grad_hidden = read(given.new_hidden, row, at, width)
            squashed = tanh(fma(forget_gate, previous, input_gate * candidate))
            from_next_step = read(given.new_memory, row, at, width)
            grad_memory = fma(grad_hidden * output_gate, one - squashed * squashed, from_next_step)
            write(grad_gates, 4 * row, at, width, grad_memory * candidate * input_gate * (one - input_gate))
            write(grad_gates, 4 * row + 1, at, width, grad_memory * previous * forget_gate * (one - forget_gate))
            write(grad_gates, 4 * row + 2, at, width, grad_memory * input_gate * (one - candidate * candidate))
            write(grad_gates, 4 * row + 3, at, width, grad_hidden * squashed * output_gate * (one - output_gate))
            write(given.grad_previous, row, at, width, grad_memory * forget_gate)


def forward(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    given = wide(from_input, from_hidden, state[1])
    new_hidden = torch.empty_like(given[-1])
    new_memory = torch.empty_like(given[-1])
    launch(lstm_forward, *given, new_hidden, new_memory)
    return narrow(state[1].dtype, new_hidden, new_memory)


def backward(from_input: Tensor, from_hidden: Tensor, state: State, upstream: State) -> GateGradients:
    given = wide(from_input, from_hidden, state[1])
    grad_gates = torch.empty_like(given[0])
    grad_memory = torch.empty_like(given[-1])
    launch(lstm_backward, *given, *wide(*upstream), grad_gates, None, grad_memory)
    grad_gates, grad_memory = narrow(state[1].dtype, grad_gates, grad_memory)
    return GateGradients(grad_gates, grad_gates, (None, grad_memory))
