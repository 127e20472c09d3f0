"""The choice of a backend, and the fall back to eager PyTorch."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from attn_seq2seq_kernels.interface import DTYPES, MAX_FEATURES, MAX_WIDTH, KernelError

NAMES = ("auto", "eager", "triton")
ENVIRONMENT_VARIABLE = "ATTN_SEQ2SEQ_BACKEND"
_obstacles: dict[torch.device, str | None] = {}  # why a GPU cannot run the kernels; None when it can


def check_name(name: str, source: str = "backend") -> str:
    if name not in NAMES:
        raise ValueError(f"{source} must be 'auto', 'eager' or 'triton', got {name!r}")
    return name


def choose(requested: str, device: torch.device, dtype: torch.dtype, width: int = 1, features: int = 0) -> str:
    """The backend to use: "eager", "triton", or "auto" for the kernels with eager behind them."""
    if requested == "auto":
        requested = check_name(os.environ.get(ENVIRONMENT_VARIABLE) or "auto", ENVIRONMENT_VARIABLE)
    if check_name(requested) == "eager" or (requested == "auto" and not _is_gpu(device)):
        return "eager"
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
        return make(_kernels(module))
    return substitute() if obstacle(device) else _Guarded(device, make(_kernels(module)), substitute)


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
            _kernels("attention")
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
def _kernels(module: str) -> Any:
    try:
        return importlib.import_module(f"attn_seq2seq_kernels.gpu.{module}")
    except ImportError as error:
        raise KernelError(f"the kernels need Triton, which could not be imported: {error}") from error


def _give_up(device: torch.device, cause: str) -> None:
    _obstacles[device] = cause
    warnings.warn(
        f"attn_seq2seq is running eager PyTorch on {device}: {cause}. "
        "With no C compiler, torch itself may also need TORCH_DISABLE_NATIVE_JIT=1.",
        RuntimeWarning,
        stacklevel=2,
    )
