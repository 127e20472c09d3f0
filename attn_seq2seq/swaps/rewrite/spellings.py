"""Each function here reads one of the torch calls that attention is written with. Add one to support a new call.

Each takes the call's `Result`, and then its own arguments with an `Operand` for each tensor. It gives the `Form` of the
result, or a `Contraction`, or raises `NoMatchError`. Tracing has already shown that the call is valid.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import layouts
from .forms import Contraction, Form, Leaf, Operand, Projection, Result, Term
from .layouts import Shape, require

Spelling = Callable[..., Form | Contraction]
SPELLINGS: dict[object, Spelling] = {}


def functions_named(*names: str) -> list[object]:
    """List torch's functions and methods of these names, and Python's operators."""
    found = [getattr(owner, name, None) for name in names for owner in (torch, Tensor, functional, operator)]
    return list(filter(callable, found))


def spelling_of(*names: str, pass_function: bool = False) -> Callable[[Spelling], Spelling]:
    def register(spelling: Spelling) -> Spelling:
        for function in functions_named(*names):
            SPELLINGS[function] = functools.partial(spelling, function) if pass_function else spelling
        return spelling

    return register


# Axes.


@spelling_of("view", "reshape", "squeeze", "unsqueeze", "flatten", "unflatten", "contiguous")
def _reshape(result: Result, input: Operand, *args: object, **kwargs: object) -> Form:
    require(not any(isinstance(given, (torch.dtype, torch.memory_format)) for given in (*args, *kwargs.values())))
    if not input.form.is_concatenation:
        return input.form.rearranged(layouts.reshape, result.shape)
    require(result.shape[-1:] == input.shape[-1:])

    def with_its_own_width(term: Term) -> Term:
        return Term(term.source, layouts.reshape(term.layout, (*result.shape[:-1], layouts.shape_of(term.layout)[-1])))

    return input.form.map(with_its_own_width)


@spelling_of("__getitem__")
def _add_axes(result: Result, input: Operand, index: object) -> Form | Contraction:
    parts = index if isinstance(index, tuple) else (index,)
    require(all(part is None or part is ... or part == slice(None) for part in parts))
    return _reshape(result, input)


@spelling_of("permute", "transpose", "swapaxes", "movedim", "t", pass_function=True)
def _permute(function: Callable[..., Tensor], result: Result, input: Operand, *args: object, **kwargs: object) -> Form:
    numbered = torch.empty(tuple(range(input.rank)), device="meta")  # each axis has its number as its size
    order = tuple(function(numbered, *args, **kwargs).shape)
    require(not input.form.is_concatenation or order[-1] == input.rank - 1)
    return input.form.rearranged(layouts.permute, order)


@spelling_of("expand", "broadcast_to", "repeat", "tile")
def _tile(result: Result, input: Operand, *args: object, **kwargs: object) -> Form:
    require(not input.form.is_concatenation)
    return input.form.rearranged(layouts.tile, result.shape)


@spelling_of("repeat_interleave")
def _repeat_one(result: Result, input: Operand, repeats: object, dim: object) -> Form | Contraction:
    require(type(repeats) is int and type(dim) is int and input.shape[dim] == 1)
    return _tile(result, input)


# Elementwise.


def _broadcast(result: Result, input: object, other: object) -> tuple[Form, Form]:
    """Broadcast both operands' forms to the result. Two leaves match only if one is broadcast along the other."""
    if not (isinstance(input, Operand) and isinstance(other, Operand) and input.rank and other.rank):
        raise layouts.NoMatchError
    small, large = sorted((math.prod(input.shape), math.prod(other.shape)))
    require(not (input.is_leaf and other.is_leaf) or 1 < small < large)
    require(not (input.form.is_concatenation or other.form.is_concatenation))
    return input.form.rearranged(layouts.tile, result.shape), other.form.rearranged(layouts.tile, result.shape)


@spelling_of("add", "__add__", "__radd__")
def _add(result: Result, input: object, other: object, *, alpha: object = 1) -> Form:
    left, right = _broadcast(result, input, other)
    require(alpha == 1 and left.is_sum and right.is_sum)
    return Form(left.terms + right.terms)


def _product(left: Form, right: Form) -> Form:
    if right.activation is not None:
        left, right = right, left
    require(right.is_one_term and left.factor is None and (left.activation is not None or left.is_one_term))
    return left._replace(factor=right.terms[0])


