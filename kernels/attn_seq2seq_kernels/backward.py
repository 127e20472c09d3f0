"""The backward step, in one pass over the keys and values.

One program owns one query, or one split of its source. It writes the gradients of the query and features, and
a row of factors (see `interface.factor_widths`): nothing as large as the keys.

    dWeights = values @ dContext + (the weights' own gradient)
    dScores  = weights * (dWeights - mean),   mean = weights . dWeights

`mean` is known only after the pass, so the pass uses dContext . context in its place. True dScores sum to zero;
whatever these sum to, the *residue*, is the error in `mean`, and is taken back out afterwards. That supplies
the term from the weights' own gradient, and removes the rounding that dominates when one weight is near 1.
"""

import triton
import triton.language as tl

from .blocks import MERGE_COLUMNS, SWEEP, fold, load_splits, load_tile, load_vector, own_span, row_length
from .scores import feature_slope, key_columns, load_features, load_operands, slope

_NEGATIVE_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def _find_row(saved: tl.tensor, factors: tl.tensor, source_length: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """This row of `saved` and `factors`, and the softmax's peak and 1/total."""
    row = tl.program_id(0).to(tl.int64)
    saved += row * (source_length + SPEC.value_width + 2)
    factors += row * (source_length.to(tl.int64) * (2 + SPEC.feature_width) + SPEC.key_width + SPEC.value_width)
    statistics = saved + source_length + SPEC.value_width
    return saved, factors, tl.load(statistics), tl.load(statistics + 1)


@triton.jit
def _load_weights(found: tl.tuple, positions: tl.tensor, stop: tl.tensor) -> tl.tuple:
    """The weights, and which positions the forward step kept."""
    scores = tl.load(found[0] + positions, positions < stop, other=_NEGATIVE_INFINITY)
    return tl.exp(scores - found[2]) * found[3], scores != _NEGATIVE_INFINITY


@triton.jit
def _settle_positions(
    found: tl.tuple, feature_view: tl.tuple, grad_features: tl.tensor,
    source_length: tl.tensor, residue: tl.tensor, scale: tl.tensor, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    """Take the residue out of dScores, and finish all that depends on them. Programs take blocks in turn."""
    BLOCK: tl.constexpr = SWEEP // 4 if SPEC.feature_width > 1 else SWEEP
    score_factors = found[1] + SPEC.key_width
    weight_factors = score_factors + source_length + SPEC.value_width
    for start in range(tl.program_id(1) * BLOCK, source_length, tl.num_programs(1) * BLOCK):
        positions = start + tl.arange(0, BLOCK)
        inside = positions < source_length
        weights, keep = _load_weights(found, positions, source_length)
        grad_scores = (tl.load(score_factors + positions, keep, other=0.0) - residue * weights) * scale
        if SPEC.feature_width > 0:
            columns = tl.arange(0, SPEC.block_f)
            at = positions[:, None] * SPEC.feature_width + columns[None, :]
            tile_inside = inside[:, None] & (columns < SPEC.feature_width)[None, :]
            feature_tile = load_tile(feature_view, positions, keep, columns, SPEC.feature_width)
            tl.store(weight_factors + source_length + at, feature_tile, tile_inside)
            if grad_features is not None:
                targets = grad_features + tl.program_id(0).to(tl.int64) * source_length * SPEC.feature_width + at
                slopes = tl.load(targets, tile_inside & keep[:, None], other=0.0).to(tl.float32)
                tl.store(targets, slopes * grad_scores[:, None], tile_inside)
                tl.debug_barrier()  # several threads read each dScore that is about to be replaced
        tl.store(score_factors + positions, grad_scores, inside)
        tl.store(weight_factors + positions, weights, inside)


@triton.jit
def _add_to_chunk(sums: tl.tensor, chunk: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return sums + tl.where(tl.arange(0, sums.shape[0])[:, None] == chunk, tl.sum(tile, 0)[None, :], 0.0)


@triton.jit(
    do_not_specialize=[
        "query", "features", "lengths", "grad_context", "grad_weights", "saved", "factors",
        "queries", "source_length", "chunks",
        "query_b", "query_n", "query_k", "keys_b", "keys_s", "values_b", "values_s",
        "features_b", "features_n", "features_s", "features_f",
        "context_b", "context_n", "context_v", "weights_b", "weights_n", "weights_s",
    ],
    do_not_specialize_on_alignment=["keys_k", "values_v"],
)  # fmt: skip
def attention_backward(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor,
    vector: tl.tensor, feature_weight: tl.tensor, features: tl.tensor, lengths: tl.tensor,
    grad_context: tl.tensor, grad_weights: tl.tensor, saved: tl.tensor,
    factors: tl.tensor, grad_query: tl.tensor, grad_features: tl.tensor, partials: tl.tensor,
    queries: tl.int32, source_length: tl.int32, chunks: tl.int32, scale: tl.float32,
    query_b: tl.int64, query_n: tl.int64, query_k: tl.int64,
    keys_b: tl.int64, keys_s: tl.int64, keys_k: tl.tensor,
    values_b: tl.int64, values_s: tl.int64, values_v: tl.tensor,
    features_b: tl.int64, features_n: tl.int64, features_s: tl.int64, features_f: tl.int64,
    context_b: tl.int64, context_n: tl.int64, context_v: tl.int64,
    weights_b: tl.int64, weights_n: tl.int64, weights_s: tl.int64,
    MASKED: tl.constexpr, CHUNK_ROWS: tl.constexpr, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    b, n = (tl.program_id(0) // queries).to(tl.int64), (tl.program_id(0) % queries).to(tl.int64)
    key_view = (keys, b * keys_b * SPEC.key_align, keys_s * SPEC.key_align, keys_k)
    value_view = (values, b * values_b * SPEC.value_align, values_s * SPEC.value_align, values_v)
    feature_view = (features, b * features_b + n * features_n, features_s, features_f)
    pointers = (query + b * query_b + n * query_n, query_k, vector, feature_weight)
    value_columns = tl.arange(0, SPEC.block_v)
    operands = load_operands(pointers, key_columns(0, SPEC), SPEC)
    found = _find_row(saved, factors, source_length, SPEC)
    first, stop = own_span(row_length(lengths, b, source_length), SPEC.block_s)

    upstream = tl.zeros([SPEC.block_v], tl.float32)
    if grad_context is not None:
        upstream = load_vector(grad_context + b * context_b + n * context_n, context_v, value_columns, SPEC.value_width)
    context = load_vector(found[0] + source_length, 1, value_columns, SPEC.value_width)
    mean = tl.sum(upstream * context, 0)

    # Rows are lanes (see `fold`), or chunks of columns when the keys come in chunks.
    ROWS: tl.constexpr = SPEC.key_lanes * CHUNK_ROWS
    MEAN_IS_CONTEXT: tl.constexpr = SPEC.one_tile and SPEC.score == "dot"
    query_sums = tl.zeros([ROWS, SPEC.block_k], tl.float32)
    slope_sums = tl.zeros([ROWS, SPEC.block_k], tl.float32)
    residues = tl.zeros([SPEC.block_s], tl.float32)
    for start in tl.range(first, stop, SPEC.block_s, num_stages=SPEC.stages):
        positions = start + tl.arange(0, SPEC.block_s)
        weights, keep = _load_weights(found, positions, stop)
        if not MASKED:
            keep = positions < stop  # the same, but the tiles need not wait for a load

        # Weighted sum, then softmax.
        value_tile = load_tile(value_view, positions, keep, value_columns, SPEC.value_width)
        centred = tl.sum(value_tile * upstream[None, :], 1) - mean
        if grad_weights is not None:
            at = b * weights_b + n * weights_n + positions.to(tl.int64) * weights_s
            centred += tl.load(grad_weights + at, keep, other=0.0).to(tl.float32)
        grad_scores = tl.where(keep, weights * centred, 0.0)
        residues += grad_scores
        tl.store(found[1] + SPEC.key_width + positions, grad_scores, positions < stop)

        # Score.
        feature_tile = load_features(feature_view, positions, keep, SPEC)
        feature_slopes = tl.zeros([SPEC.block_s, SPEC.block_f], tl.float32)
        if SPEC.key_chunks == 1:
            if SPEC.one_tile:
                key_tile = value_tile
            else:
                key_tile = load_tile(key_view, positions, keep, key_columns(0, SPEC), SPEC.key_width)
            slopes = slope(key_tile, feature_tile, operands, SPEC)
            query_sums += fold(grad_scores[:, None] * slopes, ROWS)
            if not MEAN_IS_CONTEXT:
                slope_sums += fold(weights[:, None] * slopes, ROWS)
            if grad_features is not None:
                feature_slopes = feature_slope(slopes, operands, SPEC)
        else:
            for chunk in tl.range(chunks, num_stages=SPEC.stages):
                chunk_operands = load_operands(pointers, key_columns(chunk, SPEC), SPEC)
                key_chunk = load_tile(key_view, positions, keep, key_columns(chunk, SPEC), SPEC.key_width)
                chunk_slopes = slope(key_chunk, feature_tile, chunk_operands, SPEC)
                query_sums = _add_to_chunk(query_sums, chunk, grad_scores[:, None] * chunk_slopes)
                slope_sums = _add_to_chunk(slope_sums, chunk, weights[:, None] * chunk_slopes)
                if grad_features is not None:
                    feature_slopes += feature_slope(chunk_slopes, chunk_operands, SPEC)
        if grad_features is not None:
            # Parked in the result until dScores are final.
            feature_columns = tl.arange(0, SPEC.block_f)[None, :]
            targets = grad_features + (row * source_length + positions[:, None]) * SPEC.feature_width
            tl.store(targets + feature_columns, feature_slopes, keep[:, None] & (feature_columns < SPEC.feature_width))

    residue = tl.sum(residues, 0)
    columns = tl.arange(0, CHUNK_ROWS * SPEC.block_k)
    inside = columns < SPEC.key_width
    query_sum = tl.sum(tl.reshape(query_sums, [SPEC.key_lanes, CHUNK_ROWS * SPEC.block_k]), 0)
    if MEAN_IS_CONTEXT:
        mean_slope = tl.where(tl.program_id(1) == 0, context, 0.0)
    else:
        mean_slope = tl.sum(tl.reshape(slope_sums, [SPEC.key_lanes, CHUNK_ROWS * SPEC.block_k]), 0)
    if tl.program_id(1) == 0:
        tl.store(found[1] + columns, load_vector(pointers[0], query_k, columns, SPEC.key_width), inside)
        tl.store(found[1] + SPEC.key_width + source_length + value_columns, upstream, value_columns < SPEC.value_width)
    if partials is None:
        tl.store(grad_query + row * SPEC.key_width + columns, (query_sum - residue * mean_slope) * scale, inside)
        tl.debug_barrier()  # other threads stored dScores
        _settle_positions(found, feature_view, grad_features, source_length, residue, scale, SPEC)
    else:
        partial = partials + (row * tl.num_programs(1) + tl.program_id(1)) * (2 * SPEC.key_width + 1)
        tl.store(partial + columns, query_sum, inside)
        tl.store(partial + SPEC.key_width + columns, mean_slope, inside)
        tl.store(partial + 2 * SPEC.key_width, residue)


@triton.jit(
    do_not_specialize=[
        "features", "saved", "factors", "queries", "source_length",
        "features_b", "features_n", "features_s", "features_f",
    ]
)  # fmt: skip
def attention_backward_merge(
    features: tl.tensor, saved: tl.tensor,
    factors: tl.tensor, grad_query: tl.tensor, grad_features: tl.tensor, partials: tl.tensor,
    queries: tl.int32, source_length: tl.int32, scale: tl.float32,
    features_b: tl.int64, features_n: tl.int64, features_s: tl.int64, features_f: tl.int64,
    SPEC: tl.constexpr,
) -> None:  # fmt: skip
    """Join a row's splits. It runs on the same grid, and a row's programs share its columns and positions."""
    WIDTH: tl.constexpr = SPEC.key_width
    STRIDE: tl.constexpr = 2 * WIDTH + 1
    row = tl.program_id(0).to(tl.int64)
    partials += row * tl.num_programs(1) * STRIDE
    residue = tl.sum(load_splits(partials + 2 * WIDTH, STRIDE, tl.arange(0, 1), 1))
    for start in range(tl.program_id(1) * MERGE_COLUMNS, WIDTH, tl.num_programs(1) * MERGE_COLUMNS):
        columns = start + tl.arange(0, MERGE_COLUMNS)
        query_sum = tl.sum(load_splits(partials, STRIDE, columns, WIDTH), 0)
        mean_slope = tl.sum(load_splits(partials + WIDTH, STRIDE, columns, WIDTH), 0)
        tl.store(grad_query + row * WIDTH + columns, (query_sum - residue * mean_slope) * scale, columns < WIDTH)
    feature_view = (features, row // queries * features_b + row % queries * features_n, features_s, features_f)
    found = _find_row(saved, factors, source_length, SPEC)
    _settle_positions(found, feature_view, grad_features, source_length, residue, scale, SPEC)
