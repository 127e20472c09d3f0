"""A batch of copies in one launch, of any dtypes and strides. Comparisons can join it, as copies that only read.

One program owns a block of one copy's elements, and finds its copy among the arguments. The kernel is compiled once
for each number of copies, and for no dtype, size or alignment, so a new shape never waits for the compiler.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..copying import Comparison, compare_with_torch, copy_with_torch
from . import tiles
from .launch import SMALL_KERNEL, VECTOR_BYTES, Launch, Site, UnspecialisedLaunch, plan

BLOCK = tl.constexpr(512)  # 16 bytes of fp32 for each thread. Not timed on a GPU
ALIGNMENT = tl.constexpr(VECTOR_BYTES)
MAX_COPIES = 48  # in one launch, whose arguments must fit in 4 KB
_AXES = 3  # that the kernel indexes
_MAX_ELEMENTS = 2**31 - 1 - BLOCK.value  # offsets are 32-bit


class CopyLayout(NamedTuple):
    """One copy as (outer, middle, inner) axes. Strides are in elements."""

    first_program: int
    itemsize: int
    elements: int
    middle: int
    inner: int
    source_outer: int
    source_middle: int
    source_inner: int
    target_outer: int
    target_middle: int
    target_inner: int


FIELDS = tl.constexpr(len(CopyLayout._fields))


@triton.jit
def _own(values: tl.tuple, layouts: tl.tuple, FIELD: tl.constexpr, STEP: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """This program's value, where each copy has `STEP` of them: that of the last copy to start at or before it."""
    found = tl.cast(values[FIELD], TYPE)
    for copy in tl.static_range(1, len(layouts) // FIELDS):
        found = tl.where(tl.program_id(0) >= layouts[copy * FIELDS], tl.cast(values[copy * STEP + FIELD], TYPE), found)
    return found


@triton.jit
def _field(layouts: tl.tuple, FIELD: tl.constexpr) -> tl.tensor:
    return _own(layouts, layouts, FIELD, FIELDS, tl.int32)


@triton.jit
def _move(read: tl.tensor, written: tl.tensor, mask: tl.tensor, alarm: tl.tensor) -> None:
    """Copy; or, given an alarm, compare. Each thread that finds a difference raises it, so none waits for another."""
    if alarm is None:
        tl.store(written, tl.load(read, mask), mask)
    else:
        differs = tl.load(read, mask) != tl.load(written, mask)
        if mask is not None:
            differs &= mask
        tl.store(tl.broadcast_to(alarm, [BLOCK]), 1, differs)


@triton.jit
def _move_block(
    source: tl.tensor, target: tl.tensor, alarm: tl.tensor, layouts: tl.tuple, ELEMENT: tl.constexpr
) -> None:
    start = (tl.program_id(0) - _field(layouts, 0)) * BLOCK
    elements = _field(layouts, 2)
    inner = _field(layouts, 4)
    source_inner = _field(layouts, 7)
    target_inner = _field(layouts, 10)
    is_flat = (inner == elements) & (source_inner == 1) & (target_inner == 1)
    is_aligned = ((source | target) & (ALIGNMENT - 1)) == 0
    source_start = source.to(tl.pointer_type(ELEMENT))
    target_start = target.to(tl.pointer_type(ELEMENT))
    if is_flat & is_aligned & (start + BLOCK <= elements):
        read = tl.multiple_of(source_start + start, ALIGNMENT)
        written = tl.multiple_of(target_start + start, ALIGNMENT)
        _move(read + tl.arange(0, BLOCK), written + tl.arange(0, BLOCK), None, alarm)
    else:
        at = start + tl.arange(0, BLOCK)
        middle = _field(layouts, 3)
        row = at // inner
        column = at - row * inner
        plane = row // middle
        row -= plane * middle
        from_at = plane * _field(layouts, 5) + row * _field(layouts, 6) + column * source_inner
        to_at = plane * _field(layouts, 8) + row * _field(layouts, 9) + column * target_inner
        _move(source_start + from_at, target_start + to_at, at < elements, alarm)


@triton.jit
def _move_own(sources: tl.tuple, targets: tl.tuple, alarm: tl.tensor, layouts: tl.tuple) -> None:
    source = _own(sources, layouts, 0, 1, tl.int64)
    target = _own(targets, layouts, 0, 1, tl.int64)
    itemsize = _field(layouts, 1)
    if itemsize == 4:
        _move_block(source, target, alarm, layouts, tl.int32)
    elif itemsize == 2:
        _move_block(source, target, alarm, layouts, tl.int16)
    elif itemsize == 8:
        _move_block(source, target, alarm, layouts, tl.int64)
    else:
        _move_block(source, target, alarm, layouts, tl.int8)


@triton.jit
def copy_batch(sources: tl.tuple, targets: tl.tuple, layouts: tl.tuple) -> None:
    """`layouts` holds the fields of a `CopyLayout` for each copy in turn."""
    _move_own(sources, targets, None, layouts)


@triton.jit
def copy_and_compare(sources: tl.tuple, targets: tl.tuple, alarm: tl.tensor, layouts: tl.tuple, copying: int) -> None:
    """The first `copying` programs copy, and the others compare."""
    if tl.program_id(0) < copying:
        _move_own(sources, targets, None, layouts)
    else:
        _move_own(sources, targets, alarm, layouts)


class _AnyPointer:
    """What the kernel is compiled for in place of a tensor: bytes at an odd address."""

    dtype = torch.int8

    def data_ptr(self) -> int:
        return 1


_ANY_INTEGER = 3  # Triton specialises on 1, and on multiples of 16


class BatchedCopy:
    """Copies each source to a target of its shape and dtype, for tensors that are laid out as these are.

    A target may be expanded along the axes where its source is. Each run also makes the comparison, if there is one.
    """

    def __init__(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], comparison: Comparison | None = None
    ) -> None:
        self._comparison = comparison
        self._copies = len(sources)
        self._launches, self._by_torch = plan(_plan, self._with_the_compared(sources, targets), self._copies)
        is_one_launch = len(self._launches) == 1 and not self._by_torch and comparison is None
        self._only_launch = self._launches[0][0] if is_one_launch else None

    def run(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        if self._only_launch is not None:
            self._only_launch(tuple(sources), tuple(targets))
            return
        sources, targets = self._with_the_compared(sources, targets)
        alarm: Any = self._comparison and self._comparison.alarm
        for launch, places in self._launches:
            pairs = tuple(map(sources.__getitem__, places)), tuple(map(targets.__getitem__, places))
            if places[-1] < self._copies:
                launch(*pairs)
            else:
                launch(*pairs, alarm.for_kernels)
        for at in self._by_torch:
            if at < self._copies:
                copy_with_torch(sources[at], targets[at])
            else:
                compare_with_torch(sources[at], targets[at], alarm)

    def _with_the_compared(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        if self._comparison is None:
            return sources, targets
        return (*sources, *self._comparison.tensors), (*targets, *self._comparison.copies)


def _plan(
    site: Site, sources: Sequence[Tensor], targets: Sequence[Tensor], copies: int
) -> tuple[list[tuple[Launch, list[int]]], list[int]]:
    """Each launch with the places of its pairs, and the places of those that the kernel cannot take.

    The first `copies` pairs are copied, and the rest compared.
    """
    layouts = [_lay_out(source, target) for source, target in zip(sources, targets, strict=True)]
    fitting = {at: layout for at, layout in enumerate(layouts) if layout is not None}
    places = list(fitting)
    launches = []
    for first in range(0, len(places), MAX_COPIES):
        batch = places[first : first + MAX_COPIES]
        launches.append((_launch_for(site, [fitting[at] for at in batch], sum(at < copies for at in batch)), batch))
    return launches, [at for at in range(len(layouts)) if at not in fitting]


def _launch_for(site: Site, layouts: Sequence[CopyLayout], copies: int) -> Launch:
    fields: list[int] = []
    starts = [0]  # of each pair's programs
    for layout in layouts:
        fields += layout._replace(first_program=starts[-1])
        starts.append(starts[-1] + tiles.ceil_div(layout.elements, BLOCK.value))
    grid = max(starts[-1], 1), 1, 1
    pointers = (_AnyPointer(),) * len(layouts)
    integers = (_ANY_INTEGER,) * len(fields)
    if copies == len(layouts):
        like: tuple[object, ...] = pointers, pointers, integers
        return UnspecialisedLaunch(site, copy_batch, grid, SMALL_KERNEL, tuple(fields), like=like)
    like = pointers, pointers, _AnyPointer(), integers, _ANY_INTEGER
    return UnspecialisedLaunch(site, copy_and_compare, grid, SMALL_KERNEL, tuple(fields), starts[copies], like=like)


def _lay_out(source: Tensor, target: Tensor) -> CopyLayout | None:
    """None if it has too many axes that cannot be merged, too wide an element, or too long a reach."""
    axes = _merged_axes(source, target) if source.numel() else []
    if len(axes) > _AXES or source.itemsize > 8:
        return None
    sizes, source_strides, target_strides = zip(*[(1, 0, 0)] * (_AXES - len(axes)), *axes, strict=True)
    if sum(size * max(source_stride, target_stride) for size, source_stride, target_stride in axes) > _MAX_ELEMENTS:
        return None
    outer, middle, inner = sizes
    elements = outer * middle * inner if source.numel() else 0
    return CopyLayout(0, source.itemsize, elements, middle, inner, *source_strides, *target_strides)


def _merged_axes(source: Tensor, target: Tensor) -> list[tuple[int, int, int]]:
    """(size, source's stride, target's stride), in the order of the target's memory, so that stores coalesce."""
    axes = zip(source.shape, source.stride(), target.stride(), strict=True)
    merged: list[tuple[int, int, int]] = []
    for size, source_stride, target_stride in sorted(axes, key=lambda axis: -axis[2]):
        if size == 1 or target_stride == 0:
            continue
        if merged and merged[-1][1:] == (size * source_stride, size * target_stride):
            size *= merged.pop()[0]
        merged.append((size, source_stride, target_stride))
    return merged
