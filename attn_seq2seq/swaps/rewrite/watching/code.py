"""Write a watch as Python, and start it on a frame.

A watch *holds* the model's parts and its code, and tests those in C. All else, and so the batch and the model itself,
it reads anew at each call. So it keeps neither alive.
"""

import collections
import functools
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ....ops.compat import guard_for
from ...install import StandIn
from ..trace import Frame
from . import compat
from .compat import GuardStep

_PARTS = (nn.Module, nn.Parameter, StandIn, type, ModuleType, FunctionType, CodeType)
_Tests = dict[str, dict[str | GuardStep, str]]  # of each held name; a step has the name that it must lead to


class FramePlace(NamedTuple):
    """A `FramePlace` is a path from the frame to a value. It gets a line of code only once that value is needed."""

    path: str
    name: str
    value: Any  # in the frame that the code is written for
    is_held: bool
    is_fixed: bool  # whether the watch finds the very same object here, or fails
    origin: "tuple[FramePlace, GuardStep] | None" = None


class GuardWatch:
    def __init__(self, code: "CompiledWatch", frame: Frame) -> None:
        """Start to watch a frame. This may raise for a frame that is built in another way."""
        names: dict[str, Any] = {**code.constants, "L": frame}
        exec(code.start, names)
        self._names = names
        self.holds: Callable[..., bool] = names.pop("holds")  # or it would be in a cycle with its globals
        self._versions = {path: (names[name], compat.dict_version(names[name])) for path, name in code.versioned}
        names["parts"] = [names[name] for name in code.tests]
        tests = [
            [test if isinstance(test, str) else (test, names[target]) for test, target in own.items()]
            for own in code.tests.values()
        ]
        names["parts_hold"] = compat.flat_guard(names["parts"], tests)

    def take_layouts_from(self, frame: Frame) -> bool:
        """Watch this frame instead, and return True, if only its tensors' layouts differ, as a new batch's do."""
        return self.holds(frame, self._take_layouts)

    def _take_layouts(self, *tensors: Tensor) -> bool:
        self._names["layouts_hold"] = guard_for(tensors)
        return True

    def changed(self) -> set[str]:
        """Return the paths of the dictionaries that have been written to since."""
        return {path for path, (own, version) in self._versions.items() if compat.dict_version(own) != version}


class CompiledWatch(NamedTuple):
    start: CodeType
    constants: dict[str, object]
    tests: _Tests
    versioned: list[tuple[str, str]]  # (path, name)


