"""Compiling a kernel at its first use, and running it on torch's own threads.

A kernel is a C function of (first task, last task + 1, a pointer to its arguments). That is what torch's
`parallel_for` calls, so no second pool of threads competes with torch's. The arguments are addresses and sizes, so
no shape causes a compile.
"""

import ctypes
import functools
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types
from numba.extending import intrinsic, register_jitable
from torch import Tensor

_WORK_PER_TASK = 1 << 16  # multiply-adds; with fewer, waking a thread costs more than it saves
_KERNEL = types.void(types.int64, types.int64, types.voidptr)
_forked = False

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # a kernel neither raises nor allocates
# Plain Python on the host, and compiled into any kernel that calls it.
device_function: Callable[[Any], Any] = register_jitable(no_cfunc_wrapper=True, **_OPTIONS)


@intrinsic
def keep_out_of_line(_: Any) -> Any:
    """For a function with a loop and many callers. A copy in each would only lengthen the compile."""
    return types.void(), lambda context, builder, *_: builder.function.attributes.add("noinline")


def _note_fork() -> None:
    global _forked
    _forked = True  # OpenMP's threads stay with the parent, and a child that called on them would wait for ever


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def _parallel_for() -> Any:
    library = next(
        path for path in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*") if path.suffix not in (".lib", ".a")
    )
    function = ctypes.CDLL(str(library)).torch_parallel_for  # part of torch's stable C interface
    function.argtypes = (ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p)
    return function


def count_tasks(units: int, work: int) -> int:
    """How many threads should share this many independent units."""
    return 1 if _forked else max(1, min(torch.get_num_threads(), units, work // _WORK_PER_TASK))


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def record(fields: Any) -> tuple[Callable[..., bytes], Any]:
    """(pack it, flattened, on the host; read it in a kernel), for a NamedTuple of ints, floats and such NamedTuples."""
    kind = _numba_type(fields)

    @intrinsic
    def read(_: Any, pointer: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return builder.load(builder.bitcast(values[0], context.get_value_type(kind).as_pointer()))

        return kind(pointer), generate

    return struct.Struct(_format(fields)).pack, read


def _numba_type(field: Any) -> Any:
    if field in (int, float):
        return types.int64 if field is int else types.float64
    return types.BaseTuple.from_types([_numba_type(part) for part in field.__annotations__.values()], field)


def _format(field: Any) -> str:
    if field in (int, float):
        return "q" if field is int else "d"
    return "".join(map(_format, field.__annotations__.values()))


@functools.cache
def _source_checksum() -> int:
    here = Path(__file__).parent
    return zlib.crc32(b"".join(path.read_bytes() for path in (*sorted(here.glob("*.py")), here.parent / "rows.py")))


class Kernel:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self.name = function.__name__

    @functools.cached_property
    def compiled(self) -> Any:
        # Numba would notice a change in the kernel's own file, but not in the functions that it calls.
        self._function.__qualname__ = f"{self.name}_{_source_checksum():x}"
        try:
            return numba.cfunc(_KERNEL, cache=True, **_OPTIONS)(self._function)
        except RuntimeError:  # there is no folder that Numba may write to
            return numba.cfunc(_KERNEL, **_OPTIONS)(self._function)

    def __call__(self, tasks: int, arguments: bytes) -> None:
        """Either call releases the GIL."""
        compiled = self.compiled
        if tasks == 1:
            compiled.ctypes(0, 1, arguments)
        elif _parallel_for()(0, tasks, 1, compiled.address, arguments):
            raise RuntimeError(f"torch could not run {self.name} on {tasks} threads")
