"""Torch's own layers. Each is still called, so its hooks run."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function

from attn_seq2seq_kernels.interface import State

from ..nn.layers import cell_weights
from ..ops import gate
from ..ops.cells.affine import affine, thin_kernels
from ..ops.cells.embedding import EmbeddingLoop
from ..ops.cells.gru import GRU
from ..ops.cells.linear import LinearLoop
from ..ops.cells.lstm import LSTM
from ..ops.cells.step import Cell, CellLoop, Form, Kernels, form_of
from ..ops.compat import attribute_of
from ..ops.modes import CAST_BY_AUTOCAST, autocast_dtype, device_type_of
from . import pays
from .base import Swap, is_watched, may_take_over, would_repeat_casts
from .loops import first_call, holding, is_called_again, layer_loop, running_loop
from .pays import Verdict


class Linear(Swap):
    replaces = "torch.nn.modules.linear.Linear"
    description = "one weight gradient per loop"

    def forward(self: Any, input: Tensor) -> Any:
        weight = attribute_of(self, "weight")
        bias = attribute_of(self, "bias")
        if not pays.may_take_linear(self, input):
            return functional.linear(input, weight, bias)
        if is_watched():
            return handle_torch_function(swapped_linear, (), input, weight, bias, self)
        return swapped_linear(input, weight, bias, self)


def swapped_linear(input: Tensor, weight: Tensor, bias: Tensor | None, module: Any) -> Any:
    """`functional.linear`, for a call of this module."""
    if not torch.compiler.is_compiling() and not is_called_again(module) and pays.needs_a_loop(module, input, weight):
        return first_call(module, functional.linear(input, weight, bias))
    if not may_take_over(module):
        return functional.linear(input, weight, bias)
    if torch.is_grad_enabled() and pays.can_wait():  # a step like the loop's last would be weighed as that one was
        loop = running_loop(module, 0, (weight, bias))
        result = None if loop is None else loop.step_as_before(input)
        if result is not None:
            return holding(result, loop)
    return _weighed_linear(input, weight, bias, module)


def _weighed_linear(input: Tensor, weight: Tensor, bias: Tensor | None, module: Any) -> Any:
    if not _is_a_product(input, weight):
        return functional.linear(input, weight, bias)
    backend = module.attn_seq2seq_backend
    verdict = pays.linear(backend, input, weight)
    if verdict is Verdict.NO or would_repeat_casts(weight):
        return functional.linear(input, weight, bias)
    if verdict is Verdict.IN_A_LOOP and not is_called_again(module):
        return first_call(module, functional.linear(input, weight, bias))
    if torch.is_grad_enabled():
        loop = layer_loop(module, 0, (weight, bias), lambda: LinearLoop(weight, bias, backend))
        return holding(loop.step_untraced(input, sets_a_precedent=True), loop)
    admitted = gate.admits(weight.device, input, weight, bias) and gate.linear_fits(weight, bias)
    is_thin = admitted and autocast_dtype("cpu") is None
    return affine(thin_kernels(backend, weight) if is_thin else None, input, weight, bias)


def _is_a_product(input: Any, weight: Any) -> bool:
    """Of plain floating tensors that fit. Torch reports whatever else is wrong."""
    if type(input) is not Tensor or type(weight) not in (nn.Parameter, Tensor) or input.is_nested:
        return False
    if not (gate.product_fits(input, weight, inner_axis=1) and input.is_floating_point()):
        return False
    return input.dtype == weight.dtype or {input.dtype, weight.dtype} <= CAST_BY_AUTOCAST


class Embedding(Swap):
    replaces = "torch.nn.modules.sparse.Embedding"
    description = "one gradient of the table per loop"

    def forward(self: Any, input: Tensor) -> Any:
        if not pays.may_take_embedding(self):
            return self.original.forward(self, input)
        if is_watched():
            return handle_torch_function(Embedding.forward, (), self, input)
        if not (may_take_over(self) and self._is_plain_lookup(input)):
            return self.original.forward(self, input)
        weight = self.weight
        verdict = pays.embedding(self.attn_seq2seq_backend, input, weight)
        if verdict is Verdict.NO:
            return self.original.forward(self, input)
        if verdict is Verdict.IN_A_LOOP and not is_called_again(self):
            return first_call(self, self.original.forward(self, input))
        loop = layer_loop(self, 0, (weight,), lambda: EmbeddingLoop(weight))
        return holding(loop.step(input, self.padding_idx), loop)

    def _is_plain_lookup(self: Any, input: Any) -> bool:
        if self.max_norm is not None or self.scale_grad_by_freq or self.sparse or input is None:
            return False
        weight = self.weight
        if not (gate.admits(weight.device, weight, input) and weight.dim() == 2 and weight.is_floating_point()):
            return False
        return self.padding_idx is None or 0 <= self.padding_idx < len(weight)


class _Recurrent(Swap):
    attn_seq2seq_cell: ClassVar[Cell]

    def _usable_state(self: Any, input: Any, given: Any, layers: int | None) -> State | None:
        """The state as a tuple, if the call is one step on a batch and is in order. Torch reports whatever is not.

        `layers` is None for a cell, whose tensors lack that axis.
        """
        state_size = self.attn_seq2seq_cell.state_size
        rank = 2 if layers is None else 3
        if type(input) is not Tensor or not may_take_over(self) or input.is_nested or input.dim() != rank:
            return None
        batch = input.shape[0 if layers is None or self.batch_first else 1]
        if not 0 < input.numel() == batch * self.input_size or input.shape[-1] != self.input_size:
            return None
        if not pays.cell(self, batch, attribute_of(self, "weight_hh" if layers is None else "weight_hh_l0")):
            return None
        shape = (batch, self.hidden_size) if layers is None else (layers, batch, self.hidden_size)
        state = (given,) if state_size == 1 else given
        if given is None:
            state = (input.new_zeros(shape),) * state_size
        if not isinstance(state, (tuple, list)) or len(state) != state_size:
            return None
        if not gate.admits(input.device, input, *state):
            return None
        for part in state:
            if part is None or part.shape != shape:
                return None
        return tuple(state) if _has_our_dtypes(input, state, is_cell=layers is None) else None

    def _step(self: Any, layer: int, input: Tensor, state: State) -> State | None:
        """None if the layer's weights are not in order."""
        cell = self.attn_seq2seq_cell
        backend = self.attn_seq2seq_backend
        weights = cell_weights(self, layer)
        if not torch.is_grad_enabled():  # there is no loop to find
            if not (gate.admits(input.device, *weights) and _agree(form_of(cell, weights), input, state)):
                return None
            return Kernels.choose(cell, weights, backend, input.dtype).infer(weights, state, input, None)
        loop = layer_loop(self, layer, weights, lambda: CellLoop(cell, weights, backend))
        ready = loop.ready()
        if ready is None or not _agree(ready.form, input, state):
            return None
        new_state: State = ready.step(state, input)
        holding(new_state[0], loop)
        return new_state


