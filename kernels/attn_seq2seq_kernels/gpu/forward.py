"""The forward step: score, softmax, weighted sum, in one launch.

One program owns one query, or one split of its source. It reads each kept key and value once, and writes the
context, the weights and a `rows.SavedRow`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .blocks import (
    NEGATIVE_INFINITY,
    SWEEP,
    View,
    fold,
    kept,
    load_rows,
    load_splits,
    locate,
    merge_columns,
    own_span,
    row_length,
    saved_row,
    store_from_copies,
)
from .halves import scores_forward, sum_forward
from .scores import Scorer, load_features, load_keys, load_operands, score, score_block

_LOWEST = tl.constexpr(-3.4028234663852886e38)


class _Outputs(NamedTuple):
    context: tl.tensor
    weights: tl.tensor
    saved: tl.tensor
    row: tl.tensor
    source_length: tl.tensor


@triton.jit
def _finite(peak: tl.tensor) -> tl.tensor:
    """A peak to subtract: where nothing is kept yet, -inf minus -inf would be NaN."""
    return tl.maximum(peak, _LOWEST)


@triton.jit
def _merge(peaks: tl.tensor, totals: tl.tensor) -> tl.tuple:
    """Bring partial softmaxes to one peak: (each part's factor, the peak, the total)."""
    peak = tl.max(peaks, 0)
    factors = tl.exp(peaks - _finite(peak))
    return factors, peak, tl.sum(totals * factors, 0)


@triton.jit
def _inverse(peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    """An empty row gives zeros. One whose kept scores are all -inf gives NaN, as the formula does."""
    return tl.where(peak == NEGATIVE_INFINITY, 0.0, 1.0 / total)


@triton.jit
def _store_context(outputs: _Outputs, columns: tl.tensor, result: tl.tensor, WIDTH: tl.constexpr) -> None:
    tl.store(outputs.context + outputs.row * WIDTH + columns, result, columns < WIDTH)
    if outputs.saved is not None:
        at = saved_row(outputs.source_length, WIDTH)
        tl.store(outputs.saved + outputs.row * at.width + at.context + columns, result, columns < WIDTH)


@triton.jit
def _store_softmax(
    outputs: _Outputs, length: tl.tensor, peak: tl.tensor, inverse: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Turn the saved scores into weights. A row's programs take blocks of positions in turn."""
    if outputs.saved is not None:
        source_length = outputs.source_length
        at = saved_row(source_length, WIDTH)
        saved = outputs.saved + outputs.row * at.width
        peak = _finite(peak)
        if tl.program_id(1) == 0:
            tl.store(saved + at.peak, peak)
            tl.store(saved + at.inverse_total, inverse)
        for start in range(tl.program_id(1) * SWEEP, source_length, tl.num_programs(1) * SWEEP):
            positions = start + tl.arange(0, SWEEP)
            inside = positions < source_length
            if outputs.weights is not None:
                scores = tl.load(saved + at.scores + positions, positions < length, other=NEGATIVE_INFINITY)
                weights = tl.exp(scores - peak) * inverse
                tl.store(outputs.weights + outputs.row * source_length + positions, weights, inside)
            tl.store(saved + at.scores + positions, NEGATIVE_INFINITY, inside & (positions >= length))


@triton.jit
def _attend(
    scorer: Scorer, value_view: View, masks: tl.tuple, length: tl.tensor, chunks: tl.tensor, scale: tl.tensor,
    outputs: _Outputs, partials: tl.tensor, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    value_columns = tl.arange(0, SPEC.block_v)
    operands = load_operands(scorer, 0, SPEC)
    first, stop = own_span(length, SPEC.block_s)
    if outputs.saved is not None:
        at = saved_row(outputs.source_length, SPEC.value_width)
        saved_scores = outputs.saved + outputs.row * at.width + at.scores
    if SPEC.score_block:  # a pass of taller tiles, so that each chunk of `feature_weight` serves many positions
        for start in tl.range(first, stop, SPEC.score_block, num_stages=SPEC.stages):
            block = start + tl.arange(0, SPEC.score_block)
            found = score_block(scorer, operands, masks, block, stop, chunks, scale, SPEC)
            store_from_copies(saved_scores + block, found, block < stop, SPEC)
        tl.debug_barrier()

    # Each lane runs an online softmax of its own, so that the loop never reduces across positions.
    LANES: tl.constexpr = SPEC.value_lanes
    peaks = tl.full([LANES], NEGATIVE_INFINITY, tl.float32)
    totals = tl.zeros([LANES], tl.float32)
    sums = tl.zeros([LANES, SPEC.block_v], tl.float32)
    for start in tl.range(first, stop, SPEC.block_s, num_stages=SPEC.stages):
        positions = start + tl.arange(0, SPEC.block_s)
        keep = kept(positions, stop, masks)

        if not SPEC.one_tile:  # beside the keys' load, so that one barrier serves both
            value_tile = load_rows(value_view, positions, keep, value_columns, SPEC.value_width)

        # Score.
        if SPEC.score_block:
            scores = tl.load(saved_scores + positions, positions < stop, other=NEGATIVE_INFINITY)
        else:
            key_tile = load_keys(scorer, positions, keep, 0, SPEC)
            scores = score(key_tile, load_features(scorer.features, positions, keep, SPEC), operands, SPEC)
            scores = tl.where(keep, scores * scale, NEGATIVE_INFINITY)
            if outputs.saved is not None:
                store_from_copies(saved_scores + positions, scores, positions < stop, SPEC)

        # Softmax. A peak stays -inf only while nothing is kept.
        lane_scores = tl.reshape(scores, [SPEC.block_s // LANES, LANES])
        candidates = tl.reshape(tl.where(keep, _finite(scores), NEGATIVE_INFINITY), lane_scores.shape)
        new_peaks = tl.maximum(peaks, tl.max(candidates, 0))
        exponentials = tl.exp(lane_scores - _finite(new_peaks)[None, :])
        decay = tl.exp(peaks - _finite(new_peaks))
        totals = totals * decay + tl.sum(exponentials, 0)
        peaks = new_peaks

        # Weighted sum.
        if SPEC.one_tile:
            value_tile = key_tile
        terms = tl.reshape(exponentials, [SPEC.block_s])[:, None] * value_tile.to(tl.float32)
        sums = sums * decay[:, None] + fold(terms, LANES)

    factors, peak, total = _merge(peaks, totals)
    weighted_sum = tl.sum(sums * factors[:, None], 0)
    if partials is None:
        inverse = _inverse(peak, total)
        _store_context(outputs, value_columns, weighted_sum * inverse, SPEC.value_width)
        if outputs.weights is not None:
            tl.debug_barrier()  # other threads stored the scores
        _store_softmax(outputs, length, peak, inverse, SPEC.value_width)
    else:
        partial = partials + (outputs.row * tl.num_programs(1) + tl.program_id(1)) * (SPEC.value_width + 2)
        tl.store(partial + value_columns, weighted_sum, value_columns < SPEC.value_width)
        tl.store(partial + SPEC.value_width, peak)
        tl.store(partial + SPEC.value_width + 1, total)


@triton.jit(
    do_not_specialize=[
        "bias", "query", "features", "lengths", "keep_mask", "step_mask", "heads", "queries", "source_length", "chunks",
        "query_b", "query_h", "query_n", "query_k", "keys_b", "keys_h", "keys_s", "values_b", "values_h", "values_s",
        "features_b", "features_h", "features_n", "mask_b", "mask_h", "mask_n", "mask_s",
    ],
    do_not_specialize_on_alignment=["keys_k", "values_v", "features_s", "features_f"],
)  # fmt: skip
def attention_forward(
    keys: tl.tensor, values: tl.tensor, vector: tl.tensor, feature_weight: tl.tensor,
    lengths: tl.tensor, keep_mask: tl.tensor, bias: tl.tensor,
    query: tl.tensor, features: tl.tensor, step_mask: tl.tensor,
    context: tl.tensor, weights: tl.tensor, saved: tl.tensor, partials: tl.tensor,
    heads: tl.int32, queries: tl.int32, source_length: tl.int32, chunks: tl.int32, scale: tl.float32,
    query_b: tl.int64, query_h: tl.int64, query_n: tl.int64, query_k: tl.int64,
    keys_b: tl.int64, keys_h: tl.int64, keys_s: tl.int64, keys_k: tl.tensor,
    values_b: tl.int64, values_h: tl.int64, values_s: tl.int64, values_v: tl.tensor,
    features_b: tl.int64, features_h: tl.int64, features_n: tl.int64, features_s: tl.tensor, features_f: tl.tensor,
    mask_b: tl.int64, mask_h: tl.int64, mask_n: tl.int64, mask_s: tl.int64,
    SPEC: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    b, h, n = locate(heads, queries)
    length = row_length(lengths, b, source_length)
    query_view = View(query, b * query_b + h * query_h + n * query_n, query_k, query_k)
    key_view = View(keys, (b * keys_b + h * keys_h) * SPEC.key_align, keys_s * SPEC.key_align, keys_k)
    value_view = View(values, (b * values_b + h * values_h) * SPEC.value_align, values_s * SPEC.value_align, values_v)
    feature_view = View(features, b * features_b + h * features_h + n * features_n, features_s, features_f)
    step_view = View(step_mask, b * mask_b + h * mask_h + n * mask_n, mask_s, 0)
    masks = (View(keep_mask, b * source_length, 1, 0), step_view)
    scorer = Scorer(query_view, key_view, feature_view, vector, feature_weight, h)
    if SPEC.part == "scores":
        scores_forward(scorer, bias, masks, length, source_length, chunks, scale, weights, saved, SPEC)
    elif SPEC.part == "sum":
        sum_forward(query_view, value_view, masks[0], length, context, SPEC)
    else:
        outputs = _Outputs(context, weights, saved, row, source_length)
        _attend(scorer, value_view, masks, length, chunks, scale, outputs, partials, SPEC)


@triton.jit(do_not_specialize=["lengths", "per_source", "source_length", "splits"])
def attention_forward_merge(
    lengths: tl.tensor, context: tl.tensor, weights: tl.tensor, saved: tl.tensor, partials: tl.tensor,
    per_source: tl.int32, source_length: tl.int32, splits: tl.int32, SPLITS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Join a row's splits. A row's programs share its columns and positions."""
    row = tl.program_id(0).to(tl.int64)
    partials += row * splits * (WIDTH + 2)
    each = tl.arange(0, SPLITS)
    sums = load_splits(partials, WIDTH + 2, splits, SPLITS, WIDTH)
    peaks = tl.load(partials + each * (WIDTH + 2) + WIDTH, each < splits, other=NEGATIVE_INFINITY)
    totals = tl.load(partials + each * (WIDTH + 2) + WIDTH + 1, each < splits, other=0.0)
    length = row_length(lengths, tl.program_id(0) // per_source, source_length)
    factors, peak, total = _merge(peaks, totals)
    outputs = _Outputs(context, weights, saved, row, source_length)
    inverse = _inverse(peak, total)
    _store_context(outputs, merge_columns(SPLITS), tl.sum(sums * factors[:, None], 0) * inverse, WIDTH)
    _store_softmax(outputs, length, peak, inverse, WIDTH)
