"""Notice an edit that raises no version: one through `.data` or NumPy, or of an inference tensor.

It matters for a steady tensor that a loop has copied, or computed from. A CPU checks at every step, and starts the loop
again. A GPU would stall, so it compares without waiting, and a later step raises.
"""

import collections
import ctypes
import functools
import math
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import CHECKSUM_BLOCK

from ...ops import backends, gate

_SUMS_FROM = 1 << 16  # bytes. A smaller tensor is copied, which spares a kernel's call; not measured.
_ALL_MEMORY = ctypes.c_char * (sys.maxsize >> 8)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The comparisons that no step has looked at yet, each as (whether the tensor differs, event, the step's name).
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


class DeviceCopy:
    """A `DeviceCopy` holds a copy of a tensor on a device, to compare the tensor with later."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = _bits(tensor).clone()

    def compare(self, tensor: Tensor, name: str) -> None:
        common = tuple(map(slice, map(min, tensor.shape, self._copy.shape)))  # the batch may have shrunk
        differs = (_bits(tensor)[common] != self._copy[common]).any()
        event = torch.cuda.Event() if tensor.is_cuda else None
        answer = differs.to("cpu", non_blocking=tensor.is_cuda)
        if event is not None:
            event.record(torch.cuda.current_stream(tensor.device))
        unanswered.append((answer, event, name))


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


def _bits(tensor: Tensor) -> Tensor:
    """View the tensor as integers, since NaN would differ from itself."""
    return tensor.detach().view(_INTEGERS.get(tensor.itemsize, tensor.dtype))
