"""The additive score's gradients for the keys, vector and feature weight, once for many steps.

A task takes a block of one source's keys, replays every step's factors against it while it is in cache, and writes
its gradient once. Each share of a source leaves a partial, [dVector | dFeatureWeight transposed], padded.
"""

from typing import Any, NamedTuple

from .arguments import Shared, View, factor_row, list_kept, locate, open_scratch
from .blocks import BLOCK, add_product, add_rows, copy, fill, padded
from .launch import Kernel, record
from .scores import derivative, hidden_layer, load_features, vector_of
from .simd import LANES, floats, load, offset, store, store_within


class Arguments(NamedTuple):
    shared: Shared
    steps: int
    shares: int  # per source and head
    tasks: int
    scratch: int
    factors: int
    grad_keys: int
    partials: int
    partial_floats: int


pack_arguments, read_arguments = record(Arguments)


@Kernel
def additive_gradients(first_task: int, last_task: int, pointer: Any) -> None:
    given = read_arguments(pointer)
    shared = given.shared
    length, key_width, features = shared.source_length, shared.key_width, shared.feature_width
    at, width = factor_row(length, key_width, shared.value_width, features), padded(key_width)
    for task in range(first_task, last_task):
        own = open_scratch(given.scratch, task, shared)
        for unit in range(task, shared.batch * shared.heads * given.shares, given.tasks):
            source, share = divmod(unit, given.shares)
            place = locate(source, shared.heads, 1)
            kept = list_kept(own, shared, View(0, 0, 0, 0, 0, 0), place)
            grad_keys = floats(given.grad_keys, source * length * key_width)
            partial = floats(given.partials, unit * given.partial_floats)
            fill(partial, given.partial_floats, 0.0)
            for index in range(share, kept + 1, given.shares):  # the gap before each kept position, and the end
                first = own.positions[index - 1] + 1 if index else 0
                gap = (own.positions[index] if index < kept else length) - first
                fill(offset(grad_keys, first * key_width), gap * key_width, 0.0)

            for start in range(share * BLOCK, kept, given.shares * BLOCK):
                count = min(BLOCK, kept - start)
                fill(own.other_tile, count * width, 0.0)
                for step in range(given.steps):
                    factors = floats(given.factors, (source * given.steps + step) * at.width)
                    for index in range(BLOCK + 4):
                        grad_score = factors[at.grad_scores + own.positions[start + index]] if index < count else 0.0
                        own.grads[index] = grad_score
                        # What only this step's mask hid may hold NaN.
                        own.value_rows[index] = own.key_rows[start + index] if grad_score != 0 else own.zeros
                    copy(own.query, width, offset(factors, at.query), key_width, 1.0)
                    if features:
                        load_features(own, shared, offset(factors, at.features), (features, 1), start, count)
                    hidden_layer(own, shared, place.head, own.value_rows, count, False)
                    add_rows(partial, own.tile_rows, count, own.grads, width, 0)
                    for index in range(count):
                        grad_score = own.grads[index]
                        for entry in range(index * width, (index + 1) * width, LANES):
                            grad_total = derivative(load(own.tile, entry), shared.relu) * grad_score
                            store(own.other_tile, entry, load(own.other_tile, entry) + grad_total)
                            store(own.tile, entry, grad_total)
                    if features:
                        sums = offset(partial, width)
                        add_product(sums, features, width, own.feature_tile, 1, padded(features), count, own.tile)
                for index in range(count):
                    target = offset(grad_keys, own.positions[start + index] * key_width)
                    for column in range(0, width, LANES):
                        result = load(own.other_tile, index * width + column) * load(
                            vector_of(shared, place.head), column
                        )
                        store_within(target, column, key_width, result)
