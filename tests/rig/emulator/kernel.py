"""Decode a kernel once, and run its blocks: one after another, each with all its threads in step."""

from __future__ import annotations

import itertools

import numpy as np
from numpy import ndarray

from . import arithmetic, transfers, warps
from .block import SHARED_START, Block, Counts, Step
from .memory import Fault, Region
from .ptx import Instruction, Unsupported, parse
from .registers import Registers

MAX_STEPS = 20_000_000  # per block: an endless loop must end
_TOGETHER = {
    "shfl": warps.shuffle,
    "ldmatrix": warps.move_matrices,
    "stmatrix": warps.move_matrices,
    "mma": warps.mma,
    "wgmma": warps.wgmma,
}
_ALONE = {"ld": transfers.load_or_store, "st": transfers.load_or_store, "cp": transfers.copy}


def _decode(op: Instruction) -> tuple[Step | None, bool]:
    """What the instruction does (None for a jump), and whether all threads must have reached it."""
    if op.name in ("bra", "ret"):
        return None, False
    if step := transfers.synchronise(op):
        if op.guard:
            raise Unsupported(f"predicated synchronisation: `{op.text}`")
        return step, True
    if decode := (_TOGETHER | _ALONE).get(op.name):
        return decode(op), op.name in _TOGETHER
    on_registers = arithmetic.decode(op)
    return lambda block: on_registers(block.registers), False


class Kernel:
    def __init__(self, name: str, ptx: str, warps: int, shared: int) -> None:
        self.name, self.program, self.warps, self.shared = name, parse(ptx), warps, shared
        self.steps = [_decode(op) for op in self.program.instructions]

    def run(self, grid: tuple[int, ...], arguments: list[int], storages: list[Region]) -> Counts:
        """`arguments` holds the bits of each parameter."""
        threads, counts = np.arange(32 * self.warps, dtype="u4"), Counts()
        preset = {"%tid.x": threads, "%laneid": threads % 32, "global_smem": np.full_like(threads, SHARED_START)}
        parameters = np.zeros(len(arguments), "u8")
        for at, ((name, size), bits) in enumerate(zip(self.program.parameters, arguments, strict=True)):
            preset[name] = np.full_like(threads, at)  # its address, by which a kernel may choose among parameters
            parameters[at] = bits % (1 << 8 * size)
        for number, index in enumerate(itertools.product(*map(range, grid)), 1):
            for axis, place, size in zip("xyz", index, grid, strict=True):
                preset[f"%ctaid.{axis}"] = np.full_like(threads, place)
                preset[f"%nctaid.{axis}"] = np.full_like(threads, size)
            registers = Registers(self.program.widths, len(threads), preset)
            block = Block(number, registers, parameters, storages, self.shared, counts)
            with np.errstate(all="ignore"):
                self._run_block(block, index)
            block.barrier()
        return counts

    def _run_block(self, block: Block, index: tuple[int, ...]) -> None:
        """Threads that branch apart wait in `parked`. The group that is furthest behind runs, until they meet."""
        instructions, registers, executed = self.program.instructions, block.registers, block.counts.executed
        parked: dict[int, ndarray] = {}
        at, active, whole, running = 0, np.ones(registers.threads, bool), True, self.warps
        for _ in range(MAX_STEPS):
            op, (step, _) = instructions[at], self.steps[at]
            executed[op] += running
            mask = active & registers.read(op.guard, "pred") if op.guard else active
            if step is None:
                moves = [(at + 1, active & ~mask)]
                if op.name == "bra":
                    moves.append((self.program.labels[op.operands[0]], mask))
            else:
                registers.mask = None if whole and not op.guard else mask
                try:
                    if not op.guard or mask.any():
                        step(block)
                except Fault as fault:
                    raise Fault(f"{self.name}, block {index}: {fault}\n  {op.source}: {op.text}") from None
                if not parked:
                    at += 1
                    continue
                moves = [(at + 1, active)]
            for target, group in moves:
                if group.any():
                    parked[target] = parked.get(target, False) | group
            if not parked:
                return
            ready = [place for place in parked if len(parked) == 1 or not self.steps[place][1]]
            if not ready:
                raise Unsupported(f"{self.name}: threads wait at different barriers or warp instructions")
            active = parked.pop(at := min(ready))
            whole, running = bool(active.all()), int(active.reshape(-1, 32).any(1).sum())
        raise Fault(f"{self.name}, block {index}: still running after {MAX_STEPS} instructions")
