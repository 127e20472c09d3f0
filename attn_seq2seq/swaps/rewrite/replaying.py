"""Decide which calls of a named step are replayed from CUDA graphs."""

import operator
import threading
import weakref
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from ...ops import compat
from ...replay import Replayer, ReplayLoop, can_replay
from .findings import NO_GPU
from .plans import Plan, replay_obstacle
from .program import Program
from .sightings import hooks_of

NOT_ASKED_FOR = "cuda_graph is off"
_CHANGING_NUMBER = "it computes with a Python number that changes from call to call; pass that as a tensor"
_WATCHED_RESULT = (
    "it has a result whose gradient is hooked or retained, and a graph would leave out its use in the step"
)


class _LastCall(threading.local):
    def __init__(self) -> None:
        self.elements: dict[str, int] = {}  # of each input, by its name
        self.has_shrunk = False
        # These are the results that the step also reads, with their hooks.
        self.results: list[tuple[weakref.ref[Tensor], dict[int, object]]] = []
        self.numbers: dict[Program, list[object]] = {}


class ReplayChoice:
    def __init__(self, replayer: Replayer | None) -> None:
        self._replayer = replayer
        self._last = _LastCall()
        self._is_watched = False
        self._obstacles: dict[Program, str | None] = {}

    @property
    def is_in_a_loop(self) -> bool:
        return bool(self._last.numbers)

    def obstacle(self, program: Program, inputs: Sequence[Any], has_new_inputs: bool) -> str | None:
        """Say why this call is not to be replayed, or return None if it is."""
        if self._replayer is None:
            return NOT_ASKED_FOR
        if not can_replay(inputs[program.like_at]):
            return NO_GPU
        if program not in self._obstacles:
            self._obstacles[program] = replay_obstacle(program)
        numbers = [inputs[at] for at in program.numbers_at]
        if self._last.numbers.setdefault(program, numbers) != numbers:
            self._obstacles[program] = _CHANGING_NUMBER
        self._is_watched |= any(
            hooks or getattr(result(), "retains_grad", False) for result, hooks in self._last.results
        )
        lasting = _WATCHED_RESULT if self._is_watched and torch.is_grad_enabled() else self._obstacles[program]
        if lasting is not None:
            self._replayer.log.warn(lasting)
            return lasting
        if self._has_shrunk({name: inputs[at].numel() for at, name in program.unedited if inputs[at].dim()}):
            return "its batch shrank within the loop"
        return (
            "it was the first call with these inputs, and only a second shows which are steady"
            if has_new_inputs
            else None
        )

    def note_results(self, program: Program, results: Sequence[Any]) -> None:
        """Watch the results that the step also reads, so the next call can tell if the caller wants their gradients."""
        if self._replayer is not None and torch.is_grad_enabled():
            inner = [results[at] for at in program.results_read_inside if results[at].requires_grad]
            self._last.results = [(weakref.ref(result), hooks_of(result)) for result in inner]

    def check_results(self, returned: Sequence[weakref.ref[Tensor]]) -> None:
        """End the replays, with a warning, if a backward pass has met a watched result of a replayed step."""
        results = [result for result in map(operator.call, returned) if result is not None]
        if self._replayer is not None and any(map(compat.is_gradient_watched, results)):
            self._is_watched = True
            self._replayer.log.warn(f"{_WATCHED_RESULT}, as it did in this backward pass")

    def start(self, plan: Plan, shared: Sequence[Tensor]) -> ReplayLoop:
        assert self._replayer is not None
        return self._replayer.start(plan.each, shared, trace=plan.key)

    def has_been_refused(self, plan: Plan) -> bool:
        """True if replay has refused the plan, which then holds for its program at all sizes. Ask after a replay."""
        assert self._replayer is not None
        refusals = self._replayer.log.refusals
        if not refusals or plan.key not in refusals:
            return False
        self._obstacles[plan.program] = refusals[plan.key]
        return True

    def end_loop(self) -> None:
        """Forget this loop's sizes and numbers, so that the next call may have others and still be replayed."""
        self._last.elements, self._last.has_shrunk, self._last.numbers = {}, False, {}

    def _has_shrunk(self, elements: dict[str, int]) -> bool:
        """True if every input has lost the same share of its elements, now or earlier in this loop."""
        last = self._last
        if elements != last.elements:
            shares = {
                Fraction(count, last.elements[name] or 1) for name, count in elements.items() if name in last.elements
            }
            last.has_shrunk = len(shares) == 1 and (min(shares) < 1 or (min(shares) == 1 and last.has_shrunk))
            last.elements = elements
        return last.has_shrunk
