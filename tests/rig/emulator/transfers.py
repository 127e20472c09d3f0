"""Loads, stores, asynchronous copies and barriers."""

from __future__ import annotations

import numpy as np

from .block import Block, Step
from .memory import Fault
from .ptx import Instruction, Unsupported
from .registers import HALVES, TYPES

_HINTS = ["ca", "cg", "cs", "nc", "wb", "L1::evict_first", "L1::evict_last"]


def load_or_store(op: Instruction) -> Step:
    op.allow(["global", "shared", "param", "v2", "v4", *_HINTS, *TYPES.keys() - HALVES.keys()])
    space, kind = op.modifiers[0], op.modifiers[-1]
    names, address = op.operands if op.name == "ld" else op.operands[::-1]
    names = names if isinstance(names, list) else [names]
    size = len(names) * TYPES[kind].itemsize

    def load_parameter(block: Block) -> None:
        bits = block.parameters[block.registers.read(address[0], "u32")]
        block.registers.write(names[0], kind, bits.astype(f"u{size}").view(TYPES[kind]))

    if (op.name, space, address[1], len(names)) == ("ld", "param", 0, 1):
        return load_parameter
    if space not in ("global", "shared"):
        raise Unsupported(f"unknown address space in `{op.text}`")

    def load(block: Block) -> None:
        access = block.locate(address, space, block.threads(), size, "load")
        data = np.zeros((block.registers.threads, size), "u1")
        data[access.threads] = access.region.load(access, block.number)
        block.registers.unpack(names, kind, data)

    def store(block: Block) -> None:
        access = block.locate(address, space, block.threads(), size, "store")
        data = block.registers.pack(names, kind)[access.threads]
        access.region.check_store(access, data, block.number)
        access.region.store(access, data)

    return load if op.name == "ld" else store


def copy(op: Instruction) -> Step:
    """The copy may happen at any time up to its wait: until then its target is off limits and its source frozen."""
    op.allow(["async", "shared", "global", "ca", "cg"])
    size = int(op.operands[2], 0)

    def run(block: Block) -> None:
        threads, shared, source = block.threads(), block.shared, None
        wanted = block.registers.read(op.operands[-1], "u32")[threads]  # 0: fill with zeros and read nothing
        if ((wanted != 0) & (wanted != size)).any():
            raise Unsupported("a partial cp.async")
        if (block.addresses(op.operands[1], "global", threads) % size).any():
            raise Fault(f"misaligned {size}-byte access: the source of a cp.async")
        data = np.zeros((len(threads), size), "u1")
        if wanted.any():
            source = block.locate(op.operands[1], "global", threads[wanted != 0], size, "load")
            data[wanted != 0] = source.region.load(source, block.number)
            source.region.lend(source, 1)
        target = block.locate(op.operands[0], "shared", threads, size, "store")
        shared.check_store(target, data, block.number)
        target.put(shared.arriving, True)

        def finish() -> None:
            target.put(shared.arriving, False)
            shared.store(target, data)  # so other warps need a barrier after the wait
            if source is not None:
                source.region.lend(source, -1)
                source.region.load(source, block.number)

        block.groups["cp"][-1].append(finish)

    return run


def synchronise(op: Instruction) -> Step | None:
    """None if this is not one of the instructions that only order others."""
    opcode = ".".join([op.name, *op.modifiers]).replace(".aligned", "").replace("barrier.", "bar.")

    def barrier(block: Block) -> None:
        block.counts.barriers += 1
        block.barrier()

    if opcode == "bar.sync" and op.operands == ["0"]:
        return barrier
    if opcode in ("cp.async.commit_group", "wgmma.commit_group.sync"):
        return lambda block: block.groups[op.name].append([])
    if opcode in ("cp.async.wait_group", "wgmma.wait_group.sync"):
        return lambda block: block.wait(op.name, int(op.operands[0], 0))
    if opcode in ("bar.warp.sync", "wgmma.fence.sync", "fence.proxy.async.shared"):
        return lambda block: None
    return None
