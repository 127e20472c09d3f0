"""From the steps' factors to the gradients of the keys, the values and the score's parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Step, factor_widths

from .backends import Backend
from .deferred import join, outer_sum
from .modes import cast


def widths_of(step: Step) -> tuple[int, int, int, int, int]:
    _, source_length, key_width = step.keys.shape
    value_width = key_width if step.values is None else step.values.shape[2]
    feature_width = 0 if step.feature_weight is None else step.feature_weight.shape[1]
    return factor_widths(source_length, key_width, value_width, feature_width)


class SharedGradients:
    """A `deferred.Finish` for (keys, values, vector, feature_weight, bias)."""

    def __init__(self, backend: Backend, step: Step, score: str, bias_shape: tuple[int, ...] | None) -> None:
        self._backend, self._score, self._bias_shape = backend, score, bias_shape
        self.widths = widths_of(step)
        self._dtype, self._shared = step.keys.dtype, step.values is None
        # This object lives as long as the graph, so it holds the keys only if it must.
        self._step = None if score == "dot" else step

    def __call__(self, collected: list[list[Tensor]], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
        need_keys, need_values, need_vector, need_feature_weight, need_bias = needs
        factors = join(collected[0], 1)
        query, grad_scores, grad_context, weights, _ = factors.split_with_sizes(self.widths, -1)
        grad_keys = grad_values = grad_vector = grad_feature_weight = grad_bias = None
        if self._step is not None:
            if need_keys or need_vector or need_feature_weight:
                found = self._backend.additive_gradients(self._step, self._score, factors)
                grad_keys, grad_vector, grad_feature_weight = found
                if need_keys and self._shared:
                    grad_keys = grad_keys + self._expand(weights, grad_context)
            if need_bias and self._bias_shape is not None:
                grad_bias = factors.new_zeros(self._bias_shape)
        elif need_keys and self._shared:
            # [query | dScores] and [dContext | weights] are rows of the same form, so one matmul serves both.
            batch, steps, width = factors.shape
            right, left = factors.reshape(batch, 2 * steps, width // 2).split_with_sizes(self.widths[:2], -1)
            grad_keys = self._expand(left, right)
        elif need_keys:
            grad_keys = self._expand(grad_scores, query)
        if need_values:
            grad_values = self._expand(weights, grad_context)
        return grad_keys, grad_values, grad_vector, grad_feature_weight, grad_bias

    def _expand(self, per_position: Tensor, per_column: Tensor) -> Tensor:
        # In the keys' dtype: the matmul still sums in fp32, and writes the result once.
        dtype: torch.dtype = self._dtype
        return outer_sum(cast(per_position, dtype), cast(per_column, dtype))
