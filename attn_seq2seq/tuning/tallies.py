"""Count what the installed swaps do during one run, with the reasons that the swaps themselves give."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from ..swaps import LAYERS, install, naming, swap_for
from ..swaps.base import Swap
from ..swaps.rewrite import NamedStep, findings, layer_calls

if TYPE_CHECKING:
    from ..swaps.rewrite.plans import Plan

HALVES = findings.SCORES, findings.WEIGHTED_SUM
_FIRST_WEIGHTS = "weight", "weight_ih", "weight_ih_l0"
_NOT_FOUND = "none was found in it"


@dataclasses.dataclass
class Tally:
    """A `Tally` counts the calls that took one of our paths, and the reasons why the others did not."""

    taken: int = 0
    reasons: Counter[str] = dataclasses.field(default_factory=Counter)

    @property
    def calls(self) -> int:
        return self.taken + self.reasons.total()

    @property
    def main_reason(self) -> str | None:
        return max(self.reasons, key=self.reasons.__getitem__, default=None)

    def note(self, reason: str | None) -> None:
        """Count a call. A reason of None means that it took our path."""
        if reason is None:
            self.taken += 1
        else:
            self.reasons[reason] += 1


@dataclasses.dataclass
class StepTally:
    """A `StepTally` counts the calls of a named step. `parts` and `replayed` count only those that were traced."""

    traced: Tally = dataclasses.field(default_factory=Tally)
    parts: dict[str, Tally] = dataclasses.field(default_factory=lambda: {part: Tally() for part in findings.PARTS})
    replayed: Tally = dataclasses.field(default_factory=Tally)

    @property
    def has_fused_attention(self) -> bool:
        return any(self.parts[half].taken for half in HALVES)

    def note_traced_call(self, plan: "Plan", replay_obstacle: str | None) -> None:
        self.traced.note(None)
        self.replayed.note(replay_obstacle)
        for part, tally in self.parts.items():
            tally.note(None if part in plan.parts else _why_not_fused(part, plan))


class RunTallies(NamedTuple):
    steps: dict[str, StepTally]  # by the name that `attention=` takes
    modules: dict[str, Tally]  # of layers and libraries' attention. Layers with one weight share a tally


@contextlib.contextmanager
def counting(model: nn.Module) -> Iterator[RunTallies]:
    """Listen to the swaps that are installed now, and to the layers within traced steps."""
    tallies = RunTallies({}, {})
    by_weight: dict[int, Tally] = {}
    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            if swap_for(module) is not None:
                weight = _first_weight(module)
                tallies.modules[path] = Tally() if weight is None else by_weight.setdefault(id(weight), Tally())
            for swap in install.installed(module):
                if isinstance(swap, NamedStep):
                    step = tallies.steps[name_of(path, swap)] = StepTally()
                    stack.enter_context(_attribute_set(swap, "listener", step.traced.note))
                    stack.enter_context(_attribute_set(swap, "on_traced_call", step.note_traced_call))
                elif path in tallies.modules:
                    stack.enter_context(_attribute_set(swap, "listener", tallies.modules[path].note))
        for key, tally in by_weight.items():
            layer_calls.listeners[key] = tally.note
            stack.callback(layer_calls.listeners.pop, key, None)
        yield tallies


def name_of(path: str, swap: Swap) -> str:
    """Return the name that `attention=` takes for the swap's method, in the module at this path."""
    return path if swap.name == "forward" else naming.full_path(path, swap.name)


def _why_not_fused(part: str, plan: "Plan") -> str:
    if part in plan.reasons:
        return plan.reasons[part]
    if part == findings.SCORES and plan.near_miss is not None:
        return plan.near_miss
    has_a_half = any(half in plan.parts or half in plan.reasons for half in HALVES)
    return findings.NO_PATTERN if part in HALVES and not has_a_half else _NOT_FOUND


def _first_weight(module: nn.Module) -> Tensor | None:
    """Return the weight by which a traced step knows this layer."""
    if swap_for(module) not in LAYERS.values():
        return None
    weights = dict(module.named_parameters(recurse=False))
    return next((weights[name] for name in _FIRST_WEIGHTS if name in weights), None)


@contextlib.contextmanager
def _attribute_set(swap: Swap, name: str, value: object) -> Iterator[None]:
    before = getattr(swap, name)
    setattr(swap, name, value)
    try:
        yield
    finally:
        setattr(swap, name, before)
