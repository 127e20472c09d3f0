"""`accelerate`: give the modules of a user's model faster subclasses, in place."""

import functools
import warnings
from typing import Any

import torch
from torch import nn

from ..ops import backends
from . import joeynmt, layers, speechbrain, torchaudio
from .base import Swap

__all__: list[str] = []

_SWAPS = {swap.replaces: swap for part in (layers, joeynmt, speechbrain, torchaudio) for swap in part.SWAPS}


def accelerate(model: nn.Module, *, backend: str = "auto") -> dict[str, str]:
    """Make the recurrent loops of `model` faster, in place. Its results, parameters and `state_dict` stay as they are.

    Args:
        model: A whole network, or just its decoder.
        backend: "auto", "eager", "triton" or "numba".

    Returns:
        What was done to each submodule, by its name in `named_modules()`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model is TorchScript, whose code is fixed; accelerate the model that it was made from")
    backends.check_name(backend)
    changed, accelerated_before = {}, False
    for name, module in model.named_modules():
        kind: Any = type(module)
        accelerated_before |= isinstance(module, Swap)
        swap = _SWAPS.get(f"{kind.__module__}.{kind.__qualname__}")
        if swap is not None and swap.suits(module):
            module.__class__ = _subclass(swap, kind)
            vars(module)["attn_seq2seq_backend"] = backend
            changed[name] = swap.description
    if not changed and not accelerated_before:
        warnings.warn(
            f"accelerate found nothing to speed up in {type(model).__name__}: it has no plain nn.Linear, GRU or LSTM, "
            "and no attention of a known library",
            stacklevel=2,
        )
    return changed


@functools.cache
def _subclass(swap: Any, kind: Any) -> Any:
    """It is made on demand, so that no library is ever imported. It keeps the name, and so the model's repr."""

    def reduce(module: nn.Module, _: int) -> tuple[Any, ...]:
        return _new, (swap, kind), module.__getstate__()

    return type(kind.__name__, (swap, kind), {"__module__": __name__, "__reduce_ex__": reduce, "original": kind})


def _new(swap: Any, kind: Any) -> Any:
    """Pickles name this function and the swaps."""
    return object.__new__(_subclass(swap, kind))
