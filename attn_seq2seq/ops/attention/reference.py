"""The formula, in plain PyTorch.

It runs under tracing and for higher derivatives, and `attn-seq2seq check` compares the kernels with it. The tests
compare it, and every other route, with an oracle of their own.
"""

import math
from typing import Any

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Options, Source, Step

from ..modes import cast, sum_dtype, without_autocast


def attention(source: Source, step: Step, score: str, scale: float) -> tuple[Tensor, Tensor]:
    """(context (B,N,V), weights (B,N,S)) for a query (B,N,K), in the dtype of the inputs."""
    keys, values, features = source.keys, source.values, step.features
    keep = kept_positions(source, step)
    if keep is not None:  # padding may hold NaN, which a zero weight would not remove
        keys, values, features = zero_padding(keys, keep), zero_padding(values, keep), zero_padding(features, keep)

    if source.vector is None:
        scores = torch.bmm(step.query, keys.mT)
    else:
        total = step.query[:, :, None] + keys[:, None]
        if features is not None and source.feature_weight is not None:
            total = total + features @ source.feature_weight.T
        scores = (total.tanh() if score == "tanh" else total.relu()) @ source.vector
    weights = masked_softmax(scores if scale == 1 else scores * scale, keep)
    return torch.bmm(weights, keys if values is None else values), weights


def masked_softmax(scores: Tensor, keep: Tensor | None) -> Tensor:
    if keep is None:
        return scores.softmax(-1)
    padding = torch.where(keep.any(-1, keepdim=True), -math.inf, 0.0).to(scores.dtype)  # an empty row stays finite
    return torch.where(keep, torch.where(keep, scores, padding).softmax(-1), 0.0)


def source_mask(source: Source) -> Tensor | None:
    """(B,S): the lengths and the mask as one mask."""
    if source.lengths is None:
        return source.keep_mask
    keep = torch.arange(source.keys.shape[1], device=source.keys.device) < source.lengths[:, None]
    return keep if source.keep_mask is None else keep & source.keep_mask


def kept_positions(source: Source, step: Step) -> Tensor | None:
    """(B,1,S) or (B,N,S): where the lengths and both masks allow attention."""
    shared, own = source_mask(source), step.keep_mask
    if own is not None and own.dim() == 2:
        own = own.unsqueeze(1)
    if shared is None:
        return own
    return shared.unsqueeze(1) if own is None else shared.unsqueeze(1) & own


def zero_padding(tensor: Tensor | None, keep: Tensor) -> Any:
    """Zero features (B,N,S,F) where their query does not attend, and keys or values (B,S,.) where none does."""
    if tensor is None:
        return None
    return torch.where((keep if tensor.dim() == 4 else keep.any(1))[..., None], tensor, 0.0)


def widen_source(source: Source) -> Source:
    """In fp32 or better."""
    dtype = sum_dtype(source.keys.dtype)
    if source.keys.dtype == dtype and source.values is None and source.vector is None:
        return source
    return source.replace(
        keys=cast(source.keys, dtype),
        values=cast(source.values, dtype),
        vector=cast(source.vector, dtype),
        feature_weight=cast(source.feature_weight, dtype),
    )


def widen_step(step: Step, dtype: torch.dtype) -> Step:
    """In `dtype`, with a query axis."""
    query, features = cast(step.query, dtype), cast(step.features, dtype)
    if query.dim() == 2:
        query, features = query.unsqueeze(1), None if features is None else features.unsqueeze(1)
    return Step(query, features, step.keep_mask)


def as_a_backend(source: Source, step: Step, options: Options) -> tuple[Tensor, Tensor | None]:
    """`attention` with a backend's precision, ranks and dtypes."""
    source = widen_source(source)
    with without_autocast(source.keys.device.type):
        context, weights = attention(source, widen_step(step, source.keys.dtype), options.score, options.scale)
    if source.bias is not None:  # a softmax ignores it, so this ties it in with a gradient of exactly zero
        context = context + source.bias.flatten()[:0].sum().to(context.dtype)
    if step.query.dim() == 2:
        context, weights = context.squeeze(1), weights.squeeze(1)
    context = cast(context, options.context_dtype)
    return context, None if options.weights_dtype is None else cast(weights, options.weights_dtype)
