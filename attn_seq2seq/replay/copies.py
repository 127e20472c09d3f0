"""Copy tensors into and out of static buffers, with one launch for each batch."""

import itertools
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from attn_seq2seq_kernels.copying import Comparison, OneByOne

from ..ops import backends, compat
from .buffers import TensorLayout

_MAX_PLANS = 256  # for one set of buffers. Not measured: a slice of a longer sequence has other strides


class CopyPlan(Protocol):
    def run(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Copy each source to its target. Both must have the layouts that the plan was made for."""


def plan_copy(sources: Sequence[Tensor], targets: Sequence[Tensor], comparison: Comparison | None = None) -> CopyPlan:
    """Plan a batch of copies. The same launch makes the comparison, whose tensors are on the same device."""
    tensors = sources if comparison is None else comparison.tensors
    if not (tensors and tensors[0].is_cuda):
        return OneByOne(comparison)
    plan: CopyPlan = backends.load(
        backends.TRITON_OR_EAGER,
        tensors[0].device,
        "copies",
        lambda kernels: kernels.BatchedCopy(sources, targets, comparison),
        lambda: OneByOne(comparison),
    )
    return plan


def copy_once(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    plan_copy(sources, targets).run(sources, targets)


class RepeatedComparison:
    """A `RepeatedComparison` is made at each step: within that step's copies, or else by a launch of its own."""

    def __init__(self, comparison: Comparison) -> None:
        self.device = comparison.tensors[0].device
        self._comparison = comparison
        self._plans: dict[CopyPlan | None, CopyPlan] = {}

    def run(self, plan: CopyPlan | None = None, sources: Sequence[Tensor] = (), targets: Sequence[Tensor] = ()) -> None:
        """Compare, and make the copies that `plan` would."""
        joined = self._plans.get(plan)
        if joined is None:
            joined = self._plans[plan] = plan_copy(sources, targets, self._comparison)
        joined.run(sources, targets)


class CopyIn:
    """`CopyIn` fills static buffers from tensors that have their shapes and dtypes, and any strides."""

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self.buffers = tuple(buffers)
        self._plans: dict[tuple[tuple[int, ...], ...], CopyPlan] = {}

    def plan_for(self, tensors: Sequence[Tensor]) -> CopyPlan:
        strides = tuple([tensor.stride() for tensor in tensors])
        plan = self._plans.get(strides)
        if plan is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[strides] = plan_copy(tensors, self.buffers)
        return plan

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        self.plan_for(tensors).run(tensors, self.buffers)


class CopyOut:
    """`CopyOut` copies static buffers to new tensors of the given layouts, and any further ones to given targets."""

    def __init__(self, buffers: Sequence[Tensor], layouts: Sequence[TensorLayout]) -> None:
        self._buffers = tuple(buffers)
        self._layouts = list(map(tuple, layouts))  # `starmap` would copy a named tuple at each call
        self._plan: CopyPlan | None = None

    def __call__(self, *targets: Tensor) -> tuple[Tensor, ...]:
        """Copy the buffers out, and return the new tensors followed by the targets."""
        if self._plan is None:
            if not self._buffers:
                return ()
            self._allocate = compat.allocator(self._buffers[0].device)
        tensors = (*itertools.starmap(self._allocate, self._layouts), *targets)
        if self._plan is None:
            self._plan = plan_copy(self._buffers, tensors)
        self._plan.run(self._buffers, tensors)
        return tensors
