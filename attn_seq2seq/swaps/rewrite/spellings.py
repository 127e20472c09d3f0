"""The calls that attention is written with, and what each means. A new spelling is a few lines here.

Each takes the `Setting`, and then the call's own arguments with an `Operand` for each tensor. It gives what is to be
put off, or a contraction, or raises `NoMatchError`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import layouts
from .forms import Contraction, Form, Later, Leaf, Operand, Projection, Term
from .layouts import Shape, require

_SMALLEST_SHARE = 16  # a tensor under this share of the module's largest argument is not worth putting off


class Setting(NamedTuple):
    largest: int  # elements in the module's largest argument
    autocast: torch.dtype | None
    device_type: str

    def is_large(self, *shapes: Shape) -> bool:
        return max(map(math.prod, shapes)) * _SMALLEST_SHARE >= self.largest

    def matmul_dtype(self, *operands: Operand | None) -> torch.dtype:
        dtypes = {operand.dtype for operand in operands if operand is not None}
        if self.autocast is not None and torch.float64 not in dtypes:
            return self.autocast
        require(len(dtypes) == 1)
        return dtypes.pop()


Spelling = Callable[..., Any]
SPELLINGS: dict[Any, Spelling] = {}
# Each of these is read as another call. The first kind uses only its second argument's shape.
BY_SHAPE = {Tensor.expand_as: Tensor.expand, Tensor.view_as: Tensor.view, Tensor.reshape_as: Tensor.reshape}
OUT_OF_PLACE: dict[Any, Any] = {Tensor.add_: torch.add, Tensor.mul_: torch.mul}
OUT_OF_PLACE |= {Tensor.tanh_: torch.tanh, torch.tanh_: torch.tanh, Tensor.relu_: torch.relu, torch.relu_: torch.relu}


def spelt(*names: str, pass_function: bool = False) -> Callable[[Spelling], Spelling]:
    """Register for torch's functions, methods and properties of these names."""

    def register(spelling: Spelling) -> Spelling:
        for name in names:
            for owner in (torch, Tensor, functional):
                found = getattr(owner, name, None)
                function = found if callable(found) else getattr(found, "__get__", None)
                if function is not None:
                    SPELLINGS[function] = functools.partial(spelling, function) if pass_function else spelling
        return spelling

    return register


# Axes. A real tensor is put off only where the call would copy or repeat it.


def _shape_after(function: Any, shape: Shape, args: Sequence[Any], kwargs: dict[str, Any]) -> Shape:
    """Torch reads the arguments, on a tensor that holds nothing, and of which any reshape is a view."""
    require(not any(isinstance(argument, (Operand, torch.dtype)) for argument in (*args, *kwargs.values())))
    try:
        return tuple(function(torch.empty((), device="meta").expand(shape), *args, **kwargs).shape)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:  # the real call will say what is wrong
        raise layouts.NoMatchError from error


@spelt("view", "reshape", "squeeze", "unsqueeze", "flatten", "unflatten", pass_function=True)
def _reshape(function: Any, setting: Setting, input: Operand, *args: Any, **kwargs: Any) -> Later:
    may_copy = function in (torch.reshape, Tensor.reshape) and not input.is_contiguous
    require(input.is_pending or (may_copy and setting.is_large(input.shape)))
    shape = _shape_after(function, input.shape, args, kwargs)
    if not input.form.is_concatenation:
        return Later(input.form.rearranged(layouts.reshape, shape), shape, input.dtype, may_alias=True)
    require(shape[-1:] == input.shape[-1:])

    def with_its_own_width(term: Term) -> Term:
        return Term(term.source, layouts.reshape(term.layout, (*shape[:-1], layouts.shape_of(term.layout)[-1])))

    return Later(input.form.map(with_its_own_width), shape, input.dtype, may_alias=True)


