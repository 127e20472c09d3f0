"""Compile Triton kernels through the real launch path, then execute their PTX on CPU tensors.

    with emulate("sm_80") as launches:
        kernel[grid](cpu_tensors...)          # really runs; raises Fault
    launches[0].counts.warp_instructions      # also .barriers, .sectors, .traffic, .executed

Uses Triton internals; tried on 3.6, 3.8 and 3.9. Not thread-safe.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..offline import Launch, _sinks, offline
from .block import Counts
from .kernel import Kernel
from .memory import Fault, Region
from .ptx import Unsupported

__all__ = ["EmulatedLaunch", "Fault", "Unsupported", "emulate"]

_decoded = functools.lru_cache(64)(Kernel)
_SCALARS = {
    "fp32": "f4",
    "fp64": "f8",
    "i1": "?",
    "u1": "?",
    **{f"{sign}{8 * size}": f"{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)},
}


@dataclasses.dataclass
class EmulatedLaunch(Launch):
    counts: Counts = dataclasses.field(repr=False)


def _passed(name: str, kind: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
    """What the driver hands to the kernel: tuples flattened, constants left out."""
    if isinstance(kind, tuple):
        for index, pair in enumerate(zip(kind, value, strict=True)):
            yield from _passed(f"{name}[{index}]", *pair)
    elif kind != "constexpr":
        yield name, kind, value


def _execute(launch: Launch) -> Counts:
    kernel = _decoded(launch.name, launch.asm["ptx"], launch.num_warps, launch.shared)
    arguments: list[int] = []
    storages: dict[int, Region] = {}  # a storage passed twice goes by its first name
    for declared, given in zip(launch.kernel.src.signature.items(), launch.args, strict=True):
        for name, kind, value in _passed(*declared, given):
            if isinstance(value, torch.Tensor) and value.is_cpu:
                arguments.append(value.data_ptr())
                if value.numel():
                    storage = value.untyped_storage()
                    if storage.data_ptr() not in storages:
                        storages[storage.data_ptr()] = Region(name, storage.data_ptr(), storage.nbytes())
                    storages[storage.data_ptr()].admit(value)
            elif kind in _SCALARS:
                arguments.append(int.from_bytes(np.array(value, _SCALARS[kind]).tobytes(), "little"))
            else:
                raise Unsupported(f"{name}: only CPU tensors and scalars can be passed, not this {kind}")
    return kernel.run(launch.grid, [*arguments, 0, 0], list(storages.values()))  # Triton's two scratch pointers


class _Executed(list):
    """`offline` appends each launch to its list. This one runs it first."""

    def append(self, launch: Launch) -> None:
        super().append(EmulatedLaunch(**vars(launch), counts=_execute(launch)))


@contextlib.contextmanager
def emulate(target: str = "sm_80") -> Iterator[list[EmulatedLaunch]]:
    """Yield the list of launches run inside the block."""
    if target not in ("sm_80", "sm_86", "sm_90"):
        raise Unsupported(f"emulate() takes sm_80, sm_86 or sm_90, not {target}")
    with offline(target):
        launches = _sinks[-1] = _Executed()
        yield launches
