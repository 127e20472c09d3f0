"""Running a kernel on torch's own threads. It is compiled at its first use.

A kernel is a C function of (first task, last task + 1, a pointer to its arguments). That is what torch's
`parallel_for` calls, so no second pool of threads competes with torch's. The arguments are addresses and sizes, so
no shape causes a compile.
"""

import ctypes
import functools
import os
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from ..interface import KernelError
from .compiler import CompiledKernel, compile_kernel

_WORK_PER_TASK = 1 << 16  # multiply-adds that make it worth waking a thread. No measurement is recorded
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True  # OpenMP's threads stay with the parent, and a child that called on them would wait for ever


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _torch_library() -> ctypes.CDLL:
    folder = Path(torch.__file__).parent / "lib"
    for path in folder.glob("*torch_cpu.*"):
        if path.suffix not in (".lib", ".a"):
            return ctypes.CDLL(str(path))
    raise FileNotFoundError(f"there is no torch_cpu library in {folder}")


@functools.cache
def _parallel_for() -> Any:
    """None if this torch has none."""
    try:
        function = _torch_library().torch_parallel_for  # part of torch's stable C interface
    except (OSError, AttributeError) as error:
        message = f"attn_seq2seq's CPU kernels run on one thread, since torch_parallel_for was not found: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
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


class Kernel:
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._failure: Exception | None = None  # kept, since a compile can take seconds to fail
        self.name = function.__name__

    @functools.cached_property
    def compiled(self) -> CompiledKernel:
        if self._failure is None:
            try:
                return compile_kernel(self._function)
            except Exception as error:
                self._failure = error
        cause = f"{type(self._failure).__name__}: {self._failure}"
        raise KernelError(f"Numba could not compile {self.name}: {cause}") from self._failure

    def __call__(self, tasks: int, arguments: bytes) -> None:
        """Either call releases the GIL."""
        compiled = self.compiled
        parallel_for = None if tasks == 1 else _parallel_for()
        if parallel_for is None:
            compiled.call(0, tasks, arguments)
        elif parallel_for(0, tasks, 1, compiled.address, arguments):
            raise KernelError(f"torch could not run {self.name} on {tasks} threads")
