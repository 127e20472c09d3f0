"""What a batch of copies and comparisons computes, on torch's own ops."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


class Alarm:
    """A device raises an `Alarm` in the host's memory, so the host can look at it without a launch or a wait.

    It must outlive every launch that may raise it.
    """

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._bytes = torch.zeros(2, dtype=torch.int8, device="cpu", pin_memory=device.type == "cuda")
            self.for_kernels, self._for_torch = self._bytes  # torch's copy would overwrite what a kernel stored
            self._on_the_device = torch.zeros((), dtype=torch.bool, device=device)
        self._both = ctypes.c_int16.from_address(self._bytes.data_ptr())

    @property
    def is_raised(self) -> bool:
        return self._both.value != 0

    def raise_if(self, condition: Tensor) -> None:
        self._on_the_device.logical_or_(condition)
        self._for_torch.copy_(self._on_the_device.view(torch.int8), non_blocking=condition.is_cuda)

    def lower(self) -> None:
        """Wait for the comparisons that are under way, and forget what all of them found."""
        self._on_the_device.zero_()
        if self._on_the_device.is_cuda:
            torch.cuda.synchronize(self._on_the_device.device)
        self._bytes.zero_()


class Comparison(NamedTuple):
    """Each of the `tensors` must have the bits of its copy, which has its shape and dtype, or the alarm is raised."""

    tensors: tuple[Tensor, ...]
    copies: tuple[Tensor, ...]
    alarm: Alarm


@torch.no_grad()
def copy_with_torch(source: Tensor, target: Tensor) -> None:
    """As `target.copy_(source)`, but the target may be expanded along the axes where the source is."""
    if 0 in target.stride():
        once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
        source, target = source[once], target[once]
    target.copy_(source)


def compare_with_torch(tensor: Tensor, copy: Tensor, alarm: Alarm) -> None:
    alarm.raise_if((_bits(tensor) != _bits(copy)).any())


def _bits(tensor: Tensor) -> Tensor:
    """Return a view as integers, since a NaN is unequal to itself."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.itemsize])


class OneByOne:
    """Stands in for `gpu.copies.BatchedCopy`, with launches for each tensor."""

    def __init__(self, comparison: Comparison | None = None) -> None:
        self._comparison = comparison

    def run(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        for source, target in zip(sources, targets, strict=True):
            copy_with_torch(source, target)
        if self._comparison is not None:
            tensors, copies, alarm = self._comparison
            for tensor, copy in zip(tensors, copies, strict=True):
                compare_with_torch(tensor, copy, alarm)
