"""The forward step: score, softmax, weighted sum, in one pass over the keys and values.

One program owns one query, or one split of its source. It reads each kept key and value once, and writes the
context, the weights and a row of `saved` (see `interface.saved_width`).
"""

import triton
import triton.language as tl

from .blocks import (
    MAX_SPLITS,
    MERGE_COLUMNS,
    SWEEP,
    apply_mask,
    fold,
    load_splits,
    load_tile,
    own_span,
    row_length,
)
from .scores import key_columns, load_features, load_operands, score

_NEGATIVE_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def _finite(peak: tl.tensor) -> tl.tensor:
    """A peak to subtract: where nothing is kept yet, -inf minus -inf would be NaN."""
    return tl.where(peak == _NEGATIVE_INFINITY, 0.0, peak)


@triton.jit
def _merge(peaks: tl.tensor, totals: tl.tensor) -> tl.tuple:
    """Bring partial softmaxes to one peak: (each part's factor, the peak, the total)."""
    peak = tl.max(peaks, 0)
    factors = tl.exp(peaks - _finite(peak))
    return factors, peak, tl.sum(totals * factors, 0)


@triton.jit
def _inverse(total: tl.tensor) -> tl.tensor:
    return 1.0 / tl.where(total == 0, 1.0, total)  # an empty row gives zeros


@triton.jit
def _store_context(outputs: tl.tuple, columns: tl.tensor, result: tl.tensor, WIDTH: tl.constexpr) -> None:
    row, source_length = outputs[3], outputs[4]
    tl.store(outputs[0] + row * WIDTH + columns, result, columns < WIDTH)
    if outputs[2] is not None:
        saved = outputs[2] + row * (source_length + WIDTH + 2)
        tl.store(saved + source_length + columns, result, columns < WIDTH)


