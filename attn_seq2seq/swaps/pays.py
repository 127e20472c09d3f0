"""The one rule for when "auto" takes over a call. A named backend is never weighed; limits on memory hold for all.

It goes by sizes, device and mode, and never by a clock, so that results repeat. Each `may_` question reads as little as
it can, so that a no costs next to nothing. The CPU's thresholds come from the layer sweep of docs/benchmarks.md. The
GPU's are estimates of host time, since no GPU has been timed.
"""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attn_seq2seq_kernels.interface import DTYPES, LARGE_WEIGHT, MOST_THIN_ROWS, UNCACHED_WEIGHT

from ..ops import backends, compat
from ..ops.cells.affine import thin_kernels
from ..ops.modes import autocast_dtype, in_backward, is_capturing

# Torch's BLAS is at its best on Intel's processors, and AMD's rewrite a small gradient faster, so deferral pays later.
_ON_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


class Verdict(enum.Enum):
    NO = enum.auto()
    IN_A_LOOP = enum.auto()  # from its second call before a backward pass, so that a plain MLP pays nothing
    YES = enum.auto()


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
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _threads() -> int:
    """What torch's ops lose is shared among the threads, and what our Python costs is not."""
    return min(torch.get_num_threads(), 8)


def _has_a_plain_size(input: Any) -> bool:
    """Whether it may be asked for `nbytes`, which no tracer records."""
    return not torch.compiler.is_compiling() and type(input) is Tensor and input.layout is torch.strided


def _may_be_thin(input: Any, width: int, elements: int) -> bool:
    """For a weight of so many elements."""
    if not (_has_a_plain_size(input) and input.is_cpu):
        return False
    fewest_rows = 3 if _ON_INTEL else 1 if elements >= UNCACHED_WEIGHT else 2
    size: int = input.nbytes
    return fewest_rows * width * 4 <= size <= MOST_THIN_ROWS * width * 4


def _is_thin(backend: str, rows: int, weight: Tensor) -> bool:
    thin = thin_kernels(backend, weight)
    return thin is not None and rows in thin.row_counts(weight) and autocast_dtype("cpu") is None


def can_wait() -> bool:
    """Not where a step is, or may be, run again: it must take the same route, with nothing known of its loop."""
    return not (compat.has_saved_tensor_hooks() or in_backward())


# Linear layers and embeddings, by the elements of their weight.

_DEFERS_A_LINEAR_FROM = 200_000 if _ON_INTEL else 300_000
_DEFERS_A_THIN_LINEAR_FROM = 190_000
_DEFERS_A_TABLE_FROM = 200_000
_THIN_PAYS_FROM = 2 * LARGE_WEIGHT  # where it gains more than the checks before it cost
_TRAINS_THIN_FROM = _THIN_PAYS_FROM if _ON_INTEL else LARGE_WEIGHT
_FEW_FACTORS = 1 << 16  # elements, which may wait however small their weight is


def may_take_linear(module: Any, input: Any) -> bool:
    elements = module.in_features * module.out_features
    if not torch.is_grad_enabled():
        return elements >= _THIN_PAYS_FROM and _may_be_thin(input, module.in_features, elements)
    if elements >= _DEFERS_A_LINEAR_FROM and _may_have_few_factors(input, module.in_features, module.out_features):
        return True
    if elements >= _TRAINS_THIN_FROM and _may_be_thin(input, module.in_features, elements):
        return True
    return backends.is_named(module.attn_seq2seq_backend) or _could_be_capturing()


def _may_have_few_factors(input: Any, inputs: int, outputs: int) -> bool:
    if not _has_a_plain_size(input):
        return True
    factors = input.nbytes // (4 * inputs) * (inputs + outputs)
    return input.is_cpu and _outweighs_its_factors(inputs * outputs, factors, _DEFERS_A_LINEAR_FROM)


def needs_a_loop(module: Any, input: Any, weight: Any) -> bool:
    """Whether a Linear can do no better than `IN_A_LOOP`, so that its first call need not be weighed."""
    if not torch.is_grad_enabled() or type(input) is not Tensor or type(weight) is not nn.Parameter:
        return False
    elements = module.in_features * module.out_features
    if elements >= _THIN_PAYS_FROM and _may_be_thin(input, module.in_features, elements):
        return False
    return not backends.is_named(module.attn_seq2seq_backend)


