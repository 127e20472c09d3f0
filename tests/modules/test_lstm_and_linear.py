import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from attn_seq2seq.nn import LinearStep, LSTMStep
from attn_seq2seq.ops import deferred
from machine import DEVICE, Ops
from oracle import DTYPES, error
from plain_models import assert_same, with_gradients


def run(step, inputs, *state):
    states = []
    for step_input in inputs:
        state = step(step_input, state)
        states += state
    return states


def randn(*shape):
    return torch.randn(shape, device=DEVICE, requires_grad=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "bias"), [(300, True), (37, False)])
def test_an_lstm_is_as_accurate_as_torchs_cell(backend, dtype, width, bias):
    cell, tensors = nn.LSTMCell(4, width, bias).to(DEVICE), (randn(3, 2, 4), randn(2, width), randn(2, width))

    def flat(precision, wrap=lambda own: own):
        own = copy.deepcopy(cell).to(dtype).to(precision)
        leaves = [tensor.detach().to(dtype).to(precision).requires_grad_() for tensor in tensors]
        outputs, grads = with_gradients(run(wrap(own), *leaves), own, *leaves)
        return [*outputs, *grads]

    fused = flat(dtype, lambda own: LSTMStep(own, backend=backend))
    for exact, eager, got in zip(flat(torch.float64), flat(dtype), fused, strict=True):
        assert got.dtype == dtype and error(got, exact) <= 2 * error(eager, exact) + 1e-5


def test_the_layers_of_an_nn_lstm(backend):
    lstm, inputs, zeros = nn.LSTM(4, 6, num_layers=2).to(DEVICE), randn(3, 2, 4), torch.zeros(1, 2, 6, device=DEVICE)
    states = inputs[:, None]
    for layer in range(2):
        states = run(LSTMStep(lstm, layer=layer, backend=backend), states, zeros, zeros)[::2]
    assert_same(with_gradients([torch.cat(states)], lstm), with_gradients(lstm(inputs)[:1], lstm))


def test_an_lstm_with_strides_shrinking_batches_checkpoints_and_second_derivatives(backend, monkeypatch):
    monkeypatch.setattr(deferred, "STEPS_PER_NODE", 2)
    cell, inputs, start = nn.LSTMCell(4, 6).to(DEVICE), randn(5, 2, 4), randn(6, 2)

    def program(step):
        state, loss = (start.T, start.T), 0
        for step_input, rows in zip(inputs, (2, 2, 2, 1, 0), strict=True):
            state = checkpoint(step, step_input[:rows], tuple(part[:rows] for part in state), use_reentrant=False)
            loss = loss + state[rows % 2].square().sum()
        first = torch.autograd.grad(loss, [start, *cell.parameters()], retain_graph=True)
        return first, with_gradients(
            torch.autograd.grad(loss, [start, cell.weight_hh], create_graph=True), cell, inputs
        )

    assert_same(program(LSTMStep(cell, backend=backend)), program(cell))


def test_an_lstm_with_a_projection_or_a_hook_is_called():
    lstm, inputs = nn.LSTM(4, 6, proj_size=3, batch_first=True), torch.randn(2, 3, 4)
    states = run(LSTMStep(lstm), inputs.unbind(1), torch.zeros(2, 3), torch.zeros(2, 6))
    assert_same(torch.stack(states[::2], 1), lstm(inputs)[0])
    cell, state = nn.LSTMCell(4, 6), (torch.randn(2, 6), torch.randn(2, 6))
    cell.register_forward_hook(lambda _, __, result: result[::-1])
    assert_same(LSTMStep(cell)(inputs[:, 0], state), cell(inputs[:, 0], state))


SHAPES = [(2, 5), (5,), (3, 2, 5), (0, 5), (7, 5), (2, 1, 1, 5)]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_linear_step_takes_any_shape_and_its_result_may_be_edited(bias, checkpointed, monkeypatch):
    monkeypatch.setattr(deferred, "STEPS_PER_NODE", 4)
    layer, inputs = nn.Linear(5, 3, bias).to(DEVICE), [randn(*shape) for shape in SHAPES]

    def program(step):
        def edited(x):
            return step(x.transpose(0, -1).contiguous().transpose(0, -1)).relu_()

        outputs = [checkpoint(edited, x, use_reentrant=False) if checkpointed else edited(x) for x in inputs]
        return with_gradients(outputs, layer, *inputs)

    assert_same(program(LinearStep(layer)), program(layer))


def test_a_linear_steps_second_derivatives_and_frozen_parts():
    layer, x = nn.Linear(5, 5).to(DEVICE), randn(2, 5)

    def penalty(step):
        loss = step(step(x).tanh()).square().sum()
        return with_gradients(torch.autograd.grad(loss, [x, layer.weight], create_graph=True), layer, x)

    assert_same(penalty(LinearStep(layer)), penalty(layer))
    layer.weight.requires_grad_(False)
    assert_same(*(torch.autograd.grad(step(step(x)).sum(), [x, layer.bias]) for step in (LinearStep(layer), layer)))


def test_a_linear_layer_with_a_hook_is_called():
    layer, x = nn.Linear(5, 3), torch.randn(2, 5)
    prune.l1_unstructured(layer, "weight", 0.5)
    layer.weight_orig.detach().mul_(2)
    assert_same(LinearStep(layer)(x), x @ (layer.weight_orig * layer.weight_mask).T + layer.bias)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("steps", [32, 64])
def test_each_matrix_gets_at_most_two_writes_per_32_steps_whatever_the_rows(autocast, steps):
    layer, cell = nn.Linear(61, 67).to(DEVICE), nn.LSTMCell(67, 71).to(DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
        linear, lstm, loss = LinearStep(layer), LSTMStep(cell, backend="eager"), 0
        for rows in [*range(1, 33)] * (steps // 32):
            loss = loss + lstm(linear(randn(rows, 61)), (randn(rows, 71), randn(rows, 71)))[0].sum()
    with Ops() as ops:
        torch.autograd.grad(loss, [layer.weight, cell.weight_ih, cell.weight_hh])
    for matrix in (layer.weight, cell.weight_ih, cell.weight_hh):
        own_size = ops.sizes.count(matrix.numel())
        assert 1 <= own_size <= 2 * steps // 32


ones = torch.ones


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LSTMStep(nn.GRUCell(2, 2)), "must be an nn.LSTM or nn.LSTMCell, got GRUCell"),
        (lambda: LSTMStep(nn.LSTM(2, 3, 2, proj_size=2), layer=0), "proj_size and several layers"),
        (lambda: LSTMStep(nn.LSTMCell(2, 3))(ones(2, 2), ones(2, 3)), r"state must be a pair \(h, c\), got Tensor"),
        (
            lambda: LSTMStep(nn.LSTMCell(2, 3))(ones(1, 2), (ones(1, 3), ones(2, 3))),
            r"cell state .* \(1, 3\), got \(2, 3\)",
        ),
        (
            lambda: LSTMStep(nn.LSTMCell(2, 3))(ones(1, 2), (ones(1, 3), ones(1, 3).half())),
            "cell state in torch.float16",
        ),
        (lambda: LinearStep(nn.Identity()), "must be an nn.Linear, got Identity"),
        (lambda: LinearStep(nn.Linear(2, 3))(ones(4, 3)), r"x must have shape \(..., 2\), got \(4, 3\)"),
        (lambda: LinearStep(nn.Linear(2, 3))(ones(2).half()), "x is torch.float16"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
