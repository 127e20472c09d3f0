"""Load whole pickles of models that release 0.2 accelerated, whose modules had subclasses of ours."""

from collections.abc import Callable
from typing import Any

from torch import nn

from . import install
from .base import Swap


def load_module(make_swap: Callable[[str], Swap], kind: type[nn.Module]) -> nn.Module:
    """Return an empty module of this exact class. Its state, which pickle sets next, names the backend."""
    module = object.__new__(kind)

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        backend = state.pop("attn_seq2seq_backend", "auto") if isinstance(state, dict) else "auto"
        module.__setstate__(state)
        install.install(module, make_swap(backend))

    vars(module)["__setstate__"] = set_state
    return module
