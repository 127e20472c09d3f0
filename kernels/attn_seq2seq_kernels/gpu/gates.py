"""What the cells' kernels share. One program owns a block of one row's hidden units; the matmuls stay with torch."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .blocks import load_vector
from .launch import SMALL_KERNEL, Launch, Site, plan

_kernels: dict[Callable[..., None], Any] = {}  # by their functions, which hash faster


@triton.jit
def own_units(BLOCK: tl.constexpr) -> tl.tuple:
    """(row, units)"""
    return tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load_units(pointer: tl.tensor, stride: tl.tensor, units: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return load_vector(pointer, stride, units, WIDTH).to(tl.float32)


def launch(
    kernel: Any, from_input: Tensor, from_hidden: Tensor, strided: Sequence[Tensor], results: Sequence[Tensor]
) -> None:
    """The kernel takes these tensors, the strides of those that have any, the width and the block."""
    tensors = (from_input.contiguous(), from_hidden.contiguous(), *strided)
    _kernels[kernel.fn] = kernel
    plan(_plan, (tensors,), kernel.fn)(*tensors, *results)


def _plan(site: Site, tensors: Sequence[Tensor], function: Callable[..., None]) -> Launch:
    _, _, *strided = tensors
    rows, width = strided[0].shape
    block = min(tiles.power_of_two(width), 256)  # the cap has not been timed on a GPU
    strides = [stride for tensor in strided for stride in tensor.stride()]
    return Launch(
        site, _kernels[function], (rows, tiles.ceil_div(width, block), 1), SMALL_KERNEL, *strides, width, block
    )
