"""Find the methods that compute with the same large tensor again and again, as attention does with its keys.

This reads Python's stack at each of torch's ops, so it sees methods as well as modules, and loops that are inline.
"""

import collections
import inspect
import weakref
from collections.abc import Hashable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..ops import compat, gate
from ..swaps import LAYERS, naming, swap_for
from .recording import is_ours

_AXES_OF_KEYS = 3  # batch, source and width


class MethodCall(NamedTuple):
    name: str  # as `attention=` takes it
    number: int  # among that method's calls


class SteadyReads:
    """Notes each line that computes with a tensor which it has read before. Methods go by their names."""

    def __init__(self, model: nn.Module) -> None:
        self.methods = _methods_of_the_users(model)
        self.chains: set[tuple[str, ...]] = set()  # of the methods that were called anew for such a read, outer first
        self.loop_holders: set[str] = set()  # methods that have such a line in a loop of their own
        self.with_a_softmax: set[str] = set()
        self._callers: dict[str, set[str]] = collections.defaultdict(set)  # direct or not
        self._names = {(_code_of(method), id(method.module)): name for name, method in self.methods.items()}
        self._codes = {code for code, _ in self._names}
        self._weights = {id(weight.untyped_storage()) for weight in model.parameters() if _has_storage(weight)}
        self._latest_calls: dict[str, tuple[FrameType, int]] = {}
        self._latest_reads: dict[Hashable, list[MethodCall]] = {}

    def is_within(self, inner: str, outer: str) -> bool:
        """True if the outer method calls the inner one, directly or not."""
        return outer in self._callers[inner] and inner not in self._callers[outer]

    def note(self, op: object, arguments: object, result: object) -> None:
        """Note one of torch's ops, while its callers are still on the stack."""
        op_name = getattr(op, "__name__", "")
        if op_name == "softmax":
            self.with_a_softmax.update(call.name for call in self._stack()[0])
        if op_name.startswith("new") or op_name.endswith("_like"):  # these read no values
            return
        given = list(filter(_has_storage, compat.tensors_in(arguments)))
        weights = [tensor for tensor in given if id(tensor.untyped_storage()) in self._weights]
        large = {_identity(tensor) for tensor in given if _could_be_keys(tensor)} - set(map(_identity, weights))
        if not large or not _is_computed(result, given):
            return
        calls, line = self._stack()
        for tensor in large if calls else ():
            read = line, tensor, *map(_identity, weights)  # a bank of layers on one input is no loop of steps
            if read in self._latest_reads:
                self._note_repeat(self._latest_reads[read], calls)
            self._latest_reads[read] = calls

    def close(self) -> None:
        """Let go of the run's frames, which hold its tensors."""
        self._latest_calls.clear()
        self._latest_reads.clear()

    def _note_repeat(self, before: list[MethodCall], now: list[MethodCall]) -> None:
        chain = tuple(call.name for call in now if call not in before)
        if chain:
            self.chains.add(chain)
        else:
            self.loop_holders.add(now[-1].name)
        for depth, call in enumerate(now):
            self._callers[call.name].update(outer.name for outer in now[:depth])

    def _stack(self) -> tuple[list[MethodCall], Hashable]:
        """Return the model's running methods, outer first, and the place that the innermost has reached."""
        frames: dict[str, FrameType] = {}
        place: list[Hashable] = []
        for frame in _frames():
            name = self._name_of(frame)
            if not frames:
                place.append((name, id(frame.f_code), frame.f_lasti))
            if name is not None:
                frames[name] = frame
        return [self._call(name, frames[name]) for name in reversed(frames)], tuple(place)

    def _name_of(self, frame: FrameType) -> str | None:
        code = frame.f_code
        if code not in self._codes or not code.co_varnames:
            return None
        first = frame.f_locals.get(code.co_varnames[0])
        module = first[0] if type(first) is tuple and first else first  # a decorator's wrapper takes `*args`
        return self._names.get((code, id(module)))

    def _call(self, name: str, frame: FrameType) -> MethodCall:
        latest, number = self._latest_calls.get(name, (None, 0))
        if latest is not frame:
            number += 1
            self._latest_calls[name] = frame, number
        return MethodCall(name, number)


def is_a_layer(module: nn.Module) -> bool:
    """True if the module is one of torch's own, or a subclass of a layer that `accelerate` knows."""
    is_torchs = type(module).__module__.startswith("torch.") and not isinstance(module, nn.Sequential)
    return is_torchs or swap_for(module) in LAYERS.values()


def _methods_of_the_users(model: nn.Module) -> dict[str, naming.Method]:
    """Return each method that could be a step, under the first of its names."""
    first_names: dict[naming.Method, str] = {}
    for name, method in naming.every_method(model).items():
        module = method.module
        if not (is_a_layer(module) or is_ours(module) or isinstance(module, torch.jit.ScriptModule)):
            first_names.setdefault(method, name)
    return {name: method for method, name in first_names.items()}


def _code_of(method: naming.Method) -> CodeType | None:
    return getattr(inspect.unwrap(getattr(type(method.module), method.name)), "__code__", None)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _has_storage(tensor: Tensor) -> bool:
    try:
        return gate.is_ordinary(tensor)
    except RuntimeError:  # it was freed, and the op may only have asked for its shape
        return False


def _could_be_keys(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dim() >= _AXES_OF_KEYS


def _identity(tensor: Tensor) -> Hashable:
    """Return a key that is equal for views that start at one element, but not for a later tensor at that address."""
    return weakref.ref(tensor.untyped_storage()), tensor.storage_offset()


def _is_computed(result: object, given: list[Tensor]) -> bool:
    """True if the op made a new floating tensor, and not just a view."""
    storages = {id(tensor.untyped_storage()) for tensor in given}
    made = filter(_has_storage, compat.tensors_in(result))
    return any(tensor.is_floating_point() and id(tensor.untyped_storage()) not in storages for tensor in made)
