"""What the libraries' attention modules have in common."""

import functools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from ..nn.layers import is_plain
from ..ops import compat, gate
from ..ops.modes import CAST_BY_AUTOCAST, autocast_dtype, device_type_of
from . import pays
from .base import Swap, may_take_over
from .kept import Score, can_keep_a_memory, copied_by_the_backend, kept, make_memory


class AttentionSwap(Swap):
    description = "fused attention, and one gradient of the encoder's outputs per loop"

    def can_attend(self, keys: Any, values: Any, mask: Any, query: Any, folded: Sequence[Any] = ()) -> bool:
        """Whether it pays, nothing is broadcast or promoted, and the layers that the kernel replaces are plain.

        `folded` is nothing for a dot score; else the energy layer, and then any layer of location features.
        Ask `pays.may_take_attention` first, whose no is quicker.
        """
        if type(keys) is not Tensor or type(values) is not Tensor or not may_take_over(self):
            return False
        if keys.dim() != 3 or values.dim() != 3:
            return False
        if not pays.attention(self.attn_seq2seq_backend, keys, values, len(folded), can_keep_a_memory(keys, values)):
            return False
        if mask is None or query is None or not gate.admits(keys.device, keys, values, mask, query):
            return False
        batch, source_length, width = keys.shape
        if query.shape[:1] != (batch,):
            return False
        if mask.shape not in ((batch, source_length), (batch, 1, source_length)):
            return False
        if not all(map(_can_fold, folded)) or (folded and folded[0].weight.shape != (1, width)):
            return False
        return _share_a_dtype(keys, values, query, *[layer.weight for layer in folded])

    def attend(
        self,
        keys: Tensor,
        values: Tensor,
        keep_mask: Tensor,
        query: Tensor,
        energy: Any = None,
        location: Any = None,
        features: Tensor | None = None,
        scale: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """The mask goes with each step, since the caller may edit it unseen. It must be a tensor of our own."""
        autocast = autocast_dtype(device_type_of(keys))
        score = Score()
        if energy is not None:
            score = Score(energy.weight, energy.bias, None if location is None else location.weight)
        make = functools.partial(make_memory, scale=scale, backend=self.attn_seq2seq_backend)
        if can_keep_a_memory(keys, values):
            memory = kept(self, None, (keys, values), score, scale, make, copied_by_the_backend(score))
        else:
            memory = make(keys, values, *score)
        if location is not None and location.bias is not None:
            query = query + location.bias
        elif torch.is_grad_enabled() and (energy is not None or autocast is not None or not keys.requires_grad):
            query = query.clone()  # torch's ops would not save it, so the caller may edit it
        if features is not None and features.shape[:2] != keys.shape[:2]:
            features = features.expand(*keys.shape[:2], -1)
        context, weights = memory.attend(query, keep_mask=keep_mask, features=features)
        if context.is_cpu and autocast is not None:  # where torch's softmax does not widen
            weights = weights.to(context.dtype)
        if weights.requires_grad:
            _warn_if_watched(weights, context)
        return context, weights


def _share_a_dtype(*tensors: Tensor) -> bool:
    """As they are, or once autocast has cast them."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1:
        return tensors[0].is_floating_point()
    return dtypes <= CAST_BY_AUTOCAST and autocast_dtype(tensors[0].device.type) is not None


def _can_fold(layer: Any) -> bool:
    if (
        not is_plain(layer, nn.Linear)
        or nn.utils.parametrize.is_parametrized(layer)
        or compat.is_managed_by_fsdp(layer)
    ):
        return False
    return gate.admits(layer.weight.device, layer.weight, layer.bias)


def _warn_if_watched(weights: Tensor, context: Tensor) -> None:
    """The context's gradient does not pass through the weights, so whoever watches them would miss that part."""
    watched = weakref.ref(weights)

    def check(_: object) -> None:
        alive = watched()
        if hooks or (alive is not None and alive.retains_grad):
            _warn_of_watchers()

    # First, so that it runs before the user's hooks. They may get None, and fail on it.
    context.register_hook(unserializable_hook(check))
    with weights.register_hook(print) as handle:
        hooks = handle.hooks_dict_ref()  # it outlives the tensor, and will hold the user's hooks


@functools.cache
def _warn_of_watchers() -> None:
    warnings.warn(
        "the gradient of fused attention weights lacks the part through the context, so retain_grad() and hooks on "
        "them miss it; restore(model), then accelerate(model, attention=False)",
        RuntimeWarning,
        stacklevel=2,
    )
