"""Notice an edit that raises no version: one through `.data` or NumPy, or of an inference tensor.

It matters for a steady tensor that a loop has copied, or computed from. A CPU checks at every step, and starts the loop
again. A GPU would stall, so it compares without waiting, and a later step raises.
"""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from attn_seq2seq_kernels.copying import Alarm, Comparison
from attn_seq2seq_kernels.interface import CHECKSUM_BLOCK

from ...ops import backends, gate
from ...replay import copies

_SUMS_FROM = 1 << 16  # bytes. A smaller tensor is copied, which spares a kernel's call; not measured.
_ALL_MEMORY = ctypes.c_char * (sys.maxsize >> 8)
alarms: dict[tuple[str, torch.device], Alarm] = {}  # by the step's name. A launch may outlive its model, so they stay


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


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors that are on one device, with one launch."""
    with torch.inference_mode(False):  # the loop may end in another mode
        made = [torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) for tensor in tensors]
        copies.copy_once(tensors, made)
    return made


def comparison_of(pairs: Iterable[tuple[Tensor, Tensor]], name: str) -> copies.RepeatedComparison:
    """Compare tensors on one device, whose batch may have shrunk, with their copies. `name` is that of their step."""
    tensors, kept = zip(*[(tensor.detach(), _start_of(copy, tensor)) for tensor, copy in pairs], strict=True)
    key = name, tensors[0].device
    if key not in alarms:
        alarms.setdefault(key, Alarm(tensors[0].device))
    return copies.RepeatedComparison(Comparison(tuple(map(_start_of, tensors, kept)), kept, alarms[key]))


def _start_of(tensor: Tensor, other: Tensor) -> Tensor:
    """Return as much of the tensor as the other has too."""
    return tensor if tensor.shape == other.shape else tensor[tuple(map(slice, other.shape))]


def is_checked_at_once(tensor: Tensor) -> bool:
    return tensor.is_cpu


def raise_if_edited() -> None:
    """Raise if any comparison that the device has finished found an edit."""
    for (name, _), alarm in list(alarms.items()):
        if alarm.is_raised:
            alarm.lower()
            raise RuntimeError(
                f"A tensor that the steps of {name} share was edited between two of them, through .data, NumPy or "
                "inference_mode, so later steps used its old values. Pass a new tensor, or edit it under no_grad"
            )
