"""What the libraries' attention modules have in common."""

from typing import Any

from torch import Tensor, nn

from ..nn.layers import is_plain
from ..ops.attention.memory import AttentionMemory
from ..ops.attention.scores import DOT, Additive
from ..ops.modes import autocast_dtype
from .base import Swap, may_take_over
from .loops import memory_of


class AttentionSwap(Swap):
    description = "fused attention, and one gradient of the encoder's outputs per loop"

    def can_attend(self, keys: Any, values: Any, mask: Any, query: Any, *folded: nn.Module) -> bool:
        """Whether nothing is broadcast, and the layers that the kernel replaces are plain."""
        if not may_take_over(self, keys, values, mask, query) or keys.dim() != 3 or values.dim() != 3:
            return False
        sizes = keys.shape[:2]
        if values.shape[:2] != sizes or mask.shape not in (sizes, (sizes[0], 1, sizes[1])) or len(query) != sizes[0]:
            return False
        return all(is_plain(layer, nn.Linear) and may_take_over(layer, layer.weight) for layer in folded)

    def attend(
        self,
        batch: tuple[Tensor, Tensor, Tensor],
        keeps: Any,
        query: Tensor,
        energy: Any = None,
        location: Any = None,
        features: Tensor | None = None,
        scale: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """`batch` is (keys, values, the library's mask), and `keeps(mask)` is ours."""
        vector, bias = (None, None) if energy is None else (energy.weight, energy.bias)
        feature_weight = None if location is None else location.weight

        def make(keys: Tensor, values: Tensor, mask: Tensor) -> AttentionMemory:
            score = DOT if vector is None else Additive(vector, bias=bias, feature_weight=feature_weight)
            backend = self.attn_seq2seq_backend
            return AttentionMemory(keys, values, score=score, scale=scale, keep_mask=keeps(mask), backend=backend)

        if location is not None and location.bias is not None:
            query = query + location.bias
        weights: Any
        memory = memory_of(self, batch, (vector, bias, feature_weight), scale, make)
        context, weights = memory.attend(query, features=features)
        if context.is_cpu and autocast_dtype("cpu") is not None:  # where torch's softmax does not widen
            weights = weights.to(context.dtype)
        return context, weights
