"""From the steps' factors to the gradients of the keys, the values and the score's parameters."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Backend, Options, Source
from attn_seq2seq_kernels.rows import split_factors, stack_halves

from ..deferred import join, outer_sum
from ..modes import cast


class SharedGradients(NamedTuple):
    """A gradient, or whether one is needed, for each differentiable part of a `Source`."""

    keys: Any = None
    values: Any = None
    vector: Any = None
    feature_weight: Any = None
    bias: Any = None


def differentiable(source: Source) -> SharedGradients:
    return SharedGradients(source.keys, source.values, source.vector, source.feature_weight, source.bias)


class _Lent:
    """A source as a backward step got it back from autograd: checked for edits, and through any hooks."""

    def __init__(self, source: Source) -> None:
        self.source = source


class Call:
    """What steps of one kind need in backward, apart from tensors. It lives as long as the graph, so it holds none."""

    def __init__(self, backend: Backend, options: Options, rows: slice | None = None) -> None:
        self.backend, self.options = backend, options
        self.rows = rows  # the sources that these steps attend to; None for all
        self._lent: weakref.ref[_Lent] | None = None

    def lend(self, source: Source) -> _Lent:
        """One for all steps, since a hook may give each a copy of its own."""
        lent = None if self._lent is None else self._lent()
        if lent is None:
            lent = _Lent(source)
            self._lent = weakref.ref(lent)
        return lent


class Factors(NamedTuple):
    """A `deferred.Factors`."""

    tensor: Tensor
    call: Call
    lent: _Lent

    @staticmethod
    def finish(steps: list["Factors"], needs: Sequence[bool]) -> SharedGradients:
        source = steps[0].lent.source
        factors = gather([(step.call.rows, step.tensor) for step in steps], source)
        return shared_gradients(steps[0].call.backend, source, factors, SharedGradients(*needs))


def gather(steps: list[tuple[slice | None, Tensor]], source: Source) -> Tensor:
    """(B, queries of all steps, width) from each step's sources and factors, with zeros for those that it left out."""
    tensors = [tensor for _, tensor in steps]
    if all(rows is None for rows, _ in steps):
        return join(tensors, 1)
    queries = [tensor.shape[1] for tensor in tensors]
    factors = tensors[0].new_zeros(len(source.keys), sum(queries), source.factor_row.width)
    for (rows, tensor), target in zip(steps, factors.split(queries, 1), strict=True):
        target[rows or slice(None)] = tensor
    return factors


def shared_gradients(backend: Backend, source: Source, factors: Tensor, needs: SharedGradients) -> SharedGradients:
    row, dtype = source.factor_row, source.keys.dtype
    if source.vector is None and source.values is None:
        return SharedGradients(_expand(*stack_halves(factors, row), dtype) if needs.keys else None)
    parts = split_factors(factors, row, source.feature_width)
    keys: Any
    keys = values = vector = feature_weight = None
    if source.vector is None:
        keys = _expand(parts.grad_scores, parts.query, dtype) if needs.keys else None
    elif needs.keys or needs.vector or needs.feature_weight:
        keys, vector, feature_weight = backend.additive_gradients(source, factors)
    if needs.keys if source.values is None else needs.values:
        values = _expand(parts.weights, parts.grad_context, dtype)
        if source.values is None:
            keys, values = values + keys, None
    bias = torch.zeros_like(source.bias) if needs.bias and source.bias is not None else None
    return SharedGradients(keys, values, vector, feature_weight, bias)


def _expand(per_position: Tensor, per_column: Tensor, dtype: torch.dtype) -> Tensor:
    # In the keys' dtype: the matmul still sums in fp32, and writes the result once.
    return outer_sum(cast(per_position, dtype), cast(per_column, dtype))
