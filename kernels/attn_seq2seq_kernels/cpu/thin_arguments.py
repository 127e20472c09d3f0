"""What every kernel of the thin product is given."""

import ctypes
from typing import NamedTuple

from .launch import record


class ThinArguments(NamedTuple):
    """The sizes and addresses of a thin product. Every tensor is contiguous."""

    rows: int
    outputs: int
    inputs: int
    tasks: int
    weight: int  # (outputs, inputs)
    bias: int  # read only in forward
    bias_stride: int
    given: int
    result: int
    scratch: int  # its module's `scratch_floats` for each task


pack_arguments, read_arguments = record(ThinArguments)

_ZERO = ctypes.c_float(0)
NO_BIAS = ctypes.addressof(_ZERO), 0  # an address and a stride
NO_SCRATCH = 0
