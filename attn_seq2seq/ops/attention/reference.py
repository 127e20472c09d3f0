"""The reference states attention's formula in plain PyTorch.

It runs under tracing and for higher derivatives, and `attn-seq2seq check` compares the kernels with it. The tests
compare it, and every other route, with an oracle of their own.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Options, Source, Step

from ..modes import cast, sum_dtype, without_autocast


def attention(source: Source, step: Step, score: str, scale: float) -> tuple[Tensor, Tensor]:
    """Return (context (B,N,V), weights (B,N,S)) for a query (B,N,K), in the dtype of the inputs."""
    keep = kept_positions(source, step)
    source = without_padding(source, keep)
    step = Step(step.query, zero_padding(step.features, keep))
    weights = masked_softmax(scores(source, step, score, scale), keep)
    return torch.bmm(weights, source.summed), weights


def scores(source: Source, step: Step, score: str, scale: float) -> Tensor:
    """Return the scores (B,N,S), before the bias and the masks."""
    if source.vector is None:
        found = torch.bmm(step.query, source.keys.mT)
    else:
        total = step.query[:, :, None] + source.keys[:, None]
        if step.features is not None and source.feature_weight is not None:
            total = total + step.features @ source.feature_weight.T
        found = (total.tanh() if score == "tanh" else total.relu()) @ source.vector
    return found if scale == 1 else found * scale


def masked_softmax(found: Tensor, keep: Tensor | None) -> Tensor:
    if keep is None:
        return found.softmax(-1)
    padding = torch.where(keep.any(-1, keepdim=True), -math.inf, 0.0).to(found.dtype)  # an empty row stays finite
    return torch.where(keep, torch.where(keep, found, padding).softmax(-1), 0.0)


def source_mask(source: Source) -> Tensor | None:
    """Return the source's lengths and mask as one mask (B,S)."""
    if source.lengths is None:
        return source.keep_mask
    keep = torch.arange(source.keys.shape[-2], device=source.keys.device) < source.lengths[:, None]
    return keep if source.keep_mask is None else keep & source.keep_mask


def kept_positions(source: Source, step: Step) -> Tensor | None:
    """Return a mask (B,1,S) or (B,N,S) that is True where the lengths and both masks allow attention."""
    shared = source_mask(source)
    own = step.keep_mask
    if own is not None and own.dim() == 2:
        own = own.unsqueeze(1)
    if shared is None:
        return own
    return shared.unsqueeze(1) if own is None else shared.unsqueeze(1) & own


def without_padding(source: Source, keep: Tensor | None) -> Source:
    """Zero the source's padding. It may hold NaN, which a zero weight would not remove."""
    return source.replace(keys=zero_padding(source.keys, keep), values=zero_padding(source.values, keep))


def zero_padding(tensor: Tensor | None, keep: Tensor | None) -> Tensor | None:
    """Zero features (B,N,S,F) where their query does not attend, and keys or values (B,S,.) where none does."""
    if tensor is None or keep is None:
        return tensor
    return torch.where((keep if tensor.dim() == 4 else keep.any(1))[..., None], tensor, 0.0)


def widen_source(source: Source) -> Source:
    """Return the source in fp32 or better."""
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
    """Return the step in `dtype`, with a query axis."""
    query = cast(step.query, dtype)
    features = cast(step.features, dtype)
    if query.dim() == 2:
        query = query.unsqueeze(1)
        features = None if features is None else features.unsqueeze(1)
    return Step(query, features, step.keep_mask)


def head_of_source(source: Source, head: int) -> Source:
    def pick(tensor: Tensor | None, axis: int) -> "Tensor | None":
        return None if tensor is None else tensor.select(axis, head)

    parameters = {name: pick(getattr(source, name), 0) for name in ("vector", "feature_weight", "bias")}
    return source.replace(keys=pick(source.keys, 1), values=pick(source.values, 1), **parameters)


def head_of_step(step: Step, head: int) -> Step:
    mask = step.keep_mask
    if mask is not None and mask.dim() > 2:
        mask = mask[:, head if mask.shape[1] > 1 else 0]
    return Step(step.query[:, head], None if step.features is None else step.features[:, head], mask)


def stack_heads(results: Iterable[Sequence[Tensor | None]], axis: int = 1) -> list[Any]:
    return [None if parts[0] is None else torch.stack(parts, axis) for parts in zip(*results, strict=True)]


def _part(source: Source, step: Step, options: Options) -> tuple[Tensor | None, Tensor | None]:
    """Return (context, weights or scores) for the part of attention that the options name."""
    if options.part == "attend":
        context, weights = attention(source, step, options.score, options.scale)
        if source.bias is not None:  # a softmax ignores it, so this ties it in with a gradient of exactly zero
            context = context + source.bias.flatten()[:0].sum().to(context.dtype)
        return context, weights
    keep = kept_positions(source, step)
    source = without_padding(source, keep)
    if options.part == "sum":
        weights = step.weights if keep is None else torch.where(keep, step.weights, 0.0)
        return torch.bmm(weights, source.summed), None
    found = scores(source, Step(step.query, zero_padding(step.features, keep)), options.score, options.scale)
    if source.bias is not None:
        found = found + options.scale * source.bias.reshape(()).to(found.dtype)
    return None, found if keep is None else torch.where(keep, found, -math.inf)


def as_a_backend(source: Source, step: Step, options: Options) -> Sequence[Tensor | None]:
    """Return (context, weights) of any part, with a backend's heads, precision, ranks and dtypes."""
    if source.has_heads:
        heads = range(source.keys.shape[1])
        return stack_heads([as_a_backend(head_of_source(source, h), head_of_step(step, h), options) for h in heads])
    source = widen_source(source)
    with without_autocast(source.keys.device.type):
        results = _part(source, widen_step(step, source.keys.dtype), options)
    context, weights = [result if result is None or step.query.dim() == 3 else result.squeeze(1) for result in results]
    weights = None if options.weights_dtype is None else cast(weights, options.weights_dtype)
    return cast(context, options.context_dtype), weights
