"""Checksums of memory, by which a loop notices an edit that leaves no trace.

This is the NH hash of UMAC: the halves of each word are offset by a random key for its position, multiplied and summed.
Two blocks that differ, if only in order, have the same sum once in 2**32 times.
"""

import random
from typing import NamedTuple

import numpy as np

from ..interface import CHECKSUM_BLOCK
from .launch import Kernel, count_tasks, record
from .simd import integers

_WORDS = CHECKSUM_BLOCK // 8
_LOW_HALF = (1 << 32) - 1
_KEY = np.frombuffer(random.Random(0).randbytes(CHECKSUM_BLOCK), np.int64)
_KEY_ADDRESS = _KEY.ctypes.data


class _ChecksumArguments(NamedTuple):
    start: int
    blocks: int
    tasks: int
    key: int
    sums: int


_pack, _read = record(_ChecksumArguments)


@Kernel
def block_checksums(first_task: int, last_task: int, pointer: object) -> None:
    given = _read(pointer)
    key = integers(given.key, 0)
    sums = integers(given.sums, 0)
    for block in range(given.blocks * first_task // given.tasks, given.blocks * last_task // given.tasks):
        words = integers(given.start, block * _WORDS)
        total = 0
        for at in range(_WORDS):
            keyed = words[at] + key[at]
            total += (keyed & _LOW_HALF) * ((keyed >> 32) & _LOW_HALF)
        sums[block] = total


def checksums(start: int, blocks: int) -> bytes:
    """Eight bytes for each of so many blocks, which lie in a row from this address."""
    sums = np.empty(blocks, np.int64)
    tasks = count_tasks(blocks, blocks * _WORDS)
    block_checksums(tasks, _pack(start, blocks, tasks, _KEY_ADDRESS, sums.ctypes.data))
    return sums.tobytes()
