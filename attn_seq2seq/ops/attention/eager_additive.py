"""Compute the additive score on torch ops, in blocks that stay in cache. Inputs are fp32 or better, with a query axis.

On a CPU tanh(x) is computed as 2 * sigmoid(2x) - 1, since torch's sigmoid is the faster there. The -1 moves every score
of a row alike, so a softmax can do without it.
"""

from typing import Any

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import AdditiveGradients, Source, Step
from attn_seq2seq_kernels.rows import FactorParts, split_factors

from ..modes import can_read

_CPU_BLOCK_ELEMENTS = 1 << 18  # 1 MB in fp32, to stay in cache. No measurement of other sizes is recorded
_GPU_BLOCK_ELEMENTS = 1 << 26  # 256 MB in fp32, to bound the memory with few launches. Not measured
_SMALL_QUERY = 0.05  # above this, the sigmoid rounds about as much as query + key does. No measurement is recorded
Block = tuple[slice, slice] | None  # (sources, positions); None for all, which spares small inputs the slicing


def _cut(tensor: Tensor, block: Block) -> Tensor:
    """Return a block's sources and positions of a tensor (B,N,S,...)."""
    return tensor if block is None else tensor[block[0], :, block[1]]


def _cut_sources(tensor: Tensor, block: Block) -> Tensor:
    return tensor if block is None else tensor[block[0]]


