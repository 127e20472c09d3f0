"""Extend the eager backend to the halves of a step, to heads, and to standing in for kernels that have failed."""

import math
from typing import Any

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import (
    AdditiveGradients,
    Backend,
    Options,
    Results,
    Source,
    Step,
    StepFields,
    StepGradients,
    Upstream,
    result_shapes,
    source_for,
)

from ..modes import cast
from . import eager
from .reference import head_of_source, head_of_step, stack_heads


def load(source: Source, options: Options) -> Backend:
    """Return the eager backend for these options, on a source from `eager.prepare`."""
    if source.has_heads:
        return _PerHead(source, options)
    if options.part == "attend":
        return eager.Attend(source, options)
    return (_Scores if options.part == "scores" else _Sum)(source_for(source, options.part), options)


class _Scores(eager.Attend):
    def __init__(self, source: Source, options: Options) -> None:
        super().__init__(source, options)
        self._shift = None if self._hidden is None else self._hidden.shift()
        if self._shift is not None and source.bias is not None:
            self._shift += source.bias.detach().reshape(())

    def _forward(self, step: Step, keep: Tensor | None) -> Results:
        scores = self._scores(self._source, step)
        if self._shift is not None:
            scores = scores.add(self._shift, alpha=self._options.scale)
        return None, eager.masked(scores, keep), None

    def _grad_scores(self, source: Source, weights: Tensor, grad_context: Tensor, grad_weights: Any) -> Any:
        return grad_weights


class _Sum(eager.Attend):
    def _forward(self, step: Step, keep: Tensor | None) -> Results:
        weights = step.weights if keep is None else torch.where(keep, step.weights, 0.0)
        context = torch.bmm(weights, self._source.summed)
        if keep is not None and eager.may_read_values(context) and not eager.is_finite(context):
            context = torch.bmm(weights, self._without_padding(step, keep).summed)
        return context, None, None

    def _backward(
        self, step: Step, keep: Tensor | None, saved: Tensor | None, upstream: Any, need_features: bool
    ) -> StepGradients:
        weights = step.weights
        grad_context, _ = upstream
        grad_weights = torch.bmm(grad_context, self._columns)
        if keep is not None:
            weights = torch.where(keep, weights, 0.0)
            grad_weights = torch.where(keep, grad_weights, 0.0)
        return grad_weights, None, torch.cat((grad_context, weights), -1)


class _PerHead:
    """Runs one head at a time: a matmul over all would copy keys that were split by `view` and `transpose`."""

    def __init__(self, source: Source, options: Options) -> None:
        self._heads = [load(head_of_source(source, head), options) for head in range(source.keys.shape[1])]

    def forward(self, given: StepFields) -> Results:
        step = Step(*given)
        found = [own.forward(head_of_step(step, head)) for head, own in enumerate(self._heads)]
        context, weights, saved = stack_heads(found)
        return context, weights, saved

    def backward(
        self, given: StepFields, saved: Tensor | None, upstream: Upstream, need_features: bool
    ) -> StepGradients:
        step = Step(*given)
        found = []
        for head, own in enumerate(self._heads):
            own_saved, context, weights = (None if tensor is None else tensor[:, head] for tensor in (saved, *upstream))
            found.append(own.backward(head_of_step(step, head), own_saved, (context, weights), need_features))
        query, features, factors = stack_heads(found)
        return query, features, factors

    def additive_gradients(self, factors: Tensor) -> AdditiveGradients:
        found = [own.additive_gradients(factors[:, head]) for head, own in enumerate(self._heads)]
        parameters = stack_heads([(each.vector, each.feature_weight) for each in found], 0)
        return AdditiveGradients(torch.stack([each.keys for each in found], 1), *parameters)


class EagerFallback:
    """This runs the eager backend in place of kernels that have failed, on a source that was prepared for them."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source = source
        self._options = options
        self._eager = load(eager.prepare(source), options)

    def forward(self, given: StepFields) -> Results:
        step = Step(*given)
        context, weights, _ = self._eager.forward(step)
        # Only its shape is needed: the backward step that follows is the fallback's too, and recomputes.
        shape = result_shapes(self._source, step.query, self._options).saved
        saved = None if shape is None else step.query.new_full(shape, math.nan, dtype=torch.float32)
        return context, weights, saved

    def backward(
        self, given: StepFields, saved: Tensor | None, upstream: Upstream, need_features: bool
    ) -> StepGradients:
        step = Step(*given)
        _, _, recomputed = self._eager.forward(step)
        query, features, factors = self._eager.backward(step, recomputed, upstream, need_features)
        features = None if step.features is None else cast(features, step.features.dtype)
        return cast(query, step.query.dtype), features, factors

    def additive_gradients(self, factors: Tensor) -> AdditiveGradients:
        found = self._eager.additive_gradients(factors)
        return found._replace(keys=cast(found.keys, self._source.keys.dtype))
