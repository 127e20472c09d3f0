"""A linear layer that a loop calls at every step, and whose weight gradient waits for the end of the loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..deferred import Loop, PerLoop, Slots, collector_of, factors_of
from ..modes import (
    backward_needs_plain_ops,
    cast,
    direct_apply,
    is_traced,
    needs_plain_ops,
    plain_gradients,
    without_autocast,
)
from .affine import affine, input_gradient, map_gradients, thin_kernels


class _Factors(list[tuple[Tensor, Tensor]]):
    """A `deferred.Factors`: each step's (gradient of the result, input), as rows."""

    def finish(self, needs: Sequence[bool]) -> tuple[Any, Any]:
        grads, inputs = map(list, zip(*self, strict=True))
        return map_gradients(grads, inputs, *needs)


def _linear(thin: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = affine(thin, inputs, weight, bias)
    return result if inputs.dim() == 2 else result.detach()  # a view that a Function returns may not be edited


def _traced_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, _slot: Tensor | None) -> Tensor:
    return _linear(None, inputs, weight, bias)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None, thin: Any = None) -> None:
    *tensors, slot = inputs
    ctx.collector, ctx.thin = collector_of(slot), thin
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
    (inputs, weight, bias), (grad,) = ctx.saved_tensors, upstream
    need_inputs, *needs = ctx.needs_input_grad[:3]
    with without_autocast(grad.device.type):
        if backward_needs_plain_ops(upstream):
            return *plain_gradients(lambda *given: [functional.linear(*given)], (inputs, weight, bias), upstream), None
        grad_inputs = input_gradient(ctx.thin, grad, weight) if need_inputs else None
        rows = (grad, inputs) if grad.dim() == 2 else (_as_rows(grad), _as_rows(inputs))
        if ctx.collector is None:
            return grad_inputs, *_Factors([rows]).finish(needs), None
    factors_of(ctx.collector, _Factors).append(rows)
    return grad_inputs, None, None, None


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


class LinearNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Any, slot: Any, thin: Any) -> Tensor:
        _remember(ctx, (inputs, weight, bias, slot), None, thin)
        return _linear(thin, inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, *upstream), None


_apply = direct_apply(LinearNode)
_operator = torch.library.custom_op("attn_seq2seq::linear", _traced_linear, mutates_args=())
_operator.register_fake(_traced_linear)
_operator.register_autograd(_gradients, setup_context=_remember)


class _Prepared(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    autocast: torch.dtype | None
    slots: Slots
    thin: Any


class LinearLoop:
    """One layer's weights, for the length of one loop."""

    def __init__(self, weight: Tensor, bias: Tensor | None, backend: str = "auto") -> None:
        self._weight, self._bias, self._backend = weight, bias, backend
        self._per_loop: PerLoop[_Prepared] = PerLoop("LinearStep", {"weight": weight, "bias": bias})

    def step(self, inputs: Tensor) -> Tensor:
        traced = is_traced()
        prepared = self._per_loop.get_traced(self._prepare) if traced else self._per_loop.get(self._prepare)
        weight, bias, autocast, slots, thin = prepared
        if autocast is not None:
            inputs = cast(inputs, autocast)
        if not traced and slots.wanted:  # also with no slot: a checkpointed step must save the same each time
            return _apply(inputs, weight, bias, slots.take(), thin)  # type: ignore[no-any-return]
        if traced and slots.wanted and not needs_plain_ops():
            return _operator(inputs, weight, bias, slots.take())  # type: ignore[no-any-return]
        return affine(None if traced or torch.is_grad_enabled() else thin, inputs, weight, bias)  # type: ignore[no-any-return]

    def _prepare(self, autocast: torch.dtype | None, loop: Loop | None) -> _Prepared:
        weight, bias = self._weight, self._bias
        if autocast is not None:
            weight, bias = cast(weight, autocast), cast(bias, autocast)
        thin = None if is_traced() else thin_kernels(self._backend, weight)
        return _Prepared(weight, bias, autocast, Slots((weight, bias), loop), thin)
