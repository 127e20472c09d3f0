"""A group's part of the backward thin product, for many rows on a processor with small caches.

There the rows of a weight that lie 4 KB apart evict each other, so each *strip* of their columns is copied before the
bands meet it. A whole group would not stay in cache either, so only the next *block* of strips is prefetched.
"""

from typing import Any

from .compiler import device_function
from .simd import offset, prefetch_for_later
from .tiles import CACHE_LINE, OUTER_COLUMNS, OUTER_ROWS, Matrix, divide_up, outer_tile, packed_strip

_BLOCK = 4 * OUTER_COLUMNS
_PIECE = _BLOCK // 2  # what one turn prefetches


@device_function
def add_by_strips(sums: Any, factors: Matrix, group: Any, rows: int, count: int, inputs: int) -> None:
    """sums (rows, inputs) += factors (rows, count) @ group (count, inputs)"""
    for start in range(0, inputs, _BLOCK):
        stop = min(start + _BLOCK, inputs)
        tiles = divide_up(rows, OUTER_ROWS) * divide_up(stop - start, OUTER_COLUMNS)
        pieces_per_tile = divide_up(count * _BLOCK // _PIECE, tiles)  # evenly, since a burst stalls the core
        next_block = offset(group, stop if stop < inputs else count * inputs)
        next_column = 0
        for at in range(start, stop, OUTER_COLUMNS):
            strip = Matrix(offset(group, at), inputs, 1)
            if at + OUTER_COLUMNS <= inputs:
                strip = Matrix(packed_strip(strip.start, inputs, count), OUTER_COLUMNS, 1)
            for row in range(0, rows, OUTER_ROWS):
                for _ in range(pieces_per_tile):
                    for line in range(_PIECE // CACHE_LINE):
                        prefetch_for_later(next_block, next_column + line * CACHE_LINE)
                    next_column += _PIECE
                    if next_column == _BLOCK:
                        next_block = offset(next_block, inputs)
                        next_column = 0
                result = Matrix(offset(sums, row * inputs + at), inputs, 1)
                for line in range(OUTER_ROWS):
                    prefetch_for_later(result.start, line * inputs)
                    prefetch_for_later(result.start, line * inputs + OUTER_COLUMNS - 1)
                band = Matrix(offset(factors.start, row * factors.row_stride), factors.row_stride, 1)
                outer_tile(result, result, band, strip, None, min(OUTER_ROWS, rows - row), inputs - at, count)
