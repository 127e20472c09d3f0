"""Register a cell's gates as `torch.library` operators, which is how they enter a `torch.compile` graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from attn_seq2seq_kernels.interface import Gates

from .. import gate
from ..deferred import collector_of
from .affine import StepFactors, Weights, weight_gradients


def define_operators(
    name: str, gate_count: int, load: Callable[[str, torch.device], Gates]
) -> Callable[..., list[Tensor]]:
    """Register a cell's operators, and return the forward one. Its arguments after `state` only serve backward."""

    def kernels_for(backend: str, from_input: Tensor, from_hidden: Tensor, *states: Tensor) -> Gates:
        gate.require(from_input, from_hidden, *states)
        if not gate.gates_fit(gate_count, (from_input, from_hidden), states):
            shapes = [tuple(tensor.shape) for tensor in (from_input, from_hidden, *states)]
            raise ValueError(f"the {name.upper()}'s gates and state do not fit each other: {shapes}")
        return load(backend, from_input.device)

    @custom_op(f"attn_seq2seq::{name}_gates", mutates_args=())
    def gates(
        backend: str,
        from_input: Tensor,
        from_hidden: Tensor,
        state: list[Tensor],
        inputs: Tensor | None,
        slot: Tensor | None,
        weight_hh: Tensor | None,
        bias_hh: Tensor | None,
        weight_ih: Tensor | None,
        bias_ih: Tensor | None,
    ) -> list[Tensor]:
        found = kernels_for(backend, from_input, from_hidden, *state).forward(from_input, from_hidden, tuple(state))
        return [part.contiguous() for part in found]

    @gates.register_fake
    def _(
        backend: str, from_input: Tensor, from_hidden: Tensor, state: list[Tensor], *_: Tensor | None
    ) -> list[Tensor]:
        return [part.new_empty(part.shape) for part in state]

    @custom_op(f"attn_seq2seq::{name}_gates_backward", mutates_args=())
    def gates_backward(
        backend: str, from_input: Tensor, from_hidden: Tensor, state: list[Tensor], upstream: list[Tensor]
    ) -> list[Tensor]:
        kernels = kernels_for(backend, from_input, from_hidden, *state, *upstream)
        found = kernels.backward(from_input, from_hidden, tuple(state), tuple(upstream))
        # An operator's results must be tensors, and each its own.
        grad_from_hidden = found.from_hidden.clone() if found.from_hidden is found.from_input else found.from_hidden
        grad_state = [
            part.new_zeros(part.shape) if grad is None else grad for part, grad in zip(state, found.state, strict=True)
        ]
        return [part.contiguous() for part in (found.from_input, grad_from_hidden, *grad_state)]

    @gates_backward.register_fake
    def _(backend: str, from_input: Tensor, from_hidden: Tensor, state: list[Tensor], _: list[Tensor]) -> list[Tensor]:
        return [part.new_empty(part.shape) for part in (from_input, from_hidden, *state)]

    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.backend, from_input, from_hidden, state, step_inputs, slot, *_ = inputs
        ctx.collector = collector_of(slot)
        ctx.save_for_backward(from_input, from_hidden, step_inputs, *state)

    def gradients(ctx: Any, upstream: list[Tensor]) -> tuple[Tensor | list[Tensor] | None, ...]:
        from_input, from_hidden, inputs, *state = ctx.saved_tensors
        grad_from_input, grad_from_hidden, *grad_state = gates_backward(
            ctx.backend, from_input, from_hidden, state, upstream
        )
        factors = StepFactors(grad_from_hidden, state[0], grad_from_input, inputs)
        grad_weights = weight_gradients(ctx.collector, factors, ctx.needs_input_grad[-len(Weights._fields) :])
        return None, grad_from_input, grad_from_hidden, grad_state, None, None, *grad_weights

    gates.register_autograd(gradients, setup_context=remember)
    return gates
