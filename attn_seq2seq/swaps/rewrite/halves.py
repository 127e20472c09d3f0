"""A plan calls these functions in place of a score or a weighted sum."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...ops import compat
from ...ops.attention.memory import AttentionMemory
from ...ops.attention.scores import Additive
from ...ops.cells.affine import own_copy
from ...ops.modes import cast, device_type_of, without_autocast
from .layouts import Shape


class MemorySettings(NamedTuple):
    backend: str
    dtype: torch.dtype
    activation: str | None  # None for a product
    copies_keys: bool  # where torch's ops would not have saved them, so that the caller may edit them before backward


def make_memory(
    settings: MemorySettings, keys: Tensor, vector: Tensor | None, bias: Tensor | None, weight: Tensor | None
) -> AttentionMemory:
    keys = keys.to(settings.dtype, copy=settings.copies_keys)
    if vector is None or settings.activation is None:
        return AttentionMemory(keys, backend=settings.backend)
    dtype = torch.float32 if vector.dtype == torch.float32 else keys.dtype  # the kernels take fp32 as it is
    if torch.is_grad_enabled():
        vector, bias, weight = own_copy(vector), own_copy(bias), own_copy(weight)
    score = Additive(cast(vector, dtype), bias=bias, feature_weight=cast(weight, dtype), activation=settings.activation)
    return AttentionMemory(keys, score=score, backend=settings.backend)


def scores(memory: AttentionMemory, query: Tensor, features: Tensor | None, dtype: torch.dtype) -> Tensor:
    with without_autocast(device_type_of(query)):
        return memory.scores(cast(query, dtype), features=cast(features, dtype))


def weighted_sum(memory: AttentionMemory, weights: Tensor, dtype: torch.dtype) -> Tensor:
    with without_autocast(device_type_of(weights)):
        return memory.weighted_sum(cast(weights, dtype))


def windows(image: Tensor, kernel: Shape, padding: Shape, dilation: Shape) -> Tensor:
    """Return what a convolution multiplies by its weight: (B, channels times the kernel's size, positions)."""
    if len(kernel) == 1:
        return functional.unfold(image.unsqueeze(2), (1, *kernel), (1, *dilation), (0, *padding))
    return functional.unfold(image, kernel, dilation, padding)


# A result must be laid out as torch's would be, and be no view: dropout's mask and `detach_` depend on that.


def dense_result(tensor: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    return compat.unsafe_view(cast(tensor, dtype).contiguous(), shape)


def strided_result(tensor: Tensor, strides: Shape, dtype: torch.dtype) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, strides, dtype=dtype).copy_(tensor)
