"""Launches that cost little host time.

Triton's own launch works out the specialisation of every argument on every call. Here a launcher makes a
plan once for each layout of its tensors, and keeps the compiled kernel with its scalar arguments.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime import driver

from ..interface import KernelError

Pointers = Tensor | tuple[Tensor, ...] | None  # one argument of a kernel
VECTOR_BYTES = 16  # a thread's widest load
SMALL_KERNEL = (4, 128)  # (warps, registers per thread). Not timed on a GPU
_KNOBS = triton.knobs.runtime
_MAX_PLANS = 4096  # bounds the cache of launches. Not measured
_plans: dict[tuple[object, ...], Any] = {}
_first_launch = threading.RLock()  # Triton lets a second thread launch a kernel that the first is still loading


class Site(NamedTuple):
    """Where a plan runs."""

    device: torch.device
    backend: str | None  # "cuda" or "hip"; None in the interpreter


class Launch:
    """A kernel with its grid and every argument but the tensors, which come first in its signature."""

    def __init__(self, site: Site, kernel: Any, grid: tuple[int, int, int], threads: tuple[int, int], *scalars: object):
        """`threads` is (warps, registers per thread)."""
        self.name: str = kernel.__name__
        self._device = site.device
        self._kernel = kernel
        self._grid = grid
        self._scalars = scalars
        self._options: dict[str, object] = {"num_warps": threads[0], "enable_fp_fusion": True}
        if site.backend == "cuda":
            # Without a stated limit, ptxas spills a few registers whenever that reaches the next occupancy step.
            self._options["maxnreg"] = threads[1]
        self._run: Callable[..., None] | None = None
        self._may_be_elsewhere = site.device.type == "cuda" and torch.cuda.device_count() > 1

    def __call__(self, *tensors: Pointers) -> None:
        if self._may_be_elsewhere and self._device.index != torch.cuda.current_device():
            with torch.cuda.device(self._device):  # Triton launches on the current device
                self(*tensors)
            return
        # Only Triton's own launch calls a profiler's hooks. Each is a chain, None, or any callable.
        enter = _KNOBS.launch_enter_hook
        leave = _KNOBS.launch_exit_hook
        if self._run is None or getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            self._launch_through_triton(tensors)
        else:
            self._run(*self._grid, self._stream(), *self._handles, *tensors, *self._scalars)

    def _launch_through_triton(self, tensors: tuple[Pointers, ...]) -> None:
        with _first_launch:
            try:
                compiled = self._compile_and_launch(tensors)
            except Exception as error:  # no driver, no C compiler, a compile error: Triton has no common type
                raise KernelError(
                    f"Triton could not run {self.name} on {self._device} tensors: {str(error).rstrip('.')}. "
                    "The kernels need a GPU, a C compiler and Python's headers, or TRITON_INTERPRET=1"
                ) from error
            if self._run is None and isinstance(compiled, CompiledKernel):
                self._compiled = compiled  # its handle is good only while it lives
                self._stream = functools.partial(driver.active.get_current_stream, driver.active.get_current_device())
                self._handles = (compiled.function, compiled.packed_metadata, None, None, None)  # no hooks
                self._run = compiled.run

    def _compile_and_launch(self, tensors: tuple[Pointers, ...]) -> object:
        return self._kernel[self._grid](*tensors, *self._scalars, **self._options)


class UnspecialisedLaunch(Launch):
    """A launch that is compiled for the arguments `like`, which must promise the compiler nothing.

    Triton specialises on each value inside a tuple, whatever `do_not_specialize` says.
    """

    def __init__(
        self,
        site: Site,
        kernel: Any,
        grid: tuple[int, int, int],
        threads: tuple[int, int],
        *scalars: object,
        like: Sequence[object],
    ) -> None:
        super().__init__(site, kernel, grid, threads, *scalars)
        self._like = like

    def _compile_and_launch(self, tensors: tuple[Pointers, ...]) -> object:
        compiled = self._kernel.warmup(*self._like, grid=self._grid, **self._options)
        if not isinstance(compiled, CompiledKernel):  # in the interpreter
            return super()._compile_and_launch(tensors)
        compiled[self._grid](*tensors, *self._scalars)
        return compiled


def _driver_device() -> object:
    """What Triton keys its compiled kernels by. None if it has no driver: a launch will then say why."""
    try:
        return driver.active.get_current_device()
    except Exception:  # an AssertionError without libcuda, a CalledProcessError without Python.h, and so on
        return None


def describe(tensors: Iterable[Tensor | None]) -> list[object]:
    """All that a plan may know of its tensors."""
    return [
        None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % VECTOR_BYTES)
        for tensor in tensors
    ]


def plan(build: Callable[..., Any], records: Sequence[Any], *settings: object) -> Any:
    """The cached result of `build(site, *records, *settings)`. A record is a tuple of tensors or None."""
    device = records[0][0].device
    driver_device = _driver_device()
    key = (build, device, driver_device, settings, *describe(itertools.chain(*records)))
    found = _plans.get(key)
    if found is None:
        if len(_plans) >= _MAX_PLANS:
            forget_plans()
        compiles = driver_device is not None and not _KNOBS.interpret
        site = Site(device, driver.active.get_current_target().backend if compiles else None)
        found = _plans[key] = build(site, *records, *settings)
    return found


def forget_plans() -> None:
    _plans.clear()