class WatchCode:
    """`WatchCode` collects the lines that run when a watch starts, and those that run at each call."""

    def __init__(self, frame: Frame, namespace: dict[str, object]) -> None:
        self.frame = FramePlace("L", "L", frame, is_held=False, is_fixed=False)
        self._module = frame["module"]
        self._constants: dict[str, object] = {**compat.names_for(namespace), "guard_for": guard_for}
        self._start: dict[str, None] = {}  # this and the next have each line once
        self._each: dict[str, None] = {}
        self._tests: _Tests = collections.defaultdict(dict)
        self._passing = {"L"}  # the names that are not held
        self._places: dict[str, FramePlace] = {}
        self._versioned: dict[str, str] = {}
        self._empty: list[str] = []
        self._tensors: dict[int, FramePlace] = {}

    def finish(self) -> Callable[[Frame], GuardWatch]:
        """Return a function that starts to watch a frame."""
        tensors = ", ".join(map(self.read, self._tensors.values()))
        lines = [
            *self._start,
            f"empty = [{', '.join(self._empty)}]",
            f"layouts_hold = guard_for([{tensors}])",
            f"del {', '.join(self._passing)}",
            "def holds(L, instead=None):",
            "    try:",
            "        if any(empty) or not parts_hold(parts): return False",
            *[f"        {line}" for line in self._each],
            "    except Exception:  # the frame lacks something that is watched",
            "        return False",
            f"    return (instead or layouts_hold)({tensors})",
        ]
        start = compile("\n".join(lines), "<watch>", "exec")
        compiled = CompiledWatch(start, self._constants, self._tests, list(self._versioned.items()))
        return functools.partial(GuardWatch, compiled)

    # Places.

    def constant(self, value: object) -> FramePlace:
        name = f"c{id(value)}"
        self._constants[name] = value
        return FramePlace(name, name, value, is_held=True, is_fixed=True)

    def as_a_constant(self, place: FramePlace) -> FramePlace:
        """Require the object that the code was written for."""
        constant = self.constant(place.value)
        if place.path != constant.path:
            condition = f"{self.read(place)} is {constant.name}"
            self._require_at_the_start(condition)
            if not place.is_fixed:
                self.require(condition)
        return constant

    def follow(self, parent: FramePlace, step: GuardStep, is_fixed: bool = False) -> FramePlace:
        """Return the place one step on. `is_fixed` says that what is watched already keeps the same object there."""
        path = step.applied_to(parent.path)
        if path in self._places:
            return self._places[path]
        value = eval(step.applied_to("parent"), {**self._constants, "L": self.frame.value, "parent": parent.value})
        is_held = self._may_hold(parent, step, value)
        place = FramePlace(path, f"v{len(self._places)}", value, is_held, is_fixed or is_held, (parent, step))
        self._places[path] = place
        if is_held and not is_fixed:
            if parent.is_held and step.branch is not None:
                self._tests[self.read(parent)][step] = self.read(place)
            else:
                self.require(f"{step.applied_to(self.read(parent))} is {self.read(place)}")
        return place

    def _may_hold(self, parent: FramePlace, step: GuardStep, value: object) -> bool:
        if value is self._module or step.is_from_the_frame:
            return False
        if not (parent.is_held or parent.value is self._module):
            return parent is self.frame and type(value) is FunctionType
        if isinstance(value, (dict, list)):
            return step == compat.ATTRIBUTES or compat.names_torchs_container(step.argument)
        is_in_torchs_list = isinstance(parent.value, list) and not isinstance(value, Tensor)
        return isinstance(value, _PARTS) or step == compat.BASES or is_in_torchs_list

    def read(self, place: FramePlace) -> str:
        """Write the line that gives a place's name its value, and return that name."""
        if place.origin is not None:
            parent, step = place.origin
            line = f"{place.name} = {step.applied_to(self.read(parent))}"
            self._start[line] = None
            if not place.is_held:
                self._each[line] = None
                self._passing.add(place.name)
        return place.name

    # Conditions.

    def require(self, condition: str) -> None:
        self._each[f"if not ({condition}): return False"] = None

    def _require_at_the_start(self, condition: str) -> None:
        self._start[f"if not ({condition}): raise TypeError"] = None

    def at_first(self, expression: str) -> str:
        """Return a name for the value that an expression has when the watch starts."""
        name = f"first_{len(self._start)}"
        self._start[f"{name} = {expression}"] = None
        return name

    def require_as_at_first(self, expression: str, comparison: str = "==") -> None:
        self.require(f"{expression} {comparison} {self.at_first(expression)}")

    def require_one_object(self, one: FramePlace, other: FramePlace) -> None:
        if one is other:
            return
        condition = f"{self.read(one)} is {self.read(other)}"
        self._require_at_the_start(condition)
        if not (one.is_fixed and other.is_fixed):
            self.require(condition)

    def require_its_type(self, place: FramePlace) -> None:
        """Keep to the class that the code was written for. An instance of a mutable class can be given another."""
        condition = f"type({self.read(place)}) is {self.constant(type(place.value)).name}"
        self._require_at_the_start(condition)
        may_change = compat.is_mutable(type(place.value))
        if may_change and place.is_held:
            self._tests[place.name][compat.TYPE] = ""
        elif may_change or not place.is_fixed:
            self.require(condition)

    def require_its_length(self, place: FramePlace) -> None:
        if place.is_held and isinstance(place.value, list):
            self._tests[self.read(place)][compat.CONTENTS] = ""
        else:
            self.require_as_at_first(f"len({self.read(place)})")

    def require_it_empty(self, place: FramePlace) -> None:
        """Keep a held container empty. Most are a module's hooks, and this touches less memory than a test in C."""
        self._require_at_the_start(f"not {self.read(place)}")
        self._empty.append(place.name)

    def require_its_version(self, place: FramePlace) -> None:
        self._versioned[place.path] = self.read(place)
        self._tests[place.name][compat.CONTENTS] = ""

    def require_its_layout(self, place: FramePlace) -> None:
        """Require a tensor's class, dtype, device, shape, strides and need of a gradient, and no alias among them."""
        if not place.is_fixed:
            self.require(f"not {self.read(place)}.is_nested")
        self.require_one_object(self._tensors.setdefault(id(place.value), place), place)
