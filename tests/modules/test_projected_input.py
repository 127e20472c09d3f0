"""A cell whose input was projected before the loop, as `AttentionDecoder` does with its tokens."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from attn_seq2seq.nn.layers import cell_weights
from attn_seq2seq.ops.cells.gru import GRU
from attn_seq2seq.ops.cells.lstm import LSTM
from attn_seq2seq.ops.cells.step import CellLoop
from machine import DEVICE


class ReverseGradientInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.neg_()


@pytest.mark.parametrize(("cell", "kind"), [(GRU, nn.GRUCell), (LSTM, nn.LSTMCell)], ids=["gru", "lstm"])
def test_another_node_edits_the_projections_gradient_while_the_factors_wait(backend, cell, kind):
    layer = kind(4, 6).to(DEVICE)
    weights = cell_weights(layer, 0)._replace(bias_ih=None)
    inputs = torch.randn(3, 2, 4, device=DEVICE)
    projections = torch.randn(3, 2, cell.gate_count * 6, device=DEVICE, requires_grad=True)

    def plain_step(state, input, projected):
        from_input = functional.linear(input, weights.weight_ih) + projected
        return cell.formula(from_input, functional.linear(state[0], weights.weight_hh, weights.bias_hh), state)

    def gradients(step, reverse):
        state = (torch.ones(2, 6, device=DEVICE),) * cell.state_size
        for input, projected in zip(inputs, projections, strict=True):
            state = step(state, input, reverse(projected))
        return torch.autograd.grad(state[0].square().sum(), [projections, *weights[:3]])

    got = gradients(CellLoop(weights, cell, backend).step, ReverseGradientInPlace.apply)
    torch.testing.assert_close(got, gradients(plain_step, lambda tensor: 2 * tensor.detach() - tensor))
