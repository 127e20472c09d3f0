"""Measure how far one run's results are from another's, tensor by tensor."""

import math

import torch
from torch import Tensor

from ..ops.modes import sum_dtype
from .precision import TOLERANCES
from .runner import Results

# A value under this stands for -inf, and says nothing about its tensor's size. Not measured: it is the usual mask
# in float16, and other masks are lower.
_MASKED = -1e4
# A difference under this share of the largest gradient is rounding. In the benchmark's styles, at width 64 in float32
# on a CPU, the score's bias, whose true gradient is zero, differed by up to 6e-8 of the largest.
_NEGLIGIBLE_SHARE = 1e-6


def relative_errors(got: Results, wanted: Results, limit: float) -> dict[str, float]:
    """Return each tensor's error by name. It is infinite where the shape, the dtype or a place of NaN or inf differs.

    A gradient is measured against its own size, or against the size at which a negligible difference reaches `limit`.
    """
    errors = {}
    got_values = got.outputs | got.steps
    wanted_values = wanted.outputs | wanted.steps
    for name in wanted_values | got_values:
        is_in_both = name in wanted_values and name in got_values
        errors[name] = _value_error(got_values[name], wanted_values[name]) if is_in_both else math.inf
    largest = max(map(_root_mean_square, wanted.gradients.values()), default=0)
    least_size = largest * _NEGLIGIBLE_SHARE / max(limit, TOLERANCES["float32"].limit)
    for name, gradient in (wanted.gradients | got.gradients).items():
        zero = gradient.new_zeros(()).expand_as(gradient)  # what no gradient means
        errors[name] = _gradient_error(got.gradients.get(name, zero), wanted.gradients.get(name, zero), least_size)
    return errors


def is_exact(tensor: Tensor) -> bool:
    """True if the tensor holds integers or booleans, whose differences no rounding excuses."""
    return not (tensor.is_floating_point() or tensor.is_complex())


def has_nan(tensor: Tensor) -> bool:
    return not _is_surely_finite(tensor) and bool(tensor.isnan().any())


def _gradient_error(got: Tensor, wanted: Tensor, least_size: float) -> float:
    """Return the root mean square of the difference, over that of the wanted gradient."""
    if not _are_alike(got, wanted):
        return math.inf
    difference = _root_mean_square(_finite(got) - _finite(wanted))
    size = max(_root_mean_square(wanted), least_size)
    return difference / size if size else float(difference > 0)


def _value_error(got: Tensor, wanted: Tensor) -> float:
    """Return the largest difference over the largest value or, for integers, the share of values that differ."""
    if not _are_alike(got, wanted):
        return math.inf
    if not wanted.numel():
        return 0
    if is_exact(wanted):
        return float((got != wanted).double().mean())
    got = _finite(got)
    wanted = _finite(wanted)
    size = wanted.masked_fill(wanted <= _MASKED, 0).abs().max()
    errors = (got - wanted).abs() / wanted.abs().clamp(min=size)
    return float(errors.nan_to_num(nan=0, posinf=1).max())


def _are_alike(got: Tensor, wanted: Tensor) -> bool:
    """True if the shapes, the dtypes, and each NaN and infinity agree."""
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return False
    if _is_surely_finite(got) and _is_surely_finite(wanted):
        return True
    is_special = ~(got.isfinite() & wanted.isfinite())
    return torch.allclose(got[is_special], wanted[is_special], equal_nan=True)


def _is_surely_finite(tensor: Tensor) -> bool:
    """True if the sum is finite, which is quick to find. A sum that overflows only costs the caller time."""
    return is_exact(tensor) or bool(tensor.sum().isfinite())


def _finite(tensor: Tensor) -> Tensor:
    """Return the tensor as real numbers that are wide enough for sums, with zeros for NaN and the infinities."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    wide = real.to(sum_dtype(real.dtype))
    return wide if _is_surely_finite(wide) else wide.nan_to_num(nan=0, posinf=0, neginf=0)


def _root_mean_square(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(_finite(tensor), dtype=torch.float64)) / math.sqrt(max(tensor.numel(), 1))