def linear(backend: str, input: Tensor, weight: Tensor) -> Verdict:
    if not torch.is_grad_enabled():  # all that there is to gain is the thin product, which has sizes of its own
        return Verdict.YES
    outputs, inputs = weight.shape
    elements = outputs * inputs
    rows = input.numel() // max(inputs, 1)
    factors = rows * (inputs + outputs)
    if not _is_trained(weight) or factors > max(2 * elements, _FEW_FACTORS):
        return Verdict.NO
    if backends.is_named(backend):
        return Verdict.YES
    place = _place(weight)
    if place in (_Place.GPU, _Place.NO_KERNELS) or not can_wait():
        return Verdict.NO
    if place is _Place.GPU_IN_A_GRAPH:
        return Verdict.IN_A_LOOP
    if elements >= _THIN_PAYS_FROM and _is_thin(backend, rows, weight):
        return Verdict.YES
    if _outweighs_its_factors(elements, factors, _DEFERS_A_LINEAR_FROM):
        return Verdict.IN_A_LOOP
    pays_if_thin = _outweighs_its_factors(elements, factors, _DEFERS_A_THIN_LINEAR_FROM)
    return Verdict.IN_A_LOOP if pays_if_thin and _is_thin(backend, rows, weight) else Verdict.NO


def may_take_embedding(module: Any) -> bool:
    if not torch.is_grad_enabled():
        return False
    is_large = module.num_embeddings * module.embedding_dim >= _DEFERS_A_TABLE_FROM
    return is_large or backends.is_named(module.attn_seq2seq_backend) or _could_be_capturing()


