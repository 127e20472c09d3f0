"""Apply a layer's affine maps, and form their deferred gradients."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeGuard, overload

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import LARGE_WEIGHT, ThinProduct

from .. import backends, compat, gate
from ..deferred import Handover, factors_of, hand_over_rows, join, outer_sum
from ..modes import is_recording


class Weights(NamedTuple):
    """`Weights` has one entry for each of a cell's parameters: the tensor, its gradient, or whether it needs one."""

    weight_hh: Any
    bias_hh: Any
    weight_ih: Any  # None: every step's input has been projected beforehand
    bias_ih: Any  # None also when the projected input includes it


DEFERRED = Weights(None, None, None, None)


class _Blas:
    """Torch's own matmuls replace the `ThinProduct` once a kernel has failed."""

    suits = staticmethod(lambda rows, weight: False)
    row_counts = staticmethod(lambda weight: ())
    row_counts_for = staticmethod(lambda outputs, inputs: ())
    forward = staticmethod(compat.linear)
    backward = staticmethod(torch.matmul)


def thin_kernels(backend: str, *weights: Tensor | None) -> ThinProduct | None:
    """Return the CPU's kernels for a few rows times a large weight, if they suit one of these weights."""
    for weight in weights:
        if weight is None or not weight.is_cpu or weight.dtype != torch.float32 or weight.numel() < LARGE_WEIGHT:
            continue
        name = backends.choose(backend, weight.device, weight.dtype)
        if backends.library_of(name) == "numba":
            thin: ThinProduct = backends.load_module(name, weight.device, "thin", _Blas)
            if thin.row_counts(weight):
                return thin
    return None


def thin_row_counts(shape: Sequence[int]) -> Collection[int]:
    """Return the numbers of rows at which the CPU's `ThinProduct` is used for a dense fp32 weight of this shape."""
    thin: ThinProduct = backends.load_module(backends.NUMBA_OR_EAGER, torch.device("cpu"), "thin", _Blas)
    return thin.row_counts_for(*shape)


def _is_thin(thin: ThinProduct | None, rows: Tensor, weight: Tensor, inner_axis: int) -> TypeGuard[ThinProduct]:
    """True if the thin kernels should multiply these tensors, which have passed `gate.admits`."""
    if thin is None or gate.ops_are_counted() or not gate.product_fits(rows, weight, inner_axis):
        return False
    return thin.suits(rows, weight)


def affine(thin: ThinProduct | None, inputs: Tensor, weight: Tensor, offset: Tensor | None) -> Tensor:
    """Return `inputs @ weight.T + offset`, where `offset` is a bias or has a row for each input."""
    if not _is_thin(thin, inputs, weight, inner_axis=1) or (offset is not None and offset.dtype != weight.dtype):
        return compat.linear(inputs, weight, offset)
    if offset is None or (gate.linear_fits(weight, offset) and offset.is_contiguous()):
        return thin.forward(inputs, weight, offset)
    return thin.forward(inputs, weight).add_(offset)


def input_gradient(thin: ThinProduct | None, grad: Tensor, weight: Tensor, add_to: Tensor | None = None) -> Tensor:
    if _is_thin(thin, grad, weight, inner_axis=0):
        return thin.backward(grad, weight) if add_to is None else add_to.add_(thin.backward(grad, weight))
    if add_to is None:
        return grad @ weight
    if gate.ops_are_counted():  # torch's FLOP counter does not know the in-place form
        return torch.addmm(add_to, grad, weight)
    return add_to.addmm_(grad, weight)


def project(
    weights: Weights, hidden: Tensor, inputs: Tensor | None, projected: Any, thin: ThinProduct | None = None
) -> tuple[Tensor, Tensor]:
    """Return the two inputs of a cell's gates: the affine maps of the input and of the hidden state."""
    if inputs is not None:
        projected = affine(thin, inputs, weights.weight_ih, weights.bias_ih if projected is None else projected)
    return projected, affine(thin, hidden, weights.weight_hh, weights.bias_hh)


class StepFactors(NamedTuple):
    grad_from_hidden: Tensor
    hidden: Tensor
    grad_from_input: Tensor
    inputs: Tensor | None  # None if their weight is absent or frozen


class CellFactors(list[StepFactors]):
    """These are the `deferred.Factors` of a cell's weight gradients. Each step may have any number of rows."""

    def hand_over(self) -> Handover:
        return hand_over_rows(self, CellFactors)

    def finish(self, needs: Sequence[bool]) -> Weights:
        wanted = Weights(*needs)
        grad_from_hidden, hidden, grad_from_input, inputs = map(list, zip(*self, strict=True))
        return Weights(
            *map_gradients(grad_from_hidden, hidden, wanted.weight_hh, wanted.bias_hh),
            *map_gradients(grad_from_input, inputs, wanted.weight_ih, wanted.bias_ih),
        )


class CopiedCellFactors(list[tuple[Tensor, Tensor, Tensor]]):
    """These `deferred.Factors` of a cell hold copies of each step's hidden state and inputs, which others may edit.

    The two are copied side by side, which takes one launch.
    """

    def __init__(self, hidden_size: int) -> None:
        self._hidden_size = hidden_size

    def add(self, step: StepFactors) -> None:
        copy = step.hidden.clone() if step.inputs is None else torch.cat((step.hidden, step.inputs), 1)
        self.append((step.grad_from_hidden, step.grad_from_input, copy))

    def finish(self, needs: Sequence[bool]) -> Weights:
        wanted = Weights(*needs)
        grad_from_hidden, grad_from_input, copies = map(list, zip(*self, strict=True))
        hidden, inputs = join(copies, 0).tensor_split([self._hidden_size], 1)
        return Weights(
            *map_gradients(grad_from_hidden, [hidden], wanted.weight_hh, wanted.bias_hh),
            *map_gradients(grad_from_input, [inputs], wanted.weight_ih, wanted.bias_ih),
        )


def weight_gradients(collector: object, step: StepFactors, needs: Sequence[bool]) -> Weights:
    """Return one step's weight gradients; or, given a collector, defer them to it and return None for each."""
    if collector is None:
        return CellFactors([step]).finish(needs)
    factors_of(collector, CellFactors).append(step)
    return DEFERRED


@overload
def own_copy(tensor: Tensor) -> Tensor: ...
@overload
def own_copy(tensor: None) -> None: ...
def own_copy(tensor: Tensor | None) -> Tensor | None:
    """Copy a deferred factor, since other nodes may edit the original. A step recorded for replay needs no copy."""
    return tensor if tensor is None or is_recording() else tensor.clone()


def map_gradients(
    grads: list[Tensor], inputs: list[Tensor], need_weight: bool, need_bias: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of an affine map's weight and bias, summed over the steps."""
    if not (need_weight or need_bias):
        return None, None
    grad = join(grads, 0)
    return outer_sum(grad, join(inputs, 0)) if need_weight else None, grad.sum(0) if need_bias else None
