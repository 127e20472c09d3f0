"""The choice of a backend, and the fall back to eager PyTorch."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from attn_seq2seq_kernels.interface import DTYPES, MAX_FEATURES, MAX_WIDTH, KernelError

from .modes import constant_in_a_graph, hides_data

NAMES = ("auto", "eager", "triton", "numba")
ENVIRONMENT_VARIABLE = "ATTN_SEQ2SEQ_BACKEND"
_PACKAGES = {"triton": ("gpu", "Triton", ""), "numba": ("cpu", "Numba", "; from a clone, run: pip install '.[cpu]'")}
_obstacles: dict[torch.device, str | None] = {}  # why a GPU cannot run the kernels; None when it can


def check_name(name: str, source: str = "backend") -> str:
    if name not in NAMES:
        raise ValueError(f"{source} must be 'auto', 'eager' or 'triton', got {name!r}; on a CPU, also 'numba'")
    return name


def resolve(requested: str) -> str:
    """The environment overrides "auto"."""
    if check_name(requested) == "auto":
        return check_name(os.environ.get(ENVIRONMENT_VARIABLE) or "auto", ENVIRONMENT_VARIABLE)
    return requested


def choose(requested: str, device: torch.device, dtype: torch.dtype, width: int = 1, features: int = 0) -> str:
    """The backend to use: "eager", "numba", "triton", or "auto" for Triton with eager behind it."""
    requested = resolve(requested)
    if requested == "numba":
        if device.type != "cpu" or dtype not in DTYPES:
            raise ValueError(
                f"backend='numba' takes float32, float16 or bfloat16 on the CPU, got {dtype} on {device}; "
                "use 'auto', which picks what suits the tensors"
            )
        return requested
    if requested == "eager":
        return requested
    if requested == "auto" and not _is_gpu(device):
        return "numba" if device.type == "cpu" and dtype in DTYPES and not hides_data() and has_numba() else "eager"
    if dtype not in DTYPES or width > MAX_WIDTH or features > MAX_FEATURES:
        if requested == "auto":
            return "eager"
        raise ValueError(
            f"backend='triton' takes float32, float16 or bfloat16, widths up to {MAX_WIDTH} and up to "
            f"{MAX_FEATURES} features; got {dtype}, width {width} and {features} features"
        )
    # In a compiled graph the question is left until the graph runs.
    if requested == "auto" and not torch.compiler.is_compiling() and obstacle(device):
        return "eager"
    return requested


def load(
    name: str, device: torch.device, module: str, make: Callable[[Any], Any], substitute: Callable[[], Any]
) -> Any:
    """`make(that module of the kernels)` for a name from `choose`, other than "eager"."""
    if name != "auto":
        return make(_kernels(name, module))
    return substitute() if obstacle(device) else _Guarded(device, make(_kernels("triton", module)), substitute)


@constant_in_a_graph
def has_numba() -> bool:
    return _imports("numba")


@functools.cache
def _imports(name: str) -> bool:
    try:
        _kernels(name, "attention")
    except KernelError:
        return False
    return True


class _Guarded:
    """The kernels' methods, until one fails, and from then on the substitute's.

    A kernel compiles at its first use, which can be in the middle of a loop or of a backward pass.
    """

    def __init__(self, device: torch.device, kernels: Any, substitute: Callable[[], Any]) -> None:
        self._parts = device, kernels, substitute

    def __getattr__(self, name: str) -> Callable[..., Any]:
        device, kernels, substitute = self._parts
        method = getattr(kernels, name)

        def guarded(*arguments: Any) -> Any:
            if not _obstacles[device]:
                try:
                    return method(*arguments)
                except KernelError as error:
                    _give_up(device, str(error))
            return getattr(substitute(), name)(*arguments)

        setattr(self, name, guarded)
        return guarded


def obstacle(device: torch.device) -> str | None:
    """Why this GPU cannot run the kernels, if it cannot. Warns the first time."""
    if device not in _obstacles:
        try:
            _kernels("triton", "attention")
            major, minor = _capability(device)
            if major < 8:
                _give_up(device, f"its compute capability is {major}.{minor}, and the kernels need 8.0")
        except RuntimeError as error:
            _give_up(device, str(error))
    return _obstacles.setdefault(device, None)


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@functools.cache
def _kernels(name: str, module: str) -> Any:
    package, library, advice = _PACKAGES[name]
    try:
        return importlib.import_module(f"attn_seq2seq_kernels.{package}.{module}")
    except ImportError as error:
        raise KernelError(f"the kernels need {library}, which could not be imported: {error}{advice}") from error


def _give_up(device: torch.device, cause: str) -> None:
    _obstacles[device] = cause
    warnings.warn(
        f"attn_seq2seq is running eager PyTorch on {device}: {cause}. "
        "With no C compiler, torch itself may also need TORCH_DISABLE_NATIVE_JIT=1.",
        RuntimeWarning,
        stacklevel=2,
    )
