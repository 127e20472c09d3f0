"""The additive score on torch ops, in blocks that stay in cache. Inputs arrive wide, with a query axis.

On a CPU tanh(x) is computed as 2 * sigmoid(2x) - 1, which is three times as fast. The -1 moves every score of a row
alike, so the scores leave it out.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import AdditiveGradients, Source, Step
from attn_seq2seq_kernels.rows import split_factors

from ..modes import can_read

_CPU_BLOCK_ELEMENTS = 1 << 18
_GPU_BLOCK_ELEMENTS = 1 << 26
_SMALL_QUERY = 0.05  # above this, the sigmoid's rounding is of the order of that in query + key
_ALL = slice(None)


class _HiddenLayer:
    """activation(query + key + features), one block at a time. A score is `gain * vector . hidden`."""

    def __init__(self, source: Source, step: Step, score: str, exact: bool = False) -> None:
        self._activation = "sigmoid" if score == "tanh" and source.keys.is_cpu and not exact else score
        self.gain = 2 if self._activation == "sigmoid" else 1
        self._keys, self._features = source.keys.unsqueeze(1), step.features
        self._query = step.query.unsqueeze(2) * self.gain
        self._feature_weight: Any = None if source.feature_weight is None else source.feature_weight.T * self.gain

    def blocks(self, queries: int) -> Iterator[tuple[slice, slice]]:
        """(sources, positions), such that a block with this many queries is small."""
        batch, _, source_length, width = self._keys.shape
        budget = _CPU_BLOCK_ELEMENTS if self._keys.is_cpu else _GPU_BLOCK_ELEMENTS
        positions = max(1, budget // max(1, queries * width))
        sources = max(1, positions // max(1, source_length))
        for first in range(0, batch, sources):
            for start in range(0, source_length, positions):
                yield slice(first, first + sources), slice(start, start + positions)

    def compute(self, sources: slice, queries: slice, positions: slice) -> Tensor:
        """(sources, queries, positions, K)"""
        keys, query = self._keys[sources, :, positions], self._query[sources, queries]
        total = torch.add(query, keys, alpha=self.gain, out=keys.new_empty(*query.shape[:2], *keys.shape[2:]))
        if self._features is not None:
            features = self._features[sources, queries, positions]
            if features.shape[-1] == 1:  # a matmul with inner size 1 is slow
                total.addcmul_(features, self._feature_weight)
            else:
                total.flatten(0, 2).addmm_(features.flatten(0, 2), self._feature_weight)
        return getattr(total, f"{self._activation}_")()  # type: ignore[no-any-return]

    def to_derivative(self, hidden: Tensor) -> Tensor:
        """In place. d score / d query is `gain**2 * vector` times this."""
        if self._activation == "sigmoid":
            return hidden.addcmul_(hidden, hidden, value=-1)
        if self._activation == "tanh":
            return torch.addcmul(hidden.new_ones(()), hidden, hidden, value=-1, out=hidden)
        return hidden.sign_()


def scores(source: Source, step: Step, score: str) -> Tensor:
    assert source.vector is not None
    layer = _HiddenLayer(source, step, score)
    vector = source.vector * layer.gain
    result = step.query.new_zeros(*step.query.shape[:2], source.keys.shape[1])
    for sources, positions in layer.blocks(step.query.shape[1]):
        result[sources, :, positions] = layer.compute(sources, _ALL, positions) @ vector
    return result


def step_gradients(
    source: Source, step: Step, score: str, grad_scores: Tensor, need_features: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the query and the features."""
    assert source.vector is not None
    layer = _HiddenLayer(source, step, score)
    vector = source.vector * layer.gain**2
    grad_query = step.query.new_zeros(step.query.shape)
    grad_features = None
    if need_features and step.features is not None and source.feature_weight is not None:
        grad_features = step.features.new_zeros(step.features.shape)
        projection = source.feature_weight * vector[:, None]
    for sources, positions in layer.blocks(step.query.shape[1]):
        derivative = layer.to_derivative(layer.compute(sources, _ALL, positions))
        grad_query[sources].add_((grad_scores[sources, :, None, positions] @ derivative).squeeze(2))
        if grad_features is not None:
            grad_features[sources, :, positions] = derivative @ projection
    return grad_query.mul_(vector), None if grad_features is None else grad_features.mul_(grad_scores[..., None])


def shared_gradients(source: Source, score: str, factors: Tensor) -> AdditiveGradients:
    assert source.vector is not None
    parts = split_factors(factors, source.factor_row, source.feature_width)
    # Padding has zero dScores, but 0 * NaN is not zero.
    finite = source.replace(keys=source.keys.nan_to_num(0.0, 1e37, -1e37))
    # The vector's gradient is made of the hidden layer itself, and near zero the sigmoid loses that.
    exact = not (can_read(factors) and parts.query.numel() and parts.query.abs().amax((0, 1)).min() > _SMALL_QUERY)
    layer = _HiddenLayer(finite, Step(parts.query, parts.features), score, exact)

    grad_keys, grad_vector = factors.new_zeros(source.keys.shape), torch.zeros_like(source.vector)
    grad_weight = factors.new_zeros(source.feature_width, len(grad_vector))
    for sources, positions in layer.blocks(queries=1):
        block = grad_keys[sources, None, positions]
        for index, grads in enumerate(parts.grad_scores[sources, :, None, positions, None].unbind(1)):
            this_step = slice(index, index + 1)
            hidden = layer.compute(sources, this_step, positions)
            rows = hidden.flatten(0, 2)
            grad_vector.addmv_(rows.T, grads.flatten())
            block.addcmul_(layer.to_derivative(hidden), grads)
            if parts.features is not None:
                grad_weight.addmm_((parts.features[sources, this_step, positions] * grads).flatten(0, 2).T, rows)
    vector = source.vector * layer.gain**2
    grad_feature_weight = None if source.feature_weight is None else (grad_weight * vector).T.contiguous()
    if layer.gain == 2:  # dScores sum to zero only up to rounding, which would bias every column alike
        grad_vector.mul_(2).sub_(parts.grad_scores.sum())
    return AdditiveGradients(grad_keys.mul_(vector), grad_vector, grad_feature_weight)
