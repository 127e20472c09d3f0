"""The state of one running block, and the counts that the blocks of a launch add to."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from .memory import Access, Fault, Region
from .ptx import Instruction
from .registers import Registers

SHARED_START = 1024  # not 0, so that an address that forgot its base is out of bounds
SECTOR = 32


@dataclasses.dataclass
class Traffic:
    """Global requests. Within one warp's instruction a sector or a byte counts once; no cache is modelled."""

    sectors: int = 0
    bytes: int = 0


@dataclasses.dataclass
class Counts:
    executed: collections.Counter[Instruction] = dataclasses.field(default_factory=collections.Counter)  # by warps
    barriers: int = 0  # once per block, not per warp
    traffic: dict[tuple[str, str], Traffic] = dataclasses.field(  # by ("load" or "store", the argument's name)
        default_factory=lambda: collections.defaultdict(Traffic)
    )

    @property
    def warp_instructions(self) -> int:
        return self.executed.total()

    @property
    def sectors(self) -> int:
        return sum(traffic.sectors for traffic in self.traffic.values())


class Block:
    def __init__(
        self,
        number: int,
        registers: Registers,
        parameters: ndarray,
        storages: list[Region],
        shared: int,
        counts: Counts,
    ) -> None:
        self.parameters = parameters  # the bits of each
        self.number, self.registers, self.storages, self.counts = number, registers, storages, counts
        self.shared = Region("shared memory", SHARED_START, shared, shared=True)
        self.shared.allowed[:shared] = True
        self.everyone = np.arange(registers.threads)
        # Per kind of asynchronous instruction, groups of what to do at the wait. The last group is still open.
        self.groups: dict[str, list[list[Callable[[], None]]]] = {"cp": [[]], "wgmma": [[]]}

    def threads(self) -> ndarray:
        return self.everyone if self.registers.mask is None else np.flatnonzero(self.registers.mask)

    def addresses(self, operand: Any, space: str, threads: ndarray) -> ndarray:
        base = self.registers.read(operand[0], "s64" if space == "global" else "s32")
        return base[threads].astype("i8") + operand[1]

    def locate(self, operand: Any, space: str, threads: ndarray, size: int, direction: str) -> Access:
        """All the threads of an instruction must stay in one storage, so an overrun into the next is seen."""
        addresses = self.addresses(operand, space, threads)
        if space == "shared":
            return self.shared.locate(threads, addresses, size)
        for region in self.storages:
            if 0 <= addresses[0] - region.start < len(region.data):
                access = region.locate(threads, addresses, size)
                distinct = np.unique(addresses + (threads >> 5 << 52))
                traffic = self.counts.traffic[direction, region.name]
                traffic.sectors += 1 + int(np.count_nonzero(np.diff(distinct // SECTOR)))
                traffic.bytes += size * len(distinct)
                return access
        raise Fault(f"out of bounds: thread {threads[0]}, address {addresses[0]:#x}, in no argument")

    def barrier(self) -> None:
        for region in (self.shared, *self.storages):
            region.barrier()

    def wait(self, kind: str, leave: int) -> None:
        groups = self.groups[kind]
        while len(groups) - 1 > leave:
            for finish in groups.pop(0):
                finish()


Step = Callable[[Block], None]
