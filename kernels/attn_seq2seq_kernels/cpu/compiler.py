"""From a Python function to machine code, through the cache."""

import contextlib
import ctypes
import logging
import marshal
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numba
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic, register_jitable

from . import cache

_SIGNATURE = types.void(types.int64, types.int64, types.voidptr)
_C_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
_OPTIONS = {"error_model": "numpy", "_nrt": False}  # a kernel neither raises nor allocates

# Plain Python on the host, and compiled into any kernel that calls it.
device_function: Callable[[Any], Any] = register_jitable(no_cfunc_wrapper=True, **_OPTIONS)


@intrinsic
def keep_out_of_line(_: Any) -> Any:
    """For a function with a loop and many callers. A copy in each would only lengthen the compile."""
    return types.void(), lambda context, builder, *_: builder.function.attributes.add("noinline")


@intrinsic
def keep_in_line(_: Any) -> Any:
    """For a function that must see its caller's constants."""
    return types.void(), lambda context, builder, *_: builder.function.attributes.add("alwaysinline")


class CompiledKernel(NamedTuple):
    address: int
    call: Callable[[int, int, bytes], None]
    library: Any  # which owns the code


def full_name(function: Any) -> str:
    """With what it closes over, since that is all that tells the variants of one function apart."""
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    parts = [full_name(value) if callable(value) else str(value) for value in captured]
    return "_".join([function.__name__, *parts])


def compile_kernel(function: Callable[..., None]) -> CompiledKernel:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    name = f"{function.__module__.rpartition('.')[2]}.{full_name(function)}"
    with global_compiler_lock, _quiet():
        cached = _load(name)
        return _compile(name, function) if cached is None else cached


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Numba logs megabytes at the level DEBUG. While we hold its lock, no compile of the user's can miss its log."""
    logger = logging.getLogger("numba")
    level = logger.level
    logger.setLevel(max(logger.getEffectiveLevel(), logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def _load(name: str) -> CompiledKernel | None:
    contents = cache.read(name)
    if contents is None:
        return None
    try:
        symbol, code = marshal.loads(contents)
        context = cpu_target.target_context
        context.refresh()  # defines the symbols that the code refers to
        library = context.codegen().unserialize_library(code)
        address = library.get_pointer_to_function(symbol)
    except Exception:  # Numba may change these, which are not public
        return None
    return CompiledKernel(address, _C_FUNCTION(address), library) if address else None


def _compile(name: str, function: Callable[..., None]) -> CompiledKernel:
    function.__qualname__ = name  # the symbol is made from it, and must differ from those that other processes cached
    compiled = numba.cfunc(_SIGNATURE, **_OPTIONS)(function)
    with contextlib.suppress(Exception):  # as in `_load`
        cache.write(name, marshal.dumps((compiled.native_name, compiled._library.serialize_using_object_code())))
    return CompiledKernel(compiled.address, _C_FUNCTION(compiled.address), compiled)
