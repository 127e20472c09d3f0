"""Notice an edit that raises no version: one through `.data` or NumPy, or of an inference tensor.

It matters for a steady tensor that a loop has copied, or computed from. A CPU checks at every step, and starts the loop
again. A GPU would stall, so it compares without waiting, and a later step raises.
"""

import collections
import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import CHECKSUM_BLOCK

from ...ops import backends, gate
from ...replay import copies
from ...replay.buffers import TensorLayout, lay_out

_SUMS_FROM = 1 << 16  # bytes. A smaller tensor is copied, which spares a kernel's call; not measured.
_ALL_MEMORY = ctypes.c_char * (sys.maxsize >> 8)
unanswered: collections.deque[tuple[Tensor, torch.cuda.Event | None, str]] = collections.deque()


class _NoChecksums:
    """Stands in for the kernel once that has failed. Each check then fails, so each step starts a new loop."""

    checksums = staticmethod(lambda start, blocks: None)


class Fingerprint:
    """A `Fingerprint` holds checksums of a CPU tensor's memory and a copy of the rest, but not the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        extent = gate.extent_of(tensor)
        self._address = tensor.data_ptr()
        self._blocks = extent // CHECKSUM_BLOCK if extent >= _SUMS_FROM and backends.has_numba() else 0
        self._sums = self._checksums(self._blocks)
        self._rest = bytes(self._memory_past_the_blocks(extent))

    def check_for(self, tensor: Tensor) -> Callable[[], bool]:
        """Return a function that says whether the tensor, or this prefix of it, is unchanged.

        Call it while that lives.
        """
        extent = gate.extent_of(tensor)
        rest_holds = functools.partial(self._rest.startswith, self._memory_past_the_blocks(extent))
        blocks = min(self._blocks, math.ceil(extent / CHECKSUM_BLOCK))
        return (lambda: rest_holds() and self._sums_hold(blocks)) if blocks else rest_holds

    def _sums_hold(self, blocks: int) -> bool:
        sums = self._checksums(blocks)
        return sums is not None and self._sums is not None and self._sums.startswith(sums)

    def _checksums(self, blocks: int) -> bytes | None:
        if not blocks:
            return b""
        kernels = backends.load_module(backends.NUMBA_OR_EAGER, torch.device("cpu"), "checksum", _NoChecksums)
        return kernels.checksums(self._address, blocks)  # type: ignore[no-any-return]

    def _memory_past_the_blocks(self, extent: int) -> memoryview:
        return memoryview(_ALL_MEMORY.from_address(self._address))[self._blocks * CHECKSUM_BLOCK : extent]


class DeviceCopies:
    """`DeviceCopies` packs copies of tensors into one block of bits, so that a few launches compare them all."""

    def __init__(self, tensors: Sequence[Tensor], name: str) -> None:
        """Copy these tensors, which are on one device. `name` is that of the step which shares them."""
        self._name = name
        layouts = list(map(TensorLayout.contiguous, tensors))
        offsets, size = lay_out(layout.nbytes for layout in layouts)
        with torch.inference_mode(False), torch.no_grad():  # the loop may end in another mode
            self._now = torch.zeros(size // torch.int64.itemsize, dtype=torch.int64, device=tensors[0].device)
            storage = self._now.untyped_storage()
            self._parts = [layout.at(storage, offset) for layout, offset in zip(layouts, offsets, strict=True)]
            copies.copy_once(tensors, self._parts)
            self._before = self._now.clone()

    def comparison_with(self, tensors: Sequence[Tensor]) -> Callable[[], None]:
        """Return a function that starts to compare the copies with these tensors, whose batch may have shrunk."""
        sources = []
        targets = []
        for tensor, part in zip(tensors, self._parts, strict=True):
            common = tuple(map(slice, map(min, tensor.shape, part.shape)))
            sources.append(tensor.detach()[common])
            targets.append(part[common])
        return functools.partial(self._compare, copies.plan_copy(sources, targets), sources, targets)

    def _compare(self, plan: copies.CopyPlan, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        plan.run(sources, targets)
        differs = (self._now != self._before).any()
        answer = differs.to("cpu", non_blocking=differs.is_cuda)
        event = torch.cuda.Event() if differs.is_cuda else None
        if event is not None:
            event.record(torch.cuda.current_stream(differs.device))
        unanswered.append((answer, event, self._name))


def is_checked_at_once(tensor: Tensor) -> bool:
    return tensor.is_cpu


def raise_if_edited() -> None:
    """Raise if any comparison that the device has finished found an edit."""
    while unanswered and (unanswered[0][1] is None or unanswered[0][1].query()):
        differs, _, name = unanswered.popleft()
        if differs:
            unanswered.clear()
            raise RuntimeError(
                f"A tensor that the steps of {name} share was edited between two of them, through .data, NumPy or "
                "inference_mode, so later steps used its old values. Pass a new tensor, or edit it under no_grad"
            )
