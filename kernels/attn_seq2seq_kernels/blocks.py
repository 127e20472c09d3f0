"""Device functions that find, load and reduce blocks.

A *view* is (pointer, offset, stride between positions, stride between columns). Offsets are int64.
"""

import triton
import triton.language as tl

from . import tiles

MAX_SPLITS = tl.constexpr(tiles.MAX_SPLITS)
SWEEP = tl.constexpr(256)  # positions per iteration in the passes that touch only per-position numbers
MERGE_COLUMNS = tl.constexpr(32)


@triton.jit
def row_length(lengths: tl.tensor, batch: tl.tensor, source_length: tl.tensor) -> tl.tensor:
    length = source_length
    if lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(lengths + batch), 0), source_length).to(tl.int32)
    return length


@triton.jit
def own_span(length: tl.tensor, BLOCK_S: tl.constexpr) -> tl.tuple:
    """The positions of this program. Splits share the row's real length, so padding idles none of them."""
    span = tl.cdiv(tl.cdiv(length, BLOCK_S), tl.num_programs(1)) * BLOCK_S
    first = tl.program_id(1) * span
    return first, tl.minimum(first + span, length)


@triton.jit
def apply_mask(keep: tl.tensor, mask: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    if mask is not None:
        keep &= tl.load(mask + offsets, keep, other=0) != 0
    return keep


@triton.jit
def load_tile(
    view: tl.tuple, positions: tl.tensor, keep: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """An fp32 tile. Positions that are not kept are never read, so they may hold NaN."""
    pointer, offset, position_stride, column_stride = view
    rows = pointer + offset + positions.to(tl.int64) * position_stride
    inside = keep[:, None] & (columns < WIDTH)[None, :]
    return tl.load(rows[:, None] + columns.to(tl.int64)[None, :] * column_stride, inside, other=0.0).to(tl.float32)


@triton.jit
def load_vector(pointer: tl.tensor, stride: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + columns.to(tl.int64) * stride, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def fold(tile: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Sum a tile's rows down to LANES rows.

    Triton deals rows out to LANES groups of threads in turn. Row i is added to row i + LANES, which the same
    thread holds, so the loop needs no shuffle or barrier for it. The lanes are added once, after the loop.
    """
    return tl.sum(tl.reshape(tile, [tile.shape[0] // LANES, LANES, tile.shape[1]]), 0)


@triton.jit
def load_splits(partials: tl.tensor, STRIDE: tl.constexpr, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """(MAX_SPLITS, columns) of what one row's splits left, zero past the last split."""
    splits = tl.arange(0, MAX_SPLITS)
    return load_tile((partials, 0, STRIDE, 1), splits, splits < tl.num_programs(1), columns, WIDTH)
