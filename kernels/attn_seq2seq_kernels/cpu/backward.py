"""The backward step. A task owns whole queries, and writes their gradients and `rows.FactorRow`s.

    dWeights = values @ dContext + (the weights' own gradient)
    dScores  = weights * (dWeights - weights . dWeights)

As on a GPU, the pass centres dWeights with dContext . context, and the *residue* is taken out afterwards. So dot keys
that are also the values are read once. Other keys get a pass of their own, once dScores are final.
"""

from typing import Any

from .arguments import Arguments, Scratch, factor_row, list_kept, open_scratch, read_arguments, saved_row, start_of
from .blocks import BLOCK, add_product, add_rows, copy, dots, fill, padded
from .forward import scatter
from .launch import Kernel, device_function
from .scores import hidden_layer, load_features
from .simd import LANES, first_lanes, floats, fma, load, load_within, offset, splat, store, total


@device_function
def _dot_slopes(own: Scratch, given: Arguments, row: int, kept: int) -> None:
    """Adds the query's gradient to the sums."""
    add_rows(own.sums, own.key_rows, kept, own.grads, given.shared.key_width, 4)


@device_function
def _additive_slopes(own: Scratch, given: Arguments, row: int, kept: int) -> None:
    """The same, and writes the features' gradient and factors."""
    shared = given.shared
    width, columns, size = padded(shared.key_width), shared.feature_width, shared.source_length * shared.feature_width
    at = factor_row(shared.source_length, shared.key_width, shared.value_width, columns)
    features = floats(given.features.address, start_of(given.features, *divmod(row, given.queries)))
    factors, grad_features = (
        floats(given.factors, row * at.width + at.features),
        floats(given.grad_features, row * size),
    )
    fill(factors, size, 0.0)
    if given.grad_features:
        fill(grad_features, size, 0.0)
    for start in range(0, kept, BLOCK):
        count = min(BLOCK, kept - start)
        if columns:
            load_features(own, shared, features, (given.features.position, given.features.column), start, count)
        hidden_layer(own, shared, offset(own.key_rows, start), count, True)
        add_rows(own.sums, own.tile_rows, count, offset(own.grads, start), width, 0)
        if given.grad_features:
            fill(own.other_tile, BLOCK * padded(columns), 0.0)
            slope = floats(shared.feature_slope, 0)
            add_product(own.other_tile, count, padded(columns), own.tile, width, 1, shared.key_width, slope)
        for index in range(count if columns else 0):
            place, entry = own.positions[start + index] * columns, index * padded(columns)
            copy(offset(factors, place), columns, offset(own.feature_tile, entry), columns, 1.0)
            if given.grad_features:
                grad_score = own.grads[start + index]
                copy(offset(grad_features, place), columns, offset(own.other_tile, entry), columns, grad_score)
    for column in range(0, width, LANES):
        store(own.sums, column, load(own.sums, column) * load(floats(shared.vector, 0), column))


def _define(slopes: Any, dot: bool) -> Kernel:
    def attention_backward(first_task: int, last_task: int, pointer: Any) -> None:
        given = read_arguments(pointer)
        shared = given.shared
        length, key_width, width = shared.source_length, shared.key_width, shared.value_width
        saved_at, at = saved_row(length, width), factor_row(length, key_width, width, shared.feature_width)
        one_pass = dot and shared.one_tile
        for task in range(first_task, last_task):
            own = open_scratch(given.scratch, task, shared)
            for row in range(task, shared.batch * given.queries, given.tasks):
                kept = list_kept(own, shared, given.step_mask, *divmod(row, given.queries))
                saved, factors = floats(given.saved, row * saved_at.width), floats(given.factors, row * at.width)
                weights, context = offset(saved, saved_at.scores), offset(saved, saved_at.context)
                upstream = floats(given.context, row * width) if given.context else own.zeros
                copy(own.upstream, padded(width), upstream, width, 1.0)
                copy(own.query, padded(key_width), floats(given.query, row * key_width), key_width, 1.0)
                fill(own.sums, padded(key_width), 0.0)
                products = residues = splat(0)
                for column in range(0, width, LANES):
                    products = fma(load(own.upstream, column), load_within(context, column, width), products)
                mean = total(products)

                # Weighted sum, then softmax.
                for start in range(0, kept, BLOCK):
                    count, rows = min(BLOCK, kept - start), offset(own.value_rows, start)
                    dots(offset(own.grads, start), rows, count, own.upstream, width)
                    for index in range(start, start + count):
                        position = own.positions[index]
                        own.scores[index] = weights[position]
                        own.grads[index] -= mean
                        if given.weights:
                            own.grads[index] += floats(given.weights, row * length)[position]
                    grads = first_lanes(load(own.scores, start) * load(own.grads, start), count, splat(0))
                    store(own.grads, start, grads)
                    residues = residues + grads
                    if one_pass:
                        add_rows(own.sums, rows, count, offset(own.grads, start), width, BLOCK)
                residue = total(residues)
                for start in range(0, kept, LANES):
                    grads = fma(load(own.scores, start), -residue, load(own.grads, start)) * shared.scale
                    store(own.grads, start, first_lanes(grads, kept - start, splat(0)))

                # Score.
                if one_pass:
                    for column in range(0, width, LANES):
                        settled = fma(load_within(context, column, width), -residue, load(own.sums, column))
                        store(own.sums, column, settled * shared.scale)
                else:
                    slopes(own, given, row, kept)
                copy(floats(given.grad_query, row * key_width), key_width, own.sums, key_width, 1.0)
                copy(offset(factors, at.query), key_width, own.query, key_width, 1.0)
                scatter(offset(factors, at.grad_scores), length, own, kept, own.grads, 0.0)
                copy(offset(factors, at.grad_context), width, own.upstream, width, 1.0)
                copy(offset(factors, at.weights), length, weights, length, 1.0)

    return Kernel(attention_backward)


dot_backward, additive_backward = _define(_dot_slopes, True), _define(_additive_slopes, False)
