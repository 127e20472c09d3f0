"""Record what each step returns, since a mean loss can hide states that have moved.

A named step is traced, so a hook within it, a global hook or a mode would change the route that is checked. It is
therefore wrapped from outside, and only modules that lie outside every named step get hooks.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import nn as our_modules
from ..swaps import LAYERS, install
from .outputs import named_tensors

# Values sampled from each tensor that a call returns. Not measured: it bounds 1,000 steps of ten modules at 650 MB.
_MOST_VALUES = 1 << 14


class CallSite(NamedTuple):
    """A `CallSite` is a module or a method whose calls can be recorded without touching a traced step."""

    module: str  # its name in `named_modules()`
    method: str | None  # of a step, which is wrapped; None for any other module, which gets a hook

    def label(self) -> str:
        method = None if self.method == "forward" else self.method
        return ".".join(filter(None, (self.module, method))) or "the model"


def call_sites(model: nn.Module, called: Collection[str]) -> tuple[CallSite, ...]:
    """Return the steps of the applied setting, and the called modules outside them."""
    modules = dict(model.named_modules())
    steps = [CallSite(name, method) for name, module in modules.items() for method in _step_methods(module)]
    # Our own modules fold their layers into kernels, as a step does, and notice a hook on one.
    closed = [modules[step.module] for step in steps] + list(filter(is_ours, modules.values()))
    inside = {id(part) for module in closed for child in module.children() for part in child.modules()}
    outermost = [step for step in steps if id(modules[step.module]) not in inside]
    inside |= {id(modules[step.module]) for step in steps}
    hooked = [
        CallSite(name, None)
        for name, module in modules.items()
        if name in called and id(module) not in inside and not isinstance(module, torch.jit.ScriptModule)
    ]
    return *outermost, *hooked


def _step_methods(module: nn.Module) -> list[str]:
    """List the methods whose swap also takes over the calls within them: a named step's, or a known library's."""
    return [swap.name for swap in install.installed(module) if swap.description and type(swap) not in LAYERS.values()]


def is_ours(module: nn.Module) -> bool:
    """True if the module's class is one of this package's, or a subclass of one."""
    return any(kind.__module__.startswith(our_modules.__name__) for kind in type(module).__mro__)


class StepRecorder:
    """Keeps a sample of the floating results of each call at some sites, during one run."""

    def __init__(self, model: nn.Module, sites: Iterable[CallSite]) -> None:
        self.called_within_steps: set[CallSite] = set()  # such as a layer that a step gets as an argument
        self._model = model
        self._sites = sites
        self._samples: dict[str, list[Tensor]] = collections.defaultdict(list)
        self._positions: dict[tuple[int, torch.device], Tensor] = {}
        self._open_steps = 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for site in self._sites:
                module = self._model.get_submodule(site.module)
                if site.method is None:
                    stack.enter_context(module.register_forward_hook(functools.partial(self._hook, site)))
                else:
                    stack.enter_context(wrapped(module, site.method, functools.partial(self._call_step, site)))
            yield

    def results(self) -> dict[str, Tensor]:
        """Return the samples of all calls end to end, on the CPU, by the names that the report gives them."""
        return {name: torch.cat([part.cpu() for part in parts]) for name, parts in self._samples.items()}

    def _call_step(self, site: CallSite, step: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        self._open_steps += 1
        try:
            returned = step(*args, **kwargs)
        finally:
            self._open_steps -= 1
        self._record(site, returned)
        return returned

    def _hook(self, site: CallSite, _module: nn.Module, _inputs: object, returned: object) -> None:
        self._record(site, returned)

    def _record(self, site: CallSite, returned: object) -> None:
        if self._open_steps:
            self.called_within_steps.add(site)
            return
        for name, tensor in named_tensors(f"{site.label()}'s result", returned):
            if type(tensor) is Tensor and tensor.is_floating_point() and _is_dense(tensor):
                self._samples[name].append(self._sample(tensor.detach()))

    def _sample(self, tensor: Tensor) -> Tensor:
        size = tensor.numel()
        if size <= _MOST_VALUES:
            return tensor.flatten().clone()
        key = size, tensor.device
        if key not in self._positions:  # random, since even spacing could fall on one column
            generator = torch.Generator().manual_seed(0)
            positions = torch.randint(size, (_MOST_VALUES,), generator=generator, device="cpu")
            self._positions[key] = positions.to(tensor.device)
        return tensor.flatten()[self._positions[key]]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


@contextlib.contextmanager
def wrapped(module: nn.Module, name: str, wrapper: Callable[..., object]) -> Iterator[None]:
    """Within the block, the module's method is `wrapper(method, *args, **kwargs)`, set on the instance."""
    attributes = vars(module)
    own = attributes.get(name)
    method = getattr(module, name)
    ours = attributes[name] = functools.wraps(method)(functools.partial(wrapper, method))
    try:
        yield
    finally:
        if attributes.get(name) is ours and own is None:
            del attributes[name]
        elif attributes.get(name) is ours:
            attributes[name] = own
