"""Resolve the names in `accelerate(model, attention=...)` to the methods that are to be traced."""

import difflib
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import nn

from . import rewrite


class Method(NamedTuple):
    module: nn.Module
    name: str


def methods_named(model: nn.Module, attention: object, is_known: Callable[[nn.Module], bool]) -> dict[str, Method]:
    """Return the methods by name. A module within another named one is left out, as is one that `is_known`."""
    known = every_method(model)
    methods = {name: known[name] for name in _check_names(attention, list(known))}
    outer = [module for module, name in methods.values() if name == "forward"]
    outer += [module for module in model.modules() if rewrite.is_named(module)]
    chosen: dict[str, Method] = {}
    for name, method in methods.items():
        module = method.module
        is_nested = any(other is not module and module in other.modules() for other in outer)
        if method in chosen.values() or (method.name == "forward" and (is_nested or is_known(module))):
            continue
        obstacle = rewrite.obstacle(*method)
        if obstacle is None:
            chosen[name] = method
        else:
            warnings.warn(f"accelerate fuses no attention in {name or 'the model'}: {obstacle}", stacklevel=3)
    return chosen


def every_method(model: nn.Module) -> dict[str, Method]:
    """Map each possible name to its method. A module's own name stands for its `forward`."""
    methods = {}
    for path, module in model.named_modules(remove_duplicate=False):
        methods[path] = Method(module, "forward")
        kinds = [kind for kind in type(module).__mro__ if not kind.__module__.startswith(("torch.", "builtins"))]
        for name in {name for kind in kinds for name in vars(kind) if not name.startswith("__")}:
            if inspect.isfunction(inspect.getattr_static(type(module), name)):
                methods[full_path(path, name)] = Method(module, name)
    return methods


def full_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _check_names(attention: object, known: list[str]) -> list[str]:
    names = (
        attention if isinstance(attention, Iterable) and not isinstance(attention, (str, nn.Module)) else [attention]
    )
    checked = []
    for name in names:
        if not isinstance(name, str):
            got = type(name).__name__
            raise TypeError(
                f"attention must be True, False, a name of a module or method, or a list of them; got {got}"
            )
        if name not in known:
            ends_alike = [other for other in known if other.endswith(f".{name}")]
            nearest = ", ".join(map(repr, dict.fromkeys(ends_alike + difflib.get_close_matches(name, known, cutoff=0))))
            raise ValueError(f"the model has no module named {name!r}; the nearest are {nearest}")
        checked.append(name)
    return checked
