"""From the steps' factors to the gradients of the keys, the values and the score's parameters."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Backend, Options, Source, Step, StepGradients, Upstream
from attn_seq2seq_kernels.rows import split_factors, stack_halves

from ..deferred import join, outer_sum
from ..modes import cast, plain_gradients
from . import reference
from .source import select


class SharedGradients(NamedTuple):
    """A gradient, or whether one is needed, for each differentiable part of a `Source`."""

    keys: Any = None
    values: Any = None
    vector: Any = None
    feature_weight: Any = None
    bias: Any = None


def differentiable(source: Source) -> SharedGradients:
    return SharedGradients(source.keys, source.values, source.vector, source.feature_weight, source.bias)


class Call:
    """What steps of one kind need in backward. It lives as long as the graph, so it holds no tensors."""

    def __init__(self, load: Callable[..., Backend], name: str, options: Options, rows: slice | None = None) -> None:
        self._load, self._name, self.options = load, name, options
        self.rows = rows  # the sources that these steps attend to; None for all

    def load(self, source: Source, whole: bool = False) -> Backend:
        return self._load(self._name, source if whole else self.attended(source), self.options)

    def attended(self, source: Source) -> Source:
        return source if self.rows is None else select(source, self.rows)


class Factors:
    """A `deferred.Factors`, and the backward steps that leave them.

    Its source is the one that the first of them got back from autograd: checked for edits, and through any hooks.
    """

    def __init__(self, saved: Sequence[Any]) -> None:
        self.source = Source(*saved)
        self._backends: dict[Call, Backend] = {}
        self._steps: list[tuple[Call, Tensor]] = []
        self._formed = SharedGradients()  # the sum of what `add_by_formula` has found

    def add(self, call: Call, step: Step, saved: Tensor, upstream: Upstream, need_features: bool) -> StepGradients:
        backend = self._backends.get(call)
        if backend is None:
            backend = self._backends[call] = call.load(self.source)
        found = backend.backward(step, saved, upstream, need_features)
        self._steps.append((call, found.factors))
        return found

    def add_by_formula(self, call: Call, step: Step, upstream: Upstream) -> tuple[Tensor | None, Tensor | None]:
        """For a pass that is differentiated or batched in its turn. Gives the query's and the features' gradients."""

        def attention(query: Tensor, features: Tensor | None, *shared: Any) -> tuple[Tensor, Tensor | None]:
            source = call.attended(self.source.replace(**SharedGradients(*shared)._asdict()))
            return reference.as_a_backend(source, Step(query, features, step.keep_mask), call.options)

        inputs = (step.query, step.features, *differentiable(self.source))
        query, features, *shared = plain_gradients(attention, inputs, upstream)
        self._formed = _add(self._formed, shared)
        return query, features

    def finish(self, needs: Sequence[bool]) -> SharedGradients:
        if not self._steps:
            return self._formed
        call, backend = next(iter(self._backends.items()))
        if call.rows is not None:
            backend = call.load(self.source, whole=True)
        return _add(self._formed, _shared_gradients(backend, self.source, self._gather(), SharedGradients(*needs)))

    def _gather(self) -> Tensor:
        """(B, queries of all steps, width), with zeros for the sources that a step left out."""
        tensors = [tensor for _, tensor in self._steps]
        if all(call.rows is None for call, _ in self._steps):
            return join(tensors, 1)
        queries = [tensor.shape[1] for tensor in tensors]
        factors = tensors[0].new_zeros(len(self.source.keys), sum(queries), self.source.factor_row.width)
        for (call, tensor), target in zip(self._steps, factors.split(queries, 1), strict=True):
            target[call.rows or slice(None)] = tensor
        return factors


def _add(left: Sequence[Any], right: Sequence[Any]) -> SharedGradients:
    return SharedGradients(*[b if a is None else a if b is None else a + b for a, b in zip(left, right, strict=True)])


def _shared_gradients(backend: Backend, source: Source, factors: Tensor, needs: SharedGradients) -> SharedGradients:
    row, dtype = source.factor_row, source.keys.dtype
    if source.vector is None and source.values is None:
        return SharedGradients(_expand(*stack_halves(factors, row), dtype) if needs.keys else None)
    parts = split_factors(factors, row, source.feature_width)
    keys: Any
    keys = values = vector = feature_weight = None
    if source.vector is None:
        keys = _expand(parts.grad_scores, parts.query, dtype) if needs.keys else None
    elif needs.keys or needs.vector or needs.feature_weight:
        keys, vector, feature_weight = backend.additive_gradients(factors)
    if needs.keys if source.values is None else needs.values:
        values = _expand(parts.weights, parts.grad_context, dtype)
        if source.values is None:
            keys, values = values + keys, None
    bias = torch.zeros_like(source.bias) if needs.bias and source.bias is not None else None
    return SharedGradients(keys, values, vector, feature_weight, bias)


def _expand(per_position: Tensor, per_column: Tensor, dtype: torch.dtype) -> Tensor:
    # In the keys' dtype: the matmul still sums in fp32, and writes the result once.
    return outer_sum(cast(per_position, dtype), cast(per_column, dtype))
