"""A form says what a tensor stands for: `activation(sum of terms) * factor`, or a concatenation of terms.

A form holds no tensors. It refers to its *leaves*, the tensors that are really computed, by their nodes in the graph.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.fx import Node

from .layouts import Layout, Shape

Convolution = tuple[Shape, Shape, Shape, int]  # (stride, padding, dilation, groups)


class Leaf(NamedTuple):
    node: Node
    shape: Shape
    is_parameter: bool  # or is made from parameters alone

    @property
    def leaves(self) -> list["Leaf"]:
        return [self]


class Projection(NamedTuple):
    """A `Projection` is a layer's result. Only its use shows whether it is of the keys or of location features."""

    input: Leaf
    input_layout: Layout
    weight: Leaf
    bias: Leaf | None
    shape: Shape
    dtype: torch.dtype
    inputs: int  # that each output reads
    columns: tuple[int, int] | None = None  # of the weight, for one part of a concatenation
    is_transposed: bool = False  # whether the weight is (inputs, outputs)
    convolution: Convolution | None = None  # None for a linear layer

    @property
    def leaves(self) -> list[Leaf]:
        return [leaf for leaf in (self.input, self.weight, self.bias) if leaf is not None]


class Term(NamedTuple):
    source: Leaf | Projection
    layout: Layout


class Form(NamedTuple):
    terms: tuple[Term, ...]
    activation: str | None = None
    factor: Term | None = None
    is_concatenation: bool = False  # along the last axis

    @property
    def is_sum(self) -> bool:
        return self.activation is None and self.factor is None and not self.is_concatenation

    @property
    def is_one_term(self) -> bool:
        return self.is_sum and len(self.terms) == 1

    @property
    def leaves(self) -> list[Leaf]:
        return [leaf for term in (*self.terms, self.factor) if term is not None for leaf in term.source.leaves]

    def map(self, change: Callable[[Term], Term]) -> "Form":
        factor = None if self.factor is None else change(self.factor)
        return self._replace(terms=tuple(map(change, self.terms)), factor=factor)

    def rearranged(self, change: Callable[[Layout, Shape], Layout], argument: Shape) -> "Form":
        return self.map(lambda term: Term(term.source, change(term.layout, argument)))


class Operand(NamedTuple):
    """An `Operand` is a tensor argument of a call."""

    form: Form
    shape: Shape
    is_leaf: bool

    @property
    def rank(self) -> int:
        return len(self.shape)


class Result(NamedTuple):
    """A `Result` holds the shape and dtype that a call returns."""

    shape: Shape
    dtype: torch.dtype


class Contraction(NamedTuple):
    """A `Contraction` is a product that is summed over some axes."""

    form: Form  # with a factor
    summed: frozenset[int]  # axes of the form
    result: Result
    is_matmul: bool  # if not, the module would have written the product out
    bias: Leaf | None = None  # of a layer with one output
