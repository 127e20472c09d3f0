"""Memory that remembers, for each byte, who has touched it, and raises when the order was left to chance.

Warps run in step here, which is only one of the orders that a GPU may choose. So a hazard is judged by the
barriers between two accesses, and not by whether the result came out wrong.
"""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

_SEVERAL = -1
_WIDEST = 16


class Fault(RuntimeError):
    """The kernel did something that faults, or is a race, on a GPU."""


class Access(NamedTuple):
    """One instruction's accesses to one region. They are aligned, so each is a row of the region cut to `size`."""

    region: Region
    threads: ndarray
    rows: ndarray
    size: int

    def get(self, per_byte: ndarray) -> ndarray:
        return per_byte.reshape(-1, self.size).take(self.rows, 0)

    def put(self, per_byte: ndarray, value: ndarray | int) -> None:
        per_byte.reshape(-1, self.size)[self.rows] = value

    def warps(self) -> ndarray:
        return (1 << (self.threads[:, None] >> 5)).astype("u4")

    def mark(self, per_byte: ndarray) -> None:
        """Add these warps to each byte's set. Of several that share a row, one gets in per round."""
        left = self
        while len(left.rows):
            left.put(per_byte, left.get(per_byte) | left.warps())
            missed = (left.get(per_byte)[:, :1] & left.warps() == 0)[:, 0]
            left = Access(self.region, left.threads[missed], left.rows[missed], self.size)

    def forbid(self, bad: ndarray, what: str) -> None:
        if bad.any():
            first = bad.reshape(len(self.rows), -1).any(1).argmax()
            place = f"byte {self.rows[first] * self.size} of {self.region.name}"
            raise Fault(f"{what}: thread {self.threads[first]}, {place}")


class Region:
    """A block's shared memory, or one storage."""

    def __init__(self, name: str, start: int, size: int, shared: bool = False) -> None:
        self.name, self.shared, self.start = name, shared, start - start % _WIDEST
        size = -(-(start + size - self.start) // _WIDEST) * _WIDEST
        self.data = (
            np.zeros(size, "u1") if shared else np.frombuffer((ctypes.c_ubyte * size).from_address(self.start), "u1")
        )
        self.allowed, self.written = np.zeros(size, bool), np.zeros(size, bool)
        self.arriving = np.zeros(size, bool)  # the target of a cp.async in flight
        self.lent = np.zeros(size, "i2")  # how many asynchronous reads are in flight
        self.readers, self.writers = np.zeros(size, "u4"), np.zeros(size, "u4")  # sets of warps, since the barrier
        self.reading_block, self.writing_block = np.zeros(size, "i4"), np.zeros(size, "i4")  # counted from 1
        self._since_barrier: list[Access] = []

    def admit(self, tensor: torch.Tensor) -> None:
        item = tensor.element_size()
        shape, strides = (*tensor.shape, item), (*(stride * item for stride in tensor.stride()), 1)
        np.lib.stride_tricks.as_strided(self.allowed[tensor.data_ptr() - self.start :], shape, strides)[...] = True

    def locate(self, threads: ndarray, addresses: ndarray, size: int) -> Access:
        offsets = addresses - self.start
        access = Access(self, threads, offsets // size, size)
        access.forbid(offsets % size != 0, f"misaligned {size}-byte access")
        access.forbid((offsets < 0) | (offsets >= len(self.data)), "out of bounds")
        access.forbid(~access.get(self.allowed), "out of bounds")
        return access

    def load(self, access: Access, block: int) -> ndarray:
        if self.shared:
            access.forbid(access.get(self.arriving), "read of a cp.async that was not waited for")
            access.forbid(~access.get(self.written), "read of shared memory that was never written")
        else:
            writer, reader = access.get(self.writing_block), access.get(self.reading_block)
            access.forbid((writer != 0) & (writer != block), "race between blocks: read of another's write")
            access.put(self.reading_block, np.where((reader == 0) | (reader == block), block, _SEVERAL))
        writers = access.get(self.writers)  # a warp that wrote the same value itself needs no barrier
        access.forbid((writers != 0) & (writers & access.warps() == 0), "race between warps: read after write")
        access.mark(self.readers)
        self._since_barrier.append(access)
        return access.get(self.data)

    def check_store(self, access: Access, data: ndarray, block: int) -> None:
        others, changed = ~access.warps(), access.get(self.data) != data
        access.forbid(access.get(self.arriving), "write to the target of a cp.async in flight")
        access.forbid(access.get(self.lent) != 0, "write to the source of an asynchronous read in flight")
        access.forbid(access.get(self.readers) & others != 0, "race between warps: write after read")
        access.forbid(changed & (access.get(self.writers) & others != 0), "race between warps: two values written")
        if not self.shared:
            writer, reader = access.get(self.writing_block), access.get(self.reading_block)
            access.forbid((reader != 0) & (reader != block), "race between blocks: write to what another read")
            access.forbid(changed & (writer != 0) & (writer != block), "race between blocks: two values written")
            access.put(self.writing_block, np.where((writer == 0) | (writer == block), block, _SEVERAL))

    def store(self, access: Access, data: ndarray) -> None:
        access.put(self.data, data)
        lost = access.get(self.data) != data
        if self.shared and lost.any():
            # Triton has several lanes store their copies of a sum, which a fused multiply-add can leave a rounding
            # apart. Any of them will do, so only each warp's last is compared.
            _, last = np.unique((access.rows * 32 + access.threads // 32)[::-1], return_index=True)
            lost &= np.isin(np.arange(len(lost))[::-1], last)[:, None]
        access.forbid(lost, "race within one instruction: two values written")
        access.put(self.written, True)
        access.mark(self.writers)
        self._since_barrier.append(access)

    def lend(self, access: Access, change: int) -> None:
        access.put(self.lent, access.get(self.lent) + change)

    def barrier(self) -> None:
        while self._since_barrier:
            access = self._since_barrier.pop()
            access.put(self.readers, 0)
            access.put(self.writers, 0)
