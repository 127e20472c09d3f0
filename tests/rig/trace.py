"""Trace what interpreted Triton kernels load and store: bytes, overruns and races.

    with interpret(), trace() as launches:
        kernel[grid](...)
    launches[0].read_from(keys)     # bytes requested from that tensor's storage

Bytes are those requested by unmasked lanes, not DRAM traffic. An access raises when it
- falls outside the elements of the tensors passed to the launch;
- touches an element that another program of the launch also touches, one of them storing;
- loads an element that its own program stored, with no tl.debug_barrier() in between
  (on a GPU another thread may hold it).
Not caught: a load that overruns into another row or another argument.
Uses Triton internals; tried on 3.6, 3.8 and 3.9. Not thread-safe.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter as ti

NOBODY, SEVERAL = -1, -2


class BadAccess(RuntimeError):
    """Reaches the caller wrapped in Triton's InterpreterError."""


@dataclasses.dataclass
class Launch:
    name: str
    read: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    written: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def read_from(self, tensor: torch.Tensor) -> int:
        return self.read[tensor.untyped_storage().data_ptr()]


def _is_another(users, program):
    return (users != NOBODY) & (users != program)


class _Storage:
    """Who has loaded and stored each element of one storage during one launch."""

    def __init__(self, name, tensor):
        storage = tensor.untyped_storage()
        self.name, self.item, self.start = name, tensor.element_size(), storage.data_ptr()
        size = storage.nbytes() // self.item
        self.end = self.start + size * self.item
        self.passed = np.zeros(size, bool)
        self.reader = np.full(size, NOBODY, np.int32)
        self.writer = np.full(size, NOBODY, np.int32)
        self.written_before_barrier = np.zeros(size, np.int32)

    def admit(self, tensor):
        strides = [0 if n == 1 else s for n, s in zip(tensor.shape, tensor.stride(), strict=True)]
        np.lib.stride_tricks.as_strided(self.passed[tensor.storage_offset() :], tensor.shape, strides)[...] = True

    def load(self, at, program, barrier):
        writer = self.writer[at]
        if _is_another(writer, program).any():
            raise BadAccess(f"race: {self.name} is loaded by one program and stored by another")
        if ((writer == program) & (self.written_before_barrier[at] == barrier)).any():
            raise BadAccess(f"race: {self.name} is stored, then loaded with no barrier between")
        self.reader[at] = np.where(_is_another(self.reader[at], program), SEVERAL, program)

    def store(self, at, program, barrier):
        if (_is_another(self.writer[at], program) | _is_another(self.reader[at], program)).any():
            raise BadAccess(f"race: {self.name} is stored by one program and touched by another")
        self.writer[at], self.written_before_barrier[at] = program, barrier


@contextlib.contextmanager
def trace():
    launches, storages, programs, barriers = [], {}, {}, [0]
    builder, executor = ti.InterpreterBuilder, ti.GridExecutor
    init_args = executor._init_args_hst

    def begin(self, args, kwargs):
        args, kwargs = init_args(self, args, kwargs)
        storages.clear()
        for name, value in [*zip(self.arg_names, args, strict=False), *kwargs.items()]:
            for tensor in value if isinstance(value, tuple) else (value,):
                if isinstance(tensor, torch.Tensor) and tensor.numel():
                    key = tensor.untyped_storage().data_ptr(), tensor.element_size()
                    if key not in storages:
                        storages[key] = _Storage(name, tensor)
                    storages[key].admit(tensor)
        launches.append(Launch(self.fn.__name__))
        return args, kwargs

    def access(kind, pointers, mask):
        addresses = pointers.data.astype(np.int64)
        if mask is not None:
            addresses = addresses[np.broadcast_to(mask.data, addresses.shape).astype(bool)]
        addresses, launch = addresses.ravel(), launches[-1]
        program = programs.setdefault(ti.interpreter_builder.grid_idx, len(programs))
        if not addresses.size:
            return
        lowest, highest = int(addresses.min()), int(addresses.max())
        item = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        for storage in storages.values():
            if highest < storage.start or lowest >= storage.end:
                continue
            if storage.item != item and (storage.start, item) in storages:  # one storage holds several dtypes
                continue
            at = (addresses - storage.start) // storage.item
            inside = (at >= 0) & (at < len(storage.passed))
            at, addresses = at[inside], addresses[~inside]
            if not storage.passed[at].all():
                raise BadAccess(f"{launch.name}: {kind} beside the elements of {storage.name}")
            if kind != "store":
                launch.read[storage.start] += at.size * storage.item
            if kind != "load":
                launch.written[storage.start] += at.size * storage.item
            if kind != "atomic":
                getattr(storage, kind)(at, program, barriers[0])
        if addresses.size:
            raise BadAccess(f"{launch.name}: {kind} outside every argument")

    def watch(method, kind, pointers_at, mask_at):
        original = getattr(builder, method)

        def watched(self, *args, **kwargs):
            access(kind, args[pointers_at], None if mask_at is None else args[mask_at])
            return original(self, *args, **kwargs)

        return mock.patch.object(builder, method, watched)

    def barrier(self):
        barriers[0] += 1

    with (
        mock.patch.object(executor, "_init_args_hst", begin),
        mock.patch.object(builder, "create_barrier", barrier),
        watch("create_masked_load", "load", 0, 1),  # unmasked accesses come through these too
        watch("create_masked_store", "store", 0, 2),
        watch("create_atomic_rmw", "atomic", 1, 3),
        watch("create_atomic_cas", "atomic", 0, None),
    ):
        yield launches
