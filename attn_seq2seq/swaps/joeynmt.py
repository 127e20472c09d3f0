"""JoeyNMT's attention. Its decoder projects the keys at each call, and leaves them on the module."""

from typing import Any

from torch import Tensor

from .attention import AttentionSwap
from .pays import may_take_attention


class BahdanauAttention(AttentionSwap):
    replaces = "joeynmt.attention.BahdanauAttention"
    attributes = ("proj_keys", "proj_query", "compute_proj_query", "energy_layer", "_check_input_shapes_forward")

    def forward(self: Any, query: Tensor, mask: Tensor, values: Tensor) -> Any:
        keys = self.proj_keys
        if not (may_take_attention(self, keys) and self.can_attend(keys, values, mask, query, [self.energy_layer])):
            return self.original.forward(self, query, mask, values)
        self._check_input_shapes_forward(query=query, mask=mask, values=values)
        self.compute_proj_query(query)
        return self.attend(keys, values, mask > 0, self.proj_query, self.energy_layer)


class LuongAttention(AttentionSwap):
    replaces = "joeynmt.attention.LuongAttention"
    attributes = ("proj_keys", "_check_input_shapes_forward")

    def forward(self: Any, query: Tensor, mask: Tensor, values: Tensor) -> Any:
        keys = self.proj_keys
        if not (may_take_attention(self, keys) and self.can_attend(keys, values, mask, query)):
            return self.original.forward(self, query, mask, values)
        self._check_input_shapes_forward(query=query, mask=mask, values=values)
        return self.attend(keys, values, mask > 0, query)


SWAPS = (BahdanauAttention, LuongAttention)
