"""Swap SpeechBrain's attention. Its cached keys, mask and last weights stay where its beam search looks for them."""

from typing import Any, ClassVar

from torch import Tensor, nn

from .attention import AttentionSwap


class ContentBasedAttention(AttentionSwap):
    replaces = "speechbrain.nnet.attention.ContentBasedAttention"
    step = "speechbrain.nnet.RNN.AttentionalRNNDecoder", "forward_step"
    digests: ClassVar = {"forward": "6f022beba4c4"}
    folded: ClassVar[dict[str, type[nn.Module]]] = {"mlp_attn": nn.Linear, "softmax": nn.Softmax}
    has_location = False

    @classmethod
    def setting_obstacle(cls, module: Any) -> str | None:
        obstacle = super().setting_obstacle(module)
        if obstacle is None and module.softmax.dim != -1:
            return "its softmax is not over the positions"
        is_positive = isinstance(module.scaling, (int, float)) and module.scaling > 0  # it multiplies the mask's -inf
        return obstacle if is_positive else "its scaling is not a positive number"

    def run(self, module: Any, enc_states: Tensor, enc_len: Tensor, dec_states: Tensor) -> object:
        if module.precomputed_enc_h is None and self.passing_obstacle(module) is None:
            self._begin(module, enc_states, enc_len)
        keys = module.precomputed_enc_h
        obstacle = self.obstacle_to_attending(module, keys, enc_states, module.mask, dec_states)
        if obstacle is not None:
            return self.decline(obstacle, module, enc_states, enc_len, dec_states)
        location = module.mlp_loc if self.has_location else None
        features = module.conv_loc(module.prev_attn.unsqueeze(1)).transpose(1, 2) if self.has_location else None
        query = module.mlp_dec(dec_states.unsqueeze(1)).squeeze(1)
        keep = module.mask != 0
        context, weights = self.attend(
            module, keys, enc_states, keep, query, module.mlp_attn, location, features, module.scaling
        )
        if self.has_location:
            module.prev_attn = weights.detach()
        return module.mlp_out(context), weights

    def _begin(self, module: Any, enc_states: Tensor, enc_len: Tensor) -> None:
        """Set what the library's first call would, with its own function for the mask."""
        length_to_mask = self.function.__globals__["length_to_mask"]
        module.precomputed_enc_h = module.mlp_enc(enc_states)
        module.mask = length_to_mask(enc_len, max_len=enc_states.size(1), device=enc_states.device)
        if self.has_location:
            module.prev_attn = module.mask * (1 / enc_len.float()).unsqueeze(1)


class LocationAwareAttention(ContentBasedAttention):
    replaces = "speechbrain.nnet.attention.LocationAwareAttention"
    digests: ClassVar = {"forward": "02cb32ddd656"}
    folded: ClassVar = {**ContentBasedAttention.folded, "mlp_loc": nn.Linear}
    has_location = True


SWAPS = (ContentBasedAttention, LocationAwareAttention)