def _has_our_dtypes(input: Tensor, state: Sequence[Tensor], is_cell: bool) -> bool:
    """Whether torch's layer would take these dtypes, and give those that ours does."""
    if autocast_dtype(device_type_of(input)) is None:
        return input.dtype == state[0].dtype == state[-1].dtype and input.is_floating_point()
    # Only CUDA's cells give their state in autocast's dtype. Without gradients there is nothing to gain.
    can_be_cast = {input.dtype, state[0].dtype, state[-1].dtype} <= CAST_BY_AUTOCAST
    return can_be_cast and input.is_cuda and is_cell and torch.is_grad_enabled() and not would_repeat_casts(input)


def _agree(form: Form | None, input: Tensor, state: State) -> bool:
    """Whether weights of this form take the step, whose own dtypes `_has_our_dtypes` has passed."""
    if form is None or form.device != input.device:
        return False
    if form.input_size != input.shape[1] or form.hidden_size != state[0].shape[1]:
        return False
    if form.dtypes == {input.dtype}:
        return True
    return form.dtypes <= CAST_BY_AUTOCAST and autocast_dtype(form.device.type) is not None


class _Cell(_Recurrent):
    description = "fused gates, and one weight gradient per loop"

    def forward(self: Any, input: Tensor, hx: Any = None) -> Any:
        if not pays.may_take_cell(self, input):
            return self.original.forward(self, input, hx)
        if is_watched():
            return handle_torch_function(_Cell.forward, (), self, input, hx)
        state = self._usable_state(input, hx, layers=None)
        if state is not None:
            state = self._step(0, input, state)
        if state is None:
            return self.original.forward(self, input, hx)
        return state[0] if len(state) == 1 else state


class _Layers(_Recurrent):
    description = "when called one step at a time: fused gates, and one weight gradient per loop"

    @classmethod
    def suits(cls, module: Any) -> bool:
        return super().suits(module) and not module.bidirectional and not module.proj_size

    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        has_dropout = self.training and self.dropout and self.num_layers > 1
        if has_dropout or not pays.may_take_cell(self, input):
            return self.original.forward(self, input, hx)
        if is_watched():
            return handle_torch_function(_Layers.forward, (), self, input, hx)
        state = self._usable_state(input, hx, self.num_layers)
        if state is None:
            return self.original.forward(self, input, hx)
        time_axis = int(self.batch_first)
        # Torch copies what is strided, and gives results of their own. So the caller may edit any of these.
        output = input.squeeze(time_axis).contiguous()
        states = []
        for layer, own_state in enumerate(zip(*map(_split_layers, state), strict=True)):
            new_state = self._step(layer, output, own_state)
            if new_state is None:
                return self.original.forward(self, input, hx)
            states.append(new_state)
            output = new_state[0]
        output = output.clone().unsqueeze_(time_axis)
        last = tuple(map(_join_layers, zip(*states, strict=True)))
        return output, last[0] if len(last) == 1 else last


def _split_layers(part: Tensor) -> Sequence[Tensor]:
    part = part.contiguous()
    return [part.squeeze(0)] if part.shape[0] == 1 else part.unbind()


def _join_layers(parts: tuple[Tensor, ...]) -> Tensor:
    """Most have one layer, for which stacking would be a fifth of a small step."""
    return parts[0].unsqueeze_(0) if len(parts) == 1 else torch.stack(parts)


class GRUCell(_Cell):
    replaces = "torch.nn.modules.rnn.GRUCell"
    attn_seq2seq_cell = GRU


class LSTMCell(_Cell):
    replaces = "torch.nn.modules.rnn.LSTMCell"
    attn_seq2seq_cell = LSTM


class GRULayers(_Layers):
    replaces = "torch.nn.modules.rnn.GRU"
    attn_seq2seq_cell = GRU


class LSTMLayers(_Layers):
    replaces = "torch.nn.modules.rnn.LSTM"
    attn_seq2seq_cell = LSTM


SWAPS: tuple[type[Swap], ...] = (Linear, Embedding, GRUCell, LSTMCell, GRULayers, LSTMLayers)
