"""Define the LSTM by its gates' formula and their derivative.

Its state is (hidden, memory), which is torch's (h, c).
"""

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import GateGradients, State

from ..modes import cast, sum_dtype
from .step import define_cell


def _formula(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    memory = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * memory.tanh(), memory


def _gates(from_input: Tensor, from_hidden: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
    """Return the four activated gates, and the new cell state."""
    dtype = sum_dtype(from_hidden.dtype)
    input_gate, forget_gate, candidate, output_gate = torch.add(cast(from_input, dtype), from_hidden).chunk(4, 1)
    input_gate = input_gate.sigmoid()
    forget_gate = forget_gate.sigmoid()
    output_gate = output_gate.sigmoid()
    candidate = candidate.tanh()
    return input_gate, forget_gate, candidate, output_gate, (input_gate * candidate).addcmul_(forget_gate, memory)


class _EagerLSTMGates:
    """This runs the LSTM's `interface.Gates` on torch ops, which autograd does not record."""

    def forward(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        _, memory = state
        dtype = memory.dtype
        *_, output_gate, updated = _gates(from_input, from_hidden, memory)
        return cast(updated.tanh().mul_(output_gate), dtype), cast(updated, dtype)

    def backward(self, from_input: Tensor, from_hidden: Tensor, state: State, upstream: State) -> GateGradients:
        _, memory = state
        grad_new, grad_later = upstream
        aten = torch.ops.aten
        input_gate, forget_gate, candidate, output_gate, updated = _gates(from_input, from_hidden, memory)
        squashed = updated.tanh_()
        grad_updated = aten.tanh_backward(grad_new * output_gate, squashed).add_(grad_later)
        grads = (
            aten.sigmoid_backward(grad_updated * candidate, input_gate),
            aten.sigmoid_backward(grad_updated * memory, forget_gate),
            aten.tanh_backward(grad_updated * input_gate, candidate),
            aten.sigmoid_backward(grad_new * squashed, output_gate),
        )
        grad_gates = cast(torch.cat(grads, 1), memory.dtype)
        return GateGradients(grad_gates, grad_gates, (None, cast(grad_updated.mul_(forget_gate), memory.dtype)))


LSTM = define_cell("lstm", _formula, _EagerLSTMGates(), gate_count=4, state_size=2)
