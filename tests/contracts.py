"""What the CPU's kernels assume of their tensors, written down apart from the gate. An overrun seldom crashes."""

import contextlib
import functools

import pytest
import torch

from attn_seq2seq_kernels.interface import KernelError
from machine import HAS_GPU
from oracle import CHANGES

_ON_NUMBA = [pytest.mark.numba, pytest.mark.skipif(HAS_GPU, reason="the inputs are on a GPU")]
# The gate is the same for both, and the interpreter is slow.
every_change = pytest.mark.parametrize(
    ("backend", "change"),
    [
        *(pytest.param("numba", change, id=f"numba-{name}", marks=_ON_NUMBA) for name, change in CHANGES.items()),
        pytest.param("triton", CHANGES["narrower"], id="triton-narrower", marks=pytest.mark.kernels),
    ],
    indirect=["backend"],
)


@contextlib.contextmanager
def may_be_refused():
    """Any exception will do, but for the one by which the interpreter reports an overrun."""
    try:
        yield
    except KernelError:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
        pass


def _attention_source(attention):
    """Whether the tensors still have the sizes and addresses that were noted when they were laid out."""
    sizes = attention._shared
    keys, values, *_ = attention._held
    source = attention._source
    leading = (sizes.batch, sizes.heads) if source.has_heads else (sizes.batch,)
    return (
        keys.shape == (*leading, sizes.source_length, sizes.key_width)
        and values.shape == (*leading, sizes.source_length, sizes.value_width)
        and keys.dtype == values.dtype == torch.float32
        and (keys.data_ptr(), values.data_ptr()) == (sizes.keys.address, sizes.values.address)
        and (source.vector is None or source.vector.shape[-1] == sizes.key_width)
        and (source.feature_weight is None or source.feature_weight.shape[-2] == sizes.key_width)
        and (source.lengths is None or source.lengths.shape == (sizes.batch,))
    )


def _attention_forward(attention, step):
    sizes = attention._shared
    query, features, _ = step
    width = sizes.source_length if attention._options.part == "sum" else sizes.key_width
    return (
        _attention_source(attention)
        and (len(query), query.shape[-1]) == (sizes.batch, width)
        and (features is None or features.shape == (*query.shape[:-1], sizes.source_length, sizes.feature_width))
    )


def _attention_backward(attention, step, saved, upstream, _):
    from attn_seq2seq_kernels.interface import result_shapes

    query, _, _ = step
    shapes = result_shapes(attention._source, query, attention._options)
    pairs = zip((*upstream, saved), shapes, strict=True)
    return _attention_forward(attention, step) and all(given is None or given.shape == shape for given, shape in pairs)


def _attention_factors(attention, factors):
    fits = factors.shape[-1] == attention._source.factor_row.width and len(factors) == attention._shared.batch
    return fits and _attention_source(attention)


def _gates(count, from_input, from_hidden, state, upstream=()):
    rows, width = state[0].shape
    gates_fit = from_input.shape == from_hidden.shape == (rows, count * width)
    return gates_fit and all(part.shape == (rows, width) for part in (*state, *upstream))


def _product(axis, rows, weight, bias=None):
    return (
        rows.shape[-1] == weight.shape[axis]
        and rows.dtype == weight.dtype == torch.float32
        and weight.is_contiguous()
        and (bias is None or (bias.shape, bias.stride(), bias.dtype) == (weight.shape[:1], (1,), torch.float32))
    )


def watch_cpu_kernels(monkeypatch):
    """A list of the calls that broke their contract. Those are stopped before they reach a kernel."""
    from attn_seq2seq_kernels.cpu import attention, gru, lstm, thin

    faults = []

    def watch(owner, name, is_sound):
        function = getattr(owner, name)

        def watched(*arguments):
            faults.append(f"{owner.__name__}.{name}")
            assert is_sound(*arguments)
            faults.pop()
            return function(*arguments)

        monkeypatch.setattr(owner, name, watched)

    watch(attention.NumbaAttention, "forward", _attention_forward)
    watch(attention.NumbaAttention, "backward", _attention_backward)
    watch(attention.NumbaAttention, "additive_gradients", _attention_factors)
    for name in ("forward", "backward"):
        watch(gru, name, functools.partial(_gates, 3))
        watch(lstm, name, functools.partial(_gates, 4))
    watch(thin, "forward", functools.partial(_product, 1))
    watch(thin, "backward", functools.partial(_product, 0))
    return faults