def embedding(backend: str, tokens: Tensor, weight: Tensor) -> Verdict:
    factors = tokens.numel() * weight.shape[1]
    if not _is_trained(weight) or factors > max(weight.numel() // 2, _FEW_FACTORS):
        return Verdict.NO
    if backends.is_named(backend):
        return Verdict.YES
    place = _place(weight)
    if place in (_Place.GPU, _Place.NO_KERNELS) or not can_wait():
        return Verdict.NO
    pays = place is _Place.GPU_IN_A_GRAPH or _outweighs_its_factors(weight.numel(), factors, _DEFERS_A_TABLE_FROM)
    return Verdict.IN_A_LOOP if pays else Verdict.NO


def _is_trained(weight: Tensor) -> bool:
    """Not one that a hook makes anew at each call."""
    return weight.is_leaf and weight.requires_grad


def _outweighs_its_factors(elements: int, factors: int, overhead: int) -> bool:
    """Deferring spares a write and an add of the weight's size, and costs two copies of the factors."""
    return elements >= overhead * _threads() + 2 * factors


# Cells, by the width of their state.

_TRAINS_A_CELL_FROM = {_Place.NUMBA: 96 if _ON_INTEL else 192, _Place.CPU_WITHOUT_NUMBA: 320}
_INFERS_A_CELL_FROM = 384  # and it trains there on any number of rows
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_BEATS_ONEDNN_FROM = {_Place.NUMBA: 64, _Place.CPU_WITHOUT_NUMBA: 160}  # it copies `nn.LSTM`'s weights at every call


def may_take_cell(module: Any, input: Any) -> bool:
    if isinstance(module, nn.LSTM) and module.hidden_size >= _BEATS_ONEDNN_FROM[_Place.NUMBA]:
        return True
    if torch.is_grad_enabled():
        if module.hidden_size >= _TRAINS_A_CELL_FROM[_Place.NUMBA] or _could_be_capturing():
            return True
    elif module.hidden_size >= _INFERS_A_CELL_FROM:
        elements = module.attn_seq2seq_cell.gate_count * module.hidden_size**2
        if _may_be_thin(input, module.input_size, elements):
            return True
    return backends.is_named(module.attn_seq2seq_backend)


def cell(module: Any, rows: int, weight_hh: Tensor) -> bool:
    if backends.is_named(module.attn_seq2seq_backend):
        return True
    place = _place(weight_hh)
    is_trained = torch.is_grad_enabled() and _is_trained(weight_hh)
    if place not in _TRAINS_A_CELL_FROM:
        return place is _Place.GPU_IN_A_GRAPH and is_trained
    width: int = module.hidden_size
    if weight_hh.dtype != torch.float32 or not can_wait():  # conversions, or a second run, then eat the gates' gain
        place = _Place.CPU_WITHOUT_NUMBA
    elif isinstance(module, nn.LSTM) and width >= max(_BEATS_ONEDNN_FROM[place], 2 * rows) and _HAS_ONEDNN:
        return True
    if is_trained:
        return width >= _TRAINS_A_CELL_FROM[place] and width >= min(8 * rows, _INFERS_A_CELL_FROM)
    return width >= _INFERS_A_CELL_FROM and _is_thin("auto", rows, weight_hh)


# Attention. Its gain is estimated in seconds of one thread, and set against what our Python costs.


class _Rates(NamedTuple):
    """Nanoseconds saved per element of the keys or values, by what the module would have run."""

    additive: float
    multiply_and_sum: float
    matmul: float


# By place, and by whether gradients are on. A GPU's are the passes over memory that it is spared, at 2 TB/s.
_RATES = {
    (_Place.NUMBA, False): _Rates(2.5, 1.0, 0.1),
    (_Place.NUMBA, True): _Rates(6.0, 4.5, 2.2),
    (_Place.CPU_WITHOUT_NUMBA, False): _Rates(0.4, 1.0, 0.0),
    (_Place.CPU_WITHOUT_NUMBA, True): _Rates(-0.5, 4.5, 1.2),
    (_Place.GPU, False): _Rates(0.008, 0.004, 0.0),
    (_Place.GPU, True): _Rates(0.025, 0.02, 0.008),
}
_MULTIPLY_ADD = {"cpu": 0.025e-9, "other": 0.00005e-9}
_COMPARISON = 1e-9  # per element of a kept copy on a CPU; elsewhere it stalls the device instead
_STALL = 200e-6
_A_FUSED_CALL = 250e-6
_A_CALL_PUT_OFF = 50e-6
_A_WATCHED_CALL = 8e-6
_SMALLEST_ATTENTION = 1 << 15  # elements, under which nothing could pay


def _with_backward(cost: float) -> float:
    return 2 * cost if torch.is_grad_enabled() else cost


def may_take_attention(module: Any, keys: Any) -> bool:
    is_small = _has_a_plain_size(keys) and keys.is_cpu and keys.nbytes < _SMALLEST_ATTENTION * keys.itemsize
    return not is_small or backends.is_named(module.attn_seq2seq_backend)


def attention(backend: str, keys: Tensor, values: Tensor, folded_layers: int, is_kept: bool) -> bool:
    """For a library's. On a GPU one launch stands for several, so there it always pays if its memory is kept."""
    if backends.is_named(backend):
        return True
    place = _place(keys)
    if place in (_Place.GPU, _Place.GPU_IN_A_GRAPH, _Place.NO_KERNELS):
        return place is _Place.GPU_IN_A_GRAPH or (place is _Place.GPU and is_kept)
    if not is_kept:  # each step then copies the keys, or writes their whole gradient
        return place is _Place.NUMBA and folded_layers > 0 and keys.numel() >= (1 << 20) * _threads()
    scores = gain_of_fusing(keys, keys.numel(), is_additive=folded_layers > 0, is_matmul=True)
    return scores + gain_of_fusing(values, values.numel(), is_additive=False, is_matmul=True) > cost_of_a_half()


def fuses_halves(backend: str, like: Tensor) -> bool:
    return backends.is_named(backend) or _place(like) is not _Place.NO_KERNELS


def is_weighed(backend: str, like: Tensor) -> bool:
    """For a named module. In a CUDA graph, what watching it costs is paid only once."""
    return not (backends.is_named(backend) or is_capturing(like.device))


def may_watch(largest: Tensor) -> bool:
    return largest.numel() >= _SMALLEST_ATTENTION


def cost_of_a_half() -> float:
    return _with_backward(_A_FUSED_CALL)


def cost_of_watching(calls: int, put_off: int, halves: int) -> float:
    return calls * _A_WATCHED_CALL + _with_backward(put_off * _A_CALL_PUT_OFF) + halves * cost_of_a_half()


def gain_of_fusing(like: Tensor, elements: int, is_additive: bool, is_matmul: bool) -> float:
    place = _place(like)
    rates = _RATES.get((place, torch.is_grad_enabled()), _RATES[_Place.GPU, torch.is_grad_enabled()])
    rate = rates.additive if is_additive else rates.matmul if is_matmul else rates.multiply_and_sum
    return rate * 1e-9 * elements / (_threads() if like.is_cpu else 1)


def gain_of_hoisting(input: Tensor, multiply_adds: int, compares: bool) -> float:
    products = 3 if torch.is_grad_enabled() else 1
    if input.is_cpu:
        gain = products * multiply_adds * _MULTIPLY_ADD["cpu"] / _threads()
        return gain - input.numel() * _COMPARISON if compares else gain
    gain = products * multiply_adds * _MULTIPLY_ADD["other"]
    return gain - _STALL if compares else gain
