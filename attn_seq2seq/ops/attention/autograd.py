"""One attention step as an autograd node."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Source, Step, Upstream

from ..deferred import Slots, send
from ..modes import backward_needs_plain_ops, direct_apply, plain_gradients, without_autocast
from . import reference
from .factors import Call, Factors, SharedGradients, differentiable, gather, shared_gradients
from .source import select

_SOURCE_END = len(Source._fields)


class Gradients(NamedTuple):
    """A gradient, or whether one is needed, for each input of the node. The dot score's come first."""

    slot: Any = None
    query: Any = None
    keys: Any = None
    values: Any = None
    features: Any = None
    vector: Any = None
    feature_weight: Any = None
    bias: Any = None


class Bound:
    """A backend tied to one source, for steps of one layout, which have been checked."""

    def __init__(self, call: Call, source: Source, slots: Slots) -> None:
        self.call, self.source, self._slots = call, source, slots
        self.attended = source if call.rows is None else select(source, call.rows)

    def run(self, step: Step) -> Any:
        """(context, weights)"""
        if not self.call.options.save:
            results = self.call.backend.forward(self.attended, step)
            return results.context, results.weights
        source, slot = self.source, self._slots.take()
        if source.vector is None:  # every input costs host time, even None
            return _apply(self, step, slot, step.query, source.keys, source.values)
        shared = (source.keys, source.values, step.features, source.vector, source.feature_weight, source.bias)
        return _apply(self, step, slot, step.query, *shared)


def remember(ctx: Any, call: Call, source: Source, step: Step, saved: Tensor | None) -> None:
    ctx.set_materialize_grads(False)
    ctx.call = call
    ctx.save_for_backward(*source, *step, saved)


def gradients(ctx: Any, upstream: Upstream, needs: Gradients) -> Gradients:
    """With a slot, the shared tensors' gradients are left to the node that made it."""
    either = upstream.weights if upstream.context is None else upstream.context
    if either is None:
        return Gradients()
    call, tensors = ctx.call, ctx.saved_tensors
    source, step, saved = Source(*tensors[:_SOURCE_END]), Step(*tensors[_SOURCE_END:-1]), tensors[-1]
    if backward_needs_plain_ops(either):
        return _plain_gradients(call, source, step, upstream)
    attended = source if call.rows is None else select(source, call.rows)
    found = call.backend.backward(attended, step, saved, upstream, needs.features)
    if needs.slot:
        slot = send(Factors(found.factors, call, call.lend(source)), source.keys)
        return Gradients(slot, found.query, features=found.features)
    wanted = SharedGradients(needs.keys, needs.values, needs.vector, needs.feature_weight, needs.bias)
    if any(wanted):
        with without_autocast(saved.device.type):
            wanted = shared_gradients(call.backend, source, gather([(call.rows, found.factors)], source), wanted)
        return Gradients(query=found.query, features=found.features, **wanted._asdict())
    return Gradients(query=found.query, features=found.features)


def _plain_gradients(call: Call, source: Source, step: Step, upstream: Upstream) -> Gradients:
    def attention(query: Tensor, features: Tensor | None, *shared: Any) -> tuple[Tensor, Tensor | None]:
        whole = source.replace(**SharedGradients(*shared)._asdict())
        attended = whole if call.rows is None else select(whole, call.rows)
        return reference.as_a_backend(attended, Step(query, features, step.keep_mask), call.options)

    query, features, *shared = plain_gradients(
        attention, (step.query, step.features, *differentiable(source)), upstream
    )
    return Gradients(query=query, features=features, **SharedGradients(*shared)._asdict())


class AttentionStep(torch.autograd.Function):
    """After the bound and the step, it takes the tensors of `Gradients`.

    With a slot, the shared tensors are inputs only so that higher derivatives can reach them.
    """

    @staticmethod
    def forward(ctx: Any, bound: Bound, step: Step, *_: Any) -> tuple[Tensor, Tensor | None]:
        context, weights, saved = bound.call.backend.forward(bound.attended, step)
        remember(ctx, bound.call, bound.source, step, saved)
        return context, weights

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        return None, None, *gradients(ctx, Upstream(*upstream), Gradients(*ctx.needs_input_grad[2:]))


_apply = direct_apply(AttentionStep)