@spelling_of("mul", "multiply", "__mul__", "__rmul__")
def _multiply(result: Result, input: object, other: object) -> Form:
    return _product(*_broadcast(result, input, other))


@spelling_of("tanh", "relu", pass_function=True)
def _activate(function: Callable[..., Tensor], _: Result, input: Operand, inplace: bool = False) -> Form:
    require(input.form.is_sum and len(input.form.terms) > 1 and not inplace)
    return input.form._replace(activation=function.__name__)


@spelling_of("cat", "concat", "concatenate")
def _concatenate(result: Result, tensors: Sequence[Operand], dim: int = 0) -> Form:
    require(dim in (-1, len(result.shape) - 1) and not all(part.is_leaf for part in tensors))
    require(all(part.form.is_one_term and isinstance(part.form.terms[0].source, Leaf) for part in tensors))
    return Form(tuple(part.form.terms[0] for part in tensors), is_concatenation=True)


# Products.


@spelling_of("sum")
def _sum(result: Result, input: Operand, dim: int | Sequence[int], keepdim: bool = False) -> Contraction:
    dims = dim if isinstance(dim, (tuple, list)) else (dim,)
    require(input.form.factor and all(type(axis) is int for axis in dims))
    return Contraction(input.form, frozenset(axis % input.rank for axis in dims), result, is_matmul=False)


def _by_labels(result: Result, left: Operand, right: Operand, labels: Sequence[str]) -> Form | Contraction:
    """Read the product that `einsum` computes for these labels of (left, right, result)."""
    left_labels, right_labels, kept = labels
    require(all(len(set(own)) == len(own) for own in labels))
    require((left.rank, right.rank) == (len(left_labels), len(right_labels)))
    sizes: dict[str, int] = {}
    for label, size in zip(left_labels + right_labels, left.shape + right.shape, strict=True):
        known = sizes.get(label, size)
        require(size == known or label in kept)
        sizes[label] = max(size, known)
    summed = "".join(label for label in sizes if label not in kept)

    for input, weight, own, other in (
        (left, right, left_labels, right_labels),
        (right, left, right_labels, left_labels),
    ):
        is_a_layer = own == kept[:-1] + summed and sorted(other) == sorted(summed + kept[-1:]) and len(other) == 2
        if is_a_layer and len(summed) == 1 and weight.is_leaf and _leaf(weight).is_parameter:
            return _layer(result, input, weight, None, is_transposed=other[0] == summed)

    whole = kept + summed
    shape = tuple(sizes[label] for label in whole)

    def spread(operand: Operand, own: str) -> Form:
        require(not operand.form.is_concatenation)
        order = tuple(own.index(label) for label in whole if label in own)
        with_all_axes = tuple(operand.shape[own.index(label)] if label in own else 1 for label in whole)
        form = operand.form.rearranged(layouts.permute, order).rearranged(layouts.reshape, with_all_axes)
        return form.rearranged(layouts.tile, shape)

    form = _product(spread(left, left_labels), spread(right, right_labels))
    return Contraction(form, frozenset(range(len(kept), len(whole))), result, is_matmul=True)


@spelling_of("matmul", "__matmul__", "bmm", "mm", "mv")
def _matmul(result: Result, input: Operand, other: Operand) -> Form | Contraction:
    left_batch, right_batch = ("abcd"[: max(operand.rank - 2, 0)][::-1] for operand in (input, other))
    row = "i" if input.rank > 1 else ""
    column = "j" if other.rank > 1 else ""
    labels = left_batch + row + "k", right_batch + "k" + column, max(left_batch, right_batch, key=len) + row + column
    return _by_labels(result, input, other, labels)


@spelling_of("einsum")
def _einsum(result: Result, equation: object, *operands: Any) -> Form | Contraction:
    operands = operands[0] if len(operands) == 1 and not isinstance(operands[0], Operand) else operands
    if not (isinstance(equation, str) and len(operands) == 2 and "->" in equation and "." not in equation):
        raise layouts.NoMatchError
    return _by_labels(result, operands[0], operands[1], equation.replace(" ", "").replace("->", ",").split(","))


# Layers.


def _leaf(operand: Operand) -> Leaf:
    require(operand.is_leaf)
    return operand.form.leaves[0]


