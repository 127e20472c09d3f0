"""Replay a step that hands nested tensors on to the next, as a search's does."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from ..ops.compat import map_tensors, tensors_in
from .loop import ReplayLoop
from .replayer import Replayer

Carry = TypeVar("Carry")
Output = TypeVar("Output")
_PLACEHOLDER = Tensor()


def replaying(name: str, advance: Callable[[Carry], tuple[Carry, Output]]) -> Callable[[Carry], tuple[Carry, Output]]:
    """Wrap `advance` to replay from its own graph, for one loop with no gradients. Pass each call the last carry.

    What `advance` reads beside the carry is read where it lies, so its graph cannot serve another loop.
    """
    return _CarriedLoop(Replayer(name, is_brief=True), advance)


class _FlatStep(Generic[Carry, Output]):
    """Calls `advance` on bare tensors, for carries that are nested as this one is."""

    def __init__(self, advance: Callable[[Carry], tuple[Carry, Output]], carry: Carry) -> None:
        self._advance = advance
        self._takes = _skeleton(carry)
        self.gives: Any = None  # known once it has run
        self.keeps_its_nesting = False

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        results = self._advance(_fill(self._takes, tensors))
        self.gives = _skeleton(results)
        self.keeps_its_nesting = repr(self.gives[0]) == repr(self._takes)
        return tensors_in(results)


class _CarriedLoop(Generic[Carry, Output]):
    def __init__(self, replayer: Replayer, advance: Callable[[Carry], tuple[Carry, Output]]) -> None:
        self._replayer = replayer
        self._advance = advance
        self._current: tuple[_FlatStep[Carry, Output], ReplayLoop] | None = None

    def __call__(self, carry: Carry) -> tuple[Carry, Output]:
        if self._current is None or not self._current[0].keeps_its_nesting:
            step = _FlatStep(self._advance, carry)
            self._current = step, self._replayer.start(step, (), trace=step)
        step, loop = self._current
        results = loop(*tensors_in(carry))
        return _fill(step.gives, results)  # type: ignore[no-any-return]


def _skeleton(tree: object) -> object:
    return map_tensors(lambda _: _PLACEHOLDER, tree)


def _fill(skeleton: object, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), skeleton)
