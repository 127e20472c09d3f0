"""Tell from a contraction's axes which half of attention it is, the score or the weighted sum, however it was written.

The *large* operand, the keys or the values, varies along the batch and the positions. The small ones, the query or the
weights, vary along the batch and perhaps along queries of their own.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from attn_seq2seq_kernels.interface import MAX_FEATURES

from .forms import Contraction, Leaf, Projection, Term
from .layouts import Axis, Layout, NoMatchError, common_axes, dense, require, reshape, take

_MOST_QUERIES = 16  # per source; with more, a matmul is the better tool. No measurement is recorded
Group = Sequence[Axis]


class Half(NamedTuple):
    """A `Half` is a score or a weighted sum. Each of its terms has the layout that an `AttentionMemory` takes."""

    large: Term  # (B,S,K); for a product, the last axis is the one that is summed over
    small: tuple[Term, ...]  # their sum is the query, or the weights
    result: Layout
    dtype: torch.dtype
    is_matmul: bool
    activation: str | None = None
    vector: Term | None = None
    bias: Leaf | None = None
    location: Projection | None = None
    features: Layout = ()  # of what that layer multiplies by its weight

    @property
    def parameters(self) -> list[Leaf]:
        """List the leaves of the score's parameters, which a memory holds."""
        vector = [] if self.vector is None else self.vector.source.leaves
        others = self.bias, None if self.location is None else self.location.weight
        return vector + [leaf for leaf in others if leaf is not None]


def halves_of(contraction: Contraction) -> list[Half]:
    """List the ways to read a contraction, likeliest first. The caller knows which tensors are steady."""
    form = contraction.form
    assert form.factor is not None
    terms = (*form.terms, form.factor)
    axes = common_axes(tuple(term.layout for term in terms))
    summed = [axis for axis in axes if axis.within in contraction.summed]
    others = [axis for axis in axes if axis.within not in contraction.summed]
    require(summed)
    if form.activation is None:
        return [_product(contraction, terms, summed, others)]
    return [_additive(contraction, terms, summed, others, *roles) for roles in _roles(form.terms)]


def _product(contraction: Contraction, terms: Sequence[Term], summed: Group, others: Group) -> Half:
    """Read a contraction as a dot score or a weighted sum, which are the same product."""
    small, large = sorted((0, 1), key=lambda index: math.prod(terms[index].source.shape))
    require(all(axis.steps[small] and axis.steps[large] for axis in summed))
    batch, queries, own = _split(others, terms, large, [small])
    return Half(
        large=_laid_out(terms, large, [*batch, own, summed]),
        small=(_laid_out(terms, small, [*batch, *queries, summed]),),
        result=_result(contraction, others, [*batch, *queries, own]),
        dtype=contraction.result.dtype,
        is_matmul=contraction.is_matmul,
    )


def _additive(
    contraction: Contraction, terms: Sequence[Term], summed: Group, others: Group, keys: int, location: int | None
) -> Half:
    vector = len(terms) - 1
    query = [index for index in range(vector) if index not in (keys, location)]
    require(query and not any(axis.steps[vector] for axis in others))
    require(all(axis.steps[keys] and axis.steps[vector] for axis in summed))
    batch, queries, positions = _split(others, terms, keys, query)
    half = Half(
        large=_laid_out(terms, keys, [*batch, positions, summed]),
        small=tuple(_laid_out(terms, index, [*batch, *queries, summed]) for index in query),
        result=_result(contraction, others, [*batch, *queries, positions]),
        dtype=contraction.result.dtype,
        is_matmul=False,
        activation=contraction.form.activation,
        vector=_laid_out(terms, vector, [summed]),
        bias=contraction.bias,
    )
    require(isinstance(terms[vector].source, Leaf))
    if location is None:
        return half
    layer, layout = _laid_out(terms, location, [*batch, *queries, positions, summed])
    assert isinstance(layer, Projection)
    return half._replace(location=layer, features=_features(layer, layout))


def _roles(terms: Sequence[Term]) -> Iterator[tuple[int, int | None]]:
    """Yield each pair of indices of a sum's terms that could be the keys and the layer of location features."""
    sizes = [math.prod(term.source.shape) for term in terms]
    large = [index for index, size in enumerate(sizes) if size == max(sizes)]
    if len(large) == 1:
        yield large[0], None
        return
    inputs = {index: getattr(terms[index].source, "inputs", math.inf) for index in large}
    narrow = sorted((index for index in large if inputs[index] <= MAX_FEATURES), key=inputs.__getitem__)
    if len(large) > 2 or not narrow:
        raise NoMatchError("more than one term of its score has the size of the keys")
    for location in narrow:
        yield next(index for index in large if index != location), location


def _split(axes: Group, terms: Sequence[Term], large: int, small: list[int]) -> tuple[list[Group], list[Group], Group]:
    """Sort axes into the batch, which is two groups if it has heads; the queries; and the large operand's own."""
    batch = [axis for axis in axes if axis.steps[large] and any(axis.steps[index] for index in small)]
    queries = [axis for axis in axes if not axis.steps[large]]
    own = [axis for axis in axes if axis not in batch and axis not in queries]
    require(own and math.prod(axis.size for axis in queries) <= _MOST_QUERIES)
    require(not getattr(terms[large].source, "is_parameter", False))  # that is a layer, and not attention
    by_size = sorted(batch, key=lambda axis: -axis.size)
    return [[axis] for axis in by_size] if len(batch) == 2 else [batch], [queries] if queries else [], own


def _laid_out(terms: Sequence[Term], index: int, groups: Sequence[Group]) -> Term:
    return Term(terms[index].source, take(groups, index))


def _result(contraction: Contraction, others: Group, groups: Sequence[Group]) -> Layout:
    """Lay out a memory's result, whose axes are these groups, as the step expects it."""
    order = [axis for group in groups for axis in group]
    steps = {axis: math.prod(later.size for later in order[index + 1 :]) for index, axis in enumerate(order)}
    return reshape((tuple((axis.size, steps[axis]) for axis in others),), contraction.result.shape)


def _features(layer: Projection, layout: Layout) -> Layout:
    """Lay out the layer's input as its result is laid out."""
    channel = len(layer.shape) - 1 if layer.convolution is None else 1
    require(layout[-1] == dense(layer.shape)[channel])
    width, span = layer.shape[channel], math.prod(layer.shape[channel:])

    def narrowed(step: int) -> int:
        return step // width * layer.inputs if step >= span else step

    leading = [tuple((size, narrowed(step)) for size, step in axis) for axis in layout[:-1]]
    return *leading, dense((layer.inputs, span // width))[0]
