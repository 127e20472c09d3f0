"""The scores of a block of kept positions, and their derivatives.

dot:         query . key
tanh, relu:  vector . activation(query + key + feature_weight @ features)
"""

from typing import Any

from .arguments import Place, Scratch, Shared, StepArguments, factor_row, start_of
from .blocks import BLOCK, add_rows, copy, dots, drain, fill, padded
from .compiler import device_function, keep_in_line
from .hidden import Terms, derivative, feature_weight_of, hidden_units, load_features, open_position, vector_of
from .simd import LANES, floats, fma, load, offset, prefetch, prefetch_for_later, splat, store, total
from .tiles import BAND, DOT_COLUMNS, Matrix, dot_band


@device_function
def _features_of(given: StepArguments, place: Place) -> Matrix:
    view = given.features
    return Matrix(floats(view.address, start_of(view, place)), view.position, view.column)


@device_function
def dot_scores(own: Scratch, given: StepArguments, place: Place, start: int, count: int) -> None:
    """Into the scratch scores, unscaled."""
    dots(offset(own.scores, start), offset(own.key_rows, start), count, own.query, given.shared.key_width)


@device_function
def _score(features: int, relu: int, terms: Terms, vector: Any, later_key: Any, value: Any) -> Any:
    """Of one position. The last two rows are only prefetched."""
    keep_in_line()
    products = splat(0)
    for at in range(0, terms.key_width, LANES):
        products = fma(hidden_units(terms, at, features, relu), load(vector, at), products)
        prefetch(later_key, at)
        prefetch_for_later(value, at)
    return total(products)


@device_function
def additive_scores(own: Scratch, given: StepArguments, place: Place, start: int, count: int) -> None:
    shared = given.shared
    vector = vector_of(shared, place.head)
    if shared.feature_width:
        load_features(own, shared.feature_width, _features_of(given, place), start, count)
    for index in range(count):
        terms = open_position(own, shared, place.head, own.key_rows[start + index], index, index % BAND)
        later_key = own.key_rows[start + index + BAND]
        # The activation leaves memory idle, so the values that the sum will want are prefetched too.
        value = own.value_rows[start + index] if given.context else later_key
        own.scores[start + index] = _score(shared.feature_width, shared.relu, terms, vector, later_key, value)


@device_function
def dot_slopes(own: Scratch, given: StepArguments, place: Place, row: int, kept: int) -> None:
    """From dScores in the scratch grads, the query's gradient into the scratch sums, which start at zero."""
    add_rows(own.sums, own.key_rows, kept, own.grads, given.shared.key_width, BAND)


@device_function
def _add_slopes(features: int, relu: int, terms: Terms, vector: Any, later_key: Any, grad_score: Any, sums: Any) -> Any:
    """Gives the score's slope along a single feature. With more, its slope along each unit replaces the addend."""
    keep_in_line()
    products = splat(0)
    for at in range(0, terms.key_width, LANES):
        slope = derivative(hidden_units(terms, at, features, relu), relu)
        store(sums, at, fma(slope, grad_score, load(sums, at)))
        if features == 1:
            products = fma(slope, load(vector, at) * load(terms.weight, at), products)
        elif features > 1:
            store(terms.addend, at, slope * load(vector, at))
        prefetch(later_key, at)
    return total(products)


@device_function
def _slopes_along_features(own: Scratch, shared: Shared, head: int) -> None:
    """Of a band's scores: into the other tile, from their slopes along the units in the tile."""
    width = padded(shared.key_width)
    along_units = Matrix(own.tile, width, 1)
    zeros = Matrix(own.zeros, 0, 0)
    for first in range(0, shared.feature_width, DOT_COLUMNS):
        result = Matrix(offset(own.other_tile, first), padded(shared.feature_width), 1)
        weight = Matrix(offset(feature_weight_of(shared, head), first * width), 1, width)
        dot_band(result, zeros, along_units, weight, None, BAND, shared.feature_width - first, width)


@device_function
def additive_slopes(own: Scratch, given: StepArguments, place: Place, row: int, kept: int) -> None:
    """It also writes the features' gradient and factors."""
    shared = given.shared
    width = padded(shared.key_width)
    features = shared.feature_width
    size = shared.source_length * features
    layout = factor_row(shared.source_length, shared.key_width, shared.value_width, features)
    factors = floats(given.factors, row * layout.width + layout.features)
    grad_features = floats(given.grad_features, row * size)
    if kept < shared.source_length:
        fill(factors, size, 0.0)
        if given.grad_features:
            fill(grad_features, size, 0.0)
    vector = vector_of(shared, place.head)
    fill(own.part, width, 0.0)
    for start in range(0, kept, BAND):
        count = min(BAND, kept - start)
        if features:
            load_features(own, features, _features_of(given, place), start, count)
        for index in range(count):
            terms = open_position(own, shared, place.head, own.key_rows[start + index], index, index)
            later_key = own.key_rows[start + index + BAND]
            grad_score = own.grads[start + index]
            slope = _add_slopes(features, shared.relu, terms, vector, later_key, grad_score, own.part)
            if features == 1:
                own.other_tile[index * padded(features)] = slope
        if (start + BAND) % BLOCK == 0 or start + count == kept:
            drain(own.sums, own.part, width)
        if features > 1 and given.grad_features:
            _slopes_along_features(own, shared, place.head)
        for index in range(count if features else 0):
            target = own.positions[start + index] * features
            entry = index * padded(features)
            copy(offset(factors, target), features, offset(own.feature_tile, entry), features, 1.0)
            if given.grad_features:
                grad_score = own.grads[start + index]
                copy(offset(grad_features, target), features, offset(own.other_tile, entry), features, grad_score)
    for at in range(0, width, LANES):
        store(own.sums, at, load(own.sums, at) * load(vector, at))
