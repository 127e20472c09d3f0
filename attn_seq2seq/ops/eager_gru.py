"""A GRU's gates on torch ops, with the kernels' interface. Nothing here is recorded by autograd."""

import torch
from torch import Tensor

from .modes import cast, sum_dtype


def _gates(from_input: Tensor, from_hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dtype, width = sum_dtype(from_hidden.dtype), from_hidden.shape[1] // 3
    input_gates, input_candidate = cast(from_input, dtype).split_with_sizes((2 * width, width), 1)
    hidden_gates, recalled = cast(from_hidden, dtype).split_with_sizes((2 * width, width), 1)
    reset, update = torch.add(input_gates, hidden_gates).sigmoid_().split_with_sizes((width, width), 1)
    return reset, update, recalled, torch.addcmul(input_candidate, reset, recalled).tanh_()


def forward(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> Tensor:
    _, update, _, candidate = _gates(from_input, from_hidden)
    return cast(candidate.lerp_(cast(hidden, candidate.dtype), update), hidden.dtype)  # type: ignore[no-any-return]


def backward(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    reset, update, recalled, candidate = _gates(from_input, from_hidden)
    grad_hidden = upstream * update
    grad_candidate = torch.ops.aten.tanh_backward(upstream - grad_hidden, candidate)
    grad_update = torch.ops.aten.sigmoid_backward((hidden - candidate).mul_(upstream), update)
    grad_reset = torch.ops.aten.sigmoid_backward(grad_candidate * recalled, reset)
    grad_from_input = torch.cat((grad_reset, grad_update, grad_candidate), 1)
    grad_from_hidden = torch.cat((grad_reset, grad_update, grad_candidate.mul_(reset)), 1)
    dtype = hidden.dtype
    return cast(grad_from_input, dtype), cast(grad_from_hidden, dtype), cast(grad_hidden, dtype)
