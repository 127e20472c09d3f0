"""SpeechBrain's attention. Its cached keys, mask and last weights stay where its beam search looks for them."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..nn.layers import is_plain
from ..ops import gate
from .attention import AttentionSwap
from .base import may_take_over
from .pays import may_take_attention


class ContentBasedAttention(AttentionSwap):
    replaces = "speechbrain.nnet.attention.ContentBasedAttention"
    attributes: ClassVar[tuple[str, ...]] = (
        "mlp_enc",
        "mlp_dec",
        "mlp_attn",
        "mlp_out",
        "scaling",
        "softmax",
        "precomputed_enc_h",
        "mask",
    )
    has_location = False

    def forward(self: Any, enc_states: Tensor, enc_len: Tensor, dec_states: Tensor) -> Any:
        if self.precomputed_enc_h is None and may_take_over(self) and _are_a_batch(enc_states, enc_len):
            self.precomputed_enc_h = self.mlp_enc(enc_states)
            positions = torch.arange(enc_states.shape[1], device=enc_len.device, dtype=enc_len.dtype)
            self.mask = (positions < enc_len.unsqueeze(1)).to(enc_states.device, enc_len.dtype)
            if self.has_location:
                self.prev_attn = self.mask * (1 / enc_len.float()).unsqueeze(1)
        keys = self.precomputed_enc_h
        location = self.mlp_loc if self.has_location else None
        folded = [self.mlp_attn, location] if self.has_location else [self.mlp_attn]
        if not (
            may_take_attention(self, keys)
            and self.can_attend(keys, enc_states, self.mask, dec_states, folded)
            and is_plain(self.softmax, nn.Softmax)
            and self.softmax.dim == -1
            and isinstance(self.scaling, (int, float))
            and self.scaling > 0  # it multiplies the mask's -inf too
        ):
            return self.original.forward(self, enc_states, enc_len, dec_states)
        features = self.conv_loc(self.prev_attn.unsqueeze(1)).transpose(1, 2) if self.has_location else None
        query = self.mlp_dec(dec_states.unsqueeze(1)).squeeze(1)
        keep = self.mask != 0
        context, weights = self.attend(keys, enc_states, keep, query, self.mlp_attn, location, features, self.scaling)
        if self.has_location:
            self.prev_attn = weights.detach()
        return self.mlp_out(context), weights


def _are_a_batch(enc_states: Any, enc_len: Any) -> bool:
    return gate.is_ordinary(enc_states) and gate.is_ordinary(enc_len) and enc_len.dim() == 1


class LocationAwareAttention(ContentBasedAttention):
    replaces = "speechbrain.nnet.attention.LocationAwareAttention"
    attributes = (*ContentBasedAttention.attributes, "conv_loc", "mlp_loc", "prev_attn")
    has_location = True


SWAPS = (ContentBasedAttention, LocationAwareAttention)
