"""The dot score on a CPU, for long sources: one source at a time, as a kernel's program does it.

A source's second pass then finds it in cache, and trailing padding is never read. Steps arrive widened.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Step

from . import reference

_MIN_SOURCE_ELEMENTS = 1 << 17  # below this, the Python loop costs more than it saves


def suits(step: Step) -> bool:
    batch, source_length, width = step.keys.shape
    return source_length * width >= _MIN_SOURCE_ELEMENTS and batch > 0 and step.vector is None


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
