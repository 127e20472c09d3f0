"""Run a linear layer at every step of a loop, and defer its weight's gradient to the end of the loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attn_seq2seq_kernels.interface import ThinProduct

from .. import compat, gate
from ..deferred import Handover, collector_of, factors_of, hand_over_rows
from ..loops import Loop, LoopCache
from ..modes import cast, device_type_of, without_autocast
from .affine import affine, input_gradient, map_gradients, own_copy, thin_kernels
from .weights import LoopWeights


class LinearFactors(list[tuple[Tensor, Tensor | None]]):
    """These `deferred.Factors` of a linear layer are each step's (gradient of the result, input), as rows."""

    def hand_over(self) -> Handover:
        return hand_over_rows(self, LinearFactors)

    def finish(self, needs: Sequence[bool]) -> tuple[Tensor | None, Tensor | None]:
        grads, inputs = map(list, zip(*self, strict=True))
        return map_gradients(grads, inputs, *needs)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _remember(
    ctx: Any,
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    output: Tensor | None,
    thin: ThinProduct | None = None,
) -> None:
    """Save for backward only what torch's own layer saves, so that the caller may edit the rest."""
    rows, weight, _, slot = inputs
    need_rows, need_weight = ctx.needs_input_grad[:2]
    ctx.collector = collector_of(slot)
    ctx.thin = thin
    ctx.save_for_backward(rows if need_weight else None, weight if need_rows else None)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight = ctx.saved_tensors
    need_rows, *needs = ctx.needs_input_grad[:3]
    admitted = gate.admits_backward(grad.device, grad, None if ctx.thin is None else weight)
    grad = _as_rows(grad.to_dense() if grad.is_sparse else grad)
    with without_autocast(device_type_of(grad)):
        grad_rows = input_gradient(ctx.thin if admitted else None, grad, weight) if need_rows else None
        if ctx.collector is None or not admitted:
            return grad_rows, *LinearFactors([(grad, rows)]).finish(needs), None
    factors_of(ctx.collector, LinearFactors).append((own_copy(grad), own_copy(rows)))
    return grad_rows, None, None, None


@compat.without_wrappers
class LinearNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        slot: Tensor | None,
        thin: ThinProduct | None,
        shape: torch.Size | None,
    ) -> Tensor:
        """Apply the layer to 2-D `rows`. `shape` is the input's shape before flattening, or None if it was 2-D."""
        _remember(ctx, (rows, weight, bias, slot), None, thin)
        result = affine(thin, rows, weight, bias)
        if shape is None:
            return result
        return result.view(*shape[:-1], weight.shape[0]).detach()  # a view that a Function returns may not be edited

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, *upstream), None, None


def _traced_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, _slot: Tensor | None) -> Tensor:
    return functional.linear(rows, weight, bias)


_operator = torch.library.custom_op("attn_seq2seq::linear", _traced_linear, mutates_args=())
_operator.register_fake(_traced_linear)
_operator.register_autograd(_gradients, setup_context=_remember)


class _ReadyLinear:
    """A `_ReadyLinear` is a linear layer, prepared for one loop under one set of modes."""

    def __init__(self, shared: LoopWeights, thin: ThinProduct | None) -> None:
        self.shared = shared
        self._thin = thin

    def step(self, inputs: Tensor) -> Tensor:
        """Apply the layer to inputs that have passed `gate.admits`."""
        shared = self.shared
        weight, bias = shared.for_this_step()
        if shared.autocast is not None:
            inputs = cast(inputs, shared.autocast)
        if not shared.slots.wanted:
            return affine(None if torch.is_grad_enabled() else self._thin, inputs, weight, bias)
        rows = _as_rows(inputs)  # outside the node, since it copies where torch's layer does
        slot = shared.take_slot(rows, sum(weight.shape))
        # The node runs even with no slot, since a checkpointed step must save the same tensors each time.
        return LinearNode.apply(rows, weight, bias, slot, self._thin, None if rows is inputs else inputs.shape)  # type: ignore[no-any-return]


class LinearLoop:
    """Runs the steps of one loop over a linear layer. `owner` names the user's step object in errors, if any."""

    def __init__(self, weights: Sequence[Any], backend: str, owner: str | None = None) -> None:
        weight, bias = weights
        self.weights = weight, bias
        self._backend = backend
        self._declared = owner is not None
        self._loop_cache: LoopCache[_ReadyLinear] = LoopCache(owner, {"weight": weight, "bias": bias})

    def step(self, inputs: Tensor) -> Tensor:
        return self._step_traced(inputs) if gate.is_traced() else self.step_untraced(inputs)

    def step_untraced(self, inputs: Tensor) -> Tensor:
        ready = self._loop_cache.get(self._prepare_if_it_fits)
        if ready is None or not gate.admits(self.weights[0].device, inputs):
            return functional.linear(inputs, *self.weights)
        return ready.step(inputs)

    def _step_traced(self, inputs: Tensor) -> Tensor:
        if gate.needs_plain_ops() or gate.has_subclass(inputs, *self.weights):
            return functional.linear(inputs, *self.weights)
        shared = self._loop_cache.get_traced(self._prepare).shared
        weight, bias = shared.for_this_step()
        if not shared.slots.wanted:
            return functional.linear(inputs, weight, bias)
        rows = _as_rows(inputs if shared.autocast is None else cast(inputs, shared.autocast))
        return _operator(rows, weight, bias, shared.slots.take()).view(*inputs.shape[:-1], len(weight))  # type: ignore[no-any-return]

    def _prepare_if_it_fits(self, autocast: torch.dtype | None, loop: Loop | None) -> _ReadyLinear | None:
        return self._prepare(autocast, loop) if gate.linear_fits(*self.weights) else None

    def _prepare(self, autocast: torch.dtype | None, loop: Loop | None) -> _ReadyLinear:
        thin = None if torch.compiler.is_compiling() else thin_kernels(self._backend, self.weights[0])
        return _ReadyLinear(LoopWeights(self.weights, autocast, loop, self._declared), thin)
