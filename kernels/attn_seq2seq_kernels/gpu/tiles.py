"""The rule that picks tiles. It is not `triton.autotune`, which stalls, syncs and breaks graph capture."""

import functools
from typing import NamedTuple

import torch

# No size in this file has been timed on a GPU. `benchmarks/tile_sweep.py` compares the rule with its neighbours.
BYTES_PER_ITERATION = 16 * 1024
MAX_SPLITS = 64
MERGE_ELEMENTS = 2048  # splits times columns, per merging program
MIN_DOT_SIZE = 16  # the least that `tl.dot` takes
_SPLIT_ROWS_OVER_BYTES = 256 * 1024
_MIN_BYTES_PER_SPLIT = 32 * 1024
_H100_PROCESSORS = 132


class Tile(NamedTuple):
    block_s: int  # source positions per iteration
    block_k: int  # key columns scored at once
    warps: int
    registers: int  # per thread, at most
    stages: int  # depth of the load pipeline
    splits: int  # programs per query
    score_block: int = 0  # positions per iteration of a pass that only scores; 0: there is one pass

    @property
    def threads(self) -> tuple[int, int]:
        return self.warps, self.registers


class Problem(NamedTuple):
    rows: int  # B * N
    source_length: int
    key_width: int
    value_width: int
    feature_width: int
    additive: bool
    shared: bool  # the keys are the values
    itemsize: int
    processors: int


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@functools.cache
def processors(device: torch.device) -> int:
    if device.type == "cuda" and torch.cuda.is_available():
        return int(torch.cuda.get_device_properties(device).multi_processor_count)
    return _H100_PROCESSORS


def choose(problem: Problem) -> Tile:
    """Only `splits` depends on B or S, so that neither causes a compile."""
    block_k = power_of_two(problem.key_width)
    block_v = power_of_two(problem.value_width)
    if problem.feature_width > 1:
        # The features go through tl.dot, whose operands must fit in registers beside the value tile.
        warps = 8 if max(block_k, block_v) > 256 else 4
        block_k = min(max(block_k, MIN_DOT_SIZE), 128 if problem.itemsize == 2 else 32)
        block_s = min(MIN_DOT_SIZE, 32 * 32 * warps // block_v)
        return Tile(block_s, block_k, warps, registers=255, stages=3, splits=_splits(problem), score_block=32)
    position_bytes = problem.itemsize * (block_k if problem.shared else block_k + block_v)
    # Narrow loads need more addresses, and an additive score on one tile more values, than fit at full size.
    crowded = problem.key_width * problem.itemsize % 16 != 0 or (problem.additive and problem.shared)
    budget = BYTES_PER_ITERATION // 2 if crowded and problem.itemsize == 2 else BYTES_PER_ITERATION
    block_s = min(64, power_of_two(ceil_div(budget, position_bytes) + 1) // 2)
    # Eight warps issue as many instructions in all as four, and hide more latency when programs are few.
    warps = 8 if block_s * position_bytes >= BYTES_PER_ITERATION // 2 else 4
    registers = 128 if max(block_k, block_v) <= 2048 else 255  # at 128, two programs share a processor
    stages = 3 if position_bytes <= BYTES_PER_ITERATION else 2  # some GPUs have only 64 KB of shared memory
    return Tile(block_s, block_k, warps, registers, stages, _splits(problem))


def _splits(problem: Problem) -> int:
    """Splitting costs a second launch, so it is kept for long rows that are too few to fill the GPU."""
    width = problem.key_width + (0 if problem.shared else problem.value_width)
    row_bytes = problem.source_length * width * problem.itemsize
    if problem.rows >= problem.processors or row_bytes <= _SPLIT_ROWS_OVER_BYTES:
        return 1
    # Rounded down: a few programs past two per processor would be a second wave.
    return min(2 * problem.processors // problem.rows, row_bytes // _MIN_BYTES_PER_SPLIT, MAX_SPLITS)


def choose_for_merge(splits: int, width: int) -> tuple[int, int]:
    """(the bound on splits that it is compiled for, programs per query). Each program loads one tile."""
    bound = 8 if splits <= 8 else MAX_SPLITS
    return bound, max(splits, ceil_div(width * bound, MERGE_ELEMENTS))


def choose_for_additive_gradients(keys_shape: tuple[int, ...], with_dot: bool, itemsize: int, processors: int) -> Tile:
    """That kernel is bound by arithmetic: small tiles, and enough programs to hide its latency."""
    batch, source_length, key_width = keys_shape
    block_s = MIN_DOT_SIZE if with_dot else 32
    widest = 32 if with_dot and itemsize == 4 else 64  # an fp32 tl.dot keeps whole rows in registers
    block_k = min(max(power_of_two(key_width), MIN_DOT_SIZE), widest)
    wanted = ceil_div(8 * processors, batch * ceil_div(key_width, block_k))
    splits = min(wanted, ceil_div(source_length, block_s))
    return Tile(block_s, block_k, warps=4, registers=255, stages=2, splits=splits)