class HiddenLayer:
    """Computes activation(query + key + features), one block at a time. A score is `gain * vector . hidden`."""

    def __init__(self, source: Source, score: str, exact: bool = False) -> None:
        assert source.vector is not None
        self._activation = "sigmoid" if score == "tanh" and source.keys.is_cpu and not exact else score
        self._gain = 2 if self._activation == "sigmoid" else 1
        self._keys = source.keys.detach().unsqueeze(1)
        self._vector = source.vector.detach() * self._gain
        self._slope = self._vector * self._gain  # d score / d query, over `_to_derivative`
        self._weight: Any = None
        if source.feature_weight is not None:
            self._weight = source.feature_weight.detach().T.contiguous() * self._gain
        self._feature_slope: Any = None
        self._budget = _CPU_BLOCK_ELEMENTS if source.keys.is_cpu else _GPU_BLOCK_ELEMENTS

    def _blocks(self, queries: int) -> list[Block]:
        """Split the sources and positions into blocks that fit the budget with this many queries."""
        batch, _, source_length, width = self._keys.shape
        positions = max(1, self._budget // max(1, queries * width))
        if batch * source_length <= positions:
            return [None]
        sources = max(1, positions // source_length)
        return [
            (slice(first, first + sources), slice(start, start + positions))
            for first in range(0, batch, sources)
            for start in range(0, source_length, positions)
        ]

    def _compute(self, query: Tensor, features: Tensor | None, block: Block, keys: Tensor | None = None) -> Tensor:
        """Return a block's hidden layer (sources, queries, positions, K), for a query from `_with_gain`."""
        keys = _cut(self._keys, block) if keys is None else keys
        query = _cut_sources(query, block)
        total = torch.add(query, keys, alpha=self._gain, out=keys.new_empty(*query.shape[:2], *keys.shape[2:]))
        if features is not None:
            if features.shape[-1] == 1:  # a matmul with inner size 1 is slow
                total.addcmul_(_cut(features, block), self._weight)
            else:
                total.flatten(0, 2).addmm_(_cut(features, block).flatten(0, 2), self._weight)
        return getattr(total, f"{self._activation}_")()  # type: ignore[no-any-return]

    def _to_derivative(self, hidden: Tensor) -> Tensor:
        """Overwrite the hidden layer with the activation's derivative."""
        if self._activation == "sigmoid":
            return hidden.addcmul_(hidden, hidden, value=-1)
        if self._activation == "tanh":
            return torch.addcmul(hidden.new_ones(()), hidden, hidden, value=-1, out=hidden)
        return hidden.sign_()

    def _with_gain(self, query: Tensor) -> Tensor:
        return (query if self._gain == 1 else query + query).unsqueeze(2)

    def scores(self, step: Step) -> Tensor:
        query = self._with_gain(step.query)
        blocks = self._blocks(step.query.shape[1])
        if blocks == [None]:
            return self._compute(query, step.features, None) @ self._vector
        result = query.new_empty(*query.shape[:2], self._keys.shape[2])
        for block in blocks:
            _cut(result, block).copy_(self._compute(query, step.features, block) @ self._vector)
        return result

    def shift(self) -> Tensor:
        """Return the constant that `scores` leaves out when a sigmoid stands in for tanh."""
        return self._vector.sum() * ((1 - self._gain) / 2)

    def step_gradients(self, step: Step, grad_scores: Tensor, need_features: bool) -> tuple[Tensor, Tensor | None]:
        """Return the gradients of the query and the features."""
        query = self._with_gain(step.query)
        grads = grad_scores.unsqueeze(-1)
        need_features = need_features and step.features is not None
        if need_features and self._feature_slope is None:
            self._feature_slope = (self._weight * self._vector).T.contiguous()

        def of_block(block: Block) -> tuple[Tensor, Any]:
            derivative = self._to_derivative(self._compute(query, step.features, block))
            own = _cut(grads, block)
            return own.mT @ derivative, (derivative @ self._feature_slope) * own if need_features else None

        blocks = self._blocks(step.query.shape[1])
        if blocks == [None]:
            grad_query, grad_features = of_block(None)
        else:
            grad_query = torch.zeros_like(query)
            grad_features = query.new_empty(*grads.shape[:3], len(self._weight)) if need_features else None
            for block in blocks:
                for_query, for_features = of_block(block)
                _cut_sources(grad_query, block).add_(for_query)
                if grad_features is not None:
                    _cut(grad_features, block).copy_(for_features)
        return grad_query.squeeze(2) * self._slope, grad_features

    def shared_gradients(self, parts: FactorParts) -> AdditiveGradients:
        query = self._with_gain(parts.query)
        grads = parts.grad_scores.unsqueeze(-1)
        grad_keys = query.new_empty(self._keys.shape)
        grad_vector = torch.zeros_like(self._vector)
        grad_weight = None if self._weight is None else query.new_zeros(self._weight.shape)
        together = max(1, self._budget // max(1, self._keys.numel()))  # steps
        for block in self._blocks(queries=1):
            keys = _cut(self._keys, block).nan_to_num(0.0, 1e37, -1e37)  # padding's gradient is 0, but 0 * NaN is NaN
            sums = keys.new_zeros(keys.shape)
            for first in range(0, query.shape[1], together):
                steps = slice(first, first + together)
                features = None if parts.features is None else parts.features[:, steps]
                hidden = self._compute(query[:, steps], features, block, keys)
                own_grads = _cut(grads[:, steps], block)
                grad_vector.addmv_(hidden.flatten(0, 2).T, own_grads.flatten())
                derivative = self._to_derivative(hidden)
                if grad_weight is not None and features is not None:
                    grad_weight.addmm_((_cut(features, block) * own_grads).flatten(0, 2).T, derivative.flatten(0, 2))
                if together == 1:
                    sums.addcmul_(derivative, own_grads)
                else:
                    sums.add_(derivative.mul_(own_grads).sum(1, keepdim=True))
            torch.mul(sums, self._slope, out=_cut(grad_keys, block))
        if self._gain == 2:  # the scores' gradients sum to zero only up to rounding, which would bias every column
            grad_vector.mul_(2).sub_(parts.grad_scores.sum(dtype=torch.float64))
        grad_feature_weight = None if grad_weight is None else (grad_weight * self._slope).T.contiguous()
        return AdditiveGradients(grad_keys.squeeze(1), grad_vector, grad_feature_weight)


def shared_gradients(source: Source, score: str, factors: Tensor) -> AdditiveGradients:
    parts = split_factors(factors, source.factor_row, source.feature_width)
    # The vector's gradient is made of the hidden layer itself, and near zero the sigmoid loses that.
    exact = not (can_read(factors) and parts.query.numel() and parts.query.abs().amax((0, 1)).min() > _SMALL_QUERY)
    return HiddenLayer(source, score, exact).shared_gradients(parts)
