"""Check and run one of Dynamo's traces directly, since its own way in costs more than a replayed step does."""

import functools
import weakref
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from . import compat
from .compat import GuardNode
from .program import Program

Frame = dict[str, Any]  # the arguments of the function that was traced, by name
_KINDS_OF_CODE = (FunctionType, BuiltinFunctionType, CodeType, type, ModuleType)
_NOT_THE_USERS = ("G['torch']", "G['__import_torch_dot", "G['__import_attn_seq2seq_dot", "G['__builtins", "G['_limit")


class Trace:
    """A `Trace` has Dynamo's guards, and its bytecode, which calls the graph and then applies the side effects."""

    def __init__(self, program: Program, entry: FunctionType, guards: compat.Guards, bytecode: CodeType) -> None:
        self.program = program
        self.fits: Callable[[Frame], bool] = guards.root.check
        self.guards = weakref.ref(guards)  # Dynamo drops them when an object dies whose id they compare
        self.may_restart = not compat.draws_before_the_graph(bytecode)
        self._root = guards.root
        self._bytecode = bytecode
        self._globals = compat.globals_for(entry)
        self._graph_name = compat.graph_name_in(bytecode)

    def calling(self, run_graph: Callable[..., Any]) -> Callable[..., Any]:
        """Return the bytecode as a function of a frame's values, with `run_graph(*inputs)` in the graph's place."""
        return FunctionType(self._bytecode, {**self._globals, self._graph_name: run_graph})

    @functools.cached_property
    def fits_but_for_patches(self) -> Callable[[Frame], bool]:
        """Return a quicker `fits`, which assumes that no class's method and no function of torch's was replaced."""
        paths = dict(_paths_below(self._root, ()))
        needed = {node for node in paths if compat.has_guards(node) and not _is_code(node)}
        # A value that has two names is guarded under one, and under the other only as being the same.
        aliases = set().union(*map(compat.alias_guards_of, needed))
        partners = {node for node in paths if node not in needed and aliases & compat.alias_guards_of(node)}
        needed |= {node for node, path in paths.items() if not partners.isdisjoint(path)}
        kept = {above for node in needed for above in paths[node]}
        return self._root.clone_manager(lambda node: node in kept or node not in paths).check


def _paths_below(node: GuardNode, above: tuple[GuardNode, ...]) -> Iterator[tuple[GuardNode, tuple[GuardNode, ...]]]:
    """Yield each node below this one with its path, which ends with that node."""
    for child in compat.children_of(node):
        yield child, (*above, child)
        yield from _paths_below(child, (*above, child))


def _is_code(node: GuardNode) -> bool:
    """True if only a patch could change the value. A function on an instance or in the user's globals is state."""
    source = node.get_source()
    kind = node.get_type_of_guarded_value()
    if source.startswith(("type(", "dict(type(", *_NOT_THE_USERS)):
        return issubclass(kind, _KINDS_OF_CODE)
    return source.startswith("G[") and issubclass(kind, ModuleType)
