"""Attention of any class: `accelerate(model, attention=name)`.

The named module's own Python runs at every call, under a function mode. Nothing is traced, so branches, NumPy, hooks,
state on the module and debuggers all behave as they did. Start at `watcher.py`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import compat, gate
from .. import install, pays, stored
from ..base import Swap, class_method
from . import findings
from .boundary import Boundary
from .findings import Record, findings_of
from .step import WatchedStep
from .watcher import AttentionWatcher

DESCRIPTION = "its attention is fused, and its key projection done once per loop, where they are found"
Forward = Callable[..., Any]


def found_in(module: nn.Module) -> frozenset[str]:
    """Which of "scores", "weighted sum" and "key projection" a named module has shown so far."""
    return frozenset(findings_of(module).parts)


def why_not(module: nn.Module) -> str | None:
    found = findings_of(module)
    return None if found.has_a_half else found.reason


def obstacle(module: nn.Module) -> str | None:
    """Why the module cannot be given a `forward` of ours."""
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    if type(module).forward is nn.Module.forward:
        return "it has no forward; name the modules in it"
    return install.obstacle(module)


def obstacle_to_watching(module: nn.Module) -> str | None:
    if any(isinstance(part, (nn.TransformerEncoderLayer, nn.MultiheadAttention)) for part in module.modules()):
        return "it holds torch's Transformer layers, which take another path when they are watched"
    return obstacle(module)


def is_named(module: nn.Module) -> bool:
    return isinstance(install.swap_of(module), NamedStep)


class NamedStep(Swap):
    description = DESCRIPTION

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _watch(module, self.backend, class_method(module, "forward"), args, kwargs)

    def close(self, module: nn.Module) -> None:
        super().close(module)
        findings.forget(id(module))


class LoopBoundary(Swap):
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        with Boundary():
            return class_method(module, "forward")(*args, **kwargs)


def _new(role: str, kind: type[nn.Module]) -> nn.Module:
    """Pickles of release 0.2 name this function."""
    return stored.load_module(NamedStep if role == "named" else LoopBoundary, kind)


def _watch(module: Any, backend: str, forward: Forward, args: Any, kwargs: Any) -> Any:
    step = _begin(module, backend, (*args, *kwargs.values()))
    if step is None:
        return forward(*args, **kwargs)
    watcher = AttentionWatcher(step)
    with watcher:
        result = forward(*args, **kwargs)
    watcher.finish()
    cost = pays.cost_of_watching(watcher.calls, watcher.put_off, watcher.halves)
    step.record.note(bool(step.parts), step.gain / step.size, cost)
    step.findings.reason = step.reason or step.findings.reason
    if step.fuses:
        step.findings.warn_if_nothing_is_fused(type(module).__name__, step.parts)
    return result


def _begin(module: Any, backend: str, arguments: Iterable[Any]) -> WatchedStep | None:
    """None if the module is to run unwatched. A checkpointed step must run the same ops both times."""
    if gate.is_traced() or compat.has_saved_tensor_hooks():
        return None
    tensors = _tensors_among(arguments)
    if not any(tensor.dim() > 2 for tensor in tensors):  # the keys may be kept on the module
        tensors += _tensors_among(value for part in module.modules() for value in _attributes(part))
    largest = max(tensors, key=Tensor.numel, default=None)
    like = next(module.parameters(), None) if largest is None else largest
    if like is None:
        return None
    is_weighed = pays.is_weighed(backend, like)
    if is_weighed and largest is not None and not pays.may_watch(largest):
        return None
    size = 1 if largest is None else largest.numel()  # a whole model may take only tokens
    found = findings_of(module)
    record = found.here.records.setdefault((module.training, torch.is_grad_enabled(), like.device), Record())
    if (is_weighed and not record.would_pay(size)) or record.skips_this_call():
        return None
    if any(map(compat.is_managed_by_fsdp, module.modules())):  # it frees a layer's weights after each call
        return None
    return WatchedStep(module, backend, found, record, tensors, like, size)


def _attributes(module: nn.Module) -> list[Any]:
    return [value for name, value in vars(module).items() if not name.startswith("_") or type(value) is Tensor]


def _tensors_among(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) is Tensor:
            if value.is_floating_point() and not value.is_nested and value.layout == torch.strided and value.numel():
                found.append(value)
        elif isinstance(value, (tuple, list, dict)):
            found += _tensors_among(value.values() if isinstance(value, dict) else value)
    return found
