"""Decide whether "auto" takes over a call. A named backend always does, within the limits on memory.

The rule goes by sizes, device and mode, and never by a clock, so that results repeat. Each `may_` function is a first
test that costs next to nothing. Unless a comment says otherwise, the CPU's thresholds were measured with the layer
sweep of docs/benchmarks.md, on AMD's and Intel's processors. The GPU's are estimates, since no GPU has been timed.
"""

import enum
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from attn_seq2seq_kernels.interface import DTYPES, LARGE_WEIGHT, MOST_THIN_ROWS, UNCACHED_WEIGHT
from attn_seq2seq_kernels.maker import IS_INTEL

from ..ops import backends, compat, gate
from ..ops.cells.affine import thin_kernels, thin_row_counts
from ..ops.cells.step import Cell
from ..ops.modes import autocast_dtype, in_backward, is_capturing, is_recording

TOO_SMALL = "no gain is expected at these sizes"


class Verdict(enum.Enum):
    NO = enum.auto()
    IN_A_LOOP = enum.auto()  # from its second call before a backward pass, so that a plain MLP loses nothing
    YES = enum.auto()


NO, IN_A_LOOP, YES = Verdict  # since a member of an enum is slow to look up


class _Place(enum.IntEnum):
    NUMBA = enum.auto()
    CPU_WITHOUT_NUMBA = enum.auto()
    GPU = enum.auto()  # a step's cost is host time, which our layers add to
    GPU_IN_A_GRAPH = enum.auto()  # host time is free
    NO_KERNELS = enum.auto()


def _place(tensor: Tensor) -> _Place:
    if tensor.is_cpu:
        return _Place.NUMBA if tensor.dtype in DTYPES and backends.has_numba() else _Place.CPU_WITHOUT_NUMBA
    library = backends.library_of(backends.choose("auto", tensor.device, tensor.dtype))
    if library == "triton":
        return _Place.GPU_IN_A_GRAPH if is_capturing(tensor.device) else _Place.GPU
    return _Place.NO_KERNELS


def _could_be_capturing() -> bool:
    return torch.cuda.is_initialized() and (is_recording() or torch.cuda.is_current_stream_capturing())


def _threads() -> int:
    """Return the number by which a gain is divided: torch's ops are shared among the threads, and our Python is not."""
    return min(torch.get_num_threads(), 8)  # the cap is not measured


def _has_a_plain_size(input: object) -> bool:
    """True if the input may be asked for `nbytes`, which no tracer records."""
    return not torch.compiler.is_compiling() and type(input) is Tensor and input.layout is torch.strided


def _thin_rows(elements: int) -> range:
    """Return the row counts at which the thin product gains more than its checks cost, for a weight of this size."""
    return range(3 if IS_INTEL else 1 if elements >= UNCACHED_WEIGHT else 2, MOST_THIN_ROWS + 1)


def _may_be_thin(input: Tensor, width: int, elements: int) -> bool:
    if not (_has_a_plain_size(input) and input.is_cpu):
        return False
    return input.nbytes // (4 * width) in _thin_rows(elements)


def _is_thin(backend: str, rows: int, weight: Tensor) -> bool:
    thin = thin_kernels(backend, weight)
    return thin is not None and rows in thin.row_counts(weight) and autocast_dtype("cpu") is None


def why_not(like: Tensor) -> str:
    """Explain why a call on such a tensor was left to torch."""
    if not gate.is_ordinary(like) or gate.is_traced():
        return "it runs under a tracer, or its tensors are not plain ones"
    place = _place(like)
    if place is _Place.NO_KERNELS:
        return f"there are no kernels for {like.dtype} on {like.device}"
    if place is _Place.GPU:
        return "on a GPU it would add more host time than it saves; try cuda_graph=True"
    return TOO_SMALL if can_defer_gradients() else "it is checkpointed, or runs under other hooks on saved tensors"


def can_defer_gradients() -> bool:
    """False under checkpointing, whose second run must take the same route with nothing known of its loop."""
    return not (compat.has_saved_tensor_hooks() or in_backward())


# Linear layers and embeddings, by the elements of their weight.