@triton.jit
def _store_softmax(
    outputs: tl.tuple, length: tl.tensor, peak: tl.tensor, total: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Turn the saved scores into weights. A row's programs take blocks of positions in turn."""
    row, source_length = outputs[3], outputs[4]
    if outputs[2] is not None:
        saved = outputs[2] + row * (source_length + WIDTH + 2)
        peak = _finite(peak)
        inverse = _inverse(total)
        if tl.program_id(1) == 0:
            tl.store(saved + source_length + WIDTH, peak)
            tl.store(saved + source_length + WIDTH + 1, inverse)
        for start in range(tl.program_id(1) * SWEEP, source_length, tl.num_programs(1) * SWEEP):
            positions = start + tl.arange(0, SWEEP)
            inside = positions < source_length
            if outputs[1] is not None:
                scores = tl.load(saved + positions, positions < length, other=_NEGATIVE_INFINITY)
                tl.store(outputs[1] + row * source_length + positions, tl.exp(scores - peak) * inverse, inside)
            tl.store(saved + positions, _NEGATIVE_INFINITY, inside & (positions >= length))


@triton.jit(
    do_not_specialize=[
        "query", "features", "lengths", "keep_mask", "step_mask", "queries", "source_length", "chunks",
        "query_b", "query_n", "query_k", "keys_b", "keys_s", "values_b", "values_s",
        "features_b", "features_n", "features_s", "features_f", "mask_b", "mask_n", "mask_s",
    ],
    do_not_specialize_on_alignment=["keys_k", "values_v"],
)  # fmt: skip
def attention_forward(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor,
    vector: tl.tensor, feature_weight: tl.tensor, features: tl.tensor,
    lengths: tl.tensor, keep_mask: tl.tensor, step_mask: tl.tensor,
    context: tl.tensor, weights: tl.tensor, saved: tl.tensor, partials: tl.tensor,
    queries: tl.int32, source_length: tl.int32, chunks: tl.int32, scale: tl.float32,
    query_b: tl.int64, query_n: tl.int64, query_k: tl.int64,
    keys_b: tl.int64, keys_s: tl.int64, keys_k: tl.tensor,
    values_b: tl.int64, values_s: tl.int64, values_v: tl.tensor,
    features_b: tl.int64, features_n: tl.int64, features_s: tl.int64, features_f: tl.int64,
    mask_b: tl.int64, mask_n: tl.int64, mask_s: tl.int64,
    SPEC: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    b, n = (tl.program_id(0) // queries).to(tl.int64), (tl.program_id(0) % queries).to(tl.int64)
    key_view = (keys, b * keys_b * SPEC.key_align, keys_s * SPEC.key_align, keys_k)
    value_view = (values, b * values_b * SPEC.value_align, values_s * SPEC.value_align, values_v)
    feature_view = (features, b * features_b + n * features_n, features_s, features_f)
    pointers = (query + b * query_b + n * query_n, query_k, vector, feature_weight)
    value_columns = tl.arange(0, SPEC.block_v)
    operands = load_operands(pointers, key_columns(0, SPEC), SPEC)
    length = row_length(lengths, b, source_length)
    first, stop = own_span(length, SPEC.block_s)

    # Each lane runs an online softmax of its own, so that the loop never reduces across positions.
    LANES: tl.constexpr = SPEC.value_lanes
    peaks = tl.full([LANES], _NEGATIVE_INFINITY, tl.float32)
    totals = tl.zeros([LANES], tl.float32)
    sums = tl.zeros([LANES, SPEC.block_v], tl.float32)
    for start in tl.range(first, stop, SPEC.block_s, num_stages=SPEC.stages):
        positions = start + tl.arange(0, SPEC.block_s)
        keep = apply_mask(positions < stop, keep_mask, b * source_length + positions)
        keep = apply_mask(keep, step_mask, b * mask_b + n * mask_n + positions.to(tl.int64) * mask_s)

        # Score.
        feature_tile = load_features(feature_view, positions, keep, SPEC)
        if SPEC.key_chunks == 1:
            key_tile = load_tile(key_view, positions, keep, key_columns(0, SPEC), SPEC.key_width)
            scores = score(key_tile, feature_tile, operands, SPEC)
        else:
            scores = tl.zeros([SPEC.block_s], tl.float32)
            for chunk in tl.range(chunks, num_stages=SPEC.stages):
                columns = key_columns(chunk, SPEC)
                key_chunk = load_tile(key_view, positions, keep, columns, SPEC.key_width)
                scores += score(key_chunk, feature_tile, load_operands(pointers, columns, SPEC), SPEC)
        scores = tl.where(keep, scores * scale, _NEGATIVE_INFINITY)
        if saved is not None:
            tl.store(saved + row * (source_length + SPEC.value_width + 2) + positions, scores, positions < stop)

        # Softmax.
        lane_scores = tl.reshape(scores, [SPEC.block_s // LANES, LANES])
        new_peaks = tl.maximum(peaks, tl.max(lane_scores, 0))
        exponentials = tl.exp(lane_scores - _finite(new_peaks)[None, :])
        decay = tl.exp(peaks - _finite(new_peaks))
        totals = totals * decay + tl.sum(exponentials, 0)
        peaks = new_peaks

        # Weighted sum.
        if SPEC.one_tile:
            value_tile = key_tile
        else:
            value_tile = load_tile(value_view, positions, keep, value_columns, SPEC.value_width)
        sums = sums * decay[:, None] + fold(tl.reshape(exponentials, [SPEC.block_s])[:, None] * value_tile, LANES)

    factors, peak, total = _merge(peaks, totals)
    weighted_sum = tl.sum(sums * factors[:, None], 0)
    if partials is None:
        outputs = (context, weights, saved, row, source_length)
        _store_context(outputs, value_columns, weighted_sum * _inverse(total), SPEC.value_width)
        tl.debug_barrier()  # other threads stored the scores
        _store_softmax(outputs, length, peak, total, SPEC.value_width)
    else:
        partial = partials + (row * tl.num_programs(1) + tl.program_id(1)) * (SPEC.value_width + 2)
        tl.store(partial + value_columns, weighted_sum, value_columns < SPEC.value_width)
        tl.store(partial + SPEC.value_width, peak)
        tl.store(partial + SPEC.value_width + 1, total)


@triton.jit(do_not_specialize=["lengths", "queries", "source_length"])
def attention_forward_merge(
    lengths: tl.tensor, context: tl.tensor, weights: tl.tensor, saved: tl.tensor, partials: tl.tensor,
    queries: tl.int32, source_length: tl.int32, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Join a row's splits. It runs on the same grid, and a row's programs share its columns and positions."""
    row = tl.program_id(0).to(tl.int64)
    partials += row * tl.num_programs(1) * (WIDTH + 2)
    splits = tl.arange(0, MAX_SPLITS)
    present = splits < tl.num_programs(1)
    peaks = tl.load(partials + splits * (WIDTH + 2) + WIDTH, present, other=_NEGATIVE_INFINITY)
    totals = tl.load(partials + splits * (WIDTH + 2) + WIDTH + 1, present, other=0.0)
    factors, peak, total = _merge(peaks, totals)
    outputs = (context, weights, saved, row, source_length)
    for start in range(tl.program_id(1) * MERGE_COLUMNS, WIDTH, tl.num_programs(1) * MERGE_COLUMNS):
        columns = start + tl.arange(0, MERGE_COLUMNS)
        weighted_sum = tl.sum(load_splits(partials, WIDTH + 2, columns, WIDTH) * factors[:, None], 0)
        _store_context(outputs, columns, weighted_sum * _inverse(total), WIDTH)
    _store_softmax(outputs, row_length(lengths, row // queries, source_length), peak, total, WIDTH)
