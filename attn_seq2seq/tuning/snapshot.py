"""Leaving no trace: all that a run, or `accelerate`, can change, and how to put it back."""

import collections
import operator
import random
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..swaps.install import StandIn


class Snapshot:
    """Of a model and the random generators. It holds a copy of each of the model's tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._steps: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        self._keep(model)
        self._keep_random_states(devices_of(model))

    def put_back(self) -> None:
        for step in self._steps:
            step()

    def _keep(self, value: Any) -> None:
        """Parameters, buffers, hooks and modes all lie in a module's attributes, so one walk finds them."""
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._keep_class(value)
            self._keep(vars(value))
        elif type(value) is StandIn:
            self._keep(value.installation.swaps)
        elif isinstance(value, Tensor):
            self._steps.append(SavedTensor(value).put_back)
        elif isinstance(value, torch.Generator):
            self._keep_state(value.get_state, value.set_state)
        elif isinstance(value, (dict, list, set, collections.deque, tuple)):
            if not isinstance(value, tuple):
                self._keep_state(lambda: _contents(value), lambda contents: _refill(value, contents))
            for part in _contents(value):
                self._keep(part)

    def _keep_class(self, module: nn.Module) -> None:
        self._keep_state(lambda: type(module), lambda kind: object.__setattr__(module, "__class__", kind))

    def _keep_random_states(self, devices: list[torch.device]) -> None:
        self._keep_state(random.getstate, random.setstate)
        self._keep_state(numpy.random.get_state, numpy.random.set_state)
        self._keep_state(torch.get_rng_state, torch.set_rng_state)
        if torch.cuda.is_initialized():
            self._keep_state(torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all)
        for device in devices:
            if device.type not in ("cpu", "cuda"):
                self._keep_generator_of(device)

    def _keep_generator_of(self, device: torch.device) -> None:
        library = torch.get_device_module(device)
        self._keep_state(lambda: library.get_rng_state(device), lambda state: library.set_rng_state(state, device))

    def _keep_state(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        state = read()
        self._steps.append(lambda: write(state))


class SavedTensor:
    """A tensor's storage, values and `.grad`. Nothing is written unless it has changed."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._requires_grad = tensor.requires_grad
        self._is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        self._storage = tensor.data
        self._values = tensor.detach().clone()
        self._grad = SavedGrad(tensor) if tensor.is_leaf else None

    def put_back(self) -> None:
        tensor = self._tensor
        if self._is_dense:
            with torch.inference_mode(tensor.is_inference()):
                if _place(tensor) != _place(self._storage):
                    tensor.data = self._storage
                if not torch.equal(tensor, self._values):
                    tensor.data.copy_(self._values)
        if self._grad is not None:
            if not tensor.is_leaf:  # an edit in place has given a buffer a history
                tensor.detach_()
            if tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
            self._grad.put_back()


class SavedGrad:
    def __init__(self, leaf: Tensor) -> None:
        self._leaf = leaf
        self._grad = leaf.grad
        self._saved = None if leaf.grad is None else SavedTensor(leaf.grad)

    def put_back(self) -> None:
        if self._saved is not None:
            self._saved.put_back()
        if self._leaf.grad is not self._grad:
            self._leaf.grad = self._grad


def devices_of(model: nn.Module) -> list[torch.device]:
    """An accelerator comes before the CPU."""
    devices = dict.fromkeys(tensor.device for tensor in (*model.parameters(), *model.buffers()))
    return sorted(devices, key=lambda device: device.type == "cpu") or [torch.device("cpu")]


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _contents(container: Any) -> list[Any]:
    """For a dict, each key and then its value."""
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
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
