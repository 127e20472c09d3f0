"""Bind a plan to one loop as a *route*, and check quickly whether the loop's later calls may take it again."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import gate
from ...ops.compat import version_of
from ...replay import ReplayLoop
from . import edits, hoisting
from .keeping import LoopWork
from .plans import Plan
from .program import Program


class OtherInputsError(Exception):
    """This error stops a call that a route does not serve, before it has any effect."""


class StepRoute:
    def __init__(self, plan: Plan, shared: Sequence[object], obstacle: str | None, work: LoopWork | None) -> None:
        """Bind the plan to `shared`, which its `once` returned. `obstacle` says why the route is not replayed."""
        self.plan = plan
        self.obstacle = obstacle
        self.replay_loop: ReplayLoop | None = None
        self.is_settled = False
        self._shared = shared
        self._loan: Any = None
        self._returned: list[weakref.ref[Tensor]] | None = None
        if work is not None and torch.is_grad_enabled():
            self._loan = work.loan
            self._returned = work.returned

    @property
    def why_not_replayed(self) -> str | None:
        return self.obstacle if self.replay_loop is None else self.replay_loop.refusal

    def run(self, inputs: Sequence[object]) -> Any:
        plan = self.plan
        if self.replay_loop is None:
            return plan.each(*self._shared, *inputs)
        return self._after(self.replay_loop(*plan.varying_of(inputs)), inputs)

    def repeat(self, *inputs: object) -> object:
        """Replay one more step, for a caller that has compared the inputs' layouts and the loop's `readers`."""
        plan = self.plan
        if not self._has_these(inputs) or (plan.program.edited_at and edits_an_alias(plan.program, inputs)):
            raise OtherInputsError
        assert self.replay_loop is not None
        if self.replay_loop.comparison is not None:
            edits.raise_if_edited()
        return self._after(self.replay_loop.repeat(plan.varying_of(inputs)), inputs)

    def _after(self, replayed: Sequence[Tensor], inputs: Sequence[object]) -> object:
        """Make the step's results from the graph's, and keep in sight those that the step has also used."""
        if self._returned is None:
            return self.plan.after(*replayed, *inputs)
        results: Any = self.plan.after(*hoisting.lend(self._loan, *replayed), *inputs)
        self._returned.extend(map(weakref.ref, self.plan.inner_results_of(results)))
        return results

    def settle(self, inputs: Sequence[Any], work: LoopWork) -> None:
        """Let later calls take this route if they only bring the very same steady tensors."""
        plan = self.plan
        steady = plan.steady_of(inputs)
        batch = [tensor for tensor in steady if not isinstance(tensor, nn.Parameter)]
        self._numbers = plan.numbers_of(inputs)
        self._marks = [(at, id(inputs[at]), inputs[at].data_ptr(), gate.version(inputs[at])) for at in plan.steady_at]
        self._dead: list[weakref.ref[Tensor]] = []  # another tensor could get such a one's id
        self._alive = [weakref.ref(tensor, self._dead.append) for tensor in batch]
        self._checks: list[Callable[[], bool]] = work.checks(steady, plan.watched)
        self.is_settled = bool(batch)  # with none, go on looking for tensors that are steady

    def replays_the_same(self, plan: Plan) -> bool:
        """True if this route's replayed loop can go on with that plan's steps, as after a loop's first step."""
        own = self.plan
        is_alike = (own.key, own.once.key, own.watched) == (plan.key, plan.once.key, plan.watched)
        return is_alike and self.replay_loop is not None

    def serves(self, program: Program, inputs: Sequence[object]) -> bool:
        return self.is_settled and program is self.plan.program and self._has_these(inputs)

    def _has_these(self, inputs: Sequence[Any]) -> bool:
        """Return True if the call has the sizes and the unedited steady tensors that the route was settled on."""
        if self._dead or self.plan.numbers_of(inputs) != self._numbers:
            return False
        for at, identity, address, version in self._marks:
            tensor = inputs[at]
            if id(tensor) != identity or tensor.data_ptr() != address:
                return False
            if version is not None and version_of(tensor) != version:
                return False
        return all(map(operator.call, self._checks))


def edits_an_alias(program: Program, inputs: Sequence[Any]) -> bool:
    """Return True if the step edits memory that another input shares. Dynamo does not guard against that."""
    edited = {inputs[at].untyped_storage().data_ptr() for at in program.edited_at}
    storages = map(Tensor.untyped_storage, map(inputs.__getitem__, program.unedited_at))
    return not edited.isdisjoint(map(torch.UntypedStorage.data_ptr, storages))
