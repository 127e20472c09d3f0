"""Select from a batch of sources, and choose a backend and prepare the batch for it."""

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Backend, Options, Source

from .. import backends, compat
from ..modes import cast
from . import eager, eager_variants, reference

# With more dot queries per source, "auto" uses matmuls, which read the keys once. No measurement is recorded.
_MATMUL_QUERIES = 16


def swap_batch_and_positions(source: Source) -> Source:
    values = None if source.values is None else source.values.transpose(0, 1)
    return source.replace(keys=source.keys.transpose(0, 1), values=values)


def select(source: Source, index: slice | Tensor) -> Source:
    """Return the indexed sources of a batch that is batch first."""
    return source.replace(
        keys=source.keys[index],
        values=None if source.values is None else source.values[index],
        lengths=None if source.lengths is None else source.lengths[index],
        keep_mask=None if source.keep_mask is None else source.keep_mask[index],
    )


def choose_backend(requested: str, source: Source, dtype: torch.dtype, query: Tensor) -> str:
    """Return the backend for this step, named as by `backends.choose`."""
    keys = source.keys
    values = source.summed
    name = backends.choose(requested, keys.device, dtype, max(keys.shape[-1], values.shape[-1]), source.feature_width)
    weight = source.feature_weight
    if not (query.numel() and keys.numel() and values.numel() and (weight is None or weight.numel())):
        return "eager"  # there is nothing to launch
    suits_matmuls = source.vector is None and query.dim() == keys.dim() and query.shape[-2] > _MATMUL_QUERIES
    return "eager" if suits_matmuls and backends.resolve(requested) == "auto" else name


def prepare(source: Source, backend: str | None, dtype: torch.dtype) -> Source:
    """Return the source as a backend takes it, or the reference if None. It may be checkpointed, so saves nothing."""
    if source.vector is not None and source.has_heads:
        heads = source.keys.shape[1]
        weight = source.feature_weight
        bias = source.bias
        source = source.replace(
            vector=source.vector.expand(heads, -1).contiguous(),
            feature_weight=None if weight is None else weight.expand(heads, -1, -1).contiguous(),
            bias=None if bias is None else bias.flatten().expand(heads),
        )
    elif source.vector is not None:
        source = source.replace(
            vector=(source.vector if source.vector.dim() == 1 else source.vector.squeeze(0)).contiguous(),
            feature_weight=None if source.feature_weight is None else source.feature_weight.contiguous(),
        )
    if backend is None:
        return source
    if backend == "eager":
        return eager.prepare(source)
    if backends.library_of(backend) == "numba":
        return reference.widen_source(source)
    if source.keys.dtype == source.summed.dtype == dtype:
        return source
    return source.replace(keys=cast(source.keys, dtype), values=cast(source.values, dtype))


def load_backend(name: str, source: Source, options: Options) -> Backend:
    if name == "eager":
        return eager_variants.load(source, options)
    backend: Backend = backends.load(
        name,
        source.keys.device,
        "attention",
        lambda kernels: kernels.BACKEND(source, options, compat.allocator(source.keys.device)),
        lambda: eager_variants.EagerFallback(source, options),
    )
    return backend
