"""The formulas, in plain PyTorch. Every other path is tested against them."""

from typing import Any

import torch
from torch import Tensor

from attn_seq2seq_kernels.interface import Step


def attention(step: Step, score: str, scale: float, finite: bool = False) -> tuple[Tensor, Tensor]:
    """(context (B,N,V), weights (B,N,S)) for a query (B,N,K), in the dtype of the inputs."""
    query, keys, values, vector, feature_weight, features, *_ = step
    keep = kept_positions(step)
    if keep is not None and not finite:  # padding may hold NaN, which a zero weight would not remove
        keys, values, features = zero_padding(keys, keep), zero_padding(values, keep), zero_padding(features, keep)

    if vector is None:
        scores = torch.bmm(query, keys.mT)
    else:
        total = query[:, :, None] + keys[:, None]
        if features is not None and feature_weight is not None:
            total = total + features @ feature_weight.T
        scores = (total.tanh() if score == "tanh" else total.relu()) @ vector
    weights = masked_softmax(scores if scale == 1 else scores * scale, keep)
    return torch.bmm(weights, keys if values is None else values), weights


def masked_softmax(scores: Tensor, keep: Tensor | None) -> Tensor:
    if keep is None:
        return scores.softmax(-1)
    # Not -inf, so that an empty row stays finite until it is zeroed.
    return torch.where(keep, torch.where(keep, scores, torch.finfo(scores.dtype).min).softmax(-1), 0.0)


def source_mask(keys: Tensor, lengths: Tensor | None, keep_mask: Tensor | None) -> Tensor | None:
    """(B,S): the lengths and the mask as one mask."""
    if lengths is None:
        return keep_mask
    keep = torch.arange(keys.shape[1], device=keys.device) < lengths[:, None]
    return keep if keep_mask is None else keep & keep_mask


def kept_positions(step: Step) -> Tensor | None:
    """(B,1,S) or (B,N,S): where the lengths and both masks allow attention."""
    keep = source_mask(step.keys, step.lengths, step.keep_mask)
    if keep is None:
        return step.step_mask
    return keep.unsqueeze(1) if step.step_mask is None else keep.unsqueeze(1) & step.step_mask


def extents(keys: Tensor, keep: Tensor | None) -> list[int]:
    """For each source, the position after the last that is kept. It reads the mask, so it is for a CPU."""
    batch, source_length, _ = keys.shape
    if keep is None or keep.numel() == 0:
        return [source_length] * batch
    return (keep * torch.arange(1, source_length + 1, dtype=torch.int32, device=keep.device)).amax((1, 2)).tolist()


def zero_padding(tensor: Tensor | None, keep: Tensor) -> Any:
    """Zero features (B,N,S,F) where their query does not attend, and keys or values (B,S,.) where none does."""
    if tensor is None:
        return None
    return torch.where((keep if tensor.dim() == 4 else keep.any(1))[..., None], tensor, 0.0)


def gru_gates(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> Tensor:
    """A GRU's new state (B,H), from its two affine maps' results (B,3H)."""
    input_reset, input_update, input_candidate = from_input.chunk(3, -1)
    hidden_reset, hidden_update, recalled = from_hidden.chunk(3, -1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    candidate = (input_candidate + reset * recalled).tanh()
    return candidate + update * (hidden - candidate)
