"""A GRU's gates, in one launch each way. The matmuls stay with torch. This module is an `interface.Gates`.

One program owns a block of one row's hidden units. As in `nn.GRU`, with i and h the two matmuls' results:

    r = sigmoid(i_r + h_r)    z = sigmoid(i_z + h_z)    n = tanh(i_n + r * h_n)    new = n + z * (hidden - n)
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import GateGradients, State
from . import tiles
from .blocks import load_vector
from .launch import SMALL_KERNEL, Launch, Site, plan
from .scores import tanh


@triton.jit
def _load(pointer: tl.tensor, stride: tl.tensor, units: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return load_vector(pointer, stride, units, WIDTH).to(tl.float32)


@triton.jit
def _gates(from_input: tl.tensor, from_hidden: tl.tensor, units: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    start = tl.program_id(0).to(tl.int64) * (3 * WIDTH)
    from_input += start
    from_hidden += start
    reset = tl.sigmoid(_load(from_input, 1, units, WIDTH) + _load(from_hidden, 1, units, WIDTH))
    update = tl.sigmoid(_load(from_input + WIDTH, 1, units, WIDTH) + _load(from_hidden + WIDTH, 1, units, WIDTH))
    recalled = _load(from_hidden + 2 * WIDTH, 1, units, WIDTH)
    candidate = tanh(_load(from_input + 2 * WIDTH, 1, units, WIDTH) + reset * recalled, False)
    return reset, update, recalled, candidate


@triton.jit(do_not_specialize=["hidden_b"], do_not_specialize_on_alignment=["hidden_h"])
def gru_forward(
    from_input: tl.tensor, from_hidden: tl.tensor, hidden: tl.tensor, new_hidden: tl.tensor,
    hidden_b: tl.int64, hidden_h: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    units = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _, update, _, candidate = _gates(from_input, from_hidden, units, WIDTH)
    previous = _load(hidden + row * hidden_b, hidden_h, units, WIDTH)
    tl.store(new_hidden + row * WIDTH + units, candidate + update * (previous - candidate), units < WIDTH)


@triton.jit(do_not_specialize=["hidden_b", "upstream_b", "upstream_h"], do_not_specialize_on_alignment=["hidden_h"])
def gru_backward(
    from_input: tl.tensor, from_hidden: tl.tensor, hidden: tl.tensor, upstream: tl.tensor,
    grad_from_input: tl.tensor, grad_from_hidden: tl.tensor, grad_hidden: tl.tensor,
    hidden_b: tl.int64, hidden_h: tl.tensor, upstream_b: tl.int64, upstream_h: tl.int64,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    units = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = units < WIDTH
    reset, update, recalled, candidate = _gates(from_input, from_hidden, units, WIDTH)
    previous = _load(hidden + row * hidden_b, hidden_h, units, WIDTH)
    grad_new = _load(upstream + row * upstream_b, upstream_h, units, WIDTH)
    grad_candidate = grad_new * (1.0 - update) * (1.0 - candidate * candidate)
    grad_update = grad_new * (previous - candidate) * update * (1.0 - update)
    grad_reset = grad_candidate * recalled * reset * (1.0 - reset)
    at = row * (3 * WIDTH) + units
    tl.store(grad_from_input + at, grad_reset, inside)
    tl.store(grad_from_input + at + WIDTH, grad_update, inside)
    tl.store(grad_from_input + at + 2 * WIDTH, grad_candidate, inside)
    tl.store(grad_from_hidden + at, grad_reset, inside)
    tl.store(grad_from_hidden + at + WIDTH, grad_update, inside)
    tl.store(grad_from_hidden + at + 2 * WIDTH, grad_candidate * reset, inside)
    tl.store(grad_hidden + row * WIDTH + units, grad_new * update, inside)


def forward(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (hidden,) = state
    tensors = (from_input.contiguous(), from_hidden.contiguous(), hidden)
    new_hidden = hidden.new_empty(size=hidden.shape)
    plan(_plan, (tensors,))(*tensors, new_hidden)
    return (new_hidden,)


def backward(from_input: Tensor, from_hidden: Tensor, state: State, upstream: State) -> GateGradients:
    (hidden,) = state
    tensors = (from_input.contiguous(), from_hidden.contiguous(), hidden, *upstream)
    grad_from_input, grad_from_hidden = torch.empty_like(tensors[0]), torch.empty_like(tensors[1])
    grad_hidden = hidden.new_empty(size=hidden.shape)
    plan(_plan, (tensors,))(*tensors, grad_from_input, grad_from_hidden, grad_hidden)
    return GateGradients(grad_from_input, grad_from_hidden, (grad_hidden,))


def _plan(site: Site, tensors: Sequence[Tensor]) -> Launch:
    _, _, *strided = tensors
    kernel = gru_forward if len(strided) == 1 else gru_backward
    rows, width = strided[0].shape
    block = min(tiles.power_of_two(width), 256)
    strides = [stride for tensor in strided for stride in tensor.stride()]
    return Launch(site, kernel, (rows, tiles.ceil_div(width, block), 1), SMALL_KERNEL, *strides, width, block)
