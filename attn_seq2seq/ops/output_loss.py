"""Compute the output layer and its cross-entropy, without a (tokens, vocabulary) tensor.

Plain ops write four tensors of that size and read each back from memory. On a CPU it is faster to take a block
of tokens through the loss and its gradient while the block is in cache. A GPU is better off with few launches.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import gate
from .modes import autocast_dtype, can_read, plain_gradients, sum_dtype, without_autocast

_BLOCK_ROWS = 256  # tokens whose logits exist at once. No measurement of other sizes is recorded


def output_loss(outputs: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, ignore_index: int) -> Tensor:
    """Return the summed cross-entropy of `outputs (R,H) @ weight.T + bias` against `targets` (R,)."""
    wide = outputs.dtype == sum_dtype(outputs.dtype) and autocast_dtype(outputs.device.type) is None
    if not (
        can_read(targets) and wide and torch.is_grad_enabled() and gate.admits(targets.device, outputs, weight, bias)
    ):
        return summed_loss(functional.linear(outputs, weight, bias), targets, ignore_index)
    rows = (targets != ignore_index).nonzero().squeeze(1)
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    loss: Tensor = BlockedLoss.apply(outputs.index_select(0, rows), weight, bias, targets[rows])
    return loss


def summed_loss(logits: Tensor, targets: Tensor, ignore_index: int = -100) -> Tensor:
    """Return the summed cross-entropy in fp32 or better, since the sum soon overflows fp16."""
    losses = functional.cross_entropy(logits, targets, ignore_index=ignore_index, reduction="none")
    return losses.sum(dtype=sum_dtype(losses.dtype))


class BlockedLoss(torch.autograd.Function):
    """This computes the loss and its gradients in blocks. The loss is a scalar, so backward only scales those."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        loss = outputs.new_zeros(())
        grad_outputs = outputs.new_empty(outputs.shape)
        grad_weight = torch.zeros_like(weight)
        grad_bias = torch.zeros_like(bias)
        scratch = outputs.new_empty(min(len(outputs), _BLOCK_ROWS), len(weight))
        parts = (outputs, targets[:, None], grad_outputs)
        for block, wanted, grad_block in zip(*(part.split(_BLOCK_ROWS) for part in parts), strict=True):
            logits = torch.addmm(bias, block, weight.T, out=scratch[: len(block)])
            below_peak = logits.amax(1) - logits.gather(1, wanted).squeeze(1)
            grad_logits = torch.softmax(logits, 1, out=logits)
            loss += (below_peak - grad_logits.amax(1).log()).sum()  # the target's own probability may underflow
            grad_logits.scatter_add_(1, wanted, grad_logits.new_full(wanted.shape, -1))
            torch.mm(grad_logits, weight, out=grad_block)
            grad_weight.addmm_(grad_logits.T, block)
            grad_bias += grad_logits.sum(0)
        ctx.save_for_backward(outputs, weight, bias, targets, grad_outputs, grad_weight, grad_bias)
        return loss

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        outputs, weight, bias, targets, *grads = ctx.saved_tensors
        if not gate.admits_backward(outputs.device, *upstream):
            with without_autocast("cpu"):
                found = plain_gradients(
                    lambda *layer: [summed_loss(functional.linear(*layer), targets)], (outputs, weight, bias), upstream
                )
            return *found, None
        return *(grad * upstream[0] for grad in grads), None
