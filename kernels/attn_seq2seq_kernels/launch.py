"""Launches that cost little host time.

Triton's own launch works out the specialisation of every argument on every call. Here a launcher describes
its tensors as `Layout`s and looks up a plan in a cache. A plan is built from those descriptions alone, so it
cannot depend on anything that is missing from its key.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime import driver

from .interface import KernelError

VECTOR_BYTES = 16
SMALL_KERNEL = (4, 128)
_LAUNCH_HOOKS = triton.knobs.runtime.launch_enter_hook  # a profiler's, which only Triton's own launch calls
_MAX_PLANS = 4096
_plans: dict[tuple[object, ...], Any] = {}


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Site(NamedTuple):
    """Where a plan runs."""

    device: torch.device
    interpreted: bool


class Launch:
    """A kernel with its grid and every argument but the tensors, which come first in its signature."""

    def __init__(self, site: Site, kernel: Any, grid: tuple[int, int, int], threads: tuple[int, int], *scalars: object):
        """`threads` is (warps, registers per thread)."""
        self._device, self._kernel, self._grid = site.device, kernel, grid
        self._threads, self._scalars, self._interpreted = threads, scalars, site.interpreted
        self._run: Callable[..., None] | None = None
        self._guarded = site.device.type == "cuda" and torch.cuda.device_count() > 1

    def __call__(self, *tensors: Tensor | None) -> None:
        if self._guarded and self._device.index != torch.cuda.current_device():
            with torch.cuda.device(self._device):  # Triton launches on the current device
                self(*tensors)
        elif self._run is None or _LAUNCH_HOOKS.calls:
            self._launch_through_triton(tensors)
        else:
            self._run(*self._grid, self._stream(), *self._handles, *tensors, *self._scalars)

    def _launch_through_triton(self, tensors: tuple[Tensor | None, ...]) -> None:
        try:
            compiled = self._kernel[self._grid](*tensors, *self._scalars, **self._compile_options())
        except Exception as error:  # no driver, no C compiler, a compile error: Triton has no common type
            raise KernelError(
                f"Triton could not run {self._kernel.__name__} on {self._device} tensors: {str(error).rstrip('.')}. "
                "The kernels need a GPU and a C compiler, or TRITON_INTERPRET=1"
            ) from error
        if isinstance(compiled, CompiledKernel):
            self._stream = functools.partial(driver.active.get_current_stream, driver.active.get_current_device())
            self._handles = (compiled.function, compiled.packed_metadata, None, None, None)  # no hooks, no metadata
            self._run = compiled.run

    def _compile_options(self) -> dict[str, object]:
        warps, registers = self._threads
        options: dict[str, object] = {"num_warps": warps, "enable_fp_fusion": True}
        if not self._interpreted and driver.active.get_current_target().backend == "cuda":
            # Without a stated limit, ptxas spills a few registers whenever that reaches the next occupancy step.
            options["maxnreg"] = registers
        return options


def plan(build: Callable[..., Any], tensors: Sequence[Any], *settings: object) -> Any:
    """The cached result of `build(site, layouts, *settings)`. The first tensor must not be None."""
    try:
        driver_device = driver.active.get_current_device()  # what Triton keys its compiled kernels by
    except RuntimeError:
        driver_device = None  # no driver: only the interpreter can run anything
    parts = [build, tensors[0].device, driver_device, settings]
    for tensor in tensors:
        if tensor is None:
            parts.append(None)
        else:
            parts += tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % VECTOR_BYTES
    key = tuple(parts)
    found = _plans.get(key)
    if found is None:
        if len(_plans) >= _MAX_PLANS:
            forget_plans()
        site = Site(tensors[0].device, interpreted=driver_device is None or triton.knobs.runtime.interpret)
        layouts = [
            None if tensor is None else Layout(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors
        ]
        found = _plans[key] = build(site, layouts, *settings)
    return found


def forget_plans() -> None:
    _plans.clear()