@spelt("__getitem__", pass_function=True)
def _add_axes(function: Any, setting: Setting, input: Operand, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    require(all(part is None or part is ... or isinstance(part, slice) for part in parts))
    return _reshape(function, setting, input, index)


@spelt("permute", "transpose", "swapaxes", "movedim", "t", "T", "mT", pass_function=True)
def _permute(function: Any, _: Setting, input: Operand, *args: Any, **kwargs: Any) -> Later:
    require(input.is_pending)
    order = _shape_after(function, tuple(range(input.rank)), args, kwargs)  # each axis has its number as its size
    require(not input.form.is_concatenation or order[-1] == input.rank - 1)
    shape = tuple(input.shape[axis] for axis in order)
    return Later(input.form.rearranged(layouts.permute, order), shape, input.dtype, may_alias=True)


@spelt("contiguous")
def _contiguous(setting: Setting, input: Operand) -> Later:
    require(input.is_pending or (not input.is_contiguous and setting.is_large(input.shape)))
    return Later(input.form, input.shape, input.dtype, may_alias=True)


def _tiled(input: Operand, shape: Shape) -> Later:
    require(math.prod(shape) and not input.form.is_concatenation)
    return Later(input.form.rearranged(layouts.tile, shape), shape, input.dtype, may_alias=True)


@spelt("expand", "broadcast_to", pass_function=True)
def _expand(function: Any, _: Setting, input: Operand, *args: Any, **kwargs: Any) -> Later:
    return _tiled(input, _shape_after(function, input.shape, args, kwargs))


@spelt("repeat", "tile")
def _repeat(_: Setting, input: Operand, *counts: Any) -> Later:
    counts = counts[0] if len(counts) == 1 and type(counts[0]) is tuple else counts
    require(len(counts) >= input.rank and all(type(count) is int and count > 0 for count in counts))
    sizes = (1,) * (len(counts) - input.rank) + input.shape
    return _tiled(input, tuple(size * count for size, count in zip(sizes, counts, strict=True)))


@spelt("repeat_interleave")
def _repeat_one(setting: Setting, input: Operand, repeats: Any, dim: Any) -> Any:
    require(type(dim) is int and -input.rank <= dim < input.rank and input.shape[dim] == 1)
    return _repeat(setting, input, *[repeats if axis == dim % input.rank else 1 for axis in range(input.rank)])


# Elementwise.


def _broadcast(setting: Setting, input: Any, other: Any) -> tuple[Form, Form, Shape, torch.dtype]:
    """Two real tensors are put off only if one is spread along the other."""
    require(isinstance(input, Operand) and isinstance(other, Operand) and input.rank and other.rank)
    small, large = sorted((math.prod(input.shape), math.prod(other.shape)))
    require(input.is_pending or other.is_pending or (1 < small < large and setting.is_large((large,))))
    require(not (input.form.is_concatenation or other.form.is_concatenation))
    pairs = list(itertools.zip_longest(input.shape[::-1], other.shape[::-1], fillvalue=1))
    require(all(one == another or 1 in (one, another) for one, another in pairs))
    shape = tuple(map(max, pairs))[::-1]
    left, right = (operand.form.rearranged(layouts.tile, shape) for operand in (input, other))
    return left, right, shape, torch.promote_types(input.dtype, other.dtype)


@spelt("add", "__add__", "__radd__")
def _add(setting: Setting, input: Any, other: Any, *, alpha: Any = 1) -> Later:
    left, right, shape, dtype = _broadcast(setting, input, other)
    require(alpha == 1 and left.is_sum and right.is_sum)
    return Later(Form(left.terms + right.terms), shape, dtype)


def _product(left: Form, right: Form) -> Form:
    if right.activation is not None:
        left, right = right, left
    require(right.is_one_term and left.factor is None and (left.activation is not None or left.is_one_term))
    return left._replace(factor=right.terms[0])


@spelt("mul", "multiply", "__mul__", "__rmul__")
def _multiply(setting: Setting, input: Any, other: Any) -> Later:
    left, right, shape, dtype = _broadcast(setting, input, other)
    return Later(_product(left, right), shape, dtype)


@spelt("tanh", "relu", pass_function=True)
def _activate(function: Any, _: Setting, input: Operand, inplace: bool = False) -> Later:
    require(input.form.is_sum and len(input.form.terms) > 1 and not inplace)
    return Later(input.form._replace(activation=function.__name__), input.shape, input.dtype)


@spelt("cat", "concat", "concatenate")
def _concatenate(_: Setting, tensors: Sequence[Operand], dim: int = 0) -> Later:
    require(any(part.is_pending for part in tensors))
    first = tensors[0]
    require(first.rank and dim in (-1, first.rank - 1))
    require(all(part.rank == first.rank and part.shape[:-1] == first.shape[:-1] for part in tensors))
    require(all(part.form.is_one_term and isinstance(part.form.terms[0].source, Leaf) for part in tensors))
    dtype = functools.reduce(torch.promote_types, [part.dtype for part in tensors])
    shape = (*first.shape[:-1], sum(part.shape[-1] for part in tensors))
    return Later(Form(tuple(part.form.terms[0] for part in tensors), is_concatenation=True), shape, dtype)


# Products.


@spelt("sum")
def _sum(setting: Setting, input: Operand, dim: Any, keepdim: bool = False) -> Contraction:
    dims = dim if type(dim) is tuple else (dim,)
    require(input.form.factor and all(type(axis) is int and -input.rank <= axis < input.rank for axis in dims))
    summed = frozenset(axis % input.rank for axis in dims)
    shape = [1 if axis in summed else size for axis, size in enumerate(input.shape) if keepdim or axis not in summed]
    is_widened = setting.autocast is not None and setting.device_type != "cpu" and input.dtype != torch.float64
    return Contraction(input.form, summed, tuple(shape), torch.float32 if is_widened else input.dtype, is_matmul=False)


def _by_labels(setting: Setting, left: Operand, right: Operand, labels: Sequence[str]) -> Any:
    """The product that `einsum` gives for these labels of (left, right, result)."""
    left_labels, right_labels, kept = labels
    require(all(len(set(own)) == len(own) for own in labels) and set(kept) <= set(left_labels + right_labels))
    require((left.rank, right.rank) == (len(left_labels), len(right_labels)))
    sizes: dict[str, int] = {}
    for label, size in zip(left_labels + right_labels, left.shape + right.shape, strict=True):
        known = sizes.get(label, size)
        require(size == known or (1 in (size, known) and label in kept))
        sizes[label] = max(size, known)
    summed = "".join(label for label in sizes if label not in kept)

    for input, weight, own, other in (
        (left, right, left_labels, right_labels),
        (right, left, right_labels, left_labels),
    ):
        is_a_layer = own == kept[:-1] + summed and sorted(other) == sorted(summed + kept[-1:]) and len(other) == 2
        if is_a_layer and len(summed) == 1 and not weight.is_pending and _leaf(weight).is_parameter:
            return _layer(setting, input, weight, None, is_transposed=other[0] == summed)

    require(left.is_pending or right.is_pending or setting.is_large(left.shape, right.shape))
    whole = kept + summed
    shape = tuple(sizes[label] for label in whole)

    def spread(operand: Operand, own: str) -> Form:
        require(not operand.form.is_concatenation)
        order = tuple(own.index(label) for label in whole if label in own)
        with_all_axes = tuple(operand.shape[own.index(label)] if label in own else 1 for label in whole)
        form = operand.form.rearranged(layouts.permute, order).rearranged(layouts.reshape, with_all_axes)
        return form.rearranged(layouts.tile, shape)

    form = _product(spread(left, left_labels), spread(right, right_labels))
    axes = frozenset(range(len(kept), len(whole)))
    return Contraction(form, axes, shape[: len(kept)], setting.matmul_dtype(left, right), is_matmul=True)


@spelt("matmul", "__matmul__")
def _matmul(setting: Setting, input: Operand, other: Any) -> Any:
    require(isinstance(other, Operand) and input.rank and other.rank)
    left_batch, right_batch = ("abcd"[: max(operand.rank - 2, 0)][::-1] for operand in (input, other))
    row = "i" if input.rank > 1 else ""
    column = "j" if other.rank > 1 else ""
    labels = left_batch + row + "k", right_batch + "k" + column, max(left_batch, right_batch, key=len) + row + column
    return _by_labels(setting, input, other, labels)


@spelt("bmm")
def _bmm(setting: Setting, input: Operand, mat2: Operand) -> Any:
    require(input.shape[:1] == mat2.shape[:1])
    return _by_labels(setting, input, mat2, ("bik", "bkj", "bij"))


@spelt("mm")
def _mm(setting: Setting, input: Operand, mat2: Operand) -> Any:
    return _by_labels(setting, input, mat2, ("ik", "kj", "ij"))


@spelt("mv")
def _mv(setting: Setting, input: Operand, vec: Operand) -> Any:
    return _by_labels(setting, input, vec, ("ik", "k", "i"))


@spelt("einsum")
def _einsum(setting: Setting, equation: Any, *operands: Any) -> Any:
    operands = operands[0] if len(operands) == 1 and type(operands[0]) is tuple else operands
    require(isinstance(equation, str) and len(operands) == 2 and "->" in equation and "." not in equation)
    labels = equation.replace(" ", "").replace("->", ",").split(",")
    require(len(labels) == 3)
    return _by_labels(setting, operands[0], operands[1], labels)


# Layers.


def _leaf(operand: Operand) -> Leaf:
    require(not operand.is_pending)
    return operand.form.terms[0].source  # type: ignore[return-value]


def _energy(setting: Setting, input: Operand, weight: Operand, bias: Operand | None, axis: int) -> Contraction:
    """A layer with one output, over a hidden layer."""
    require(input.form.activation is not None and input.form.factor is None)
    along_axis = tuple(size if index == axis else 1 for index, size in enumerate(input.shape))
    vector = Term(_leaf(weight), layouts.tile(layouts.dense(along_axis), input.shape))
    shape = (*input.shape[:axis], 1, *input.shape[axis + 1 :])
    dtype = setting.matmul_dtype(input, weight, bias)
    form = input.form._replace(factor=vector)
    return Contraction(
        form, frozenset([axis]), shape, dtype, is_matmul=True, bias=None if bias is None else _leaf(bias)
    )


@spelt("linear")
def _linear(setting: Setting, input: Operand, weight: Operand, bias: Operand | None = None) -> Any:
    return _layer(setting, input, weight, bias, is_transposed=False)


def _layer(setting: Setting, input: Operand, weight: Operand, bias: Operand | None, is_transposed: bool) -> Any:
    """Over a concatenation it is a sum, with a term for each part. A part that is only repeated is projected once."""
    require(input.rank > 1 and weight.rank == 2)
    outputs, inputs = weight.shape[::-1] if is_transposed else weight.shape
    require(input.shape[-1] == inputs and (bias is None or bias.shape == (outputs,)))
    if outputs == 1:
        return _energy(setting, input, weight, bias, input.rank - 1)
    shape = (*input.shape[:-1], outputs)
    require(setting.is_large(shape, input.shape) and (input.form.is_concatenation or input.form.is_one_term))
    dtype = setting.matmul_dtype(input, weight, bias)
    terms = []
    start = 0
    for source, (*leading, last) in input.form.terms:
        require(not layouts.repeats((last,)))
        if not isinstance(source, Leaf):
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
            dtype=dtype,
            inputs=width,
            columns=(start, start + width) if input.form.is_concatenation else None,
            is_transposed=is_transposed,
        )
        *own_rows, own_last = layouts.dense(projection.shape)
        moved = dict(zip(itertools.chain(*rows), itertools.chain(*own_rows), strict=True))
        own_leading = [tuple(moved.get(factor, factor) for factor in axis) for axis in leading]
        terms.append(Term(projection, (*own_leading, own_last)))
        start += width
    return Later(Form(tuple(terms)), shape, dtype, is_a_layer=True)


