"""The two rows of floats that a step writes per query: where each part starts.

The kernels compile these same functions, so they hold nothing but arithmetic.
"""

from typing import NamedTuple


class SavedRow(NamedTuple):
    """What a forward kernel keeps for backward."""

    scores: int  # -inf where a position is not kept
    context: int
    peak: int
    inverse_total: int
    width: int


def saved_row(source_length: int, value_width: int) -> SavedRow:
    end = source_length + value_width
    return SavedRow(scores=0, context=source_length, peak=end, inverse_total=end + 1, width=end + 2)


class FactorRow(NamedTuple):
    """What a backward step leaves. The gradient of everything that the steps share follows from it.

    [query | grad_scores] and [grad_context | weights] have one form, so that one matmul can expand both.
    """

    query: int
    grad_scores: int
    grad_context: int
    weights: int
    features: int
    width: int


def factor_row(source_length: int, key_width: int, value_width: int, feature_width: int) -> FactorRow:
    half = key_width + source_length
    features = half + value_width + source_length
    return FactorRow(
        query=0,
        grad_scores=key_width,
        grad_context=half,
        weights=half + value_width,
        features=features,
        width=features + source_length * feature_width,
    )
