"""What every swap has in common."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..nn.layers import StandIn
from ..ops import compat, gate
from ..ops.modes import autocast_dtype


class Swap(StandIn):
    """Goes in front of one exact class. Wherever its own path would change anything, it runs that class's code."""

    replaces: ClassVar[str]  # the class's full name
    description: ClassVar[str]
    attributes: ClassVar[tuple[str, ...]] = ()  # those that our path uses
    attn_seq2seq_backend = "auto"  # for an instance made by `type(layer)(...)`

    @classmethod
    def suits(cls, module: Any) -> bool:
        # A forward on the instance, such as a wrapper's, would hide ours.
        return all(hasattr(module, name) for name in cls.attributes) and "forward" not in vars(module)


class Watcher(TorchFunctionMode):
    """Sees the torch calls that a named module makes. A swapped layer within hands itself over as one call."""


def is_watched() -> bool:
    count = 0 if torch.compiler.is_compiling() else compat.count_function_modes()
    return count > 0 and not compat.MISSING and isinstance(compat.function_mode_at(count - 1), Watcher)


def may_take_over(module: Any) -> bool:
    """Not under a trace, nor where FSDP wants each call's gradients at once, nor under a later subclass.

    A parametrisation is such a subclass. It makes a new weight at each read, so ask this before reading any.
    """
    return not (gate.is_traced() or compat.is_managed_by_fsdp(module)) and "original" in vars(type(module))


def would_repeat_casts(like: Tensor) -> bool:
    """Whether a checkpointed step would cast the weights when it runs again, though a loop had spared it that."""
    return compat.has_saved_tensor_hooks() and autocast_dtype(like.device.type) is not None
