"""A plan within one loop, and the quick check by which the loop's later calls take it again."""

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ...ops import compat
from ...replay import ReplayLoop
from . import hoisting
from .keeping import LoopWork
from .plans import Plan
from .program import Program


class StepRoute:
    def __init__(self, plan: Plan, shared: Sequence[Any], obstacle: str | None, loan: Any = None) -> None:
        """`shared` is what the plan's `once` gave. `obstacle` says why it is not replayed."""
        self.plan = plan
        self.obstacle = obstacle
        self.replay_loop: ReplayLoop | None = None
        self.is_settled = False
        self._shared = shared
        self._loan = loan

    @property
    def why_not_replayed(self) -> str | None:
        return self.obstacle if self.replay_loop is None else self.replay_loop.refusal

    def run(self, inputs: Sequence[Any]) -> Any:
        plan = self.plan
        if self.replay_loop is None:
            return plan.each(*self._shared, *inputs)
        results = self.replay_loop(*[inputs[at] for at in plan.varying_at])
        return plan.after(*hoisting.lend(self._loan, *results), *inputs)

    def settle(self, inputs: Sequence[Any], work: LoopWork) -> None:
        """Note a second call in a row that took this route. Later ones need only bring the very same tensors."""
        plan, program = self.plan, self.plan.program
        steady = [inputs[at] for at in plan.steady_at]
        batch = [tensor for tensor in steady if not isinstance(tensor, nn.Parameter)]
        self._numbers_at = (*program.sizes, *program.numbers_at * (self.replay_loop is not None))
        self._versioned = [not tensor.is_inference() for tensor in steady]
        self._marks = self._marks_of(inputs)
        self._alive = list(map(weakref.ref, batch))  # or another tensor could have the same id
        self._checks: list[Callable[[], bool]] = work.checks(steady, plan.watched)
        self.is_settled = bool(batch)  # with none, go on looking for tensors that are steady

    def serves(self, program: Program, inputs: Sequence[Any]) -> bool:
        if not (self.is_settled and program is self.plan.program and self._marks_of(inputs) == self._marks):
            return False
        return all([alive() is not None for alive in self._alive]) and all(map(operator.call, self._checks))  # noqa: C419

    def _marks_of(self, inputs: Sequence[Any]) -> list[object]:
        """Describe the call's sizes and steady tensors. Every step asks, so each loop here runs in C."""
        steady = list(map(inputs.__getitem__, self.plan.steady_at))
        versions = map(compat.version_of, itertools.compress(steady, self._versioned))
        return [*map(inputs.__getitem__, self._numbers_at), *map(id, steady), *map(Tensor.data_ptr, steady), *versions]
