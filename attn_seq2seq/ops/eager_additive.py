"""The additive score on torch ops, in blocks that stay in cache. Steps arrive widened (see `plain.widen`).

tanh(x) is computed as 2 * sigmoid(2x) - 1, which is much faster on a CPU. The -1 moves every score of a row
alike, so the scores leave it out.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Step, factor_widths, value_width_of

from .modes import can_read, cast, without_autocast

_CPU_BLOCK_ELEMENTS = 1 << 18
_GPU_BLOCK_ELEMENTS = 1 << 26
_MAX_EXPONENT = 40  # a product of two such exponentials stays within fp32


class _HiddenLayer:
    """activation(query + key + features), one block at a time. A score is `gain * vector . hidden`."""

    def __init__(self, step: Step, score: str) -> None:
        self._tanh = score == "tanh"
        self.gain = 2 if self._tanh else 1
        self._one: Tensor | None = None  # set once factorised
        self._keys, self._features = step.keys.unsqueeze(1), step.features
        self._query = step.query.unsqueeze(2) * self.gain
        self._feature_weight: Any = None if step.feature_weight is None else step.feature_weight.T * self.gain

    def factorise(self) -> None:
        """sigmoid(2k + 2q) = 1 / (1 + exp(-2k) * exp(-2q)): no exp per step, if many steps reuse the keys."""
        if not self._tanh or self._features is not None or not can_read(self._keys) or not self._keys.numel():
            return
        exponents = (self._keys * -2, -self._query)
        if all(part.min() > -_MAX_EXPONENT and part.max() < _MAX_EXPONENT for part in exponents):
            self._keys, self._query = (part.exp_() for part in exponents)
            self._one = self._keys.new_ones(())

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
        total = keys.new_empty(*query.shape[:2], *keys.shape[2:])
        if self._one is not None:
            return torch.addcmul(self._one, query, keys, out=total).reciprocal_()
        torch.add(query, keys, alpha=self.gain, out=total)
        if self._features is not None:
            features = self._features[sources, queries, positions]
            if features.shape[-1] == 1:  # a matmul with inner size 1 is slow
                total.addcmul_(features, self._feature_weight)
            else:
                total.flatten(0, 2).addmm_(features.flatten(0, 2), self._feature_weight)
        return total.sigmoid_() if self._tanh else total.relu_()

    def to_derivative(self, hidden: Tensor) -> Tensor:
        """In place. d score / d query is `gain**2 * vector` times this."""
        return hidden.addcmul_(hidden, hidden, value=-1) if self._tanh else hidden.sign_()


_ALL = slice(None)


def scores(step: Step, score: str) -> Tensor:
    assert step.vector is not None
    layer = _HiddenLayer(step, score)
    vector = step.vector * layer.gain
    result = step.query.new_zeros(*step.query.shape[:2], step.keys.shape[1])
    for sources, positions in layer.blocks(step.query.shape[1]):
        result[sources, :, positions] = layer.compute(sources, _ALL, positions) @ vector
    return result


def step_gradients(step: Step, score: str, grad_scores: Tensor, need_features: bool) -> tuple[Tensor, Tensor | None]:
    """The gradients of the query and the features."""
    assert step.vector is not None
    layer = _HiddenLayer(step, score)
    vector = step.vector * layer.gain**2
    grad_query = step.query.new_zeros(step.query.shape)
    grad_features = None
    if need_features and step.features is not None and step.feature_weight is not None:
        grad_features = step.features.new_zeros(step.features.shape)
        projection = step.feature_weight * vector[:, None]
    for sources, positions in layer.blocks(step.query.shape[1]):
        derivative = layer.to_derivative(layer.compute(sources, _ALL, positions))
        grad_query[sources].add_((grad_scores[sources, :, None, positions] @ derivative).squeeze(2))
        if grad_features is not None:
            grad_features[sources, :, positions] = derivative @ projection
    return grad_query.mul_(vector), None if grad_features is None else grad_features.mul_(grad_scores[..., None])


def shared_gradients(step: Step, score: str, factors: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of the keys, vector and feature weight, from the factors (B, steps, width) of many steps."""
    batch, source_length, width = step.keys.shape
    vector, feature_weight = cast(step.vector, factors.dtype), cast(step.feature_weight, factors.dtype)
    feature_width = 0 if feature_weight is None else feature_weight.shape[1]
    value_width = value_width_of(factors.shape[2], source_length, width, feature_width)
    query, grad_scores, _, _, flat = factors.split(factor_widths(source_length, width, value_width, feature_width), -1)
    features: Any = None if feature_weight is None else flat.unflatten(2, (source_length, feature_width))
    # Padding has zero dScores, but 0 * NaN is not zero.
    keys = cast(step.keys, factors.dtype).nan_to_num(0.0, 1e37, -1e37)
    layer = _HiddenLayer(Step(query, keys, None, vector, feature_weight, features, None, None, None), score)
    if factors.shape[1] > 2:
        layer.factorise()

    grad_keys = factors.new_zeros(batch, source_length, width)
    grad_vector, grad_weight = factors.new_zeros(width), factors.new_zeros(feature_width, width)
    with without_autocast(factors.device.type):
        for sources, positions in layer.blocks(queries=1):
            block = grad_keys[sources, None, positions]
            for index, grads in enumerate(grad_scores[sources, :, positions, None].split(1, 1)):
                this_step = slice(index, index + 1)
                hidden = layer.compute(sources, this_step, positions)
                rows = hidden.flatten(0, 2)
                grad_vector.addmv_(rows.T, grads.flatten())
                block.addcmul_(layer.to_derivative(hidden), grads)
                if features is not None:
                    grad_weight.addmm_((features[sources, this_step, positions] * grads).flatten(0, 2).T, rows)
    vector = vector * layer.gain**2
    grad_feature_weight = None if features is None else (grad_weight * vector).T.contiguous()
    if score == "tanh":  # dScores sum to zero only up to rounding, which would bias every column alike
        grad_vector.mul_(2).sub_(grad_scores.sum())
    return grad_keys.mul_(vector), grad_vector, grad_feature_weight
