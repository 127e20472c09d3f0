"""Swap the attention of torchaudio's Tacotron 2."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..ops.compat import has_hooks
from . import releases
from .attention import AttentionSwap

_LOCATION_DIGEST = "8d3367ea2bde"


class TacotronAttention(AttentionSwap):
    replaces = "torchaudio.models.tacotron2._Attention"
    step = "torchaudio.models.tacotron2._Decoder", "decode"
    digests: ClassVar = {"forward": "82653ed97634", "_get_alignment_energies": "313e7cbca96e"}
    folded: ClassVar = {"v": nn.Linear, "location_layer.location_dense": nn.Linear}

    @classmethod
    def setting_obstacle(cls, module: Any) -> str | None:
        location = module.location_layer
        if releases.digest(type(location).forward) != _LOCATION_DIGEST or "forward" in vars(location):
            return "its layer location_layer is not as released, so a kernel cannot replace it"
        obstacle = super().setting_obstacle(module)
        if obstacle is None and has_hooks(location):
            return "its layer location_layer has a hook, which a kernel could not run"
        return obstacle if module.score_mask_value == -math.inf else "its score_mask_value is not -inf"

    def run(
        self,
        module: Any,
        attention_hidden_state: Tensor,
        memory: Tensor,
        processed_memory: Tensor,
        attention_weights_cat: Tensor,
        mask: Tensor,
    ) -> object:
        obstacle = self.obstacle_to_attending(module, processed_memory, memory, mask, attention_hidden_state)
        if obstacle is not None or mask.dtype != torch.bool:
            arguments = attention_hidden_state, memory, processed_memory, attention_weights_cat, mask
            return self.decline(obstacle or "its mask is not boolean", module, *arguments)
        location = module.location_layer
        query = module.query_layer(attention_hidden_state.unsqueeze(1)).squeeze(1)
        features = location.location_conv(attention_weights_cat).transpose(1, 2)
        return self.attend(module, processed_memory, memory, ~mask, query, module.v, location.location_dense, features)


SWAPS = (TacotronAttention,)
Attention = TacotronAttention  # pickles of release 0.2 name it
