"""Translate a trace's guards into what a watch must find unchanged."""

import ast
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ....ops.compat import count_function_modes
from ...install import StandIn
from ..trace import Frame, Trace
from . import compat
from .code import FramePlace, GuardWatch, WatchCode
from .compat import GuardNode, GuardStep

_SCALARS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class UnknownGuardError(Exception):
    """No watch can stand for one of these guards."""


def write_watch(trace: Trace, frame: Frame, changing: Collection[str]) -> Callable[[Frame], GuardWatch]:
    """Follow the guards through a frame that passes them, and return a function that starts a watch.

    The dictionaries at the paths in `changing` get new versions all the time, so they are read entry by entry.
    """
    guards: Any = trace.guards()
    code = WatchCode(frame, trace.namespace)
    translator = _Translator(code, changing)
    translator.watch_the_thread(compat.leaves_of(guards.root))
    for step, node in compat.branches_of(guards.root):
        translator.visit(node, code.constant(trace.namespace) if step is None else code.follow(code.frame, step))
    for kind, name in trace.methods:
        translator.watch_a_method(kind, name)
    for test in compat.last_tests(guards.root):
        translator.call_unless_implied(test)
    return code.finish()


class _Translator:
    def __init__(self, code: WatchCode, changing: Collection[str]) -> None:
        self._code = code
        self._changing = changing
        self._aliases: dict[str, FramePlace] = {}  # by a test's text: the first of two places with one object
        self._implied: set[str] = set()  # expressions that keep their value while the watch holds

    def visit(self, node: GuardNode, place: FramePlace) -> None:
        code = self._code
        leaves = compat.leaves_of(node)
        for leaf in leaves.pop(compat.SAME_OBJECT, []):
            code.require_one_object(self._aliases.setdefault(compat.text_of(leaf)[0], place), place)
        if type(place.value) in _SCALARS or (place.is_fixed and _is_immutable(place.value)):
            self._watch_a_constant(node, place, has_only_its_type_tested=leaves.keys() <= {compat.TYPE})
            return
        if leaves.pop(compat.IDENTITY, None) and not place.is_fixed:
            code.require_as_at_first(f"id({code.read(place)})")  # Dynamo drops the trace if that object dies
        branches = list(compat.branches_of(node))
        if not (leaves or branches) or _is_only_a_stand_in(node, place):
            return
        leaves.pop(compat.TYPE, None)
        if not (place.is_fixed and compat.TENSOR in leaves):  # a layout includes the class
            code.require_its_type(place)
        if leaves.pop(compat.TENSOR, None):
            self._watch_a_tensor(node, place)
        if leaves.pop(compat.CONTENTS, None):
            self._watch_contents(place, in_order=compat.is_read_in_order(node))
        self._call_each(leaves, place)
        for step, child in branches:
            assert step is not None
            self.visit(child, self._child(place, step))

    def watch_the_thread(self, leaves: dict[str, list[Any]]) -> None:
        code = self._code
        if leaves.pop(compat.SETTINGS, None):
            code.require(code.at_first(f"{code.constant(compat.SettingsGuard).name}().check") + "()")
        count = f"{code.constant(count_function_modes).name}()"
        modes = code.at_first(count)
        code.require(f"{count} == {modes}")
        for leaf in leaves.pop(compat.FUNCTION_MODES, []):
            code.require(f"not {modes} or {code.constant(leaf).name}(L)")
        self._call_each(leaves, code.frame)

    def _call_each(self, leaves: dict[str, list[Any]], place: FramePlace) -> None:
        """Run those of Dynamo's own tests for which there is no quicker one."""
        if leaves.keys() - {compat.OTHER}:
            raise UnknownGuardError(*leaves)
        for leaf in leaves.get(compat.OTHER, []):
            self._code.require(f"{self._code.constant(leaf).name}({self._code.read(place)})")

    def watch_a_method(self, kind: type, name: str) -> None:
        code = self._code
        classes = [code.constant(compat.attributes_of_class(base)) for base in filter(compat.is_mutable, kind.__mro__)]
        if not all(map(self._watch_its_version, classes)):
            code.require_as_at_first(f"getattr({code.constant(kind).name}, {name!r}, None)", "is")

    def call_unless_implied(self, test: Any) -> None:
        """Keep only those of a last test's conditions that the rest leaves open, such as one on a storage offset."""
        conditions = [ast.parse(text, mode="eval").body for text in compat.text_of(test)]
        left = [condition for condition in conditions if not self._is_implied(condition)]
        names = {node.id for condition in left for node in ast.walk(condition) if isinstance(node, ast.Name)}
        if conditions and names <= {"L"}:
            for condition in left:
                self._code.require(ast.unparse(condition))
        else:
            self._call_each({compat.OTHER: [test]}, self._code.frame)

    def _is_implied(self, node: ast.AST) -> bool:
        if ast.unparse(node) in self._implied:
            return True
        return not isinstance(node, ast.Name) and all(map(self._is_implied, ast.iter_child_nodes(node)))

    def _child(self, parent: FramePlace, step: GuardStep) -> FramePlace:
        code = self._code
        if step == compat.TYPE_OF:
            return code.constant(type(parent.value))
        if step == compat.CLASS_ATTRIBUTES:
            return code.constant(compat.attributes_of_class(code.as_a_constant(parent).value))
        if step == compat.BASES:
            return code.as_a_constant(code.follow(parent, step))
        if type(parent.value) is ModuleType and step.attribute in vars(parent.value):
            parent = code.follow(parent, compat.ATTRIBUTES, parent.is_fixed)
            step = compat.item_step(str(step.attribute))
        if compat.forwards_to_builtins(parent.value, step.attribute):
            attributes = code.follow(code.as_a_constant(parent), compat.ATTRIBUTES, is_fixed=True)
            self.watch_a_method(type(parent.value), "__getattr__")
            return code.follow(parent, step, is_fixed=self._watch_its_version(attributes))
        if step.is_an_item and isinstance(parent.value, tuple):
            item = code.follow(parent, step, parent.is_fixed)
            return code.constant(item.value) if parent.origin is None else item
        if step.is_an_item and isinstance(parent.value, dict):
            return code.follow(parent, step, is_fixed=self._watch_its_version(parent))
        return code.follow(parent, step)

    def _watch_a_constant(self, node: GuardNode, place: FramePlace, has_only_its_type_tested: bool) -> None:
        """An integer such as the step's index is left to the last tests, so that it may change."""
        if not place.is_fixed:
            self._code.require_its_type(place)
            if has_only_its_type_tested and type(place.value) is int:
                return
            self._code.require_as_at_first(self._code.read(place))
        self._implied.update(map(compat.source_of, _nodes_from(node)))

    def _watch_a_tensor(self, node: GuardNode, place: FramePlace) -> None:
        tensor = place.value
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            raise UnknownGuardError("a tensor that is not plain")
        self._code.require_its_layout(place)
        self._implied.update(compat.layout_expressions(compat.source_of(node)))

    def _watch_contents(self, place: FramePlace, in_order: bool) -> None:
        """Watch a container's length, or a dictionary's keys. Its version would not show their order."""
        if place.is_held and not place.value:
            self._code.require_it_empty(place)
        elif not isinstance(place.value, dict):
            self._code.require_its_length(place)
        elif not self._watch_its_version(place) or in_order:
            if not all(type(key) in (str, int) for key in place.value):
                raise UnknownGuardError("a dictionary with objects for keys")
            self._code.require_as_at_first(f"tuple({self._code.read(place)})")

    def _watch_its_version(self, place: FramePlace) -> bool:
        """Watch all of a dictionary by its version, and return True, unless it is not held or keeps changing."""
        if type(place.value) not in (dict, OrderedDict):
            raise UnknownGuardError("a dictionary whose class may do more when it is read")
        is_sound = compat.attributes_have_versions() or not place.path.endswith(compat.ATTRIBUTES.applied_to(""))
        is_versioned = is_sound and place.is_held and place.path not in self._changing
        if is_versioned:
            self._code.require_its_version(place)
        return is_versioned


def _nodes_from(node: GuardNode) -> Iterator[GuardNode]:
    yield node
    for _, child in compat.branches_of(node):
        yield from _nodes_from(child)


def _is_only_a_stand_in(node: GuardNode, place: FramePlace) -> bool:
    """True for a stand-in, which never changes, unless the guards reach its module only through it."""
    if not (place.is_fixed and type(place.value) is StandIn):
        return False
    branches = [branch for each in _nodes_from(node) for branch in compat.branches_of(each)]
    return not any(step == compat.REFERENT and list(compat.branches_of(child)) for step, child in branches)


def _is_immutable(value: object) -> bool:
    return type(value) in _SCALARS or (type(value) is tuple and all(map(_is_immutable, value)))
