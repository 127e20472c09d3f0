"""A GRU step whose weight gradients wait for the end of the loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import backends, custom_ops, plain, reference
from .backends import Backend
from .deferred import Slots, join, outer_sum
from .modes import autocast_dtype, backward_needs_plain_ops, cast, direct_apply, needs_plain_ops, without_autocast
from .per_loop import Mode, Watch


class Weights(NamedTuple):
    weight_hh: Tensor
    bias_hh: Tensor | None
    weight_ih: Tensor | None  # None: every step's input has been projected beforehand
    bias_ih: Tensor | None  # None also when the projected input includes it


def _affine(inputs: Tensor, weight: Tensor, offset: Tensor | None) -> Tensor:
    return torch.mm(inputs, weight.T) if offset is None else torch.addmm(offset, inputs, weight.T)


def _project(hidden: Tensor, inputs: Tensor | None, projected: Any, weights: Sequence[Any]) -> tuple[Tensor, Tensor]:
    weight_hh, bias_hh, weight_ih, bias_ih = weights
    if inputs is not None:
        projected = _affine(inputs, weight_ih, bias_ih if projected is None else projected)
    return projected, _affine(hidden, weight_hh, bias_hh)


def _plain_step(hidden: Tensor, inputs: Tensor | None, projected: Tensor | None, *weights: Any) -> tuple[Tensor]:
    return (reference.gru_gates(*_project(hidden, inputs, projected, weights), hidden),)


def _weight_gradients(collected: list[list[Tensor]], needs: Sequence[bool]) -> list[Tensor | None]:
    """From (dGates, their input) for each affine map, the gradients in the order of `Weights`."""
    results: list[Tensor | None] = [None] * 4
    for weight in range(0, len(collected), 2):
        grad_gates = join(collected[weight], 0)
        if needs[weight]:
            results[weight] = outer_sum(grad_gates, join(collected[weight + 1], 0))
        if needs[weight + 1]:
            results[weight + 1] = grad_gates.sum(0)
    return results


class GRUStepNode(torch.autograd.Function):
    """Takes (backend, hidden, inputs, projected, *weights, *slots)."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, hidden: Tensor, inputs: Any, projected: Any, *rest: Any) -> Tensor:
        from_input, from_hidden = _project(hidden, inputs, projected, rest[:4])
        ctx.backend, ctx.slots = backend, len(rest) - 4
        ctx.save_for_backward(from_input, from_hidden, hidden, inputs, projected, *rest[:4])
        return backend.gru_forward(from_input, from_hidden, hidden)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        from_input, from_hidden, *arguments = ctx.saved_tensors
        hidden, inputs, _, weight_hh, _, weight_ih, _ = arguments
        needs = ctx.needs_input_grad
        with without_autocast(hidden.device.type):
            if backward_needs_plain_ops(upstream[0]):
                return None, *plain.gradients(_plain_step, arguments, upstream), *(None,) * ctx.slots
            grad_from_input, grad_from_hidden, direct = ctx.backend.gru_backward(
                from_input, from_hidden, hidden, upstream[0]
            )
            grad_hidden = direct.addmm_(grad_from_hidden, weight_hh) if needs[1] else None
            grad_inputs = torch.mm(grad_from_input, weight_ih) if needs[2] else None
        factors = (grad_from_hidden, hidden, grad_from_input, inputs)[: ctx.slots]
        return None, grad_hidden, grad_inputs, grad_from_input if needs[3] else None, None, None, None, None, *factors


_apply = direct_apply(GRUStepNode)


class _Prepared:
    def __init__(self, weights: Weights, requested: str, dtype: torch.dtype) -> None:
        self.weights = Weights(*[cast(weight, dtype) for weight in weights])
        self.backend = backends.choose(requested, weights.weight_hh.device, dtype)
        self._needs_gradient = any(weight is not None and weight.requires_grad for weight in self.weights)
        self._slots: dict[int, Slots] = {}

    def take_slots(self, rows: int) -> tuple[Tensor, ...]:
        if not self._needs_gradient:
            return ()
        if rows not in self._slots:
            matrices = [weight for weight in self.weights[::2] if weight is not None]
            shapes = [(rows, size) for matrix in matrices for size in matrix.shape]
            self._slots[rows] = Slots(self.weights, shapes, matrices[0].dtype, _weight_gradients)
        return self._slots[rows].take()


class GRULoop:
    """One GRU layer's weights, for the length of one loop."""

    def __init__(self, weights: Weights, backend: str) -> None:
        self._weights, self._backend = weights, backends.check_name(backend)
        self._device_type = weights.weight_hh.device.type
        self._watch = Watch("GRU step", zip(weights._fields, weights, strict=True))
        self._prepared: dict[Mode, _Prepared] = {}

    def step(self, hidden: Tensor, inputs: Tensor | None, projected: Tensor | None = None) -> Tensor:
        """The new state, (..., H). The gates get `inputs @ weight_ih.T`, `projected` (..., 3H), or their sum."""
        if hidden.dim() != 2:
            inputs, projected = [None if part is None else part.flatten(0, -2) for part in (inputs, projected)]
            return self.step(hidden.flatten(0, -2), inputs, projected).view(hidden.shape)
        dtype = self._weights.weight_hh.dtype
        autocast = None if dtype == torch.float64 else autocast_dtype(self._device_type)
        if autocast is not None:
            hidden, inputs, projected = cast(hidden, autocast), cast(inputs, autocast), cast(projected, autocast)
        if needs_plain_ops():
            return _plain_step(hidden, inputs, projected, *self._weights)[0]
        if torch.compiler.is_compiling():
            gates = _project(hidden, inputs, projected, self._weights)
            name = backends.choose(self._backend, hidden.device, hidden.dtype)
            return (
                reference.gru_gates(*gates, hidden) if name == "eager" else custom_ops.gru_gates(*gates, hidden, name)
            )

        mode = self._watch.mode(autocast)
        if mode not in self._prepared:
            self._prepared[mode] = _Prepared(self._weights, self._backend, autocast or dtype)
        prepared = self._prepared[mode]
        backend = backends.load(prepared.backend if hidden.numel() else "eager")
        if not torch.is_grad_enabled():
            return backend.gru_forward(*_project(hidden, inputs, projected, prepared.weights), hidden)
        slots = prepared.take_slots(hidden.shape[0])
        new_hidden: Tensor = _apply(backend, hidden, inputs, projected, *prepared.weights, *slots)
        return new_hidden
