"""What every swap has in common."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..nn.layers import StandIn
from ..ops.modes import hides_data, is_traced


class Swap(StandIn):
    """Goes in front of one exact class. Wherever its own path would change anything, it runs that class's code."""

    replaces: ClassVar[str]  # the class's full name
    description: ClassVar[str]
    attributes: ClassVar[tuple[str, ...]] = ()  # those that our path uses
    attn_seq2seq_backend: str

    @classmethod
    def suits(cls, module: Any) -> bool:
        # A forward on the instance, such as a wrapper's, would hide ours.
        return all(hasattr(module, name) for name in cls.attributes) and "forward" not in vars(module)


def may_take_over(module: Any, *tensors: Any) -> bool:
    """Not under a trace, for a tensor of a special kind, or where FSDP wants each call's gradients at once."""
    if is_traced() or "_is_fsdp_managed_module" in vars(module):
        return False
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            return False
    return not hides_data()
