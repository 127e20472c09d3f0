"""Run one attention step as an autograd node."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Source, StepFields, Upstream

from ..compat import without_wrappers
from ..deferred import Slots, factors_of
from ..modes import without_autocast
from .factors import AttentionFactors, SharedGradients, StepPlan, differentiable


class Gradients(NamedTuple):
    """`Gradients` has one entry for each input of a step: its gradient, or whether it needs one."""

    query: Any = None
    features: Any = None
    shared: SharedGradients = SharedGradients()


class Bound:
    """A `Bound` ties a backend to one source, for steps of one layout that has been checked."""

    def __init__(self, plan: StepPlan, source: Source, slots: Slots) -> None:
        self.plan = plan
        self.source = source
        self._slots = slots
        self.forward = plan.load(source).forward
        self._save = plan.options.save
        self._part = plan.options.part

    def run(self, given: StepFields) -> Any:
        """Return (context, weights) for one step, through an autograd node if a backward pass may follow."""
        if not self._save:
            context, weights, _ = self.forward(given)
            return context, weights
        query, features, _ = given
        slot = self._slots.take(self._part)
        if slot is None:
            return WholeAttentionStep.apply((self, given, None), query, features, *differentiable(self.source))
        return AttentionStep.apply((self, given, slot.grad_fn), query, features, slot)


def remember(ctx: Any, plan: StepPlan, source: Source, given: StepFields, saved: Tensor | None) -> None:
    ctx.set_materialize_grads(False)
    ctx.plan = plan
    if plan.options.part == "sum":  # its mask only skips weights of zero, which still have a gradient
        given = given[0], None, None
    if plan.step_forms is None:
        plan.expect(source, given, saved)
    ctx.save_for_backward(saved, *given, *source)


def step_gradients(
    ctx: Any, collector: object, upstream: Upstream, need_features: bool
) -> tuple[Tensor | None, Tensor | None, AttentionFactors | None]:
    """Return the gradients of the query and the features, and the factors that hold the shared tensors' share."""
    grad_context, grad_weights = upstream
    if grad_context is None and grad_weights is None:
        return None, None, None
    saved, query, features, keep_mask, *source = ctx.saved_tensors
    if collector is None:
        factors = AttentionFactors(source, is_for_one_step=True)
    else:
        factors = factors_of(collector, AttentionFactors, source)
    grad_query, grad_features = factors.add(ctx.plan, (query, features, keep_mask), saved, upstream, need_features)
    return grad_query, grad_features, factors


def whole_gradients(ctx: Any, upstream: Upstream, needs: Gradients) -> Gradients:
    """Return all the gradients of one step, with nothing deferred."""
    query, features, factors = step_gradients(ctx, None, upstream, needs.features)
    if factors is None or not any(needs.shared):
        return Gradients(query, features)
    with without_autocast(factors.source.keys.device.type):
        return Gradients(query, features, factors.finish(needs.shared))


@without_wrappers
class AttentionStep(torch.autograd.Function):
    """This node runs a step, and defers the shared tensors' gradients.

    It takes (bound, given, collector) as one tuple, since each input costs host time; then query, features and slot.
    """

    @staticmethod
    def forward(
        ctx: Any, first: tuple[Bound, StepFields, object], *_: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        bound, given, ctx.collector = first
        context, weights, saved = bound.forward(given)
        remember(ctx, bound.plan, bound.source, given, saved)
        return context, weights

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        _, _, need_features, _ = ctx.needs_input_grad
        query, features, _ = step_gradients(ctx, ctx.collector, upstream, need_features)
        return None, query, features, None


@without_wrappers
class WholeAttentionStep(AttentionStep):
    """This node runs a step and defers nothing. In place of a slot, it takes the tensors of `SharedGradients`."""

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        _, need_query, need_features, *need_shared = ctx.needs_input_grad
        needs = Gradients(need_query, need_features, SharedGradients(*need_shared))
        found = whole_gradients(ctx, upstream, needs)
        return None, found.query, found.features, *found.shared
