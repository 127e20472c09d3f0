"""Compare a graph's first replay with the same step run without a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Relative errors in norm. Not measured on a GPU: they leave room for other kernels and orders of summation, TF32's
# included. A stale buffer, another dropout mask or a missing term is off by far more.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
# Of the largest gradient's norm, since one that is zero on paper holds only the others' rounding. Not measured.
_NOISE = 1e-2


def results_agree(found: Sequence[Tensor], wanted: Sequence[Tensor], autocast: torch.dtype | None) -> bool:
    if [(tensor.shape, tensor.dtype) for tensor in found] != [(tensor.shape, tensor.dtype) for tensor in wanted]:
        return False
    tolerance = _tolerance(wanted, autocast)
    return all(_is_close(*pair, tolerance, floor=0.0) for pair in zip(found, wanted, strict=True))


def gradients_agree(
    found: Sequence[Tensor | None], wanted: Sequence[Tensor | None], autocast: torch.dtype | None
) -> bool:
    """True if the gradients agree within the tolerance. One that is None counts as zeros."""
    present = [grad for grad in wanted if grad is not None]
    tolerance = _tolerance(present, autocast)
    floor = _NOISE * max(map(_finite_norm, present), default=0.0)
    for one, other in zip(found, wanted, strict=True):
        like = other if one is None else one
        if like is not None:
            one, other = (torch.zeros_like(like) if grad is None else grad for grad in (one, other))
            if not _is_close(one, other, tolerance, floor):
                return False
    return True


def are_finite(grads: Sequence[Tensor | None]) -> bool:
    return all(grad is None or bool(grad.isfinite().all()) for grad in grads)


def _tolerance(tensors: Sequence[Tensor], autocast: torch.dtype | None) -> float:
    dtypes = {tensor.dtype for tensor in tensors} | {autocast}
    return max((tolerance for dtype, tolerance in _TOLERANCES.items() if dtype in dtypes), default=0.0)


def _finite_norm(tensor: Tensor) -> float:
    return float(tensor.detach().double().nan_to_num(0.0, 0.0, 0.0).norm())


def _is_close(found: Tensor, wanted: Tensor, tolerance: float, floor: float) -> bool:
    if not wanted.is_floating_point():
        return torch.equal(found, wanted)
    is_same = (found == wanted) | (found.isnan() & wanted.isnan())
    error = torch.where(is_same, 0.0, found.detach().double() - wanted.detach().double()).norm()
    return float(error) <= tolerance * (_finite_norm(wanted) + floor)
