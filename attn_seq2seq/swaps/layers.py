"""Torch's own layers. Each is still called, so its hooks run."""

from typing import Any

import torch
from torch import Tensor, nn

from attn_seq2seq_kernels.interface import LARGE_WEIGHT, State

from ..nn.layers import cell_weights
from ..ops.cells.affine import affine, thin_kernels
from ..ops.cells.gru import GRU
from ..ops.cells.linear import LinearLoop
from ..ops.cells.lstm import LSTM
from ..ops.cells.step import Cell, CellLoop, Kernels
from ..ops.modes import autocast_dtype
from .base import Swap, may_take_over
from .loops import layer_loop

_FEW_FACTORS = 1 << 16


class Linear(Swap):
    replaces, description = "torch.nn.modules.linear.Linear", "one weight gradient per loop"

    def forward(self: Any, input: Tensor) -> Any:
        weight, bias, backend = self.weight, self.bias, self.attn_seq2seq_backend
        if not (torch.is_grad_enabled() or (weight.is_cpu and weight.numel() >= LARGE_WEIGHT)):
            return nn.functional.linear(input, weight, bias)
        if not (may_take_over(self, input, weight) and weight.dim() == 2 and input.shape[-1:] == weight.shape[1:]):
            return nn.functional.linear(input, weight, bias)
        if not torch.is_grad_enabled():
            return affine(None if autocast_dtype("cpu") else thin_kernels(backend, weight), input, weight, bias)
        if not _pays_to_defer(input, weight):
            return nn.functional.linear(input, weight, bias)
        found = layer_loop(self, 0, (weight, bias), lambda: LinearLoop(weight, bias, backend))
        result = found.loop.step(input)
        found.held_by(result)
        return result


def _pays_to_defer(input: Tensor, weight: Tensor) -> bool:
    """Not for a weight that a hook makes anew at each call, nor if the factors would outweigh the gradient."""
    if not (weight.is_leaf and weight.requires_grad and weight.is_floating_point() and input.is_floating_point()):
        return False
    outputs, inputs = weight.shape
    if input.dtype != weight.dtype and torch.float64 in (input.dtype, weight.dtype):  # autocast leaves that alone
        return False
    return input.numel() * (inputs + outputs) <= inputs * max(2 * inputs * outputs, _FEW_FACTORS)


def _step(module: Any, cell: Cell, layer: int, input: Tensor, state: State) -> State:
    weights, backend = cell_weights(module, layer), module.attn_seq2seq_backend
    if not torch.is_grad_enabled():  # there is no loop to find
        return Kernels.choose(cell, weights, backend).infer(weights, state, input, None)
    found = layer_loop(module, layer, weights, lambda: CellLoop(cell, weights, backend))
    new_state: State = found.loop.step(state, input)
    found.held_by(new_state[0])
    return new_state


def _usable_state(module: Any, cell: Cell, input: Any, given: Any, rank: int) -> State | None:
    """The state as a tuple, if the call is one step on a batch and all is in order. Torch reports whatever is not."""
    parts, weight = 1 + (cell is LSTM), module.weight_hh if rank == 2 else module.weight_hh_l0
    if not may_take_over(module, input, weight) or input.dim() != rank or not weight.is_floating_point():
        return None
    batch = input.shape[0 if rank == 2 or module.batch_first else 1]
    if not 0 < input.numel() == batch * module.input_size or input.shape[-1] != module.input_size:
        return None
    shape = (batch, module.hidden_size) if rank == 2 else (module.num_layers, batch, module.hidden_size)
    state = (input.new_zeros(shape),) * parts if given is None else (given,) if parts == 1 else given
    if not isinstance(state, (tuple, list)) or len(state) != parts or not may_take_over(module, *state):
        return None
    if any(part.shape != shape for part in state) or any(part.device != weight.device for part in (input, *state)):
        return None
    if autocast_dtype(input.device.type) is None:
        return tuple(state) if all(part.dtype == weight.dtype for part in (input, *state)) else None
    # Only CUDA's cells give their state in autocast's dtype, as ours do. Without gradients there is nothing to gain.
    return tuple(state) if input.is_cuda and rank == 2 and torch.is_grad_enabled() else None


class _Cell(Swap):
    description, attn_seq2seq_cell = "fused gates, and one weight gradient per loop", GRU

    def forward(self: Any, input: Tensor, hx: Any = None) -> Any:
        state = _usable_state(self, self.attn_seq2seq_cell, input, hx, rank=2)
        if state is None:
            return self.original.forward(self, input, hx)
        state = _step(self, self.attn_seq2seq_cell, 0, input, state)
        return state[0] if len(state) == 1 else state


class _Layers(Swap):
    description, attn_seq2seq_cell = (
        "when called one step at a time: fused gates, and one weight gradient per loop",
        GRU,
    )

    @classmethod
    def suits(cls, module: Any) -> bool:
        return super().suits(module) and not module.bidirectional and not module.proj_size

    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        draws = self.training and self.dropout and self.num_layers > 1
        state = None if draws else _usable_state(self, self.attn_seq2seq_cell, input, hx, rank=3)
        if state is None:
            return self.original.forward(self, input, hx)
        time_axis, states = int(self.batch_first), []
        output = input.squeeze(time_axis)
        for layer, own in enumerate(zip(*(part.unbind() for part in state), strict=True)):
            states.append(_step(self, self.attn_seq2seq_cell, layer, output, own))
            output = states[-1][0]
        last = tuple(map(torch.stack, zip(*states, strict=True)))
        return output.unsqueeze(time_axis), last[0] if len(last) == 1 else last


class GRUCell(_Cell):
    replaces = "torch.nn.modules.rnn.GRUCell"


class LSTMCell(_Cell):
    replaces, attn_seq2seq_cell = "torch.nn.modules.rnn.LSTMCell", LSTM


class GRULayers(_Layers):
    replaces = "torch.nn.modules.rnn.GRU"


class LSTMLayers(_Layers):
    replaces, attn_seq2seq_cell = "torch.nn.modules.rnn.LSTM", LSTM


SWAPS: tuple[type[Swap], ...] = (Linear, GRUCell, LSTMCell, GRULayers, LSTMLayers)
