"""What the cells' kernels share: their arguments, and their launch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .compiler import device_function
from .launch import Kernel, address, count_tasks, record
from .simd import exp, floats, load_within, splat, store_within

_WORK_PER_GATE = 16  # in multiply-adds; an estimate, which only sets the number of threads


class GateArguments(NamedTuple):
    """All are contiguous. The gates read one part of the state: a GRU's hidden state, or an LSTM's memory."""

    rows: int
    width: int
    tasks: int
    from_input: int
    from_hidden: int
    previous: int
    new_hidden: int  # this and the next are, in backward, their gradients
    new_memory: int
    grad_from_input: int
    grad_from_hidden: int
    grad_previous: int


pack_arguments, read_arguments = record(GateArguments)
_TENSORS = len(GateArguments._fields) - GateArguments._fields.index("from_input")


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


@device_function
def own_rows(given: GateArguments, first_task: int, last_task: int) -> range:
    return range(given.rows * first_task // given.tasks, given.rows * last_task // given.tasks)


def launch(kernel: Kernel, *tensors: Tensor | None) -> None:
    """The tensors of `GateArguments`, from `wide`. Those left out at the end are absent."""
    from_input, _, previous, *_ = tensors
    assert from_input is not None and previous is not None
    rows, width = previous.shape
    tasks = count_tasks(rows, from_input.numel() * _WORK_PER_GATE)
    kernel(tasks, pack_arguments(rows, width, tasks, *map(address, tensors), *[0] * (_TENSORS - len(tensors))))


def wide(*tensors: Tensor) -> list[Tensor]:
    return [(tensor if tensor.dtype == torch.float32 else tensor.float()).contiguous() for tensor in tensors]


def narrow(dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors if dtype == torch.float32 else tuple([tensor.to(dtype) for tensor in tensors])
