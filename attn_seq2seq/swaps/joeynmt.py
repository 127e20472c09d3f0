"""Swap JoeyNMT's attention. Its decoder projects the keys at each call, and leaves them on the module."""

from typing import Any, ClassVar

from torch import Tensor, nn

from .attention import AttentionSwap

_STEP = "joeynmt.decoders.RecurrentDecoder", "_forward_step"


class BahdanauAttention(AttentionSwap):
    replaces = "joeynmt.attention.BahdanauAttention"
    step = _STEP
    digests: ClassVar = {"forward": "f565ebabc161", "compute_proj_query": "8ef3c60c18cd"}
    folded: ClassVar = {"energy_layer": nn.Linear}

    def run(self, module: Any, query: Tensor, mask: Tensor, values: Tensor) -> object:
        keys = module.proj_keys
        obstacle = self.obstacle_to_attending(module, keys, values, mask, query)
        if obstacle is not None:
            return self.decline(obstacle, module, query, mask, values)
        module._check_input_shapes_forward(query=query, mask=mask, values=values)
        module.compute_proj_query(query)
        return self.attend(module, keys, values, mask > 0, module.proj_query, module.energy_layer)


class LuongAttention(AttentionSwap):
    replaces = "joeynmt.attention.LuongAttention"
    step = _STEP
    digests: ClassVar = {"forward": "9b2e8aa75125"}

    def run(self, module: Any, query: Tensor, mask: Tensor, values: Tensor) -> object:
        keys = module.proj_keys
        obstacle = self.obstacle_to_attending(module, keys, values, mask, query)
        if obstacle is not None:
            return self.decline(obstacle, module, query, mask, values)
        module._check_input_shapes_forward(query=query, mask=mask, values=values)
        return self.attend(module, keys, values, mask > 0, query)


SWAPS = (BahdanauAttention, LuongAttention)
