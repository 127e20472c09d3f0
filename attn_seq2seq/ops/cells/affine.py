"""A cell's two affine maps, and their deferred gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..deferred import factors_of, join, outer_sum


class Weights(NamedTuple):
    """The weights; or a gradient, or whether one is needed, for each."""

    weight_hh: Any
    bias_hh: Any
    weight_ih: Any  # None: every step's input has been projected beforehand
    bias_ih: Any  # None also when the projected input includes it


_DEFERRED = Weights(None, None, None, None)


def _affine(inputs: Tensor, weight: Tensor, offset: Tensor | None) -> Tensor:
    return torch.mm(inputs, weight.T) if offset is None else torch.addmm(offset, inputs, weight.T)


def project(weights: Weights, hidden: Tensor, inputs: Tensor | None, projected: Any) -> tuple[Tensor, Tensor]:
    """What the gates get: (from the input, from the hidden state)."""
    if inputs is not None:
        projected = _affine(inputs, weights.weight_ih, weights.bias_ih if projected is None else projected)
    return projected, _affine(hidden, weights.weight_hh, weights.bias_hh)


class StepFactors(NamedTuple):
    grad_from_hidden: Tensor
    hidden: Tensor
    grad_from_input: Tensor
    inputs: Any


class Factors(list[StepFactors]):
    """A `deferred.Factors`. Each step may have any number of rows."""

    def finish(self, needs: Sequence[bool]) -> Weights:
        wanted = Weights(*needs)
        grad_from_hidden, hidden, grad_from_input, inputs = map(list, zip(*self, strict=True))
        return Weights(
            *map_gradients(grad_from_hidden, hidden, wanted.weight_hh, wanted.bias_hh),
            *map_gradients(grad_from_input, inputs, wanted.weight_ih, wanted.bias_ih),
        )


def weight_gradients(collector: Any, step: StepFactors, needs: Sequence[bool]) -> Weights:
    """All None if there is a collector to leave them to."""
    if collector is None:
        return Factors([step]).finish(needs)
    factors_of(collector, Factors).append(step)
    return _DEFERRED


def map_gradients(grads: list[Tensor], inputs: list[Tensor], need_weight: bool, need_bias: bool) -> tuple[Any, Any]:
    """Of one map's weight and bias."""
    if not (need_weight or need_bias):
        return None, None
    grad = join(grads, 0)
    return outer_sum(grad, join(inputs, 0)) if need_weight else None, grad.sum(0) if need_bias else None
