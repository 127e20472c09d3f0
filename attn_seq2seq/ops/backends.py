"""Choose a backend, and fall back to eager PyTorch if its kernels fail."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from attn_seq2seq_kernels.interface import DTYPES, MAX_FEATURES, MAX_WIDTH, KernelError

from .compat import constant_in_a_graph

NAMES = ("auto", "eager", "triton", "numba")
ENVIRONMENT_VARIABLE = "ATTN_SEQ2SEQ_BACKEND"
# What "auto" comes to where there are kernels: those, until one fails.
TRITON_OR_EAGER = "triton or eager"
NUMBA_OR_EAGER = "numba or eager"

# A failed lookup in `os.environ` raises and catches an exception, which is too slow for every step of a small cell.
_RAW_NAME = os.environ.encodekey(ENVIRONMENT_VARIABLE)
_RAW_ENVIRONMENT = getattr(os.environ, "_data", [_RAW_NAME])
_CPU = torch.device("cpu")
_PACKAGES = {"triton": ("gpu", "Triton", ""), "numba": ("cpu", "Numba", "; from a clone, run: pip install '.[cpu]'")}
_obstacles: dict[torch.device, str | None] = {}  # why a device cannot run the kernels; None when it can


class _NotInstalledError(KernelError):
    pass


def check_name(name: str, source: str = "backend") -> str:
    if name not in NAMES:
        raise ValueError(f"{source} must be 'auto', 'eager' or 'triton', got {name!r}; on a CPU, also 'numba'")
    return name


def resolve(requested: str) -> str:
    """Return the requested backend's name, with "auto" replaced by the environment variable if that is set."""
    if requested != "auto":
        return check_name(requested)
    if not torch.compiler.is_compiling() and _RAW_NAME not in _RAW_ENVIRONMENT:
        return requested
    return check_name(os.environ.get(ENVIRONMENT_VARIABLE) or "auto", ENVIRONMENT_VARIABLE)


def is_named(requested: str) -> bool:
    return requested != "auto" or resolve(requested) != "auto"


def choose(requested: str, device: torch.device, dtype: torch.dtype, width: int = 1, features: int = 0) -> str:
    """Return the backend to use: "eager", "numba", "triton", `NUMBA_OR_EAGER` or `TRITON_OR_EAGER`."""
    requested = resolve(requested)
    suits_numba = device.type == "cpu" and dtype in DTYPES
    suits_triton = dtype in DTYPES and width <= MAX_WIDTH and features <= MAX_FEATURES
    if requested == "auto":
        if not _is_gpu(device):
            return NUMBA_OR_EAGER if suits_numba and has_numba() else "eager"
        # In a compiled graph the question of an obstacle is left until the graph runs.
        return TRITON_OR_EAGER if suits_triton and (torch.compiler.is_compiling() or not obstacle(device)) else "eager"
    if requested == "numba" and not suits_numba:
        raise ValueError(
            f"backend='numba' takes float32, float16 or bfloat16 on the CPU, got {dtype} on {device}; "
            "use 'auto', which picks what suits the tensors"
        )
    if requested == "triton" and not suits_triton:
        raise ValueError(
            f"backend='triton' takes float32, float16 or bfloat16, widths up to {MAX_WIDTH} and up to "
            f"{MAX_FEATURES} features; got {dtype}, width {width} and {features} features"
        )
    return requested


def library_of(name: str) -> str:
    """Return "eager", "numba" or "triton" for a name from `choose`."""
    return name.removesuffix(" or eager")


def load(
    name: str, device: torch.device, module: str, make: Callable[[ModuleType], object], substitute: Callable[[], object]
) -> Any:
    """Return `make(module)` for a module of the named kernels. Under "auto", `substitute()` runs if they fail."""
    library = library_of(name)
    if name == library:
        return make(_kernels(library, module))
    if not (has_numba() if library == "numba" else obstacle(device) is None):
        return substitute()
    return _Guarded(device, make(_kernels(library, module)), substitute)


def load_module(name: str, device: torch.device, module: str, substitute: object) -> Any:
    """Return a module of kernels that keep no state, with the same fallback as `load`."""
    if name == NUMBA_OR_EAGER and has_numba():  # a swapped layer asks at every step of inference
        return _guarded_module(_kernels("numba", module), substitute)
    return load(name, device, module, lambda kernels: kernels, lambda: substitute)


@functools.cache
def _guarded_module(kernels: ModuleType, substitute: object) -> "_Guarded":
    return _Guarded(_CPU, kernels, lambda: substitute)


class _Guarded:
    """Calls the kernels' methods until one fails, and from then on the substitute's.

    A kernel compiles at its first use, which can be in the middle of a loop or of a backward pass.
    """

    def __init__(self, device: torch.device, kernels: object, substitute: Callable[[], object]) -> None:
        self._parts = device, kernels, substitute

    def __getattr__(self, name: str) -> Callable[..., object]:
        device, kernels, substitute = self._parts

        def guarded(*arguments: object) -> object:
            if not _obstacles.get(device):
                try:
                    return getattr(kernels, name)(*arguments)
                except KernelError as error:
                    _give_up(device, str(error))
            return getattr(substitute(), name)(*arguments)

        setattr(self, name, guarded)
        return guarded


@constant_in_a_graph
def has_numba() -> bool:
    """True if the CPU's kernels can run. Warns the first time if Numba is installed and they cannot."""
    return _imports("numba") and not _obstacles.get(_CPU)


@functools.cache
def _imports(name: str) -> bool:
    try:
        _kernels(name, "attention")
    except KernelError as error:
        if not isinstance(error, _NotInstalledError):
            _give_up(_CPU, str(error))
        return False
    return True


def obstacle(device: torch.device) -> str | None:
    """Return why this GPU cannot run the kernels, with a warning the first time, or None if it can."""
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
def _kernels(name: str, module: str) -> ModuleType:
    package, library, advice = _PACKAGES[name]
    path = f"attn_seq2seq_kernels.{package}.{module}"
    try:
        return importlib.import_module(path)
    except Exception as error:  # a broken installation raises anything: an OSError from llvmlite, for one
        message = f"the kernels need {library}, which could not be imported: {error}"
        if isinstance(error, ModuleNotFoundError) and error.name in (name, path):
            raise _NotInstalledError(message + advice) from error
        raise KernelError(message) from error


def _give_up(device: torch.device, cause: str) -> None:
    _obstacles[device] = cause
    message = f"attn_seq2seq is running eager PyTorch on {device}: {cause}."
    if _is_gpu(device):
        message += " With no C compiler, torch itself may also need TORCH_DISABLE_NATIVE_JIT=1."
    warnings.warn(message, RuntimeWarning, stacklevel=2)
