"""Device functions that find, load and reduce blocks."""

import functools
import types
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import rows
from . import tiles

# Positions per iteration in the passes that touch only per-position numbers. Not timed on a GPU.
SWEEP = tl.constexpr(256)
MERGE_ELEMENTS = tl.constexpr(tiles.MERGE_ELEMENTS)
NEGATIVE_INFINITY = tl.constexpr(float("-inf"))


def _on_device(function: Any) -> Any:
    """Triton's interpreter runs only functions that can see `tl`."""
    twin = types.FunctionType(function.__code__, function.__globals__ | {"tl": tl})
    return triton.jit(functools.update_wrapper(twin, function))


saved_row = _on_device(rows.saved_row)
factor_row = _on_device(rows.factor_row)


class View(NamedTuple):
    """One query's part of a tensor, as (positions, columns)."""

    pointer: tl.tensor  # None if the tensor is absent
    offset: tl.tensor  # int64
    position_stride: tl.tensor
    column_stride: tl.tensor


@triton.jit
def locate(heads: tl.tensor, queries: tl.tensor) -> tl.tuple:
    """This program's (source, head, query)."""
    row = tl.program_id(0)
    source = (row // (heads * queries)).to(tl.int64)
    head = (row // queries % heads).to(tl.int64)
    query = (row % queries).to(tl.int64)
    return source, head, query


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
def load_positions(view: View, positions: tl.tensor, keep: tl.tensor) -> tl.tensor:
    return tl.load(view.pointer + view.offset + positions.to(tl.int64) * view.position_stride, keep, other=0)


@triton.jit
def apply_mask(keep: tl.tensor, mask: View, positions: tl.tensor) -> tl.tensor:
    if mask.pointer is not None:
        keep &= load_positions(mask, positions, keep) != 0
    return keep


@triton.jit
def kept(positions: tl.tensor, stop: tl.tensor, masks: tl.tuple) -> tl.tensor:
    """`masks` is the memory's and the step's."""
    return apply_mask(apply_mask(positions < stop, masks[0], positions), masks[1], positions)


@triton.jit
def load_rows(view: View, positions: tl.tensor, keep: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A tile in its own dtype. Positions that are not kept are never read, so they may hold NaN."""
    starts = view.pointer + view.offset + positions.to(tl.int64) * view.position_stride
    inside = keep[:, None] & (columns < WIDTH)[None, :]
    pointers = starts[:, None] + columns.to(tl.int64)[None, :] * view.column_stride
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def load_tile(view: View, positions: tl.tensor, keep: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return load_rows(view, positions, keep, columns, WIDTH).to(tl.float32)


@triton.jit
def load_vector(pointer: tl.tensor, stride: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """In its own dtype. A program waits for a load where it first uses it, so several can be in flight at once."""
    return tl.load(pointer + columns.to(tl.int64) * stride, columns < WIDTH, other=0.0)


@triton.jit
def across(vector: tl.tensor) -> tl.tensor:
    """A vector as an fp32 row, for every position of a tile."""
    return vector.to(tl.float32)[None, :]


@triton.jit
def row_dot(tile: tl.tensor, vector: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """tile @ vector, with the same bits in every thread that holds a copy.

    A plain product may be fused into the first addition between threads. Each then adds its own product unrounded
    to its partner's rounded, and their copies differ: a large score no longer cancels against its own maximum.
    An explicit fma is rounded before anything is added. If the tile's values had 16 bits (`PRECISION`), and the
    vector's have too, the products are exact either way.
    """
    if PRECISION == tl.float32 or vector.dtype == tl.float32:
        products = tl.fma(tile, across(vector), 0.0)
    else:
        products = tile * across(vector)
    return tl.sum(products, 1)


@triton.jit
def store_from_copies(pointers: tl.tensor, results: tl.tensor, inside: tl.tensor, SPEC: tl.constexpr) -> None:
    """Store what `row_dot` led to. `tl.store` would first hand each result to one thread, between two barriers."""
    if SPEC.nvidia:
        store: tl.constexpr = "{ .reg .pred inside; setp.ne.b32 inside, $3, 0; @inside st.global.b32 [$1], $2; }"
        operands = [pointers.to(tl.int64), results, inside.to(tl.int32)]
        tl.inline_asm_elementwise(store, "=r,l,f,r,~{memory}", operands, tl.int32, False, 1)
    else:
        tl.store(pointers, results, inside)


@triton.jit
def fold(tile: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Sum a tile's rows down to LANES rows.

    Triton deals rows out to LANES groups of threads in turn. Row i is added to row i + LANES, which the same
    thread holds, so the loop needs no shuffle or barrier for it. The lanes are added once, after the loop.
    """
    return tl.sum(tl.reshape(tile, [tile.shape[0] // LANES, LANES, tile.shape[1]]), 0)


@triton.jit
def merge_columns(SPLITS: tl.constexpr) -> tl.tensor:
    """The columns that a merging program owns: fewer, the more splits there may be."""
    COLUMNS: tl.constexpr = MERGE_ELEMENTS // SPLITS
    return tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def load_splits(
    partials: tl.tensor, STRIDE: tl.constexpr, splits: tl.tensor, SPLITS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """This program's columns of what one row's splits left, as (SPLITS, columns), zero past the last split."""
    each = tl.arange(0, SPLITS)
    return load_tile(View(partials, 0, STRIDE, 1), each, each < splits, merge_columns(SPLITS), WIDTH)
