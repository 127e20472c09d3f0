"""Check and run one of Dynamo's traces directly, since Dynamo's frame evaluation costs more than a replayed step."""

import weakref
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any

from ...ops.modes import Reader, Readings
from . import compat
from .lists import AppendedLists
from .program import Program

Frame = dict[str, Any]  # the arguments of the function that was traced, by name


class Trace:
    """A `Trace` has Dynamo's guards, and its bytecode, which calls the graph and then applies the side effects."""

    def __init__(
        self,
        program: Program,
        entry: FunctionType,
        guards: compat.Guards,
        bytecode: CodeType,
        methods: Mapping[tuple[type, str], Reader],
        lists: AppendedLists,
    ) -> None:
        """Keep a trace. `methods` look up the methods that it traced, since its guards would not notice a patch."""
        self.program = program
        self.lists = lists
        self.methods = list(methods)
        self._unpatched = Readings(list(methods.values()))
        self.namespace = entry.__globals__
        self._passes: Callable[[Frame], bool] = guards.root.check
        self.guards = weakref.ref(guards)  # Dynamo drops them when an object dies whose id they compare
        self.draws_before_the_graph = compat.draws_before_the_graph(bytecode)
        self._bytecode = bytecode.replace()  # Dynamo cleans up when its own dies, and fails if that is at exit
        self._globals = compat.globals_for(entry)
        self._graph_name = compat.graph_name_in(bytecode)

    def fits(self, frame: Frame) -> bool:
        """Return True if the guards pass the frame, and none of the methods has been patched."""
        return self._passes(frame) and self._unpatched.holds()

    def calling(self, run_graph: Callable[..., object]) -> Callable[..., object]:
        """Return the bytecode as a function of a frame's values, with `run_graph(*inputs)` in the graph's place."""
        return FunctionType(self._bytecode, {**self._globals, self._graph_name: run_graph})
