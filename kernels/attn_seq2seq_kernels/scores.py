"""The scores and their derivatives. A new score is a branch in `score` and one in `slope`.

    dot:         query . key
    tanh, relu:  vector . activation(query + key + feature_weight @ features)

`operands` is (query,), (query, vector) or (query, vector, feature_weight), for one chunk of key columns.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .blocks import load_tile, load_vector

_HAS_LIBDEVICE = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def key_columns(chunk: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return tl.arange(0, SPEC.block_k) + chunk * SPEC.block_k


@triton.jit
def load_parameters(vector: tl.tensor, feature_weight: tl.tensor, columns: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    K: tl.constexpr = SPEC.key_width
    F: tl.constexpr = SPEC.feature_width
    if F == 0:
        return (load_vector(vector, 1, columns, K),)
    elif F == 1:
        return load_vector(vector, 1, columns, K), load_vector(feature_weight, 1, columns, K)
    else:
        weight = load_tile((feature_weight, 0, F, 1), columns, columns < K, tl.arange(0, SPEC.block_f), F)
        return load_vector(vector, 1, columns, K), weight


@triton.jit
def load_operands(pointers: tl.tuple, columns: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """`pointers` is (query, its stride, vector, feature_weight)."""
    operands = (load_vector(pointers[0], pointers[1], columns, SPEC.key_width),)
    if SPEC.score != "dot":
        operands += load_parameters(pointers[2], pointers[3], columns, SPEC)
    return operands


@triton.jit
def load_features(view: tl.tuple, positions: tl.tensor, keep: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.feature_width == 0:
        features = 0.0
    elif SPEC.feature_width == 1:
        features = tl.load(view[0] + view[1] + positions.to(tl.int64) * view[2], keep, other=0.0).to(tl.float32)
    else:
        features = load_tile(view, positions, keep, tl.arange(0, SPEC.block_f), SPEC.feature_width)
    return features


@triton.jit
def matmul(left: tl.tensor, right: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Operands in the keys' precision, as autocast's `linear` has them; sums in fp32; never TF32."""
    left = left.to(SPEC.precision).to(SPEC.dot_dtype)
    right = right.to(SPEC.precision).to(SPEC.dot_dtype)
    return tl.dot(left, right, input_precision="ieee")


@triton.jit
def tanh(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == tl.float32 and _HAS_LIBDEVICE:
        result = libdevice.tanh(x)
    else:
        # 1 - 2 / (1 + exp(2x)) in six instructions. Its error, under 1e-6, is far below that of 16-bit inputs.
        root = tl.rsqrt(1.0 + tl.exp2(x * 2.885390081777927))
        result = 1.0 - 2.0 * root * root
    return result


@triton.jit
def activate(keys: tl.tensor, features: tl.tensor, operands: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The additive score's hidden layer, and its derivative."""
    total = keys + operands[0][None, :]
    if SPEC.feature_width == 1:
        total += features[:, None] * operands[2][None, :]
    elif SPEC.feature_width > 1:
        total += matmul(features, tl.trans(operands[2]), SPEC)
    if SPEC.score == "tanh":
        hidden = tanh(total, SPEC.precision)
        derivative = 1.0 - hidden * hidden
    else:
        hidden = tl.where(total < 0, 0.0, total)  # not `maximum`, which would swallow NaN
        derivative = tl.where(total > 0, 1.0, 0.0)
    return hidden, derivative


@triton.jit
def score(keys: tl.tensor, features: tl.tensor, operands: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.score == "dot":
        terms = keys * operands[0][None, :]
    else:
        terms = activate(keys, features, operands, SPEC)[0] * operands[1][None, :]
    return tl.sum(terms, 1)


@triton.jit
def slope(keys: tl.tensor, features: tl.tensor, operands: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """d score / d query, per position and column."""
    if SPEC.score == "dot":
        slopes = keys
    else:
        slopes = activate(keys, features, operands, SPEC)[1] * operands[1][None, :]
    return slopes


@triton.jit
def feature_slope(slopes: tl.tensor, operands: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """d score / d features, as (positions, block_f)."""
    if SPEC.feature_width == 1:
        result = tl.sum(slopes * operands[2][None, :], 1)[:, None]
    else:
        result = matmul(slopes, operands[2], SPEC)
    return result
