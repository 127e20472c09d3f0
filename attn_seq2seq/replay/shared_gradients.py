"""Collect the gradients of a loop's shared tensors.

A backward graph leaves them in two forms. Deferred ones are a *row* of factors, which is copied out at each step and
multiplied out with many others. The rest it adds to static *sums*, which are read once at the end.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..ops.deferred import STEPS_PER_NODE, Handover
from ..ops.modes import without_autocast
from . import compat
from .buffers import TensorLayout, lay_out
from .copies import CopyOut
from .forward import ForwardGraph
from .shared import LoopTensors
from .sites import DeferralSite
from .workspace import Workspace

# Multiplying a block of rows out takes the host as long as ten steps, whatever its size. So small rows come in blocks
# of more than the usual number of steps, up to this many bytes. Not measured on a GPU.
BLOCK_BYTES = 32 << 20
Key = TypeVar("Key")
Handed = Sequence[tuple[DeferralSite, Handover]]


def distinct_factors(handed: Handed) -> tuple[list[Tensor], list[tuple[int, ...]]]:
    """Return each factor once, and each site's indices into that list. An LSTM's two affine maps share a factor."""
    factors = {id(tensor): tensor for _, handover in handed for tensor in handover.tensors}
    places = {key: at for at, key in enumerate(factors)}
    return list(factors.values()), [tuple([places[id(x)] for x in handover.tensors]) for _, handover in handed]


class GradientPlan:
    """A `GradientPlan` lays out a step's row of factors, and the sums of its other gradients.

    A loop's first, last and other steps share one plan wherever they can.
    """

    @staticmethod
    def find(
        workspace: Workspace, forward: ForwardGraph, handed: Handed, whole: Mapping[int, Tensor]
    ) -> "GradientPlan":
        """Get or build a step's plan. `whole` has its undeferred gradients, by the index of their shared tensor."""
        factors, places = distinct_factors(handed)
        sites = forward.run.sites.sites
        key = (
            forward.family,
            forward.steady_number,
            tuple([(sites.index(site), forward.steady.describe(site.shared), each.kind) for site, each in handed]),
            tuple(places),
            tuple(map(TensorLayout.contiguous, factors)),
            tuple([(at, _dense_layout(grad)) for at, grad in whole.items()]),
        )
        if key not in workspace.gradient_plans:
            workspace.gradient_plans[key] = GradientPlan(workspace, forward, handed, whole)
        return workspace.gradient_plans[key]

    def __init__(
        self, workspace: Workspace, forward: ForwardGraph, handed: Handed, whole: Mapping[int, Tensor]
    ) -> None:
        arena = workspace.arena
        factors, places = distinct_factors(handed)
        self._layouts = [TensorLayout.contiguous(factor) for factor in factors]
        self._offsets, size = lay_out(layout.nbytes for layout in self._layouts)
        self._sites = [
            (site.shared, [tensor is not None and tensor.requires_grad for tensor in site.shared], each.resume, own)
            for (site, each), own in zip(handed, places, strict=True)
        ]
        self._leaves = forward.run.shared
        self._stream = workspace.stream
        self.steady = forward.steady
        self.steady_number = forward.steady_number
        self.row = arena.take("row", TensorLayout((size // torch.int32.itemsize,), (1,), torch.int32))
        storage = self.row.untyped_storage()
        self.factors = [layout.at(storage, at) for layout, at in zip(self._layouts, self._offsets, strict=True)]
        self.sums = {at: arena.take(("sum", at), _dense_layout(grad)) for at, grad in whole.items()}
        self.read_sums = CopyOut(list(self.sums.values()), [TensorLayout.of(total) for total in self.sums.values()])

    def factors_in(self, block: Tensor) -> list[Tensor]:
        """Return views of the factors in a block of rows, each with a leading axis of steps."""
        steps, words = block.shape
        storage = block.untyped_storage()
        return [
            TensorLayout((steps, *shape), (words * block.itemsize // dtype.itemsize, *strides), dtype).at(storage, at)
            for (shape, strides, dtype), at in zip(self._layouts, self._offsets, strict=True)
        ]

    def multiply_out(self, factors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """Return the gradients that some steps' factors stand for, by the site's tensor that each is of."""
        grads: dict[Tensor, Tensor] = {}
        for shared, needs, resume, places in self._sites:
            found = resume([factors[at] for at in places]).finish(needs)
            for tensor, grad in itertools.compress(zip(shared, found, strict=True), needs):
                if tensor is not None and grad is not None:
                    _add(grads, {tensor: grad})
        return grads

    def back_to_leaves(self, grads: Mapping[Tensor, Tensor]) -> dict[int, Tensor]:
        """Backpropagate from the sites' tensors, which may be casts or views, to the shared tensors."""
        if not grads:
            return {}
        wanted = {at: leaf for at, leaf in enumerate(self._leaves) if leaf.requires_grad}
        with self._stream.entered():  # where their nodes were made
            found = torch.autograd.grad(
                list(grads), list(wanted.values()), list(grads.values()), retain_graph=True, allow_unused=True
            )
        return {at: grad for at, grad in zip(wanted, found, strict=True) if grad is not None}


def _dense_layout(grad: Tensor) -> TensorLayout:
    """Return the layout of a gradient's sum: transposed if the gradient is, so that one launch adds to all sums."""
    return TensorLayout.of(grad) if grad.dim() == 2 and grad.T.is_contiguous() else TensorLayout.contiguous(grad)


class PlanTally:
    """A `PlanTally` collects the rows and the sums of one plan's steps, in one backward pass through one loop."""

    def __init__(self, plan: GradientPlan, steps: int, totals: dict[int, Tensor]) -> None:
        self.plan = plan
        block = plan.row.new_empty(steps, plan.row.numel())
        self._rows = block.unbind()
        self._factors = plan.factors_in(block)
        self._count = 0
        self._products: dict[Tensor, Tensor] = {}
        self._totals = totals

    def next_row(self) -> Tensor:
        """Return a row for a step's factors. The loop's steady tensors must be loaded, since this may multiply."""
        if self._count == len(self._rows):
            with without_autocast(self.plan.row.device.type):
                self._multiply_out()
        self._count += 1
        return self._rows[self._count - 1]

    def finish(self) -> None:
        self._multiply_out()
        _add(self._totals, self.plan.back_to_leaves(self._products))

    def _multiply_out(self) -> None:
        is_full = self._count == len(self._rows)
        factors = self._factors if is_full else [steps[: self._count] for steps in self._factors]
        grads = self.plan.multiply_out(factors)
        self._count = 0
        if self._products:
            compat.add_to_each([self._products[tensor] for tensor in grads], list(grads.values()))
        else:
            self._products = grads

    def start_summing(self) -> None:
        if self.plan.sums:
            compat.zero_each(list(self.plan.sums.values()))

    def stop_summing(self) -> None:
        _add(self._totals, dict(zip(self.plan.sums, self.plan.read_sums(), strict=True)))


class ReplayFactors:
    """These are the `deferred.Factors` of a loop's replayed steps, which all share one slot."""

    def __init__(self, loop: LoopTensors, most_steps: int | None = None) -> None:
        loop.check_parameters()
        self._most_steps = most_steps or loop.steps
        self._loop = loop
        self._tallies: dict[GradientPlan, PlanTally] = {}
        self._totals: dict[int, Tensor] = {}

    def next_row(self, plan: GradientPlan) -> Tensor:
        """Return the row for the factors of the next step to be replayed, and claim the static sums for this pass."""
        tally = self._tallies.get(plan)
        if tally is None:
            steps = max(STEPS_PER_NODE, BLOCK_BYTES // max(plan.row.nbytes, 1))
            tally = self._tallies[plan] = PlanTally(plan, min(steps, self._most_steps), self._totals)
        self._loop.workspace.sum_for(tally)
        return tally.next_row()

    def add(self, grads: Mapping[int, Tensor]) -> None:
        """Add gradients that were not deferred, given by the index of their shared tensor."""
        _add(self._totals, grads)

    def totals(self) -> dict[int, Tensor]:
        """Return the gradients so far, by the index of their shared tensor."""
        workspace = self._loop.workspace
        with workspace.lock:
            while self._tallies:
                plan, tally = self._tallies.popitem()
                self._loop.load(plan.steady, plan.steady_number)
                workspace.sum_for(None)
                tally.finish()
        return self._totals

    def finish(self, needs: Sequence[bool]) -> list[Tensor | None]:
        totals = self.totals()
        return [totals.get(at) for at in self._loop.differentiable]


def _add(totals: dict[Key, Tensor], grads: Mapping[Key, Tensor]) -> None:
    for at, grad in grads.items():
        totals[at] = totals[at] + grad if at in totals else grad
