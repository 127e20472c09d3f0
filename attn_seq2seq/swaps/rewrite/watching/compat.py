"""Read and build Dynamo's guards, all of whose classes are private.

A trace's guards are a tree. A node stands for a value, its leaves test that, and its branches lead on from it.
"""

import ast
import collections
import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo.guards import GuardManagerType, _get_closure_vars

GuardNode = Any
_guards: Any = torch._C._dynamo.guards
dict_version: Callable[[dict[Any, Any]], int] = _guards.dict_version
SettingsGuard = _guards.GlobalStateGuard  # its `check()` says whether they are as when it was made
_IMMUTABLE_CLASS = 1 << 8  # in a class's flags
_FOR_COMPILERS = (
    "'_dynamo_dynamic_indices') ==",
    "torch.fx.traceback._get_current_annotation() ==",
    "top_saved_tensors_hooks ids ==",  # no trace is run under those
)
_MODULES_OWN = frozenset(vars(nn.Module()))

# Kinds of test.
TYPE, IDENTITY, SAME_OBJECT, TENSOR, CONTENTS, OTHER = "type", "identity", "same object", "tensor", "contents", "other"
SETTINGS, FUNCTION_MODES = "settings", "function modes"  # of the thread, and not of a value
_KINDS = {
    "GLOBAL_STATE": SETTINGS,
    **dict.fromkeys(("TORCH_FUNCTION_MODE_STACK", "DEFAULT_DEVICE"), FUNCTION_MODES),
    **dict.fromkeys(("TYPE_MATCH", "NONE_MATCH", "NOT_NONE", "TRUE_MATCH", "FALSE_MATCH"), TYPE),
    "ID_MATCH": IDENTITY,
    "OBJECT_ALIASING": SAME_OBJECT,
    **dict.fromkeys(("TENSOR_MATCH", "NO_TENSOR_ALIASING"), TENSOR),
    **dict.fromkeys(("DICT_CONTAINS", "DICT_LENGTH", "LENGTH_CHECK"), CONTENTS),
}


class GuardStep(NamedTuple):
    """A `GuardStep` leads from one value to another."""

    template: str  # of an expression, with {} for the first value
    branch: str | None = None  # the method of a node that adds such a branch, if `flat_guard` may use one
    argument: str | int | None = None  # an item's key, or an attribute's name
    is_from_the_frame: bool = False  # if so, the template is Dynamo's own expression, and has no {}

    @property
    def is_an_item(self) -> bool:
        return self.template.startswith("{}[")

    @property
    def attribute(self) -> str | int | None:
        return self.argument if self.branch == "getattr_manager" else None

    def applied_to(self, expression: str) -> str:
        return self.template if self.is_from_the_frame else self.template.replace("{}", expression, 1)


TYPE_OF = GuardStep("type({})")
ATTRIBUTES = GuardStep("{}.__dict__", "get_generic_dict_manager")
CLASS_ATTRIBUTES = GuardStep("vars({})")
BASES = GuardStep("{}.__mro__", "type_mro_manager")
REFERENT = GuardStep("{}()", "weakref_call_manager")
_STEPS = {
    "TypeGuardAccessor": TYPE_OF,
    "GetGenericDictGuardAccessor": ATTRIBUTES,
    "TypeDictGuardAccessor": CLASS_ATTRIBUTES,
    "TypeMROGuardAccessor": BASES,
    "WeakRefCallGuardAccessor": REFERENT,
    "CodeGuardAccessor": GuardStep("{}.__code__", "code_manager"),
    "ClosureGuardAccessor": GuardStep("{}.__closure__"),
    "FuncDefaultsGuardAccessor": GuardStep("{}.__defaults__"),
    "FuncKwDefaultsGuardAccessor": GuardStep("{}.__kwdefaults__"),
    "GlobalsGuardAccessor": None,
}
_CONTAINERS = {
    "DictGetItemGuardAccessor": "dict_",
    "ListGetItemGuardAccessor": "list_",
    "TupleGetItemGuardAccessor": "tuple_",
    "GetItemGuardAccessor": "",
}


def item_step(key: str | int, container: str = "dict_") -> GuardStep:
    return GuardStep(f"{{}}[{key!r}]", f"{container}getitem_manager", key)


def leaves_of(node: GuardNode) -> dict[str, list[Any]]:
    """Group a node's tests by kind. One of kind `OTHER` may be called on the value; one of no named kind may not."""
    found = collections.defaultdict(list)
    for leaf in node.get_leaf_guards():
        name = type(leaf).__name__
        if not _is_only_for_compilers(leaf):
            found[_KINDS.get(name, name if isinstance(leaf, _guards.RelationalGuard) else OTHER)].append(leaf)
    if is_read_in_order(node):
        found[CONTENTS].append(node)
    return dict(found)


