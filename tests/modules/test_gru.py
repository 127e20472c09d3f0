import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from attn_seq2seq.nn import GRUStep
from attn_seq2seq.ops import deferred
from machine import DEVICE, Ops, slow
from oracle import DTYPES, error
from plain_models import assert_same, with_gradients


def run(step, inputs, hidden):
    states = []
    for step_input in inputs:
        hidden = step(step_input, hidden)
        states.append(hidden)
    return [torch.stack(states)]


def problem(steps=3, width=6, **options):
    cell = nn.GRUCell(4, width, **options).to(DEVICE)
    return cell, *(torch.randn(size, device=DEVICE, requires_grad=True) for size in ((steps, 2, 4), (2, width)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "bias"), [slow(1, True), (300, True), (37, False)])
def test_as_accurate_as_torchs_cell(backend, dtype, width, bias):
    # At width 1 a gradient is three numbers, which eager's rounding may happen to spare. So errors are averaged.
    cells = 24 if width == 1 else 1
    ours, eager = sum(_errors(backend, dtype, *problem(width=width, bias=bias)) for _ in range(cells)).T / cells
    assert (ours <= 2 * eager + 1e-5).all()


def _errors(backend, dtype, cell, *tensors):
    """(ours, eager's), for the states and each gradient."""

    def flat(precision, wrap):
        own = copy.deepcopy(cell).to(dtype).to(precision)
        leaves = [tensor.detach().to(dtype).to(precision).requires_grad_() for tensor in tensors]
        outputs, grads = with_gradients(run(wrap(own), *leaves), own, *leaves)
        assert all(tensor.dtype == precision for tensor in (*outputs, *grads))
        return [*outputs, *grads]

    rows = zip(
        flat(torch.float64, lambda own: own),
        flat(dtype, lambda own: own),
        flat(dtype, lambda own: GRUStep(own, backend=backend)),
        strict=True,
    )
    return torch.tensor([[error(got, exact), error(eager, exact)] for exact, eager, got in rows])


def test_steps_the_layers_of_an_nn_gru_in_its_own_layout(backend):
    gru, inputs = nn.GRU(4, 6, num_layers=2).to(DEVICE), torch.randn(3, 2, 4, device=DEVICE)
    states = inputs[:, None]
    for layer in range(2):
        (states,) = run(GRUStep(gru, layer=layer, backend=backend), states, torch.zeros(1, 2, 6, device=DEVICE))
    assert_same(with_gradients([states[:, 0]], gru), with_gradients(gru(inputs)[:1], gru))


def test_strided_states_shrinking_batches_and_checkpoints(backend, monkeypatch):
    monkeypatch.setattr(deferred, "STEPS_PER_NODE", 2)
    cell, inputs, hidden = problem(steps=5)

    def program(step):
        state, states = hidden.T.contiguous().T, []
        for step_input, rows in zip(inputs, (2, 2, 2, 1, 0), strict=True):
            state = checkpoint(step, step_input[:rows], state[:rows], use_reentrant=False)
            states.append(state.sum(0))
        return with_gradients(states, cell, inputs, hidden)

    assert_same(program(GRUStep(cell, backend=backend)), program(cell))


def test_gradient_penalty_and_repeated_backward(backend):
    cell, inputs, hidden = problem()

    def program(step):
        loss = run(step, inputs, hidden)[0].square().sum()
        torch.autograd.grad(loss, hidden, retain_graph=True)
        return with_gradients(torch.autograd.grad(loss, [hidden, cell.weight_hh], create_graph=True), cell, inputs)

    assert_same(program(GRUStep(cell, backend=backend)), program(cell))


def test_frozen_weights(backend):
    cell, inputs, hidden = problem()
    cell.weight_hh.requires_grad_(False)
    wanted = [cell.weight_ih, cell.bias_hh, hidden]
    steps = (GRUStep(cell, backend=backend), cell)
    assert_same(*(torch.autograd.grad(run(step, inputs, hidden)[0].sum(), wanted) for step in steps))


def test_each_weight_gradient_is_one_matmul_per_loop():
    cell, inputs, hidden = problem(steps=20, width=200)
    loss = run(GRUStep(cell, backend="eager"), inputs, hidden)[0].sum()
    with Ops() as ops:
        torch.autograd.grad(loss, cell.weight_hh)
    assert ops.writing(cell.weight_hh.numel()) == ["mm"]


@pytest.mark.parametrize("rows", [range(15, 0, -1), range(1, 16)], ids=["shrinks", "grows"])
def test_a_batch_that_changes_at_every_step_takes_one_matmul_per_weight(rows):
    cell, inputs = nn.GRUCell(200, 200).to(DEVICE), torch.randn(15, 200, device=DEVICE)

    def gradients(step):
        loss = sum(step(inputs[:count], inputs[-count:]).sum() for count in rows)
        with Ops() as ops:
            return torch.autograd.grad(loss, list(cell.parameters())), ops.writing(cell.weight_hh.numel())

    got, writes = gradients(GRUStep(cell, backend="eager"))
    assert writes == ["mm", "mm"]
    assert_same(got, gradients(cell)[0])


def test_a_weight_that_is_thawed_in_the_middle_of_a_loop(backend):
    cell, inputs, hidden = problem()

    def program(make):
        cell.weight_hh.requires_grad_(False)
        step = make(cell)
        state = step(inputs[0], hidden)
        cell.weight_hh.requires_grad_()
        return with_gradients([step(inputs[1], state)], cell)

    assert_same(program(lambda cell: GRUStep(cell, backend=backend)), program(lambda cell: cell))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_step_kept_over_iterations_sees_what_a_fused_optimizer_did(backend, checkpointed):
    cell, inputs, hidden = problem()
    kept, optimizer = GRUStep(cell, backend=backend), torch.optim.Adam(cell.parameters(), lr=0.5, fused=True)
    step = (lambda *given: checkpoint(kept, *given, use_reentrant=False)) if checkpointed else kept
    for _ in range(3):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            (states,), fresh = run(step, inputs, hidden), run(GRUStep(cell, backend=backend), inputs, hidden)
            with torch.no_grad():
                assert_same([states, *run(kept, inputs, hidden)], fresh * 2)
        states.sum().backward()
        optimizer.step()


def test_a_step_kept_past_an_optimizer_step_is_an_error():
    cell, inputs, hidden = problem()
    step = GRUStep(cell)
    run(step, inputs, hidden)[0].sum().backward()
    torch.optim.SGD(cell.parameters(), lr=0.1).step()
    with pytest.raises(RuntimeError, match="weight_hh was edited in place"):
        step(inputs[0], hidden)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GRUStep(nn.LSTMCell(2, 2)), "must be an nn.GRU or nn.GRUCell, got LSTMCell"),
        (lambda: GRUStep(nn.GRU(2, 2, bidirectional=True)), "bidirectional"),
        (lambda: GRUStep(nn.GRU(2, 2, num_layers=2)), "layer must be in 0..1, got None"),
        (lambda: GRUStep(nn.GRU(2, 3))(torch.ones(4, 2), torch.ones(1, 3)), r"got \(4, 2\) and \(1, 3\)"),
        (lambda: GRUStep(nn.GRU(2, 3))(torch.ones(1, 2).half(), torch.ones(1, 3)), "input is torch.float16"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