@spelt("conv1d", "conv2d")
def _convolve(
    setting: Setting,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """Only one that keeps the positions."""
    require(input.rank == weight.rank > 2 and groups == 1 and not isinstance(padding, str))
    outputs, channels, *kernel = weight.shape
    require(input.shape[1] == channels and (bias is None or bias.shape == (outputs,)))
    stride, padding, dilation = (_per_axis(given, len(kernel)) for given in (stride, padding, dilation))
    reaches = [gap * (size - 1) for gap, size in zip(dilation, kernel, strict=True)]
    require(set(stride) == {1} and reaches == [2 * margin for margin in padding])
    if outputs == 1:
        require(not any(reaches))
        return _energy(setting, input, weight, bias, 1)
    shape = (input.shape[0], outputs, *input.shape[2:])
    source, layout = input.form.terms[0]
    if not (input.form.is_one_term and isinstance(source, Leaf) and setting.is_large(shape)):
        raise layouts.NoMatchError
    projection = Projection(
        input=source,
        input_layout=layout,
        weight=_leaf(weight),
        bias=None if bias is None else _leaf(bias),
        shape=shape,
        dtype=setting.matmul_dtype(input, weight, bias),
        inputs=channels * math.prod(kernel),
        convolution=(stride, padding, dilation, groups),
    )
    return Later(Form((Term(projection, layouts.dense(shape)),)), shape, projection.dtype, is_a_layer=True)


def _per_axis(given: Any, rank: int) -> Shape:
    sizes = given if type(given) is tuple else (given,)
    require(len(sizes) in (1, rank))
    return sizes * rank if len(sizes) == 1 else sizes
