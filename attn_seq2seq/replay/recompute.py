"""Compute a step's gradients without its backward graph, by running the step again on plain ops from its stash."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.modes import plain_gradients
from .forward import ForwardGraph, autocast_without_cache
from .shared import LoopTensors


def recomputed_gradients(
    loop: LoopTensors,
    graph: ForwardGraph,
    stash: Tensor,
    random_state: torch.Generator | None,
    upstream: Sequence[Tensor | None],
) -> tuple[list[Tensor | None], dict[int, Tensor]]:
    """Return the varying inputs' gradients, and the shared tensors' by index. They can be differentiated again."""
    loop.check_all()
    workspace = loop.workspace

    def step(*tensors: Tensor) -> Sequence[Tensor]:
        with autocast_without_cache(workspace.device, graph.autocast), workspace.stream.drawing_from(random_state):
            return loop.each(*tensors)

    if torch.is_grad_enabled():
        varying = _InputsFromStash.apply(stash, graph)
    else:
        pairs = zip(_read_inputs(stash, graph), graph.run.varying, strict=True)
        varying = [tensor.requires_grad_(leaf.requires_grad) for tensor, leaf in pairs]
    grads = plain_gradients(step, [*loop.shared, *varying], upstream)
    of_shared = {at: grad for at, grad in enumerate(grads[: len(loop.shared)]) if grad is not None}
    return grads[len(loop.shared) :], of_shared


def _read_inputs(stash: Tensor, graph: ForwardGraph) -> list[Tensor]:
    return [stashed.read_from(stash) for stashed in graph.run.stashed_inputs]


class _InputsFromStash(torch.autograd.Function):
    """Reads a step's inputs from its stash, with a history. The originals cannot be saved: the caller may edit them.

    The stash is a result of the step's node, so it leads back there. Its gradient is the inputs', end to end.
    """

    @staticmethod
    def forward(ctx: Any, stash: Tensor, graph: ForwardGraph) -> tuple[Tensor, ...]:
        inputs = _read_inputs(stash, graph)
        ctx.needs = [leaf.requires_grad for leaf in graph.run.varying]
        ctx.size = len(stash)
        ctx.like = stash.new_empty(0)
        ctx.mark_non_differentiable(*[tensor for tensor, needs in zip(inputs, ctx.needs, strict=True) if not needs])
        return tuple(inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        parts = [grad.reshape(-1).to(ctx.like.dtype) for grad, needs in zip(grads, ctx.needs, strict=True) if needs]
        return torch.cat([*parts, ctx.like.new_zeros(ctx.size - sum(map(len, parts)))]), None


def add_stash_gradient(grads: list[Tensor | None], grad_stash: Tensor, graph: ForwardGraph) -> None:
    """Add to the varying inputs' gradients what a higher derivative has sent them through the stash."""
    start = 0
    for at, leaf in enumerate(graph.run.varying):
        if leaf.requires_grad:
            part = grad_stash[start : start + leaf.numel()].reshape(leaf.shape).to(leaf.dtype)
            first_order = grads[at]
            grads[at] = part if first_order is None else first_order + part
            start += leaf.numel()