def _energy(result: Result, input: Operand, weight: Operand, bias: Operand | None, axis: int) -> Contraction:
    """Read a layer with one output, over a hidden layer, as a contraction."""
    require(input.form.activation is not None and input.form.factor is None)
    along_axis = tuple(size if index == axis else 1 for index, size in enumerate(input.shape))
    form = input.form._replace(factor=Term(_leaf(weight), layouts.tile(layouts.dense(along_axis), input.shape)))
    return Contraction(form, frozenset([axis]), result, is_matmul=True, bias=None if bias is None else _leaf(bias))


@spelling_of("linear")
def _linear(result: Result, input: Operand, weight: Operand, bias: Operand | None = None) -> Form | Contraction:
    return _layer(result, input, weight, bias, is_transposed=False)


def _layer(
    result: Result, input: Operand, weight: Operand, bias: Operand | None, is_transposed: bool
) -> Form | Contraction:
    """Read a linear layer.

    Over a concatenation it is a sum with a term for each part, and a part that is only repeated is projected once.
    """
    require(input.rank > 1 and weight.rank == 2)
    outputs = result.shape[-1]
    require(input.shape[-1] == weight.shape[not is_transposed] and (bias is None or bias.shape == (outputs,)))
    if outputs == 1:
        return _energy(result, input, weight, bias, input.rank - 1)
    require(input.form.is_concatenation or input.form.is_one_term)
    terms = []
    start = 0
    for source, (*leading, last) in input.form.terms:
        if not isinstance(source, Leaf) or layouts.repeats((last,)):
            raise layouts.NoMatchError
        # An axis of size 1 stays, so that a batch can shrink to one source.
        rows: list[tuple[layouts.Factor, ...]] = []
        for axis in leading:
            rows += [(factor,) for factor in axis if factor[1]] or [()]
        width = layouts.shape_of((last,))[0]
        projection = Projection(
            input=source,
            input_layout=(*rows, last),
            weight=_leaf(weight),
            bias=None if bias is None or start else _leaf(bias),
            shape=(*layouts.shape_of(tuple(rows)), outputs),
            dtype=result.dtype,
            inputs=width,
            columns=(start, start + width) if input.form.is_concatenation else None,
            is_transposed=is_transposed,
        )
        *own_rows, own_last = layouts.dense(projection.shape)
        moved = dict(zip(itertools.chain(*rows), itertools.chain(*own_rows), strict=True))
        own_leading = [tuple(moved.get(factor, factor) for factor in axis) for axis in leading]
        terms.append(Term(projection, (*own_leading, own_last)))
        start += width
    return Form(tuple(terms))


@spelling_of("conv1d", "conv2d")
def _convolve(
    result: Result,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: int | Shape = 1,
    padding: int | Shape | str = 0,
    dilation: int | Shape = 1,
    groups: int = 1,
) -> Form | Contraction:
    """Read a convolution, if its output has the positions of its input."""
    if input.rank != weight.rank or groups != 1 or isinstance(padding, str):
        raise layouts.NoMatchError
    outputs, channels, *kernel = weight.shape
    stride, padding, dilation = (_per_axis(given, len(kernel)) for given in (stride, padding, dilation))
    reaches = [gap * (size - 1) for gap, size in zip(dilation, kernel, strict=True)]
    require(set(stride) == {1} and reaches == [2 * margin for margin in padding])
    if outputs == 1:
        require(not any(reaches))
        return _energy(result, input, weight, bias, 1)
    source, layout = input.form.terms[0]
    if not (input.form.is_one_term and isinstance(source, Leaf)):
        raise layouts.NoMatchError
    projection = Projection(
        input=source,
        input_layout=layout,
        weight=_leaf(weight),
        bias=None if bias is None else _leaf(bias),
        shape=result.shape,
        dtype=result.dtype,
        inputs=channels * math.prod(kernel),
        convolution=(stride, padding, dilation, groups),
    )
    return Form((Term(projection, layouts.dense(result.shape)),))


def _per_axis(given: int | Shape, rank: int) -> Shape:
    sizes = (given,) if isinstance(given, int) else tuple(given)
    return sizes * rank if len(sizes) == 1 else sizes


LAYERS = (_linear, _convolve, _matmul, _einsum)  # where these give a form, its terms are new projections