# AMD's processors rewrite a small gradient faster than Intel's, so there deferring it needs a larger weight.
_DEFERS_A_LINEAR_FROM = 200_000 if IS_INTEL else 300_000
_DEFERS_A_TABLE_FROM = 200_000  # the sweep has no embedding, and no measurement is recorded
_DEFERS_A_THIN_LINEAR_FROM = 190_000
_THIN_PAYS_FROM = 2 * LARGE_WEIGHT  # where it gains more than the checks before it cost
_TRAINS_THIN_FROM = _THIN_PAYS_FROM if IS_INTEL else LARGE_WEIGHT
_TRAINS_A_LINEAR_FROM = min(_DEFERS_A_LINEAR_FROM, _TRAINS_THIN_FROM)
_FEW_FACTORS = 1 << 16  # elements, which may be deferred however small their weight is; not measured


def linear(backend: str, elements: int, input: Tensor, weight: Tensor) -> Verdict:
    """Decide on a linear layer's call. Most are declined by `elements` alone, which is the weight's size."""
    is_training = torch.is_grad_enabled()
    if not is_training and elements < _THIN_PAYS_FROM:  # all that there is to gain is the thin product
        return NO
    is_named = backends.is_named(backend)
    if elements < _TRAINS_A_LINEAR_FROM and not (is_named or _could_be_capturing()):
        return NO
    if not _are_plain(input, weight) or weight.dim() != 2 or (is_training and not _is_trained(weight)):
        return NO
    shape = weight.shape
    rows = input.numel() // max(shape[1], 1)
    if not is_training:
        return YES if input.is_cpu and rows in _thin_rows(elements) else NO
    if is_named:
        return YES if rows * sum(shape) <= max(2 * elements, _FEW_FACTORS) else NO
    if not can_defer_gradients():
        return NO
    is_fp32 = weight.dtype == torch.float32 and weight.is_contiguous() and autocast_dtype("cpu") is None
    return _linear_in_training(shape, rows, _place(weight), is_fp32, _threads())


@functools.lru_cache(maxsize=4096)
def _linear_in_training(shape: torch.Size, rows: int, place: _Place, is_fp32: bool, threads: int) -> Verdict:
    elements = shape.numel()
    factors = rows * sum(shape)
    if place in (_Place.GPU, _Place.NO_KERNELS) or factors > max(2 * elements, _FEW_FACTORS):
        return NO
    if place is _Place.GPU_IN_A_GRAPH:
        return IN_A_LOOP
    may_be_thin = is_fp32 and place is _Place.NUMBA and elements >= _TRAINS_THIN_FROM and rows in _thin_rows(elements)
    is_thin = may_be_thin and rows in thin_row_counts(shape)
    if is_thin and elements >= _THIN_PAYS_FROM:
        return YES
    overhead = _DEFERS_A_THIN_LINEAR_FROM if is_thin else _DEFERS_A_LINEAR_FROM
    return IN_A_LOOP if _outweighs_its_factors(elements, factors, overhead * threads) else NO


