"""torchaudio's Tacotron 2."""

import math
from typing import Any

import torch
from torch import Tensor

from ..ops.compat import has_hooks
from .attention import AttentionSwap
from .pays import may_take_attention


class Attention(AttentionSwap):
    replaces = "torchaudio.models.tacotron2._Attention"
    attributes = ("query_layer", "v", "location_layer", "score_mask_value", "_get_alignment_energies")

    def forward(
        self: Any,
        attention_hidden_state: Tensor,
        memory: Tensor,
        processed_memory: Tensor,
        attention_weights_cat: Tensor,
        mask: Tensor,
    ) -> Any:
        location = self.location_layer
        if not (
            may_take_attention(self, processed_memory)
            and _is_as_released(self, location)
            and self.can_attend(
                processed_memory, memory, mask, attention_hidden_state, [self.v, location.location_dense]
            )
            and mask.dtype == torch.bool
        ):
            return self.original.forward(
                self, attention_hidden_state, memory, processed_memory, attention_weights_cat, mask
            )
        query = self.query_layer(attention_hidden_state.unsqueeze(1)).squeeze(1)
        features = location.location_conv(attention_weights_cat).transpose(1, 2)
        return self.attend(processed_memory, memory, ~mask, query, self.v, location.location_dense, features)


def _is_as_released(attention: Any, location: Any) -> bool:
    return (
        f"{type(location).__module__}.{type(location).__qualname__}" == "torchaudio.models.tacotron2._LocationLayer"
        and not has_hooks(location)
        and "forward" not in vars(location)
        and "_get_alignment_energies" not in vars(attention)
        and attention.score_mask_value == -math.inf
    )


SWAPS = (Attention,)
