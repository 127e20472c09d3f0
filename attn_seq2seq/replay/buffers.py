"""Allocate the static buffers that graphs read and write, and lay tensors out in them."""

import functools
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .capture import UnreplayableError

ALIGNMENT = 256  # bytes, as much as cuBLAS and cuDNN look for
_GAP = 16  # elements, so that rows after a gap stay aligned for 16-byte loads in any dtype


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def contiguous(cls, tensor: Tensor) -> Self:
        shape = tuple(tensor.shape)
        return cls(shape, tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))]), tensor.dtype)

    @classmethod
    def compact(cls, tensor: Tensor) -> Self:
        """Return the layout with each gap made small, so that `inputs[:, t]` has one layout for any number of steps.

        The gaps stay, since torch chooses its kernels by them, and with them the order of dropout's numbers.
        """
        return cls._compact(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    @functools.lru_cache(maxsize=4096)  # each loop asks for all of its tensors; the size was not measured
    def _compact(cls, shape: tuple[int, ...], given: tuple[int, ...], dtype: torch.dtype) -> Self:
        strides = [0] * len(shape)
        given_reach = reach = 1
        for axis in sorted(range(len(shape)), key=given.__getitem__):
            if shape[axis] > 1 and given[axis]:
                after_gap = 2 if reach == 1 else (reach // _GAP + 1) * _GAP
                strides[axis] = reach if given[axis] == given_reach else after_gap
                given_reach = given[axis] * shape[axis]
                reach = strides[axis] * shape[axis]
        following = 1
        for axis in reversed(range(len(shape))):
            if shape[axis] <= 1:
                strides[axis] = following
            following = max(1, strides[axis] * shape[axis])
        return cls(shape, tuple(strides), dtype)

    @property
    def nbytes(self) -> int:
        """Return the bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def at(self, storage: torch.UntypedStorage, offset: int = 0) -> Tensor:
        """Return a tensor at this byte of the storage, with a version counter of its own."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, offset // self.dtype.itemsize, self.shape, self.strides)


def alias(tensor: Tensor) -> Tensor:
    """Return a tensor on the same memory, with no history and a version counter of its own."""
    return TensorLayout.of(tensor).at(tensor.untyped_storage(), offset_of(tensor))


def offset_of(tensor: Tensor) -> int:
    """Return the byte of its storage at which a tensor starts."""
    return int(tensor.storage_offset()) * tensor.itemsize


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def lay_out(sizes: Iterable[int]) -> tuple[list[int], int]:
    """Return aligned offsets for blocks of these many bytes, and their total."""
    offsets = []
    total = 0
    for size in sizes:
        offsets.append(total)
        total += -(-size // ALIGNMENT) * ALIGNMENT
    return offsets, total


class Arena:
    """An `Arena` has one buffer for each role. All shapes of a step share them, so memory follows the largest shape.

    A buffer that is too small is replaced by one of at least twice its size, and earlier graphs keep the old one.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.may_grow = True  # not during a capture, whose allocations lie in the pool
        self.nbytes = 0
        self._storages: dict[Hashable, torch.UntypedStorage] = {}

    def take(self, role: Hashable, layout: TensorLayout) -> Tensor:
        storage = self._storages.get(role)
        if storage is None or storage.nbytes() < layout.nbytes:
            if not self.may_grow:
                raise UnreplayableError("it did other work when it was captured than when it was rehearsed")
            size = max(layout.nbytes, ALIGNMENT if storage is None else 2 * storage.nbytes())
            _, size = lay_out([size])
            storage = self._storages[role] = torch.zeros(size, dtype=torch.uint8, device=self.device).untyped_storage()
            self.nbytes += size
        return layout.at(storage)

    def clear(self) -> None:
        self._storages.clear()
        self.nbytes = 0