def embedding(backend: str, elements: int, tokens: Tensor, weight: Tensor) -> Verdict:
    """Decide on a lookup in a table of so many elements."""
    if not torch.is_grad_enabled():
        return NO
    is_named = backends.is_named(backend)
    if elements < _DEFERS_A_TABLE_FROM and not (is_named or _could_be_capturing()):
        return NO
    if not _are_plain(tokens, weight) or weight.dim() != 2 or not _is_trained(weight):
        return NO
    factors = tokens.numel() * weight.shape[1]
    if factors > max(elements // 2, _FEW_FACTORS):
        return NO
    if is_named:
        return YES
    place = _place(weight)
    if place in (_Place.GPU, _Place.NO_KERNELS) or not can_defer_gradients():
        return NO
    overhead = _DEFERS_A_TABLE_FROM * _threads()
    pays = place is _Place.GPU_IN_A_GRAPH or _outweighs_its_factors(elements, factors, overhead)
    return IN_A_LOOP if pays else NO


def _are_plain(input: Tensor, weight: Tensor) -> bool:
    """True if the tensors' sizes may be read, which a tracer would record."""
    is_plain = type(input) is Tensor and type(weight) in (nn.Parameter, Tensor)
    return is_plain and not input.is_nested and not gate.is_traced()


def _is_trained(weight: Tensor) -> bool:
    """False for a frozen weight, and for one that a hook makes anew at each call."""
    return weight.is_leaf and weight.requires_grad


def _outweighs_its_factors(elements: int, factors: int, overhead: int) -> bool:
    """True if deferring gains: it spares a write and an add of the weight's size, but copies the factors twice."""
    return elements >= overhead + 2 * factors


# Cells, by the width of their state.

_TRAINS_A_CELL_FROM = {_Place.NUMBA: 96 if IS_INTEL else 192, _Place.CPU_WITHOUT_NUMBA: 320}
_INFERS_A_CELL_FROM = 384
_TRAINS_ON_ANY_ROWS_FROM = 384  # a narrower cell gains only with 8 units for each row
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_BEATS_ONEDNN_FROM = {_Place.NUMBA: 64, _Place.CPU_WITHOUT_NUMBA: 160}  # it copies `nn.LSTM`'s weights at every call
# With AVX-512, oneDNN wins on a narrow LSTM's large batch: ours had 0.78 to 0.99 of its speed, on a Zen 5.
_ONEDNN_WINS_FROM = 8192 if torch.backends.cpu.get_cpu_capability() == "AVX512" else math.inf  # elements of the state
_ONEDNN_WINS_BELOW_WIDTH = 384
_LEAST_LSTM = min(_BEATS_ONEDNN_FROM.values())
_LEAST_TRAINED_CELL = min(_TRAINS_A_CELL_FROM.values())


def may_take_cell(backend: str, kind: Cell, module: nn.RNNBase | nn.RNNCellBase, input: Tensor) -> bool:
    width = module.hidden_size
    if width >= _LEAST_LSTM and isinstance(module, nn.LSTM):
        return True
    if torch.is_grad_enabled():
        if width >= _LEAST_TRAINED_CELL or _could_be_capturing():
            return True
    elif width >= _INFERS_A_CELL_FROM:
        elements = kind.gate_count * width**2
        if _may_be_thin(input, module.input_size, elements):
            return True
    return backends.is_named(backend)


def cell(backend: str, rows: int, weight_hh: Tensor, replaces_onednn: bool) -> bool:
    if backends.is_named(backend):
        return True
    place = _place(weight_hh)
    is_trained = torch.is_grad_enabled() and _is_trained(weight_hh)
    if place not in _TRAINS_A_CELL_FROM:
        return place is _Place.GPU_IN_A_GRAPH and is_trained
    width = weight_hh.shape[-1]
    # Conversions, or a checkpoint's second run, use up what the fused gates gain.
    if weight_hh.dtype != torch.float32 or not can_defer_gradients():
        place = _Place.CPU_WITHOUT_NUMBA
    elif replaces_onednn and _HAS_ONEDNN:
        if rows * width >= _ONEDNN_WINS_FROM and width < _ONEDNN_WINS_BELOW_WIDTH:
            return False
        if width >= max(_BEATS_ONEDNN_FROM[place], 2 * rows):
            return True
    if is_trained:
        return width >= _TRAINS_A_CELL_FROM[place] and width >= min(8 * rows, _TRAINS_ON_ANY_ROWS_FROM)
    return width >= _INFERS_A_CELL_FROM and _is_thin("auto", rows, weight_hh)


# Attention. Its gain is estimated in seconds of one thread, and set against what our Python costs.


class _Rates(NamedTuple):
    """`_Rates` holds the nanoseconds saved per element of the keys or values, by what the module would have run."""

    additive: float
    multiply_and_sum: float
    matmul: float


# By place, and by whether gradients are on. A GPU's are the passes over memory that it is spared, at 2 TB/s. The layer
# sweep has no attention, and no measurement is recorded for the CPU's rates, `_MULTIPLY_ADD` or `_A_FUSED_CALL`.
_RATES = {
    (_Place.NUMBA, False): _Rates(2.5, 1.0, 0.1),
    (_Place.NUMBA, True): _Rates(6.0, 4.5, 2.2),
    (_Place.CPU_WITHOUT_NUMBA, False): _Rates(0.4, 1.0, 0.0),
    (_Place.CPU_WITHOUT_NUMBA, True): _Rates(-0.5, 4.5, 1.2),
    (_Place.GPU, False): _Rates(0.008, 0.004, 0.0),
    (_Place.GPU, True): _Rates(0.025, 0.02, 0.008),
}
_MULTIPLY_ADD = {"cpu": 0.025e-9, "other": 0.00005e-9}  # seconds
_CHECKSUM = 0.2e-9  # per element and step, as the captioning style showed on a Zen 3
_A_FUSED_CALL = 250e-6  # of a library's attention, with the checks before it
_A_TRACED_HALF = 60e-6  # this and the next are estimates, under which the tutorial's style gains on a Zen 3
_A_HOISTED_CALL = 30e-6
_SMALLEST_ATTENTION = 1 << 15  # elements, under which these rates could never cover those costs
_UNKEPT_ATTENTION_FROM = 1 << 20  # elements of keys per thread, where no memory is kept. No measurement is recorded


def _with_backward(cost: float) -> float:
    return 2 * cost if torch.is_grad_enabled() else cost


def may_take_attention(backend: str, keys: Tensor) -> bool:
    is_small = _has_a_plain_size(keys) and keys.is_cpu and keys.nbytes < _SMALLEST_ATTENTION * keys.itemsize
    return not is_small or backends.is_named(backend)


def attention(backend: str, keys: Tensor, values: Tensor, is_additive: bool, is_kept: bool) -> bool:
    """Decide whether to fuse a library's attention. On a GPU that saves launches, if its memory is kept."""
    if backends.is_named(backend):
        return True
    place = _place(keys)
    if place in (_Place.GPU, _Place.GPU_IN_A_GRAPH, _Place.NO_KERNELS):
        return place is _Place.GPU_IN_A_GRAPH or (place is _Place.GPU and is_kept)
    if not is_kept:  # each step then copies the keys, or writes their whole gradient
        return place is _Place.NUMBA and is_additive and keys.numel() >= _UNKEPT_ATTENTION_FROM * _threads()
    scores = _gain_of_fusing(keys, keys.numel(), is_additive, is_matmul=True)
    weighted_sum = _gain_of_fusing(values, values.numel(), is_additive=False, is_matmul=True)
    return scores + weighted_sum > _with_backward(_A_FUSED_CALL)


def may_trace(backend: str, largest: Tensor) -> bool:
    """True if a step with no larger tensor could gain. On a GPU any may be captured, so each is traced."""
    return backends.is_named(backend) or not largest.is_cpu or largest.numel() >= _SMALLEST_ATTENTION


def has_kernels(backend: str, like: Tensor) -> bool:
    return backends.is_named(backend) or _place(like) is not _Place.NO_KERNELS


def half(backend: str, like: Tensor, elements: int, is_additive: bool, is_matmul: bool) -> bool:
    """Decide whether to fuse a traced score or weighted sum, over keys or values of so many elements."""
    if backends.is_named(backend) or is_capturing(like.device):
        return True
    return _gain_of_fusing(like, elements, is_additive, is_matmul) > _with_backward(_A_TRACED_HALF)


def hoisting(backend: str, like: Tensor, elements: int, multiply_adds: int) -> bool:
    """Decide whether to project a steady input of so many elements once per loop."""
    if backends.is_named(backend) or is_capturing(like.device):
        return True
    products = 3 if torch.is_grad_enabled() else 1
    if not like.is_cpu:
        return products * multiply_adds * _MULTIPLY_ADD["other"] > _with_backward(_A_HOISTED_CALL)
    gain = (products * multiply_adds * _MULTIPLY_ADD["cpu"] - elements * _CHECKSUM) / _threads()
    return gain > _with_backward(_A_HOISTED_CALL)


def _gain_of_fusing(like: Tensor, elements: int, is_additive: bool, is_matmul: bool) -> float:
    rates = _RATES.get((_place(like), torch.is_grad_enabled()), _RATES[_Place.GPU, torch.is_grad_enabled()])
    rate = rates.additive if is_additive else rates.matmul if is_matmul else rates.multiply_and_sum
    return rate * 1e-9 * elements / (_threads() if like.is_cpu else 1)
