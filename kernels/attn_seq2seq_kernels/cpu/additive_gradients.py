"""The additive score's gradients for the keys, vector and feature weight, once for many steps.

A task takes a block of one source's keys, replays every step's factors against it while it is in cache, and writes
its gradient once. Each share of a source leaves a partial, [dVector | dFeatureWeight transposed], padded.
"""

from typing import Any, NamedTuple

from .arguments import Scratch, Shared, Strided, factor_row, list_kept, locate, open_scratch
from .blocks import BLOCK, band_product, copy, drain, fill, padded
from .compiler import device_function, keep_in_line
from .hidden import Terms, derivative, hidden_units, load_features, open_position, vector_of
from .launch import Kernel, record
from .simd import LANES, floats, fma, load, offset, store, store_within
from .tiles import BAND, Matrix


class AdditiveArguments(NamedTuple):
    shared: Shared
    steps: int
    shares: int  # per source and head
    tasks: int
    scratch: int
    factors: int
    grad_keys: int
    partials: int
    partial_floats: int


pack_arguments, read_arguments = record(AdditiveArguments)


@device_function
def _add_position(features: int, relu: int, terms: Terms, grad_score: Any, grad_key: Any, partial: Any) -> None:
    """With several features, what it adds to `grad_key` also replaces the addend, and their part is left undone."""
    keep_in_line()
    grad_weight = offset(partial, padded(terms.key_width))
    for at in range(0, terms.key_width, LANES):
        hidden = hidden_units(terms, at, features, relu)
        slope = derivative(hidden, relu)
        store(partial, at, fma(hidden, grad_score, load(partial, at)))
        store(grad_key, at, fma(slope, grad_score, load(grad_key, at)))
        if features == 1:
            store(grad_weight, at, fma(slope, grad_score * terms.feature, load(grad_weight, at)))
        elif features > 1:
            store(terms.addend, at, slope * grad_score)


@device_function
def _replay(own: Scratch, shared: Shared, head: int, factors: Any, start: int, count: int, partial: Any) -> None:
    """One step against a block. It adds to the partial, and to dKeys / vector in the other tile."""
    width = padded(shared.key_width)
    features = shared.feature_width
    layout = factor_row(shared.source_length, shared.key_width, shared.value_width, features)
    copy(own.query, width, offset(factors, layout.query), shared.key_width, 1.0)
    if features:
        load_features(own, features, Matrix(offset(factors, layout.features), features, 1), start, count)
    for index in range(count):
        grad_score = factors[layout.grad_scores + own.positions[start + index]]
        key = own.key_rows[start + index] if grad_score != 0 else own.zeros  # what this step's mask hid may be NaN
        terms = open_position(own, shared, head, key, index, index)
        _add_position(features, shared.relu, terms, grad_score, offset(own.other_tile, index * width), own.part)
    drain(partial, own.part, 2 * width if features == 1 else width)
    if features > 1:
        for first in range(0, features, BAND):
            sums = offset(partial, (1 + first) * width)
            transposed = Matrix(offset(own.feature_tile, first), 1, padded(features))
            band_product(sums, Matrix(sums, width, 1), transposed, own.tile, count, width)


@Kernel
def additive_gradients(first_task: int, last_task: int, pointer: Any) -> None:
    given = read_arguments(pointer)
    shared = given.shared
    length = shared.source_length
    key_width = shared.key_width
    width = padded(key_width)
    factor_width = factor_row(length, key_width, shared.value_width, shared.feature_width).width
    for task in range(first_task, last_task):
        own = open_scratch(given.scratch, task, shared)
        fill(own.part, 2 * width, 0.0)
        for unit in range(task, shared.batch * shared.heads * given.shares, given.tasks):
            source, share = divmod(unit, given.shares)
            place = locate(source, shared.heads, 1)
            kept = list_kept(own, shared, Strided(0, 0, 0, 0, 0, 0), place)
            vector = vector_of(shared, place.head)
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
                    factors = floats(given.factors, (source * given.steps + step) * factor_width)
                    _replay(own, shared, place.head, factors, start, count, partial)
                for index in range(count):
                    target = offset(grad_keys, own.positions[start + index] * key_width)
                    for at in range(0, width, LANES):
                        store_within(target, at, key_width, load(own.other_tile, index * width + at) * load(vector, at))
