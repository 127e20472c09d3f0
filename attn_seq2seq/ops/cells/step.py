"""One step of any recurrent cell, whose weight gradients wait for the end of the loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Gates, State

from .. import backends
from ..deferred import Loop, PerLoop, Slots, collector_of
from ..modes import (
    backward_needs_plain_ops,
    cast,
    direct_apply,
    is_traced,
    needs_plain_ops,
    plain_gradients,
    without_autocast,
)
from .affine import StepFactors, Weights, input_gradient, project, thin_kernels, weight_gradients
from .compiled import define_operators

Formula = Callable[[Tensor, Tensor, State], State]


class Cell(NamedTuple):
    name: str  # also that of its module among the kernels
    formula: Formula  # the gates, in plain PyTorch
    load: Callable[[str, torch.device], Gates]  # for a name from `backends.choose`
    operator: Any


def define_cell(name: str, formula: Formula, eager: Gates) -> Cell:
    load = functools.partial(_load, name, eager)
    return Cell(name, formula, load, define_operators(name, load))


def _load(name: str, eager: Gates, backend: str, device: torch.device) -> Gates:
    if backend == "eager":
        return eager
    gates: Gates = backends.load(backend, device, name, lambda kernels: kernels, lambda: eager)
    return gates


class Kernels(NamedTuple):
    cell: Cell
    gates: Gates
    thin: Any

    @classmethod
    def choose(cls, cell: Cell, weights: Weights, backend: str) -> Self:
        like = weights.weight_hh
        gates = cell.load(backends.choose(backend, like.device, like.dtype), like.device)
        return cls(cell, gates, thin_kernels(backend, like, weights.weight_ih))

    def infer(self, weights: Weights, state: State, inputs: Tensor | None, projected: Tensor | None) -> State:
        from_input, from_hidden = project(weights, state[0], inputs, projected, self.thin)
        return self.gates.forward(from_input, from_hidden, state)


class _Inputs(NamedTuple):
    """The node's tensors before the state; or a gradient, or whether one is needed, for each."""

    slot: Any
    inputs: Any
    projected: Any
    weight_hh: Any = None
    bias_hh: Any = None
    weight_ih: Any = None
    bias_ih: Any = None


_STATE_START = len(_Inputs._fields)


class CellStep(torch.autograd.Function):
    """After the cell's kernels, it takes `_Inputs` and the state."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, slot: Any, inputs: Any, projected: Any, *rest: Any) -> State:
        weights, state = Weights(*rest[: len(Weights._fields)]), rest[len(Weights._fields) :]
        from_input, from_hidden = project(weights, state[0], inputs, projected, kernels.thin)
        ctx.kernels, ctx.collector = kernels, collector_of(slot)
        ctx.save_for_backward(from_input, from_hidden, inputs, projected, *rest)
        return kernels.gates.forward(from_input, from_hidden, state)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        from_input, from_hidden, *tensors = ctx.saved_tensors
        given, state = _Inputs(None, *tensors[: _STATE_START - 1]), tuple(tensors[_STATE_START - 1 :])
        (cell, gates, thin), (_, *wanted) = ctx.kernels, ctx.needs_input_grad
        needs, need_hidden = _Inputs(*wanted[:_STATE_START]), wanted[_STATE_START]
        with without_autocast(from_hidden.device.type):
            if backward_needs_plain_ops(upstream):
                return None, None, *plain_gradients(functools.partial(_plain_step, cell), tensors, upstream)
            found = gates.backward(from_input, from_hidden, state, upstream)
            grad_hidden, *grad_others = found.state
            grad_hidden = input_gradient(thin, found.from_hidden, given.weight_hh, grad_hidden) if need_hidden else None
            grad_inputs = input_gradient(thin, found.from_input, given.weight_ih) if needs.inputs else None
            factors = StepFactors(found.from_hidden, state[0], found.from_input, given.inputs)
            need_weights = (needs.weight_hh, needs.bias_hh, needs.weight_ih, needs.bias_ih)
            grad_weights = weight_gradients(ctx.collector, factors, need_weights)
        grads = _Inputs(None, grad_inputs, found.from_input if needs.projected else None, *grad_weights)
        return None, *grads, grad_hidden, *grad_others


_apply = direct_apply(CellStep)


def _plain_step(cell: Cell, inputs: Tensor | None, projected: Tensor | None, *rest: Any) -> State:
    weights, state = Weights(*rest[: len(Weights._fields)]), rest[len(Weights._fields) :]
    from_input, from_hidden = project(weights, state[0], inputs, projected)
    return cell.formula(from_input, from_hidden, state)


class _Prepared:
    def __init__(self, weights: Weights, autocast: torch.dtype | None, loop: Loop | None) -> None:
        self.autocast = autocast
        self.weights = weights if autocast is None else Weights(*[cast(weight, autocast) for weight in weights])
        self.slots = Slots(self.weights, loop)
        self.kernels: Kernels | None = None


class CellLoop:
    """One layer's weights, for the length of one loop."""

    def __init__(self, cell: Cell, weights: Weights, backend: str) -> None:
        self._cell, self._weights, self._backend = cell, weights, backends.check_name(backend)
        self._per_loop: PerLoop[_Prepared] = PerLoop(f"{cell.name.upper()} step", weights._asdict())

    def step(self, state: State, inputs: Tensor | None, projected: Tensor | None = None) -> State:
        """The new state, each part (..., H). The gates get `inputs @ weight_ih.T`, `projected`, or their sum."""
        hidden = state[0]
        if hidden.dim() != 2:
            inputs, projected = [None if part is None else part.flatten(0, -2) for part in (inputs, projected)]
            flat = self.step(tuple([part.flatten(0, -2) for part in state]), inputs, projected)
            return tuple([part.view(hidden.shape) for part in flat])
        traced = is_traced()
        prepared = self._per_loop.get_traced(self._prepare) if traced else self._per_loop.get(self._prepare)
        weights, autocast = prepared.weights, prepared.autocast
        if autocast is not None:
            state = tuple([cast(part, autocast) for part in state])
            inputs, projected = cast(inputs, autocast), cast(projected, autocast)
        if traced:
            return self._step_traced(prepared, state, inputs, projected)
        if prepared.kernels is None:
            prepared.kernels = Kernels.choose(self._cell, weights, self._backend)
        kernels = prepared.kernels if hidden.numel() else Kernels.choose(self._cell, weights, "eager")
        if not torch.is_grad_enabled():
            return kernels.infer(weights, state, inputs, projected)
        return _apply(kernels, prepared.slots.take(), inputs, projected, *weights, *state)  # type: ignore[no-any-return]

    def _prepare(self, autocast: torch.dtype | None, loop: Loop | None) -> _Prepared:
        return _Prepared(self._weights, autocast, loop)

    def _step_traced(self, prepared: _Prepared, state: State, inputs: Tensor | None, projected: Any) -> State:
        weights, like = prepared.weights, prepared.weights.weight_hh
        backend = "eager" if needs_plain_ops() else backends.choose(self._backend, like.device, like.dtype)
        if backend == "eager":
            return _plain_step(self._cell, inputs, projected, *weights, *state)
        # The operator gives the weights' gradients.
        detached = Weights(*[None if weight is None else weight.detach() for weight in weights])
        gates = project(detached, state[0], inputs, projected)
        return tuple(self._cell.operator(backend, *gates, list(state), inputs, prepared.slots.take(), *weights))
