"""Long sources on a CPU: one source at a time, as a kernel's program does it.

A source's second pass then finds it in cache, and trailing padding is never read. Steps arrive widened.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Step

from . import reference

_MIN_SOURCE_ELEMENTS = 1 << 17  # below this, the Python loop costs more than it saves


def is_long(memory: Tensor) -> bool:
    batch, source_length, width = memory.shape
    return source_length * width >= _MIN_SOURCE_ELEMENTS and batch > 0


def suits(step: Step) -> bool:
    """Whether `forward` and `backward` can do the whole step."""
    return step.vector is None and is_long(step.keys)


def weighted_sum(weights: Tensor, values: Tensor, keep: Tensor) -> Tensor:
    """weights @ values"""
    # At least one position, so that the NaN weights of an empty row show in its result.
    rows = zip(weights, values, (max(length, 1) for length in reference.extents(values, keep)), strict=True)
    return torch.stack([torch.mm(own[:, :length], source[:length]) for own, source, length in rows])


def dot_with_each(vectors: Tensor, values: Tensor, keep: Tensor) -> Tensor:
    """vectors @ values.mT, with zeros for trailing padding"""
    results = vectors.new_zeros(*vectors.shape[:2], values.shape[1])
    for own, source, result, length in zip(vectors, values, results, reference.extents(values, keep), strict=True):
        result[:, :length].addmm_(own, source[:length].T)
    return results


def _sources(step: Step, keep: Tensor | None) -> Iterator[tuple[int, Tensor, Tensor]]:
    """(length, keys, values) of each source, cut after its last kept position."""
    for source, length in enumerate(reference.extents(step.keys, keep)):
        keys = step.keys[source, :length]
        yield length, keys, keys if step.values is None else step.values[source, :length]


def forward(step: Step, scale: float, keep: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, queries, _ = step.query.shape
    weights = step.query.new_zeros(batch, queries, step.keys.shape[1])
    offsets = weights if keep is None else torch.where(keep, weights, -math.inf)
    contexts = []
    for (length, keys, values), query, offset, result in zip(
        _sources(step, keep), step.query, offsets, weights, strict=True
    ):
        found = torch.addmm(offset[:, :length], query, keys.T, alpha=scale).softmax(-1)
        result[:, :length] = found
        contexts.append(torch.mm(found, values))
    return torch.stack(contexts), weights


def backward(
    step: Step, scale: float, keep: Tensor | None, weights: Tensor, grad_context: Tensor, grad_weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradients of the scores and the query."""
    grad_scores = torch.zeros_like(weights) if grad_weights is None else grad_weights.clone()
    grad_queries = []
    for (length, keys, values), own_weights, upstream, result in zip(
        _sources(step, keep), weights, grad_context, grad_scores, strict=True
    ):
        kept = result[:, :length]
        total = torch.addmm(kept, upstream, values.T, beta=scale, alpha=scale)
        kept.copy_(torch._softmax_backward_data(total, own_weights[:, :length], -1, weights.dtype))
        grad_queries.append(torch.mm(kept, keys))
    return grad_scores, torch.stack(grad_queries)
