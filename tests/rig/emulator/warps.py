"""Instructions in which a warp's threads work together: shuffles, and 16-bit matrices.

A *fragment* is an 8x8 matrix spread over a warp: lane i holds row i // 4, columns 2 * (i % 4) and the next.
"""

from __future__ import annotations

import re

import numpy as np
from numpy import ndarray

from .block import Block, Step
from .ptx import Instruction, Unsupported
from .registers import Registers

_SOURCE_LANE = {"bfly": np.bitwise_xor, "idx": lambda lane, b: b, "up": np.subtract, "down": np.add}


def shuffle(op: Instruction) -> Step:
    op.allow(["sync", "b32", *_SOURCE_LANE])
    target, source, which, clamp, members = op.operands
    mode = op.modifiers[1]
    if int(clamp, 0) != (0 if mode == "up" else 31) or int(members, 0) % 2**32 != 2**32 - 1:
        raise Unsupported(f"a shuffle of part of a warp: `{op.text}`")

    def run(block: Block) -> None:
        registers, lane = block.registers, block.everyone & 31
        other = _SOURCE_LANE[mode](lane, registers.read(which, "s32") & 31)
        other = np.where((other >= 0) & (other < 32), other, lane)
        registers.write(target, "b32", registers.read(source, "b32")[block.everyone - lane + other])

    return run


def move_matrices(op: Instruction) -> Step:
    """ldmatrix and stmatrix: lanes 8i to 8i + 7 give the addresses of the rows of fragment i."""
    op.allow(["sync", "aligned", "m8n8", "x1", "x2", "x4", "trans", "shared", "b16"])
    names, address = op.operands if op.name == "ldmatrix" else op.operands[::-1]
    count = len(names)

    def oriented(data: ndarray) -> ndarray:
        fragments = np.ascontiguousarray(data).view("u2").reshape(-1, count, 8, 8)
        return np.ascontiguousarray(fragments.swapaxes(2, 3) if "trans" in op.modifiers else fragments)

    def run(block: Block) -> None:
        registers, shared, threads = block.registers, block.shared, block.threads()
        access = block.locate(address, "shared", threads[threads % 32 < 8 * count], 16, "")
        if op.name == "ldmatrix":
            held = oriented(shared.load(access, block.number)).view("u4").reshape(-1, count, 32)
            data = np.zeros((registers.threads, count), "u4")
            data[threads] = held.swapaxes(1, 2).reshape(-1, count)
            registers.unpack(names, "b32", data)
        else:
            held = registers.pack(names, "b32").view("u4")[threads].reshape(-1, 32, count)
            data = oriented(held.swapaxes(1, 2)).view("u1").reshape(-1, 16)
            shared.check_store(access, data, block.number)
            shared.store(access, data)

    return run


def _operand(registers: Registers, names: list[str], kind: str, tall: int) -> ndarray:
    """(warps, 8 * tall, K) from fragments that run down, then across."""
    fragments = [registers.read(name, f"{kind}x2").reshape(-1, 8, 8) for name in names]
    return np.block([fragments[row::tall] for row in range(tall)])


def _accumulate(registers: Registers, op: Instruction, a: ndarray, b: ndarray, addends: list[ndarray]) -> None:
    """Each warp's a (16, K) times b (N, K) transposed, dealt out to its lanes four registers per eight columns."""
    product = a.astype("f8") @ b.astype("f8").swapaxes(1, 2)
    dealt = product.reshape(len(a), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, registers.threads)
    for name, value, addend in zip(op.operands[0], dealt, addends, strict=True):
        registers.write(name, "f32", value + addend)


def mma(op: Instruction) -> Step:
    found = re.fullmatch(r"sync\.aligned\.m16n8k(?:8|16)\.row\.col\.f32\.(b?f16)\.\1\.f32", ".".join(op.modifiers))
    if not found:
        raise Unsupported(f"unknown instruction `{op.text}`")

    def run(block: Block) -> None:
        registers, (_, a, b, c) = block.registers, op.operands
        _accumulate(
            registers,
            op,
            _operand(registers, a, found[1], 2),
            _operand(registers, b, found[1], 1),
            [registers.read(name, "f32") for name in c],
        )

    return run


def _described(block: Block, name: str, kind: str, rows: ndarray, transposed: bool) -> ndarray:
    """(warps, rows, 16) from the swizzled matrix in shared memory that each warp's descriptor points to."""
    descriptor = block.registers.read(name, "s64")[::32, None, None]
    if (descriptor >> 49 & 7).any() or not (descriptor >> 62).all():
        raise Unsupported("a wgmma descriptor with a base offset or without swizzling")
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width, row, k = 256 >> (descriptor >> 62 & 3), rows[..., None], np.arange(16)
    if transposed:
        at = start + 2 * row % width + 2 * row // width * leading + k % 8 * width + k // 8 * stride
    else:
        at = start + row % 8 * width + row // 8 * stride + 2 * k
    at ^= (at >> 7) % (width // 16) << 4
    access = block.shared.locate(block.everyone[::32].repeat(at[0].size), at.ravel(), 2)
    bits = block.shared.load(access, block.number).view("u2").reshape(at.shape)
    block.shared.lend(access, 1)
    block.groups["wgmma"][-1].append(lambda: block.shared.lend(access, -1))
    return bits.view("f2") if kind == "f16" else (bits.astype("u4") << 16).view("f4")


def wgmma(op: Instruction) -> Step:
    """Its result is there at once, but its shared operands stay frozen until the wait."""
    found = re.fullmatch(r"mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2", ".".join(op.modifiers))
    if not found or op.operands[4:6] != ["1", "1"]:
        raise Unsupported(f"unknown instruction `{op.text}`")
    sums, left, right, add, _, _, *transposed = op.operands

    def run(block: Block) -> None:
        registers, kind = block.registers, found[2]
        if isinstance(left, list):
            a = _operand(registers, left, kind, 2)
        else:
            rows = 16 * (np.arange(registers.threads // 32)[:, None] % 4) + np.arange(16)
            a = _described(block, left, kind, rows, transposed[0] == "1")
        b = _described(block, right, kind, np.arange(int(found[1])), transposed[-1] == "1")
        adding = registers.read(add, "pred")
        _accumulate(registers, op, a, b, [np.where(adding, registers.read(name, "f32"), 0) for name in sums])

    return run
