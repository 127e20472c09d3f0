"""Swap torch's own layers. Each module is still called, so its hooks run."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from attn_seq2seq_kernels.interface import State

from ..nn.layers import cell_weights, is_torchs_own, patched_function
from ..ops import gate, loops
from ..ops.cells.affine import Weights, affine, thin_kernels
from ..ops.cells.embedding import EmbeddingLoop
from ..ops.cells.gru import GRU
from ..ops.cells.linear import LinearLoop
from ..ops.cells.lstm import LSTM
from ..ops.cells.step import Cell, CellForm, CellLoop, Kernels, form_of
from ..ops.compat import attribute_of, weight_and_bias
from ..ops.modes import CAST_BY_AUTOCAST, autocast_dtype, device_type_of
from . import pays
from .base import ClassSwap, would_repeat_casts
from .pays import IN_A_LOOP, NO

_FIRST_CALL = "it was the first call before a backward pass, and a loop shows only at the second"
ODD_TENSORS = "its tensors are not plain ones of the shapes and dtypes that a kernel takes"


class _Layer(ClassSwap):
    kind: ClassVar[type[nn.Module]]

    def knows(self, forward: object) -> bool:
        return is_torchs_own(forward, f"{self.kind.__name__}.forward")

    @classmethod
    def unknown_code(cls, module: nn.Module) -> str | None:
        patched = patched_function(module, cls.kind)
        return None if patched is None else f"{patched} is patched"


class Linear(_Layer):
    kind = nn.Linear
    replaces = "torch.nn.modules.linear.Linear"
    description = "one weight gradient per loop"

    def run(self, module: nn.Module, input: Tensor) -> object:
        if type(module) is not nn.Linear:
            return self.decline(self.obstacle(module) or "", module, input)
        weight, bias = weight_and_bias(module)
        verdict = pays.linear(self.backend, module.in_features * module.out_features, input, weight)
        if verdict is NO:
            if self.listener is not None:
                self.listener(pays.why_not(weight))
            return functional.linear(input, weight, bias)  # as its class does, but without looking for both again
        if verdict is IN_A_LOOP and not loops.is_in_a_loop(weight):
            return loops.note_first_call(weight, self.decline(_FIRST_CALL, module, input))
        obstacle = self.passing_obstacle(module)
        result = None if obstacle else linear_step(self.backend, input, weight, bias)
        if result is None:
            return self.decline(obstacle or ODD_TENSORS, module, input)
        self.note_taken()
        return result


def linear_step(backend: str, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Run `functional.linear` on our path. Return None if the tensors do not fit, so that torch can report that."""
    if not (gate.product_fits(input, weight, inner_axis=1) and input.is_floating_point()):
        return None
    dtypes_agree = input.dtype == weight.dtype or {input.dtype, weight.dtype} <= CAST_BY_AUTOCAST
    if not dtypes_agree or would_repeat_casts(weight):
        return None
    if torch.is_grad_enabled():
        loop = loops.over_weights(LinearLoop, (weight, bias), backend)
        return loops.holding(loop.step_untraced(input), loop)
    admitted = gate.admits(weight.device, input, weight, bias) and gate.linear_fits(weight, bias)
    is_thin = admitted and autocast_dtype("cpu") is None
    return affine(thin_kernels(backend, weight) if is_thin else None, input, weight, bias)


class Embedding(_Layer):
    kind = nn.Embedding
    replaces = "torch.nn.modules.sparse.Embedding"
    description = "one gradient of the table per loop"

    @classmethod
    def setting_obstacle(cls, module: nn.Embedding) -> str | None:
        is_plain = module.max_norm is None and not module.scale_grad_by_freq and not module.sparse
        return None if is_plain else "it has max_norm, scale_grad_by_freq or sparse"

    def run(self, module: nn.Module, input: Tensor) -> object:
        if type(module) is not nn.Embedding:
            return self.decline(self.obstacle(module) or "", module, input)
        weight = attribute_of(module, "weight")
        verdict = pays.embedding(self.backend, module.num_embeddings * module.embedding_dim, input, weight)
        if verdict is NO:
            return self.decline(pays.why_not(weight) if self.listener else "", module, input)
        if verdict is IN_A_LOOP and not loops.is_in_a_loop(weight):
            return loops.note_first_call(weight, self.decline(_FIRST_CALL, module, input))
        obstacle = self.passing_obstacle(module) or self.setting_obstacle(module)
        result = None if obstacle else embedding_step(input, weight, module.padding_idx)
        if result is None:
            return self.decline(obstacle or ODD_TENSORS, module, input)
        self.note_taken()
        return result


