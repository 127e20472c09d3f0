"""Do the work on steady tensors once per loop, though each step's own code would have repeated it.

Each step may have a backward pass of its own, so the first must not free what the work saved. Nor may that outlive the
steps. So the work's autograd graph is kept apart, in a *loan*, which each step saves as it would its own tensors.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional

from ...ops import compat
from ...ops.loops import pin
from .forms import Convolution


def project(input: Tensor, weight: Tensor, bias: Tensor | None, convolution: Convolution | None) -> Tensor:
    if convolution is None:
        return compat.linear(input.contiguous(), weight, bias)  # or torch may run one product per source
    convolve: Callable[..., Tensor] = functional.conv1d if input.dim() == 3 else functional.conv2d
    return convolve(input, weight, bias, *convolution)


class HoistedGraph:
    """A `HoistedGraph` holds the autograd edges of the result and the inputs of work that is done once per loop."""

    def __init__(self, result: Tensor, inputs: Sequence[Tensor]) -> None:
        self.result = get_gradient_edge(result)
        self.inputs = [get_gradient_edge(tensor) for tensor in inputs]


def hoist(function: Callable[..., Tensor], *args: object, **kwargs: object) -> tuple[Tensor, HoistedGraph | None]:
    """Return the function's result, and its autograd graph, which must live while a gradient may reach the result."""
    wanted = {id(tensor): tensor for tensor in compat.tensors_in((args, kwargs)) if tensor.requires_grad}
    if not (wanted and torch.is_grad_enabled()):
        return function(*args, **kwargs), None
    aliases = dict(zip(wanted, pin(list(wanted.values())), strict=True))  # so that no input's own hooks run twice
    args, kwargs = compat.map_tensors(lambda tensor: aliases.get(id(tensor), tensor), (args, kwargs))
    result = function(*args, **kwargs)
    if not result.requires_grad:
        return result, None
    graph = HoistedGraph(result, list(aliases.values()))
    return _Hoisted.apply([result.detach()], weakref.ref(graph), *aliases.values()), graph


class _Hoisted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: list[Tensor], graph: weakref.ref[HoistedGraph], *_: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.graph = graph
        return result[0]

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        if upstream[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        graph = ctx.graph()
        if graph is None:
            raise RuntimeError("Trying to backward through the graph a second time; specify retain_graph=True")
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "allow_unused": True}
        return None, None, *torch.autograd.grad([graph.result], graph.inputs, upstream, **options)


def new_loan() -> Any:
    """Return an empty tensor with a list of `graphs`, since only a tensor can be saved for backward."""
    loan: Any = torch.empty(0, device="cpu")
    loan.graphs = []
    return loan


def lend(loan: Any, *results: Tensor) -> tuple[Tensor, ...]:
    """Return aliases of the results, which keep the loan's graphs alive until their backward pass has ended."""
    return _Lend.apply([loan], *results) if loan.graphs else results


@compat.without_wrappers
class _Lend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loan: list[Tensor], *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*loan)
        aliases = tuple([result.detach() for result in results])
        pairs = zip(aliases, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*[alias for alias, needed in pairs if not needed])
        return aliases

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        (loan,) = ctx.saved_tensors
        compat.after_this_backward_pass(loan.graphs.copy)  # the pass now holds them
        return None, *upstream
