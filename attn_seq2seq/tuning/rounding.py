"""Change how a run rounds, in two ways, to tell a rounding difference from a fault.

Both edit the model, so a snapshot must be put back afterwards.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .recording import CallSite, wrapped


def perturb_parameters(model: nn.Module, size: float, seed: int) -> None:
    """Multiply each weight by 1 + size * (a standard normal number). The opposite size gives the opposite change."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.layout == torch.strided:
            noise = torch.randn(parameter.shape, generator=generator, device="cpu").to(parameter)
            with torch.inference_mode(parameter.is_inference()):
                parameter.data.addcmul_(parameter.data, noise, value=size)


@contextlib.contextmanager
def in_float64(model: nn.Module, sites: Iterable[CallSite]) -> Iterator[None]:
    """Within the block the model's tensors, new tensors, and the arguments at these sites are float64.

    Autocast leaves float64 alone. A run that mixes in other tensors may raise.
    """
    widen = _Widener()
    for module in model.modules():
        tensors = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        for name, value in (vars(module) | tensors | buffers).items():
            if isinstance(value, Tensor) and value.is_floating_point():
                setattr(module, name, widen(value))
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        for site in sites:
            stack.enter_context(wrapped(model.get_submodule(site.module), site.method or "forward", widen.call))
        yield


class _Widener:
    """Gives the same float64 copy each time for one tensor, so that tied weights stay tied and keys stay the same."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # (original, copy), by the original's id

    def __call__(self, value: Any) -> Any:
        if type(value) is dict:
            return self._if_changed(value, {key: self(part) for key, part in value.items()})
        if isinstance(value, (tuple, list)):
            return self._if_changed(value, getattr(type(value), "_make", type(value))(map(self, value)))
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.dtype == torch.float64:
            return value
        if id(value) not in self._copies:
            is_parameter = isinstance(value, nn.Parameter)
            wide = nn.Parameter(value.detach().double(), value.requires_grad) if is_parameter else value.double()
            self._copies[id(value)] = value, wide
        return self._copies[id(value)][1]

    def call(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        return method(*self(args), **self(kwargs))

    @staticmethod
    def _if_changed(old: Any, new: Any) -> object:
        """Return the old container if nothing in it was widened, since the callee may add to it."""
        pairs = zip(old.values(), new.values(), strict=True) if type(old) is dict else zip(old, new, strict=True)
        return old if all(before is after for before, after in pairs) else new
