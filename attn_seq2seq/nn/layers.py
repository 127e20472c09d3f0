"""Decide when a layer's weights may be read instead of calling the layer.

A layer is *plain* if calling it would do nothing but its class's arithmetic on its weights.

- One that is not plain is called, wherever it can be: a cell, or an output layer.
- One that cannot be called is *folded*: its pre-hooks run once per loop, and any other hook gets a warning.
"""

import functools
import warnings
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..ops import compat
from ..ops.cells.affine import Weights

_RECURRENT_FUNCTIONS = {nn.GRUCell: "gru_cell", nn.LSTMCell: "lstm_cell", nn.GRU: "gru", nn.LSTM: "lstm"}
_FUNCTIONS: dict[type, tuple[tuple[type | ModuleType, str], ...]] = {
    nn.Linear: ((functional, "linear"),),
    nn.Embedding: ((functional, "embedding"), (torch, "embedding")),
    nn.Softmax: ((functional, "softmax"),),
}
_METHODS_OF_LAYERS = ("permute_hidden", "check_forward_args")  # that `nn.GRU` and `nn.LSTM` call
_last_unpatched: dict[type, tuple[object, ...]] = {}  # those functions, when they were last found to be torch's own


class Substitute:
    """Marks a `forward` on the instance that gives what the class's does. `accelerate` sets these."""

    __slots__ = ()


def is_plain(layer: nn.Module, kind: type[nn.Module]) -> bool:
    return has_forward_of(layer, kind) and not compat.has_hooks(layer)


def has_forward_of(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """True if the layer's `forward` is the one that torch ships for this kind, down to the functions that it calls."""
    return _inherits_forward(layer, kind) and patched_function(layer, kind) is None


def _inherits_forward(layer: nn.Module, kind: type[nn.Module]) -> bool:
    if not isinstance(layer, kind) or type(layer).forward is not kind.forward:
        return False
    return "forward" not in layer.__dict__ or isinstance(layer.__dict__["forward"], Substitute)


def patched_function(layer: nn.Module, kind: type[nn.Module]) -> str | None:
    """Return the name of a function that a call of the layer would run, and that is no longer torch's own."""
    if isinstance(layer, nn.RNNBase):
        for name in _METHODS_OF_LAYERS:
            if name in layer.__dict__:
                return name
    return _patched_for_kind(kind)


@compat.constant_in_a_graph
def _patched_for_kind(kind: type[nn.Module]) -> str | None:
    owners, names = _functions_called_by(kind)  # type: ignore[arg-type]
    found = tuple(map(getattr, owners, names))
    if found == _last_unpatched.get(kind):  # every step asks
        return None
    for owner, name, function in zip(owners, names, found, strict=True):
        expected = f"{kind.__name__}.forward" if name == "forward" else name
        if not is_torchs_own(function, expected):
            return f"nn.{kind.__name__}.{name}" if owner is kind else f"{owner.__name__}.{name}"
    _last_unpatched[kind] = found
    return None


@functools.cache
def _functions_called_by(kind: type[nn.Module]) -> tuple[tuple[type | ModuleType, ...], tuple[str, ...]]:
    """List the functions that a call of such a layer runs, as their owners and their names."""
    places = [(kind, "forward"), *_FUNCTIONS.get(kind, ())]
    if kind in _RECURRENT_FUNCTIONS and compat.RECURRENT_FUNCTIONS is not None:
        places.append((compat.RECURRENT_FUNCTIONS, _RECURRENT_FUNCTIONS[kind]))
    if issubclass(kind, nn.RNNBase):
        places += [(kind, name) for name in _METHODS_OF_LAYERS]
    owners, names = zip(*places, strict=True)
    return owners, names


def is_torchs_own(function: object, name: str) -> bool:
    """True if torch itself defines the function under this name. `functools.wraps` cannot fake what is read here."""
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ == name
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__
    return name in (code.co_qualname, code.co_name) and function.__globals__.get("__name__", "").startswith("torch.nn.")


def check_whole(layer: nn.Module, name: str) -> None:
    """Raise if `fully_shard` has split the layer, whose weights exist only during a call of the sharded module."""
    if any(type(parameter).__name__ == "DTensor" for parameter in layer.parameters(recurse=False)):
        raise RuntimeError(
            f"{name} is sharded, and its weights are needed outside its own forward. "
            "Apply fully_shard to a module whose forward runs the whole loop, and not to this layer"
        )


def fold(layer: nn.Module, kind: type[nn.Module], name: str, input_size: int) -> None:
    """Run the layer's pre-hooks, where `prune`, `weight_norm` and `spectral_norm` make its weights."""
    check_whole(layer, name)
    if compat.has_hooks_after_forward(layer) or not has_forward_of(layer, kind):
        skipped = "forward and backward hooks" if has_forward_of(layer, kind) else "own forward"
        warnings.warn(f"{name} is folded into a kernel, so its {skipped} will not run", RuntimeWarning, stacklevel=3)
    if compat.run_pre_hooks(layer, lambda: next(layer.parameters()).new_empty(0, input_size)):
        warnings.warn(f"{name} is folded into a kernel, so a hook cannot change its input", RuntimeWarning, 3)


def folded_linear(layer: nn.Module, name: str) -> nn.Linear:
    if not (isinstance(layer, nn.Linear) and _inherits_forward(layer, nn.Linear)):
        raise TypeError(
            f"{name} is folded into a kernel, so it must be an nn.Linear with that class's forward, got "
            f"{type(layer).__module__}.{type(layer).__name__}; leave this layer out when you quantize or wrap layers"
        )
    fold(layer, nn.Linear, name, layer.in_features)
    return layer


def cell_weights(cell: nn.Module, layer: int) -> Weights:
    """Return one layer's weights, from where torch's own code takes them."""
    if not isinstance(cell, nn.RNNBase):
        return Weights(*[compat.attribute_of(cell, name) for name in Weights._fields])
    return weights_of_layer(compat.flat_weights(cell), layer, cell.bias)


def weights_of_layer(flat_weights: Sequence[Any], layer: int, has_biases: bool) -> Weights:
    """Return one layer's share of the list that `nn.GRU` and `nn.LSTM` pass to torch."""
    if not has_biases:
        return Weights(flat_weights[2 * layer + 1], None, flat_weights[2 * layer], None)
    weight_ih, weight_hh, bias_ih, bias_hh = flat_weights[4 * layer : 4 * layer + 4]
    return Weights(weight_hh, bias_hh, weight_ih, bias_ih)
