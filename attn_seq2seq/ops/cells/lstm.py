"""The LSTM: its gates' formula, and their derivative on torch ops. Its state is (hidden, memory)."""

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import GateGradients, State

from ..modes import cast, sum_dtype
from .step import define_cell


def _formula(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, forget, candidate, show = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _gates(from_input: Tensor, from_hidden: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
    """The four gates, and the new memory."""
    dtype = sum_dtype(from_hidden.dtype)
    admit, forget, candidate, show = torch.add(cast(from_input, dtype), from_hidden).chunk(4, 1)
    admit, forget, candidate, show = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), show.sigmoid()
    return admit, forget, candidate, show, (admit * candidate).addcmul_(forget, memory)


class _Eager:
    """An `interface.Gates`. Nothing here is recorded by autograd."""

    def forward(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        (_, memory), dtype = state, state[1].dtype
        *_, show, updated = _gates(from_input, from_hidden, memory)
        return cast(updated.tanh().mul_(show), dtype), cast(updated, dtype)

    def backward(self, from_input: Tensor, from_hidden: Tensor, state: State, upstream: State) -> GateGradients:
        (_, memory), (grad_new, grad_later), aten = state, upstream, torch.ops.aten
        admit, forget, candidate, show, updated = _gates(from_input, from_hidden, memory)
        squashed = updated.tanh_()
        grad_updated = aten.tanh_backward(grad_new * show, squashed).add_(grad_later)
        grads = (
            aten.sigmoid_backward(grad_updated * candidate, admit),
            aten.sigmoid_backward(grad_updated * memory, forget),
            aten.tanh_backward(grad_updated * admit, candidate),
            aten.sigmoid_backward(grad_new * squashed, show),
        )
        grad_gates = cast(torch.cat(grads, 1), memory.dtype)
        return GateGradients(grad_gates, grad_gates, (None, cast(grad_updated.mul_(forget), memory.dtype)))


LSTM = define_cell("lstm", _formula, _Eager())
