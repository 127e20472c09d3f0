"""Save the state of a model and of the random generators, so that each run starts from it and leaves no trace."""

import argparse
import array
import collections
import contextlib
import copy
import enum
import functools
import io
import operator
import queue
import random
import socket
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .saved_tensors import SavedTensor

State = TypeVar("State")
Container = dict[Any, object] | list[object] | set[object] | collections.deque[object]
Slot = types.MemberDescriptorType
Parts = Iterator[tuple[str, object]]  # each with its path from the model

# Neither is measured. They keep a data set that a helper object holds from being copied, and compared at each run.
_MOST_BYTES_IN_OBJECTS = 1 << 30
_MOST_ITEMS_IN_OBJECTS = 1_000_000

_CONSTANTS = (str, bytes, int, float, complex, types.NoneType, enum.Enum, numpy.generic, type, types.ModuleType)
_LIVE_RESOURCES = (io.IOBase, socket.socket, threading.Thread)
_PLAIN_BASES = (object, types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_LIBRARIES_LEFT_ALONE = {*sys.stdlib_module_names, "torch", "numpy", "numba", "triton", "attn_seq2seq"} - {
    "abc",
    "typing",
}


class Snapshot:
    """A `Snapshot` copies all the state that a model's attributes reach, and that of the global random generators."""

    def __init__(self, model: nn.Module) -> None:
        self.not_put_back: dict[str, str] = {}  # the reason, by the path from the model
        self._tensors: dict[int, tuple[str, Tensor, SavedTensor]] = {}  # by the original's id
        self._writers: list[Callable[[], object]] = []
        self._bytes_left = _MOST_BYTES_IN_OBJECTS
        self._items_left = _MOST_ITEMS_IN_OBJECTS
        self._save_all(model)
        self._save_random_states(devices_of(model))
        self._replaced: dict[int, Tensor] = {}

    def put_back(self) -> None:
        for key, (path, original, saved) in self._tensors.items():
            if not saved.put_back():
                self.not_put_back[path] = "run edits it in place, which changes its history in autograd"
            if saved.tensor is not original:
                self._replaced[key] = saved.tensor
        for write in self._writers:
            write()

    def _save_all(self, model: nn.Module) -> None:
        """Save all reachable state, modules first, so that the size limits never fall on a parameter or a buffer."""
        seen: dict[int, object] = {}  # it holds each value, so that no id is used twice
        on_modules: collections.deque[tuple[str, object]] = collections.deque([("", model)])
        in_objects: collections.deque[tuple[str, object]] = collections.deque()
        while on_modules or in_objects:
            is_in_an_object = not on_modules
            path, value = (in_objects if is_in_an_object else on_modules).popleft()
            if id(value) in seen or isinstance(value, _CONSTANTS):
                continue
            seen[id(value)] = value
            if is_in_an_object and not self._has_room_for(value):
                self.not_put_back[path] = "it is too large to copy"
            elif is_in_an_object or _is_plain_object(value):
                in_objects.extend(self._save(path, value))
            else:
                on_modules.extend(self._save(path, value))

    def _has_room_for(self, value: object) -> bool:
        size = value.numel() * value.itemsize if isinstance(value, Tensor) else 0
        size += value.nbytes if isinstance(value, numpy.ndarray) else 0
        items = len(value) if isinstance(value, (dict, list, set, collections.deque, tuple)) else 0
        if size > self._bytes_left or items > self._items_left:
            return False
        self._bytes_left -= size
        self._items_left -= items
        return True

    def _save(self, path: str, value: object) -> Parts:
        """Save the value's own state, and yield the values that it holds."""
        if isinstance(value, nn.Module):
            self._save_state(lambda: type(value), functools.partial(object.__setattr__, value, "__class__"))
            self._save_contents(vars(value))
            yield from _parts_of_module(path, value)
        elif isinstance(value, Tensor):
            self._tensors[id(value)] = path, value, SavedTensor(value)
        elif isinstance(value, (numpy.ndarray, bytearray, array.array)):
            self._save_array(value)
        elif isinstance(value, (dict, list, set, collections.deque, tuple)):
            if not isinstance(value, tuple):
                self._save_contents(value)
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{path}[{key!r}]", part) for key, part in items if not isinstance(part, _CONSTANTS))
        elif not self._save_generator(value):
            yield from self._save_object(path, value)

    def _save_object(self, path: str, value: object) -> Parts:
        if not _is_plain_object(value):
            if isinstance(value, (Iterator, queue.Queue, queue.SimpleQueue)):
                self.not_put_back[path] = f"it is a {type(value).__name__}, which cannot be rewound"
            return
        if any(isinstance(part, _LIVE_RESOURCES) for part in getattr(value, "__dict__", {}).values()):
            self.not_put_back[path] = "it holds a file, a socket or a thread"
            return
        slots = _slots_of(value)
        if not hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
            self.not_put_back[path] = f"it is a {type(value).__name__}, whose state Python cannot read"
        self._save_state(lambda: _read_slots(value, slots), functools.partial(self._write_slots, value, slots))
        yield from ((f"{path}.{slot.__name__}", part) for slot, part in _read_slots(value, slots).items())
        if hasattr(value, "__dict__"):
            self._save_contents(vars(value))
            yield from ((f"{path}.{name}", part) for name, part in vars(value).items())

    def _save_array(self, value: Any) -> None:
        if not isinstance(value, numpy.ndarray):
            self._save_state(lambda: copy.copy(value), functools.partial(operator.setitem, value, slice(None)))
        elif value.flags.writeable:
            self._save_state(value.copy, functools.partial(_write_array, value))

    def _save_generator(self, value: object) -> bool:
        """Save a random generator's state. Return False if the value is not one, or has no state."""
        if isinstance(value, numpy.random.Generator):
            value = value.bit_generator
        if isinstance(value, numpy.random.BitGenerator):
            self._save_state(lambda: value.state, functools.partial(setattr, value, "state"))
        elif isinstance(value, numpy.random.RandomState):
            self._save_state(lambda: value.get_state(legacy=False), value.set_state)
        elif isinstance(value, torch.Generator):
            self._save_state(value.get_state, value.set_state)
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._save_state(value.getstate, value.setstate)
        else:
            return False
        return True

    def _save_random_states(self, devices: list[torch.device]) -> None:
        self._save_state(random.getstate, random.setstate)
        self._save_state(numpy.random.get_state, numpy.random.set_state)
        self._save_state(torch.get_rng_state, torch.set_rng_state)
        if torch.cuda.is_initialized():
            self._save_state(torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all)
        for device in devices:
            if device.type not in ("cpu", "cuda"):
                self._save_generator_of(device)

    def _save_generator_of(self, device: torch.device) -> None:
        library = torch.get_device_module(device)
        self._save_state(lambda: library.get_rng_state(device), lambda state: library.set_rng_state(state, device))

    def _save_contents(self, container: Container) -> None:
        self._save_state(lambda: _contents(container), lambda parts: _refill(container, self._with_new_views(parts)))

    def _save_state(self, read: Callable[[], State], write: Callable[[State], object]) -> None:
        self._writers.append(functools.partial(write, read()))

    def _write_slots(self, value: object, slots: list[Slot], saved: dict[Slot, object]) -> None:
        for slot, part in zip(saved, self._with_new_views(list(saved.values())), strict=True):
            slot.__set__(value, part)
        for slot in _read_slots(value, slots).keys() - saved.keys():
            slot.__delete__(value)

    def _with_new_views(self, parts: list[object]) -> list[object]:
        """Return the parts, with each view that `SavedTensor` had to replace exchanged, also within tuples."""
        if not self._replaced:
            return parts
        return [self._with_new_view(part) for part in parts]

    def _with_new_view(self, part: object) -> object:
        if not isinstance(part, tuple):
            return self._replaced.get(id(part), part)
        inner = self._with_new_views(list(part))
        if all(map(operator.is_, inner, part)):
            return part
        return getattr(type(part), "_make", type(part))(inner)


def devices_of(model: nn.Module) -> list[torch.device]:
    """Return the devices of the model's tensors, with any accelerator before the CPU."""
    devices = dict.fromkeys(tensor.device for tensor in (*model.parameters(), *model.buffers()))
    return sorted(devices, key=lambda device: device.type == "cpu") or [torch.device("cpu")]


def _parts_of_module(path: str, module: nn.Module) -> Parts:
    """Yield a module's attributes.

    Submodules, parameters and buffers come first, so that they get their usual names.
    """
    prefix = f"{path}." if path else ""
    yield from ((prefix + name, part) for name, part in module.named_children())
    yield from ((prefix + name, part) for name, part in module.named_parameters(recurse=False))
    yield from ((prefix + name, part) for name, part in module.named_buffers(recurse=False))
    yield from ((prefix + name, part) for name, part in vars(module).items())


def _is_plain_object(value: object) -> bool:
    """False for a logger, a lock, a data loader, a swap and the like, whose state is not the model's to rewind."""
    kinds = [kind for kind in type(value).__mro__ if kind not in _PLAIN_BASES]
    if isinstance(value, _PLAIN_BASES[1:]):
        return True
    owners = {kind.__module__.partition(".")[0] for kind in kinds if not kind.__module__.endswith(".abc")}
    return bool(kinds) and owners.isdisjoint(_LIBRARIES_LEFT_ALONE)


def _slots_of(value: object) -> list[Slot]:
    kinds = [kind for kind in type(value).__mro__ if "__slots__" in vars(kind)]
    return [slot for kind in kinds for slot in vars(kind).values() if isinstance(slot, Slot)]


def _read_slots(value: object, slots: list[Slot]) -> dict[Slot, object]:
    found = {}
    for slot in slots:
        with contextlib.suppress(AttributeError):  # it is not set
            found[slot] = slot.__get__(value)
    return found


def _write_array(target: NDArray[numpy.generic], saved: NDArray[numpy.generic]) -> None:
    if target.flags.writeable and target.tobytes() != saved.tobytes():
        numpy.copyto(target, saved)


def _contents(container: Container) -> list[object]:
    """List the container's items. For a dict, list each key and then its value."""
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _refill(container: Container, contents: list[object]) -> None:
    now = _contents(container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
