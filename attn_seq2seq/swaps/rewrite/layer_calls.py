"""A plan calls these functions in place of torch's layers. They decide and run as a layer's swap does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...nn.layers import weights_of_layer
from ...ops import compat, gate
from ...ops.cells.affine import Weights
from ...ops.cells.gru import GRU
from ...ops.cells.lstm import LSTM
from .. import layers, pays

listeners: dict[int, Callable[[str | None], None]] = {}  # as a swap's, by the id of the layer's first weight


def _report(weight: Tensor, pays_off: bool, result: object) -> None:
    if id(weight) in listeners:
        listeners[id(weight)](None if result is not None else layers.ODD_TENSORS if pays_off else pays.why_not(weight))


def linear(backend: str, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pays_off = pays.linear(backend, weight.numel(), input, weight) is not pays.NO
    result = layers.linear_step(backend, input, weight, bias) if pays_off else None
    if listeners:
        _report(weight, pays_off, result)
    return compat.linear(input, weight, bias) if result is None else result


def embedding(backend: str, tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    pays_off = pays.embedding(backend, weight.numel(), tokens, weight) is not pays.NO
    result = layers.embedding_step(tokens, weight, padding) if pays_off else None
    if listeners:
        _report(weight, pays_off, result)
    return functional.embedding(tokens, weight, padding) if result is None else result


def cell(backend: str, input: Tensor, given: Any, *flat_weights: Any) -> object:
    """Run `torch.gru_cell` or `torch.lstm_cell`, on our path where that is faster."""
    kind, state = (GRU, (given,)) if isinstance(given, Tensor) else (LSTM, tuple(given))
    weight_ih, weight_hh, bias_ih, bias_hh = flat_weights
    pays_off = pays.cell(backend, len(input), weight_hh, replaces_onednn=False)
    result = None
    if pays_off and gate.admits(input.device, input, *state) and layers.has_our_dtypes(input, state, is_cell=True):
        result = layers.cell_step(kind, backend, input, state, Weights(weight_hh, bias_hh, weight_ih, bias_ih))
    if listeners:
        _report(weight_ih, pays_off, result)
    if result is None:
        return (torch.gru_cell if kind is GRU else torch.lstm_cell)(input, given, *flat_weights)
    return result[0] if kind is GRU else result


def recurrent_layers(
    backend: str, input: Tensor, given: Tensor | Sequence[Tensor], flat_weights: Sequence[Tensor], *settings: Any
) -> object:
    """Run `torch.gru` or `torch.lstm` for one step in one direction, on our path where that is faster."""
    kind, state = (GRU, (given,)) if isinstance(given, Tensor) else (LSTM, tuple(given))
    has_biases, count, dropout, is_training, _, batch_first = settings
    pays_off = pays.cell(backend, state[0].shape[1], flat_weights[1], replaces_onednn=kind is LSTM)
    result = None
    if pays_off and gate.admits(input.device, input, *state) and layers.has_our_dtypes(input, state, is_cell=False):
        weights = [weights_of_layer(flat_weights, layer, has_biases) for layer in range(count)]
        result = layers.layers_step(kind, backend, input, state, weights, int(batch_first), dropout * is_training)
    if listeners:
        _report(flat_weights[0], pays_off, result)
    if result is None:
        torchs_own: Callable[..., object] = torch.gru if kind is GRU else torch.lstm
        return torchs_own(input, given, flat_weights, *settings)
    return result[0], *result[1]
