"""Launches that cost little host time.

Triton's own launch works out the specialisation of every argument on every call. Here a launcher describes
its tensors as `Layout`s and looks up a plan in a cache. A plan is built from those descriptions alone, so it
cannot depend on anything that is missing from its key.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime import driver

from .interface import KernelError

PlanBuilder = TypeVar("PlanBuilder", bound=Callable[..., Any])
VECTOR_BYTES = 16


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int


class Site(NamedTuple):
    """Where a plan runs."""

    device: torch.device
    interpreted: bool


class Launch:
    """A kernel with its grid and every argument but the tensors, which come first in its signature."""

    def __init__(self, site: Site, kernel: Any, grid: tuple[int, int, int], warps: int, *scalars: object):
        self._device, self._kernel, self._grid = site.device, kernel, grid
        self._warps, self._scalars = warps, scalars
        self._run: Callable[..., None] = self._compile_and_run
        self._guarded = site.device.type == "cuda" and torch.cuda.device_count() > 1

    def __call__(self, *tensors: Tensor | None) -> None:
        if self._guarded and self._device.index != torch.cuda.current_device():
            with torch.cuda.device(self._device):  # Triton launches on the current device
                self._run(*tensors, *self._scalars)
        else:
            self._run(*tensors, *self._scalars)

    def _compile_and_run(self, *arguments: object) -> None:
        try:
            compiled = self._kernel[self._grid](*arguments, num_warps=self._warps, enable_fp_fusion=True)
        except Exception as error:  # no driver, no C compiler, a compile error: Triton has no common type
            raise KernelError(
                f"Triton could not run {self._kernel.__name__} on {self._device} tensors: {error}. "
                "The kernels need a GPU and a C compiler, or TRITON_INTERPRET=1"
            ) from error
        if isinstance(compiled, CompiledKernel):
            self._run = compiled[self._grid]


def _driver_device() -> object:
    """What Triton keys its compiled kernels by; None where only its interpreter can be running them."""
    try:
        return driver.active.get_current_device()
    except RuntimeError:
        return None


def plan(build: PlanBuilder, tensors: tuple[Any, ...], *settings: object) -> Any:
    """The cached result of `build(site, layouts, *settings)`. The first tensor must not be None."""
    layouts = [
        None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % VECTOR_BYTES)
        for tensor in tensors
    ]
    return _cached_plan(build, tensors[0].device, _driver_device(), settings, *layouts)


@functools.lru_cache(maxsize=4096)
def _cached_plan(
    build: PlanBuilder, device: torch.device, driver_device: object, settings: tuple[object, ...], *layouts: Any
) -> Any:
    site = Site(device, interpreted=driver_device is None or triton.knobs.runtime.interpret)
    return build(site, [layout and Layout(*layout) for layout in layouts], *settings)


def forget_plans() -> None:
    """For the tile sweep, which replaces the rule that plans were built with."""
    _cached_plan.cache_clear()
