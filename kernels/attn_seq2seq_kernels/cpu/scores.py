"""The additive score on a block of kept positions, and its derivative. The dot score is `blocks.dots` alone.

tanh, relu:  vector . activation(query + key + feature_weight @ features)
"""

from typing import Any

from .arguments import Scratch, Shared
from .blocks import BLOCK, add_product, dots, padded
from .launch import device_function, keep_out_of_line
from .simd import LANES, floats, fma, if_less, load, load_within, offset, prefetch, splat, store, tanh


@device_function
def activate(total: Any, relu: int) -> Any:
    return if_less(total, 0, 0, total) if relu else tanh(total)


@device_function
def derivative(hidden: Any, relu: int) -> Any:
    return if_less(0, hidden, 1, 0) if relu else fma(hidden * -1, hidden, 1)


@device_function
def load_features(own: Scratch, shared: Shared, features: Any, strides: Any, start: int, count: int) -> None:
    """Into the feature tile. `strides` is (between positions, between columns)."""
    keep_out_of_line()
    for index in range(BLOCK):
        target = offset(own.feature_tile, index * padded(shared.feature_width))
        row = offset(features, own.positions[start + min(index, count - 1)] * strides[0])
        for column in range(shared.feature_width):
            target[column] = row[column * strides[1]] if index < count else 0


@device_function
def hidden_layer(own: Scratch, shared: Shared, key_rows: Any, count: int, differentiate: bool) -> None:
    """Into the tile, from the query and the feature tile. Its rows are filled to a multiple of four."""
    keep_out_of_line()
    width, rows, features = padded(shared.key_width), (count + 3) // 4 * 4, shared.feature_width
    if features:
        for index in range(rows):
            for at in range(0, width, LANES):
                store(own.tile, index * width + at, splat(0))
        weight = floats(shared.feature_weight, 0)
        add_product(own.tile, rows, width, own.feature_tile, padded(features), 1, features, weight)
    for index in range(rows):
        key, later, target = key_rows[index], key_rows[index + 4], own.tile_rows[index]
        for at in range(0, width, LANES):
            total = load_within(key, at, shared.key_width) + load(own.query, at)
            hidden = activate(total + load(target, at) if features else total, shared.relu)
            store(target, at, derivative(hidden, shared.relu) if differentiate else hidden)
            prefetch(later, at)


@device_function
def additive_scores(own: Scratch, shared: Shared, start: int, count: int) -> None:
    hidden_layer(own, shared, offset(own.key_rows, start), count, False)
    dots(offset(own.scores, start), own.tile_rows, count, floats(shared.vector, 0), padded(shared.key_width))
