"""Find, without tracing, the tensors that a named step has and the parts that it may call."""

import inspect
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from .. import install

# Items. A longer container is a history or a vocabulary, and too slow to search at every call. Not measured.
_LONGEST_CONTAINER = 64


def parts_called_by(module: nn.Module, method: str) -> Iterator[tuple[nn.Module, str]]:
    """Yield (module, method) for each of the user's own modules and methods that this method's code mentions."""
    names: set[str] = set()
    waiting = [getattr(inspect.unwrap(getattr(type(module), method)), "__code__", None)]
    for code in filter(inspect.iscode, waiting):
        names.update(code.co_names)
        waiting += code.co_consts
    for name in sorted(names - {method}):
        function = inspect.getattr_static(type(module), name, None)
        if inspect.isfunction(function) and not _is_torchs(function) and install.obstacle(module, name) is None:
            yield module, name
    parts = [part for name, part in module.named_children() if name in names or isinstance(module, nn.Sequential)]
    for part in parts:
        if isinstance(part, torch.jit.ScriptModule):
            continue
        if _is_torchs(type(part).forward):
            parts += part.children()
        elif install.obstacle(part) is None:
            yield part, "forward"


def largest_tensor(module: nn.Module, arguments: Iterable[object]) -> Tensor | None:
    """Return the step's largest floating tensor. A whole model that takes tokens has none."""
    tensors = floating_tensors(arguments)
    if not any(tensor.dim() > 2 for tensor in tensors):  # the keys may be kept on the module
        tensors += [tensor for part in module.modules() for tensor in tensors_on(part)]
    return max(tensors, key=Tensor.numel, default=None)


def tensors_on(module: nn.Module) -> list[Tensor]:
    return floating_tensors(value for value in vars(module).values() if type(value) is Tensor)


def floating_tensors(values: Iterable[object]) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) is Tensor:
            if value.is_floating_point() and value.layout == torch.strided and not value.is_nested:
                found.append(value)
        elif isinstance(value, (tuple, list, dict)) and len(value) <= _LONGEST_CONTAINER:
            found += floating_tensors(value.values() if isinstance(value, dict) else value)
    return found


def _is_torchs(function: object) -> bool:
    return getattr(function, "__module__", "").startswith("torch.")