def _is_only_for_compilers(leaf: Any) -> bool:
    """True for a test of what changes no result here, such as the marks of `mark_dynamic`."""
    if type(leaf).__name__ in ("DIMENSION_DYNAMIC_MARKING_GUARD", "DYNAMIC_INDICES"):
        return True
    return any(words in text for text in text_of(leaf)[:1] for words in _FOR_COMPILERS)


def is_read_in_order(node: GuardNode) -> bool:
    return isinstance(node, _guards.DictGuardManager)


def branches_of(node: GuardNode) -> Iterator[tuple[GuardStep | None, GuardNode]]:
    """Yield each step from a node, with the node that it leads to. None leads to the trace's globals."""
    if is_read_in_order(node):
        for at, (_, child) in node.get_key_value_managers().items():
            if child is not None:
                yield GuardStep(f"[*{{}}.values()][{at}]"), child
    for accessor, child in zip(node.get_accessors(), node.get_child_managers(), strict=True):
        yield _step_of(accessor, child), child


def _step_of(accessor: Any, child: GuardNode) -> GuardStep | None:
    kind = type(accessor).__name__
    argument = accessor.repr().partition("(")[2].removesuffix(")")
    if kind == "FrameLocalsGuardAccessor":
        return item_step(ast.literal_eval(argument.removeprefix("key=").partition(",")[0]))
    if kind in _CONTAINERS:
        return item_step(ast.literal_eval(argument), _CONTAINERS[kind])
    if kind == "GetAttrGuardAccessor":
        return GuardStep(f"{{}}.{argument}", "getattr_manager", argument)
    return _STEPS.get(kind, GuardStep(f"({source_of(child)})", is_from_the_frame=True))


def last_tests(root: GuardNode) -> list[Any]:
    """Return the tests that take the whole frame and run last. Those on sizes are among them."""
    return root.get_epilogue_lambda_guards()  # type: ignore[no-any-return]


def names_for(namespace: dict[str, object]) -> dict[str, object]:
    """Return what Dynamo's expressions may name beside the frame `L`, given the trace's globals."""
    return {**_get_closure_vars(), "G": namespace}


def text_of(leaf: Any) -> list[str]:
    """Return a test's conditions as Python, each perhaps with a comment."""
    return [part.partition("\n")[0] for part in leaf.verbose_code_parts()]


def source_of(node: GuardNode) -> str:
    return node.get_source()  # type: ignore[no-any-return]


def layout_expressions(tensor: str) -> list[str]:
    """Return what guards say for a tensor's sizes and strides. Its base's are there only to make a fake view."""
    return [f"{tensor}{base}.{part}()" for base in ("", "._base") for part in ("size", "stride")]


def attributes_of_class(kind: type) -> dict[str, object]:
    """Return the dictionary behind `vars(kind)`, since only that has a version."""
    return gc.get_referents(vars(kind))[0]  # type: ignore[no-any-return]


@functools.cache
def attributes_have_versions() -> bool:
    """False on Python 3.13.0, where setting an attribute leaves the version of the object's dictionary as it is."""
    module = nn.Module()
    before = dict_version(vars(module))
    module.training = False
    return dict_version(vars(module)) != before


def is_mutable(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_CLASS


def forwards_to_builtins(module: object, name: object) -> bool:
    """True for a function of the module that recurrent layers call. It takes a microsecond to look up."""
    return module is torch._VF and name is not None and name not in vars(module)


def names_torchs_container(key: object) -> bool:
    """True for a name under which torch keeps parts of a model, such as its parameters or hooks, and never a batch."""
    return key in _MODULES_OWN or str(key).startswith(("_flat_weight", "_global_forward", "_global_back", "__builtins"))


FlatTest = str | tuple[GuardStep, object]  # `TYPE`, `CONTENTS`, or a step with the object that it must lead to


def flat_guard(objects: list[Any], tests: Iterable[Iterable[FlatTest]]) -> Callable[[list[Any]], bool]:
    """Return a function that gives each of a list of objects its tests, in C. It compares ids, so keep all alive."""
    root = _guards.RootGuardManager()
    plain = "", None, GuardManagerType.GUARD_MANAGER
    for at, (own, own_tests) in enumerate(zip(objects, tests, strict=True)):
        node = root.list_getitem_manager(at, *plain)
        for test in own_tests:
            if not isinstance(test, str):
                step, target = test
                arguments = () if step.argument is None else (step.argument,)
                getattr(node, step.branch or "")(*arguments, *plain).add_id_match_guard(id(target), [], None)
            elif test == TYPE:
                node.add_type_match_guard(id(type(own)), [], None)
            elif isinstance(own, dict):
                node.add_dict_version_guard(own, [], None)
            else:
                node.add_length_check_guard(len(own), [], None)
    return root.check  # type: ignore[no-any-return]
