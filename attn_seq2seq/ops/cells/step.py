"""Run one step of any recurrent cell, and defer its weights' gradients to the end of the loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import GateGradients, Gates, State, ThinProduct

from .. import backends, compat, gate
from ..deferred import collector_of, factors_of
from ..loops import Loop, LoopCache
from ..modes import cast, device_type_of, is_recording, plain_gradients, without_autocast
from .affine import (
    DEFERRED,
    CellFactors,
    CopiedCellFactors,
    StepFactors,
    Weights,
    input_gradient,
    own_copy,
    project,
    thin_kernels,
)
from .compiled import define_operators
from .weights import LoopWeights

Formula = Callable[[Tensor, Tensor, State], State]


class Cell(NamedTuple):
    """A `Cell` is a kind of recurrent cell, such as the GRU, with the ways to run its gates."""

    name: str  # also that of its module among the kernels
    gate_count: int
    state_size: int  # how many tensors make up its state
    formula: Formula  # the gates, in plain PyTorch
    load: Callable[[str, torch.device], Gates]  # for a name from `backends.choose`
    operator: Callable[..., list[Tensor]]


def define_cell(name: str, formula: Formula, eager: Gates, *, gate_count: int, state_size: int) -> Cell:
    load = functools.partial(_load, name, eager)
    return Cell(name, gate_count, state_size, formula, load, define_operators(name, gate_count, load))


def _load(name: str, eager: Gates, backend: str, device: torch.device) -> Gates:
    if backend == "eager":
        return eager
    gates: Gates = backends.load_module(backend, device, name, eager)
    return gates


class Kernels(NamedTuple):
    """`Kernels` holds the code that runs one cell on one backend."""

    cell: Cell
    gates: Gates
    thin: ThinProduct | None

    @classmethod
    def choose(cls, cell: Cell, weights: Weights, backend: str, dtype: torch.dtype) -> Self:
        device = weights.weight_hh.device
        gates = cell.load(backends.choose(backend, device, dtype), device)
        return cls(cell, gates, thin_kernels(backend, weights.weight_hh, weights.weight_ih))

    def infer(self, weights: Weights, state: State, inputs: Tensor | None, projected: Tensor | None) -> State:
        from_input, from_hidden = project(weights, state[0], inputs, projected, self.thin)
        return self.run_gates(from_input, from_hidden, state)

    def run_gates(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        if not gate.gates_fit(self.cell.gate_count, (from_input, from_hidden), state):
            return self.cell.formula(from_input, from_hidden, state)
        return self.gates.forward(from_input, from_hidden, state)


class _Inputs(NamedTuple):
    """This has one entry for each tensor that `CellStep` takes before the state: its gradient, or a need for one."""

    slot: Any
    inputs: Any
    projected: Any
    weight_hh: Any
    bias_hh: Any
    weight_ih: Any
    bias_ih: Any


_STATE_START = len(_Inputs._fields)
_WEIGHT_COUNT = len(Weights._fields)


@compat.without_wrappers
class CellStep(torch.autograd.Function):
    """This autograd node runs one step of a cell. It takes the `Kernels`, the tensors of `_Inputs` and the state.

    Before the new state it returns the two affine maps' results. Only a second derivative uses them: saved as outputs,
    they lead back to the inputs, so no more need be saved than torch's own cell saves.
    """

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, slot: Tensor | None, inputs: Tensor | None, projected: Tensor | None, *rest: Tensor
    ) -> tuple[Tensor | None, ...]:
        weights = Weights(*rest[:_WEIGHT_COUNT])
        state = rest[_WEIGHT_COUNT:]
        needs, need_hidden = ctx.needs = _needs(ctx)
        from_input, from_hidden = project(weights, state[0], inputs, projected, kernels.thin)
        ctx.set_materialize_grads(False)
        ctx.kernels = kernels
        ctx.collector = collector_of(slot)
        # True if no caller and no hook can reach the saved gates, so that backward need not check them.
        ctx.has_own_gates = inputs is not None and not compat.has_saved_tensor_hooks()
        ctx.save_for_backward(
            from_input,
            from_hidden,
            inputs if needs.weight_ih else None,
            weights.weight_ih if needs.inputs else None,
            weights.weight_hh if need_hidden else None,
            *state,
        )
        return None if inputs is None else from_input, from_hidden, *kernels.run_gates(from_input, from_hidden, state)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        from_input, from_hidden, inputs, weight_ih, weight_hh = saved[:5]
        state = saved[5:]
        cell, gates, thin = ctx.kernels
        needs, need_hidden = ctx.needs
        device = from_hidden.device
        second_order = grads[:2]
        pairs = zip(state, grads[2:], strict=True)
        upstream = tuple([torch.zeros_like(part) if grad is None else grad for part, grad in pairs])
        admitted = (
            second_order[0] is second_order[1] is None
            and gate.admits_backward(device, *state, *upstream)
            and (ctx.has_own_gates or gate.admits(device, from_input, from_hidden))
            and (thin is None or gate.admits(device, weight_ih, weight_hh))
            and gate.gates_fit(cell.gate_count, (from_input, from_hidden), (*state, *upstream))
        )
        with without_autocast(device_type_of(from_hidden)):
            if admitted:
                found = gates.backward(from_input, from_hidden, state, upstream)
            else:
                found = _plain_gate_gradients(cell, (from_input, from_hidden, *state), upstream, second_order)
                thin = None
            grad_hidden, *grad_others = found.state
            if need_hidden and admitted:
                grad_hidden = input_gradient(thin, found.from_hidden, weight_hh, add_to=grad_hidden)
            elif need_hidden:
                grad_hidden = _add(found.from_hidden @ weight_hh, grad_hidden)
            grad_inputs = input_gradient(thin, found.from_input, weight_ih) if needs.inputs else None
            grad_projected = found.from_input if needs.projected else None
            factors = StepFactors(found.from_hidden, state[0], found.from_input, inputs)
            if admitted and ctx.collector is not None:
                if is_recording():  # the graph copies them out in any case
                    factors_of(ctx.collector, CellFactors).append(factors)
                else:
                    factors_of(ctx.collector, CopiedCellFactors, state[0].shape[1]).add(factors)
                grad_projected = own_copy(grad_projected)  # it is also a factor, and the next node may edit it
                grad_weights = DEFERRED
            else:
                grad_weights = CellFactors([factors]).finish(needs[-_WEIGHT_COUNT:])
        return None, *_Inputs(None, grad_inputs, grad_projected, *grad_weights), grad_hidden, *grad_others


def _needs(ctx: Any) -> tuple[_Inputs, bool]:
    """Return which inputs of a `CellStep` need a gradient, and whether the hidden state does."""
    _, *wanted = ctx.needs_input_grad
    return _Inputs(*wanted[:_STATE_START]), wanted[_STATE_START]


def _plain_gate_gradients(
    cell: Cell, tensors: Sequence[Tensor], upstream: State, second_order: Sequence[Tensor | None]
) -> GateGradients:
    def formula(from_input: Tensor, from_hidden: Tensor, *state: Tensor) -> State:
        return cell.formula(from_input, from_hidden, state)

    from_input, from_hidden, *state = plain_gradients(formula, tensors, upstream)
    return GateGradients(_add(from_input, second_order[0]), _add(from_hidden, second_order[1]), tuple(state))


def _add(left: Any, right: Tensor | None) -> Any:
    return left if right is None else left + right


def _plain_step(cell: Cell, weights: Weights, state: State, inputs: Tensor | None, projected: Tensor | None) -> State:
    from_input, from_hidden = project(weights, state[0], inputs, projected)
    return cell.formula(from_input, from_hidden, tuple([cast(part, from_hidden.dtype) for part in state]))


class CellForm(NamedTuple):
    """This holds the device, sizes and dtypes of a cell's weights, which a step's input and state must match."""

    device: torch.device
    input_size: int | None
    hidden_size: int
    dtypes: set[torch.dtype]


def form_of(cell: Cell, weights: Weights) -> CellForm | None:
    """Describe the weights, or return None if their shapes do not fit this kind of cell."""
    weight_hh, _, weight_ih, _ = weights
    if weight_hh is None or weight_hh.dim() != 2 or not gate.cell_fits(cell.gate_count, weights, weight_hh.shape[1]):
        return None
    input_size = None if weight_ih is None else weight_ih.shape[1]
    dtypes = {weight.dtype for weight in weights if weight is not None}
    return CellForm(weight_hh.device, input_size, weight_hh.shape[1], dtypes)


class ReadyCell(NamedTuple):
    """A `ReadyCell` has weights that passed `gate.admits`, and is prepared for one loop under one set of modes."""

    form: CellForm
    shared: LoopWeights
    kernels: Kernels

    def step(self, state: State, inputs: Tensor | None, projected: Tensor | None = None) -> State:
        """Return the new state. The caller has passed these tensors through `gate.admits`."""
        form, shared, kernels = self
        weights = shared.for_this_step()
        if shared.autocast is not None:
            state, inputs, projected = _cast_all(shared.autocast, state, inputs, projected)
        if not torch.is_grad_enabled():
            return kernels.infer(Weights(*weights), state, inputs, projected)
        if not weights[0].requires_grad:  # torch's cell would not save the state, so it may be edited
            state = tuple([part.clone() for part in state])
        slot = shared.take_slot(state[0], 2 * (kernels.cell.gate_count + 1) * form.hidden_size)
        return CellStep.apply(kernels, slot, inputs, projected, *weights, *state)[2:]  # type: ignore[no-any-return]


class CellLoop:
    """Runs the steps of one loop over a cell. `owner` names the user's step object in errors, if there is one."""

    def __init__(self, weights: Weights, cell: Cell, backend: str, owner: str | None = None) -> None:
        self.weights = weights
        self._cell = cell
        self._backend = backends.check_name(backend)
        self._declared = owner is not None
        self._loop_cache: LoopCache[Any] = LoopCache(owner, weights._asdict())

    def ready(self) -> ReadyCell | None:
        """Return the prepared cell, or None if no kernel may read its weights. Do not call this under a trace."""
        return self._loop_cache.get(self._prepare)

    def step(self, state: State, inputs: Tensor | None, projected: Tensor | None = None) -> State:
        """Return the new state, each part (..., H). The gates get `inputs @ weight_ih.T`, `projected`, or their sum."""
        hidden = state[0]
        if hidden.dim() != 2:
            inputs, projected = [None if part is None else part.flatten(0, -2) for part in (inputs, projected)]
            flat = self.step(tuple([part.flatten(0, -2) for part in state]), inputs, projected)
            return tuple([part.view(hidden.shape) for part in flat])
        if gate.is_traced():
            return self._step_traced(state, inputs, projected)
        ready = self.ready()
        if ready is not None and hidden.numel() and gate.admits(ready.form.device, *state, inputs, projected):
            return ready.step(state, inputs, projected)
        self._check_shapes()
        return _plain_step(self._cell, self.weights, state, inputs, projected)

    def _check_shapes(self) -> None:
        count = self._cell.gate_count
        if not gate.cell_fits(count, self.weights, self.weights.weight_hh.shape[-1]):
            got = {name: tuple(weight.shape) for name, weight in self.weights._asdict().items() if weight is not None}
            raise ValueError(f"the {self._cell.name.upper()}'s weights and biases must have {count}·H rows, got {got}")

    def _prepare(self, autocast: torch.dtype | None, loop: Loop | None) -> ReadyCell | None:
        form = form_of(self._cell, self.weights)
        if form is None:
            return None
        shared = LoopWeights(self.weights, autocast, loop, self._declared)
        return ReadyCell(form, shared, Kernels.choose(self._cell, self.weights, self._backend, shared.dtype))

    def _prepare_traced(self, autocast: torch.dtype | None, loop: Loop | None) -> LoopWeights:
        self._check_shapes()
        return LoopWeights(self.weights, autocast, loop, self._declared)

    def _step_traced(self, state: State, inputs: Tensor | None, projected: Tensor | None) -> State:
        if gate.needs_plain_ops() or gate.has_subclass(*self.weights, *state, inputs, projected):
            return _plain_step(self._cell, self.weights, state, inputs, projected)
        shared = self._loop_cache.get_traced(self._prepare_traced)
        weights = Weights(*shared.for_this_step())
        if shared.autocast is not None:
            state, inputs, projected = _cast_all(shared.autocast, state, inputs, projected)
        backend = backends.choose(self._backend, weights.weight_hh.device, shared.dtype)
        if backend == "eager":
            return _plain_step(self._cell, weights, state, inputs, projected)
        # The operator gives the weights' gradients.
        detached = Weights(*[None if weight is None else weight.detach() for weight in weights])
        gates = project(detached, state[0], inputs, projected)
        return tuple(self._cell.operator(backend, *gates, list(state), inputs, shared.slots.take(), *weights))


def _cast_all(dtype: torch.dtype, state: State, *others: Tensor | None) -> tuple[Any, ...]:
    return tuple([cast(part, dtype) for part in state]), *[cast(other, dtype) for other in others]
