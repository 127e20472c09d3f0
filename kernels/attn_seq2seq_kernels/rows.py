"""The two rows of floats that a step writes per query: where each part starts.

The kernels compile `saved_row` and `factor_row` themselves, so those hold nothing but arithmetic.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class SavedRow(NamedTuple):
    """What a forward kernel keeps for backward."""

    scores: int  # -inf where a position is not kept
    context: int
    peak: int
    inverse_total: int
    width: int


def saved_row(source_length: int, value_width: int) -> SavedRow:
    end = source_length + value_width
    return SavedRow(scores=0, context=source_length, peak=end, inverse_total=end + 1, width=end + 2)


class FactorRow(NamedTuple):
    """What a backward step leaves. The gradient of everything that the steps share follows from it.

    [query | grad_scores] and [grad_context | weights] have one form, so that one matmul can expand both.
    """

    query: int
    grad_scores: int
    grad_context: int
    weights: int
    features: int
    width: int


def factor_row(source_length: int, key_width: int, value_width: int, feature_width: int) -> FactorRow:
    half = key_width + source_length
    features = half + value_width + source_length
    return FactorRow(
        query=0,
        grad_scores=key_width,
        grad_context=half,
        weights=half + value_width,
        features=features,
        width=features + source_length * feature_width,
    )


class FactorParts(NamedTuple):
    """Factor rows, taken apart. Each part is (..., queries, .), and the features (..., queries, S, F)."""

    query: Tensor
    grad_scores: Tensor
    grad_context: Tensor
    weights: Tensor
    features: Tensor | None


def join_factors(parts: FactorParts) -> Tensor:
    return torch.cat([part.flatten(parts.query.dim() - 1) for part in parts if part is not None], -1)


def split_factors(factors: Tensor, row: FactorRow, feature_width: int) -> FactorParts:
    query, grad_scores, grad_context, weights, flat = (factors[..., start:stop] for start, stop in pairwise(row))
    features = flat.unflatten(-1, (weights.shape[-1], feature_width)) if feature_width else None
    return FactorParts(query, grad_scores, grad_context, weights, features)


def stack_halves(factors: Tensor, row: FactorRow) -> Tensor:
    """Two rows [per column | per position] for each query. For a dot score whose keys are the values."""
    return factors.reshape(*factors.shape[:-2], 2 * factors.shape[-2], row.grad_context)


def summed_half(factors: Tensor, row: FactorRow) -> Tensor:
    """[grad_context | weights]"""
    return factors[..., row.grad_context : row.features]