def embedding_step(tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor | None:
    """Run a plain lookup on our path. Return None if the tensors do not fit, so that torch can report that."""
    if not (gate.admits(weight.device, weight, tokens) and weight.dim() == 2 and weight.is_floating_point()):
        return None
    if padding is not None and not 0 <= padding < len(weight):
        return None
    loop = loops.over_weights(EmbeddingLoop, (weight,))
    return loops.holding(loop.step(tokens, padding), loop)


def cell_step(cell: Cell, backend: str, input: Tensor, state: State, weights: Weights) -> State | None:
    """Run one step of one layer, on tensors that have passed `gate.admits`. Return None if the weights do not fit."""
    if not torch.is_grad_enabled():  # there is no loop to find
        if not (gate.admits(input.device, *weights) and _agree(form_of(cell, weights), input, state)):
            return None
        return Kernels.choose(cell, weights, backend, input.dtype).infer(weights, state, input, None)
    loop = loops.over_weights(CellLoop, weights, cell, backend)
    ready = loop.ready()
    if ready is None or not _agree(ready.form, input, state):
        return None
    new_state: State = ready.step(state, input)
    loops.holding(new_state[0], loop)
    return new_state


def layers_step(
    cell: Cell, backend: str, input: Tensor, state: State, weights: Sequence[Weights], time_axis: int, dropout: float
) -> tuple[Tensor, State] | None:
    """Run one step of each layer of a GRU or an LSTM, with dropout between them. Return (output, state)."""
    # Torch copies what is strided, and gives results of their own. So the caller may edit any of these.
    output = input.squeeze(time_axis).contiguous()
    states: list[State] = []
    for own_weights, own_state in zip(weights, zip(*map(_split_layers, state), strict=True), strict=True):
        if states and dropout:
            output = torch.dropout(output, dropout, True)
        new_state = cell_step(cell, backend, output, own_state, own_weights)
        if new_state is None:
            return None
        states.append(new_state)
        output = new_state[0]
    return output.clone().unsqueeze_(time_axis), tuple(map(_join_layers, zip(*states, strict=True)))


def _split_layers(part: Tensor) -> Sequence[Tensor]:
    part = part.contiguous()
    return [part.squeeze(0)] if part.shape[0] == 1 else part.unbind()


def _join_layers(parts: tuple[Tensor, ...]) -> Tensor:
    """Stack the layers' states. Most models have one layer, where `torch.stack` would be a fifth of a small step."""
    return parts[0].unsqueeze_(0) if len(parts) == 1 else torch.stack(parts)


def has_our_dtypes(input: Tensor, state: Sequence[Tensor], is_cell: bool) -> bool:
    """True if torch's layer would take these dtypes, and return those that ours does."""
    if autocast_dtype(device_type_of(input)) is None:
        return input.dtype == state[0].dtype == state[-1].dtype and input.is_floating_point()
    # Only CUDA's cells give their state in autocast's dtype. Without gradients there is nothing to gain.
    can_be_cast = {input.dtype, state[0].dtype, state[-1].dtype} <= CAST_BY_AUTOCAST
    return can_be_cast and input.is_cuda and is_cell and torch.is_grad_enabled() and not would_repeat_casts(input)


def _agree(form: CellForm | None, input: Tensor, state: State) -> bool:
    """True if weights of this form fit the input and state, whose own dtypes have passed `has_our_dtypes`."""
    if form is None or form.device != input.device:
        return False
    if form.input_size != input.shape[1] or form.hidden_size != state[0].shape[1]:
        return False
    if form.dtypes == {input.dtype}:
        return True
    return form.dtypes <= CAST_BY_AUTOCAST and autocast_dtype(form.device.type) is not None


class _Recurrent(_Layer):
    cell: ClassVar[Cell]

    def _usable_state(self, module: Any, input: Tensor, given: object, layers: int | None) -> State | str:
        """Return the state as a tuple if the call is one step on a batch that we should take, or else the reason.

        `layers` is None for a cell, whose tensors lack that axis.
        """
        obstacle = self.passing_obstacle(module)
        if obstacle is not None:
            return obstacle
        if type(input) is not Tensor or input.is_nested or input.dim() != (2 if layers is None else 3):
            return ODD_TENSORS
        batch = input.shape[0 if layers is None or module.batch_first else 1]
        if not 0 < input.numel() == batch * module.input_size or input.shape[-1] != module.input_size:
            return "it is not called one step at a time"
        weight_hh = attribute_of(module, "weight_hh" if layers is None else "weight_hh_l0")
        if not pays.cell(self.backend, batch, weight_hh, replaces_onednn=self.kind is nn.LSTM):
            return pays.why_not(weight_hh)
        shape = (batch, module.hidden_size) if layers is None else (layers, batch, module.hidden_size)
        state_size = self.cell.state_size
        state = (given,) if state_size == 1 else given
        if given is None:
            state = (input.new_zeros(shape),) * state_size
        if not isinstance(state, (tuple, list)) or len(state) != state_size:
            return ODD_TENSORS
        if not gate.admits(input.device, input, *state):
            return ODD_TENSORS
        for part in state:
            if part is None or part.shape != shape:
                return ODD_TENSORS
        if not has_our_dtypes(input, state, is_cell=layers is None):
            return "its dtypes, under autocast or not, are not those that our kernels give"
        return tuple(state)


class _Cell(_Recurrent):
    description = "fused gates, and one weight gradient per loop"

    def run(self, module: nn.RNNCellBase, input: Tensor, hx: object = None) -> object:
        if not pays.may_take_cell(self.backend, self.cell, module, input):
            return (
                self.function(module, input, hx)
                if self.listener is None
                else self.decline(pays.TOO_SMALL, module, input, hx)
            )
        state = self._usable_state(module, input, hx, layers=None)
        if isinstance(state, str):
            return self.decline(state, module, input, hx)
        new_state = cell_step(self.cell, self.backend, input, state, cell_weights(module, 0))
        if new_state is None:
            return self.decline(ODD_TENSORS, module, input, hx)
        self.note_taken()
        return new_state[0] if len(new_state) == 1 else new_state


class _Layers(_Recurrent):
    description = "when called one step at a time: fused gates, and one weight gradient per loop"

    @classmethod
    def obstacle(cls, module: nn.RNNBase) -> str | None:
        if module.bidirectional:
            return "it is bidirectional, so it cannot be called one step at a time"
        return "it has a proj_size" if module.proj_size else super().obstacle(module)

    @classmethod
    def setting_obstacle(cls, module: nn.RNNBase) -> str | None:
        has_dropout = module.training and module.dropout and module.num_layers > 1
        return "it has dropout between its layers, which is sped up only in a named step" if has_dropout else None

    def run(self, module: nn.RNNBase, input: Tensor, hx: object = None) -> object:
        if not pays.may_take_cell(self.backend, self.cell, module, input):
            return (
                self.function(module, input, hx)
                if self.listener is None
                else self.decline(pays.TOO_SMALL, module, input, hx)
            )
        state = self.setting_obstacle(module) or self._usable_state(module, input, hx, module.num_layers)
        if isinstance(state, str):
            return self.decline(state, module, input, hx)
        weights = [cell_weights(module, layer) for layer in range(module.num_layers)]
        found = layers_step(self.cell, self.backend, input, state, weights, int(module.batch_first), dropout=0)
        if found is None:
            return self.decline(ODD_TENSORS, module, input, hx)
        self.note_taken()
        output, last = found
        return output, last[0] if len(last) == 1 else last


class GRUCell(_Cell):
    kind = nn.GRUCell
    replaces = "torch.nn.modules.rnn.GRUCell"
    cell = GRU


class LSTMCell(_Cell):
    kind = nn.LSTMCell
    replaces = "torch.nn.modules.rnn.LSTMCell"
    cell = LSTM


class GRULayers(_Layers):
    kind = nn.GRU
    replaces = "torch.nn.modules.rnn.GRU"
    cell = GRU


class LSTMLayers(_Layers):
    kind = nn.LSTM
    replaces = "torch.nn.modules.rnn.LSTM"
    cell = LSTM


SWAPS: tuple[type[ClassSwap], ...] = (Linear, Embedding, GRUCell, LSTMCell, GRULayers, LSTMLayers)
