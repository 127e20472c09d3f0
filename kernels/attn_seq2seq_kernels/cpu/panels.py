"""The forward thin product, for enough rows to fill whole registers.

The rows are transposed into *panels*, whose lanes run across them. Each element of the weight is then read once per
panel, and no sum has lanes to add up. A square or a group that would cross an edge moves back, and repeats some work.

On an AMD EPYC with AVX-512, panels made the products that they suit 1.03 to 1.24 times as fast (median 1.14).
"""

import math
from typing import Any

from .compiler import device_function
from .launch import Kernel
from .simd import LANES, floats, offset, splat, store
from .thin_arguments import ThinArguments, read_arguments
from .tiles import (
    PANEL_COLUMNS,
    PANEL_ROWS,
    PANEL_STEPS,
    REGISTER,
    Ahead,
    Matrix,
    divide_up,
    panel_tile,
    transpose_square,
)

_GROUP = math.lcm(PANEL_ROWS, REGISTER)  # rows of the weight: whole tiles, and whole squares
# No measurement of other values is recorded for these three.
_SPAN = 256  # inputs at a time, since a long sum that is taken in parts rounds less
_LEAST_FILL = 7 / 8  # the share of the panels' lanes that must hold a row
_LARGEST_COPY = 1 << 17  # floats, so that the panels stay in the second level of cache


@device_function
def _count_panels(rows: int) -> int:
    return divide_up(rows, PANEL_COLUMNS)  # type: ignore[no-any-return]


@device_function
def scratch_floats(rows: int, inputs: int) -> int:
    """A group's sums, and then the panels."""
    return (_GROUP + _count_panels(rows) * inputs) * PANEL_COLUMNS  # type: ignore[no-any-return]


def suits(rows: int, outputs_per_task: int, inputs: int) -> bool:
    lanes: int = _count_panels(rows) * PANEL_COLUMNS
    fits = outputs_per_task >= _GROUP and inputs >= REGISTER and inputs % PANEL_STEPS == 0
    return fits and rows >= _LEAST_FILL * lanes and 0 < lanes * inputs <= _LARGEST_COPY


@device_function
def _first_row(given: ThinArguments, panel: int, lane: int) -> int:
    return min(panel * PANEL_COLUMNS + lane, given.rows - REGISTER)


@device_function
def _fill_panel(target: Any, given: ThinArguments, panel: int) -> None:
    """It is (inputs, PANEL_COLUMNS)."""
    inputs = given.inputs
    for lane in range(0, PANEL_COLUMNS, REGISTER):
        for at in range(0, inputs, REGISTER):
            column = min(at, inputs - REGISTER)
            square = Matrix(floats(given.given, _first_row(given, panel, lane) * inputs + column), inputs, 1)
            transpose_square(Matrix(offset(target, column * PANEL_COLUMNS + lane), PANEL_COLUMNS, 1), square)


@device_function
def _start_from_the_bias(sums: Any, given: ThinArguments, first: int) -> None:
    for output in range(_GROUP):
        bias = splat(floats(given.bias, (first + output) * given.bias_stride)[0])
        for lane in range(0, PANEL_COLUMNS, LANES):
            store(sums, output * PANEL_COLUMNS + lane, bias)


@device_function
def _write_result(sums: Any, given: ThinArguments, first: int, panel: int) -> None:
    for lane in range(0, PANEL_COLUMNS, REGISTER):
        row = _first_row(given, panel, lane)
        for output in range(0, _GROUP, REGISTER):
            square = Matrix(offset(sums, output * PANEL_COLUMNS + lane), PANEL_COLUMNS, 1)
            transpose_square(
                Matrix(floats(given.result, row * given.outputs + first + output), given.outputs, 1), square
            )


@Kernel
def panel_forward(first_task: int, last_task: int, pointer: Any) -> None:
    """result (rows, outputs) = given @ weight.T + bias, for sizes that `suits` has passed"""
    given = read_arguments(pointer)
    inputs = given.inputs
    count = _count_panels(given.rows)
    sums = floats(given.scratch, first_task * scratch_floats(given.rows, inputs))
    panels = offset(sums, _GROUP * PANEL_COLUMNS)
    for panel in range(count):
        _fill_panel(offset(panels, panel * inputs * PANEL_COLUMNS), given, panel)
    pace = divide_up(PANEL_ROWS, count)
    stop = given.outputs * last_task // given.tasks
    for start in range(given.outputs * first_task // given.tasks, stop, _GROUP):
        first = min(start, stop - _GROUP)
        prefetched = (first + _GROUP) * inputs
        for panel in range(count):
            _start_from_the_bias(sums, given, first)
            for output in range(0, _GROUP, PANEL_ROWS):
                result = Matrix(offset(sums, output * PANEL_COLUMNS), PANEL_COLUMNS, 1)
                for at in range(0, inputs, _SPAN):
                    inner = min(_SPAN, inputs - at)
                    left = Matrix(floats(given.weight, (first + output) * inputs + at), inputs, 1)
                    right = Matrix(offset(panels, (panel * inputs + at) * PANEL_COLUMNS), PANEL_COLUMNS, 1)
                    ahead = Ahead(floats(given.weight, prefetched), pace)
                    panel_tile(result, result, left, right, ahead, PANEL_ROWS, PANEL_COLUMNS, inner)
                    prefetched += inner * pace
            _write_result(sums, given, first, panel)
