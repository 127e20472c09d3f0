"""Follow where each element of a result comes from, through any chain of reshapes, permutes, expands and repeats.

A *layout* gives each axis of the result as a run of *factors*, outermost first. A factor is (size, step): that many
elements, a step apart in the source's row-major order. A step of 0 repeats one element. Sizes of 1 are left out.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
Factor = tuple[int, int]
Layout = tuple[tuple[Factor, ...], ...]


class NoMatchError(Exception):
    """A call is no part of any pattern, so it runs as it was written."""


def require(condition: object) -> None:
    if not condition:
        raise NoMatchError


def dense(shape: Shape) -> Layout:
    return tuple(() if size == 1 else ((size, math.prod(shape[axis + 1 :])),) for axis, size in enumerate(shape))


def shape_of(layout: Layout) -> Shape:
    return tuple(math.prod(size for size, _ in axis) for axis in layout)


def reshape(layout: Layout, shape: Shape) -> Layout:
    waiting = list(itertools.chain(*layout))[::-1]
    axes = []
    for wanted in shape:
        axis = []
        while wanted > 1:
            size, step = waiting.pop()
            if size > wanted and size % wanted == 0:
                rest = size // wanted
                waiting.append((rest, step))
                size, step = wanted, step * rest
            require(wanted % size == 0)
            axis.append((size, step))
            wanted //= size
        axes.append(tuple(axis))
    return tuple(axes)


def permute(layout: Layout, order: Shape) -> Layout:
    return tuple([layout[axis] for axis in order])


def tile(layout: Layout, shape: Shape) -> Layout:
    """Repeat the layout up to `shape`. A broadcast is the case where only axes of size 1 grow."""
    layout = ((),) * (len(shape) - len(layout)) + layout
    counts = [wanted // size for wanted, size in zip(shape, shape_of(layout), strict=True)]
    return tuple(axis if count == 1 else ((count, 0), *axis) for axis, count in zip(layout, counts, strict=True))


def repeats(layout: Layout) -> bool:
    return any(step == 0 for axis in layout for _, step in axis)


class Axis(NamedTuple):
    """An `Axis` is a factor that several layouts have in common."""

    number: int  # in row-major order
    within: int  # the axis of the result that it is part of
    size: int
    steps: tuple[int, ...]  # for each layout


def common_axes(layouts: tuple[Layout, ...]) -> tuple[Axis, ...]:
    """Split layouts of one shape into the factors that they have in common."""
    found: list[Axis] = []
    for within, runs in enumerate(zip(*layouts, strict=True)):
        ends = {end for run in runs for end in itertools.accumulate((size for size, _ in run), operator.mul)}
        bounds = list(itertools.pairwise([1, *sorted(ends)]))
        require(all(end % start == 0 for start, end in bounds))
        sizes = tuple(end // start for start, end in bounds)
        split = [reshape((run,), sizes) for run in runs]
        for index, size in enumerate(sizes):
            found.append(Axis(len(found), within, size, tuple(own[index][0][1] for own in split)))
    return tuple(found)


def take(groups: Sequence[Sequence[Axis]], index: int) -> Layout:
    """Return the layout that has each group as one axis, for the source with this index."""
    return tuple([tuple([(axis.size, axis.steps[index]) for axis in group]) for group in groups])


def calls_to(shape: Shape, layout: Layout) -> list[tuple[str, Shape]]:
    """List the method calls that give a source of this shape the layout. They copy only to join distant factors."""
    factors = list(itertools.chain(*layout))
    real = [factor for factor in factors if factor[1]]
    stored = sorted(real, key=lambda factor: -factor[1])
    calls: list[tuple[str, Shape]] = []
    if real != stored:
        split = tuple(size for size, _ in stored)
        calls += [] if split == shape else [("reshape", split)]
        calls.append(("permute", tuple(map(stored.index, real))))
        shape = tuple(size for size, _ in real)
    if len(real) < len(factors):
        calls.append(("reshape", tuple(size if step else 1 for size, step in factors)))
        shape = tuple(size for size, _ in factors)
        calls.append(("expand", shape))
    return calls if shape == shape_of(layout) else [*calls, ("reshape", shape_of(layout))]
