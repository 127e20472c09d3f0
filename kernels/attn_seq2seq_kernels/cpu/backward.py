"""The backward step. A task owns whole queries, and writes their gradients and `rows.FactorRow`s.

    dWeights = values @ dContext + (the weights' own gradient)
    dScores  = weights * (dWeights - weights . dWeights)

As on a GPU, the pass centres dWeights with dContext . context, and the *residue* is taken out afterwards. So dot keys
that are also the values are read once. Other keys get a pass of their own, once dScores are final.
"""

from typing import Any

from .arguments import Scratch, StepArguments, begin_query, factor_row, open_scratch, read_arguments, saved_row, scatter
from .blocks import BLOCK, add_rows, copy, dots, padded
from .compiler import device_function
from .launch import Kernel
from .scores import additive_slopes, dot_slopes
from .simd import LANES, first_lanes, floats, fma, load, load_within, offset, splat, store, total


@device_function
def store_score_factors(own: Scratch, given: StepArguments, row: int, kept: int) -> None:
    """And the query's gradient, from the sums."""
    shared = given.shared
    width = shared.key_width
    layout = factor_row(shared.source_length, width, shared.value_width, shared.feature_width)
    factors = floats(given.factors, row * layout.width)
    copy(floats(given.grad_query, row * width), width, own.sums, width, 1.0)
    copy(offset(factors, layout.query), width, own.query, width, 1.0)
    scatter(offset(factors, layout.grad_scores), shared.source_length, own, kept, own.grads, 0.0)


def _define(slopes: Any, dot: bool) -> Kernel:
    def attention_backward(first_task: int, last_task: int, pointer: Any) -> None:
        given = read_arguments(pointer)
        shared = given.shared
        length = shared.source_length
        key_width = shared.key_width
        width = shared.value_width
        saved_layout = saved_row(length, width)
        layout = factor_row(length, key_width, width, shared.feature_width)
        one_pass = dot and shared.one_tile
        for task in range(first_task, last_task):
            own = open_scratch(given.scratch, task, shared)
            for row in range(task, given.rows, given.tasks):
                place, kept = begin_query(own, given, row)
                saved = floats(given.saved, row * saved_layout.width)
                factors = floats(given.factors, row * layout.width)
                weights = offset(saved, saved_layout.scores)
                context = offset(saved, saved_layout.context)
                upstream = floats(given.context, row * width) if given.context else own.zeros
                copy(own.upstream, padded(width), upstream, width, 1.0)
                products = splat(0)
                for column in range(0, width, LANES):
                    products = fma(load(own.upstream, column), load_within(context, column, width), products)
                mean = total(products)

                # Weighted sum, then softmax.
                residues = splat(0)
                for start in range(0, kept, BLOCK):
                    count = min(BLOCK, kept - start)
                    rows = offset(own.value_rows, start)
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
                    slopes(own, given, place, row, kept)
                store_score_factors(own, given, row, kept)
                copy(offset(factors, layout.grad_context), width, own.upstream, width, 1.0)
                copy(offset(factors, layout.weights), length, weights, length, 1.0)

    return Kernel(attention_backward)


dot_backward = _define(dot_slopes, dot=True)
additive_backward = _define(additive_slopes, dot=False)
