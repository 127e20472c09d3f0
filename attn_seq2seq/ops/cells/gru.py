"""Define the GRU by its gates' formula, and their derivative on torch ops."""

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import GateGradients, State

from ..modes import cast, sum_dtype
from .step import define_cell


def _formula(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_reset, input_update, input_candidate = from_input.chunk(3, -1)
    hidden_reset, hidden_update, recalled = from_hidden.chunk(3, -1)
    reset = (input_reset + hidden_reset).sigmoid()
    update = (input_update + hidden_update).sigmoid()
    candidate = (input_candidate + reset * recalled).tanh()
    return (candidate + update * (state[0] - candidate),)


def _gates(from_input: Tensor, from_hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dtype = sum_dtype(from_hidden.dtype)
    width = from_hidden.shape[1] // 3
    input_gates, input_candidate = cast(from_input, dtype).split_with_sizes((2 * width, width), 1)
    hidden_gates, recalled = cast(from_hidden, dtype).split_with_sizes((2 * width, width), 1)
    reset, update = torch.add(input_gates, hidden_gates).sigmoid_().split_with_sizes((width, width), 1)
    return reset, update, recalled, torch.addcmul(input_candidate, reset, recalled).tanh_()


class _EagerGRUGates:
    """This runs the GRU's `interface.Gates` on torch ops, which autograd does not record."""

    def forward(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        (hidden,) = state
        _, update, _, candidate = _gates(from_input, from_hidden)
        return (cast(candidate.lerp_(cast(hidden, candidate.dtype), update), hidden.dtype),)

    def backward(self, from_input: Tensor, from_hidden: Tensor, state: State, upstream: State) -> GateGradients:
        (hidden,) = state
        (grad_new,) = upstream
        dtype = hidden.dtype
        reset, update, recalled, candidate = _gates(from_input, from_hidden)
        grad_hidden = grad_new * update
        grad_candidate = torch.ops.aten.tanh_backward(grad_new - grad_hidden, candidate)
        grad_update = torch.ops.aten.sigmoid_backward((hidden - candidate).mul_(grad_new), update)
        grad_reset = torch.ops.aten.sigmoid_backward(grad_candidate * recalled, reset)
        grad_from_input = torch.cat((grad_reset, grad_update, grad_candidate), 1)
        grad_from_hidden = torch.cat((grad_reset, grad_update, grad_candidate.mul_(reset)), 1)
        return GateGradients(cast(grad_from_input, dtype), cast(grad_from_hidden, dtype), (cast(grad_hidden, dtype),))


GRU = define_cell("gru", _formula, _EagerGRUGates(), gate_count=3, state_size=1)
