"""A batch of sources: the tensors that the caller gave, and those tensors as a backend wants them."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Options, Step

from . import backends, checks, eager, reference
from .deferred import Slots
from .modes import cast, sum_dtype
from .shared_gradients import SharedGradients


class Source(NamedTuple):
    """What the steps of a loop share."""

    keys: Tensor
    values: Tensor | None
    vector: Tensor | None
    feature_weight: Tensor | None
    bias: Tensor | None
    lengths: Tensor | None
    keep_mask: Tensor | None

    def batch_first(self) -> "Source":
        values = None if self.values is None else self.values.transpose(0, 1)
        return self._replace(keys=self.keys.transpose(0, 1), values=values)

    def select(self, index: slice | Tensor) -> "Source":
        keys, values, lengths, keep_mask = [
            None if tensor is None else tensor[index] for tensor in (*self[:2], *self[5:])
        ]
        assert keys is not None
        return Source(keys, values, self.vector, self.feature_weight, self.bias, lengths, keep_mask)

    def step(self, query: Tensor, features: Tensor | None, step_mask: Tensor | None) -> Step:
        keys, values, vector, feature_weight, _, lengths, keep_mask = self
        return Step(query, keys, values, vector, feature_weight, features, lengths, keep_mask, step_mask)


class Prepared:
    """A batch-first source, made ready for one backend and one autocast dtype.

    This can happen inside a checkpointed step, so it uses no op that saves tensors for backward.
    """

    def __init__(
        self, source: Source, score: str, scale: float, requested: str, autocast: torch.dtype | None, plain: bool
    ) -> None:
        keys, values, vector, feature_weight, bias, lengths, keep_mask = source
        if autocast is None:
            checks.dtypes(keys.dtype, {"values": values}, {"vector": vector, "feature_weight": feature_weight})
        self.dtype = autocast or keys.dtype
        self.with_weights = Options(score, scale, self.dtype, self.dtype if autocast is None else torch.float32)
        self.without_weights = Options(score, scale, self.dtype, None)
        widths = (keys.shape[2], keys.shape[2] if values is None else values.shape[2])
        features = 0 if feature_weight is None else feature_weight.shape[1]
        self.backend = "eager" if plain else backends.choose(requested, keys.device, self.dtype, max(widths), features)
        if keys.numel() == 0 or widths[1] == 0 or (feature_weight is not None and features == 0):
            self.backend = "eager"  # there is nothing to launch

        if self.backend == "eager":
            wide = sum_dtype(self.dtype)
            keys, values, vector, feature_weight = [cast(tensor, wide) for tensor in source[:4]]
            lengths, keep_mask = None, reference.source_mask(keys, lengths, keep_mask)
            if keep_mask is not None and not plain and not eager.may_look(keys):
                keys, values = _zero_padding(keys, keep_mask), _zero_padding(values, keep_mask)
        else:
            keys, values = cast(keys, self.dtype), cast(values, self.dtype)
        if vector is not None:
            vector = (vector if vector.dim() == 1 else vector.squeeze(0)).contiguous()
        if feature_weight is not None:
            feature_weight = feature_weight.contiguous()
        self.source = Source(keys, values, vector, feature_weight, bias, lengths, keep_mask)
        self.bias_shape = None if bias is None else bias.shape
        self._slots: dict[int, Slots] = {}

    @functools.cached_property
    def needs_gradient(self) -> bool:
        return any(tensor is not None and tensor.requires_grad for tensor in self.source[:5])

    @functools.cached_property
    def is_finite(self) -> bool:
        """False also where looking would stall a stream."""
        tensors = [tensor for tensor in self.source[:2] if tensor is not None]
        return all(tensor.is_cpu and math.isfinite(tensor.detach().sum()) for tensor in tensors)

    def take_slot(self, queries: int) -> Tensor:
        if queries not in self._slots:
            keys = self.source.keys
            shared_part = self.source.step(keys, None, None)  # the query is not read
            finish = SharedGradients(backends.load(self.backend), shared_part, self.with_weights.score, self.bias_shape)
            shape = (keys.shape[0], queries, sum(finish.widths))
            self._slots[queries] = Slots(self.source[:5], [shape], sum_dtype(keys.dtype), finish)
        return self._slots[queries].take()[0]


def _zero_padding(tensor: Tensor | None, keep_mask: Tensor) -> Any:
    if tensor is None:
        return None
    copy = tensor.clone()
    copy.detach().masked_fill_(~keep_mask[..., None], 0)  # unseen by autograd: padding's gradient is zero anyway
    return copy
