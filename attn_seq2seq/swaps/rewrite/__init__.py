"""This package speeds up attention of any class, for `accelerate(model, attention=name)`.

Dynamo traces the named step (`tracer.py`, `program.py`). The matcher finds its attention (`matching.py`), and a plan
splits it into what a loop does once and what each step does (`planning.py`). Start at `named.py`.
"""

import inspect

import torch
from torch import nn

from .. import install, stored
from .boundary import LoopBoundary
from .named import NamedStep

__all__ = ["LoopBoundary", "NamedStep", "found_in", "is_named", "obstacle", "why_not"]


def found_in(module: nn.Module, method: str = "forward") -> frozenset[str]:
    """Return which of "scores", "weighted sum" and "key projection" a named step has run on our path so far."""
    step = install.swap_of(module, method)
    return frozenset(step.findings.parts if isinstance(step, NamedStep) else ())


def why_not(module: nn.Module, method: str = "forward") -> str | None:
    """Say why a named step has fused no attention so far, or return None if it has fused some."""
    step = install.swap_of(module, method)
    assert isinstance(step, NamedStep)
    return None if step.findings.has_a_half else step.findings.reason


def obstacle(module: nn.Module, method: str = "forward") -> str | None:
    """Say why this method cannot be named, or return None if it can."""
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    if inspect.getattr_static(type(module), method) is nn.Module.forward:
        return "it has no forward; name the modules in it"
    return install.obstacle(module, method)


def is_named(module: nn.Module, method: str = "forward") -> bool:
    return type(install.swap_of(module, method)) is NamedStep


def _new(role: str, kind: type[nn.Module]) -> nn.Module:
    """Load a module from a pickle of release 0.2, which refers to this function by name."""
    return stored.load_module(NamedStep if role == "named" else LoopBoundary, kind)
