"""What the cells' kernels share: their arguments, and their launch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..interface import GateGradients, State
from .launch import Kernel, address, count_tasks, device_function, record
from .simd import exp, floats, load_within, splat, store_within

_WORK_PER_GATE = 16  # in multiply-adds


class Arguments(NamedTuple):
    """All are contiguous. A cell with one state has 0 for the second."""

    rows: int
    width: int
    tasks: int
    from_input: int
    from_hidden: int
    hidden: int
    memory: int
    new_hidden: int  # this and the next are, in backward, their gradients
    new_memory: int
    grad_from_input: int
    grad_from_hidden: int
    grad_hidden: int
    grad_memory: int


pack_arguments, read_arguments = record(Arguments)


@device_function
def sigmoid(x: Any) -> Any:
    return splat(1) / (exp(x * -1) + 1)


@device_function
def read(start: int, part: int, at: int, width: int) -> Any:
    """A vector of units, from one of the parts of `width` floats that lie in a row from `start`."""
    return load_within(floats(start, part * width), at, width)


@device_function
def write(start: int, part: int, at: int, width: int, vector: Any) -> None:
    store_within(floats(start, part * width), at, width, vector)


def _launch(kernel: Kernel, gates: State, *groups: State) -> None:
    """Each group fills two of `Arguments`."""
    rows, width = groups[0][0].shape
    tasks = count_tasks(rows, gates[0].numel() * _WORK_PER_GATE)
    addresses = [0] * 10
    for index, group in enumerate((gates, *groups)):
        addresses[2 * index : 2 * index + len(group)] = map(address, group)
    kernel(tasks, pack_arguments(rows, width, tasks, *addresses))


def _wide(tensors: State) -> State:
    return tuple([(tensor if tensor.dtype == torch.float32 else tensor.float()).contiguous() for tensor in tensors])


def _like(tensors: State) -> State:
    return tuple(map(torch.empty_like, tensors))


def _narrow(tensors: State, dtype: torch.dtype) -> State:
    return tensors if dtype == torch.float32 else tuple([tensor.to(dtype) for tensor in tensors])


def run_forward(kernel: Kernel, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    wide = _wide(state)
    new_state = _like(wide)
    _launch(kernel, _wide((from_input, from_hidden)), wide, new_state)
    return _narrow(new_state, state[0].dtype)


def run_backward(
    kernel: Kernel, from_input: Tensor, from_hidden: Tensor, state: State, upstream: State
) -> GateGradients:
    gates, wide, dtype = _wide((from_input, from_hidden)), _wide(state), state[0].dtype
    grad_gates, grad_state = _like(gates), _like(wide)
    _launch(kernel, gates, wide, _wide(upstream), grad_gates, grad_state)
    grad_from_input, grad_from_hidden = _narrow(grad_gates, dtype)
    return GateGradients(grad_from_input, grad_from_hidden, _narrow(grad_state, dtype))
