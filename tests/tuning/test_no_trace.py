"""The model, its gradients and the random generators are as `autotune` found them, however it ends."""

import collections
import dataclasses
import io
import itertools
import logging
import math
import pickle
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from tunable import WIDTH, Looper, backend_of, is_accelerated, looper

from attn_seq2seq import accelerate, restore
from attn_seq2seq.tuning import snapshot
from machine import DEVICE

pytestmark = pytest.mark.usefixtures("few_rounds")


class Restless(Looper):
    """Each call changes all that it can."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.table = nn.Embedding(3, WIDTH, max_norm=0.5)
        self.register_buffer("rebound", torch.zeros(1))
        self.register_buffer("moved", torch.zeros(1))
        self.register_buffer("total", torch.zeros(1))
        self.calls = 0
        self.history = []

    def forward(self, inputs):
        self.calls += 1
        self.history.append(len(inputs))
        self.rebound = self.rebound + 1
        self.moved.data = self.moved + 1
        self.last = self.norm(inputs.flatten(0, 1)).view_as(inputs)
        self.norm.eval()
        self.table.weight.requires_grad_(False)
        shift = self.table(torch.tensor(1, device=inputs.device)) + self.rebound + self.moved + self.total
        shift = shift + self.calls + len(self.history) + random.random() + np.random.rand()
        logits = super().forward(torch.dropout(self.last, 0.5, True) + shift)
        self.total += logits.mean()
        return logits


def state_of(model, *others):
    tensors = [*model.parameters(), *model.buffers(), *others]
    tensors += [tensor.grad for tensor in tensors if tensor.grad is not None]
    return {
        "tensors": [(id(each), each.data_ptr(), each.requires_grad, each.tolist()) for each in tensors],
        "attributes": [(type(module), repr(vars(module))) for module in model.modules()],
        "random": (random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()),
        "gpu": [state.tolist() for state in torch.cuda.get_rng_state_all()],
    }


def restless():
    model, inputs = looper(Restless)
    inputs.requires_grad_()
    for leaf in (inputs, model.cell.weight_hh):
        leaf.grad = torch.ones_like(leaf)
    model.output.register_forward_hook(lambda *_: None)
    model.output.eval()
    return model, inputs


def test_tuning_changes_only_what_accelerate_does(clock):
    model, inputs = restless()
    before = state_of(model, inputs)

    def run():
        model.zero_grad(set_to_none=False)
        inputs.grad = None
        return model(inputs)

    report = clock.tune(model, run)
    assert is_accelerated(model) and "Rejected" not in str(report)
    assert report.untouched.largest_error < 1e-5
    restore(model)
    assert state_of(model, inputs) == before


@pytest.mark.parametrize("was_accelerated", [False, True])
@pytest.mark.parametrize(
    ("error", "at_run"),
    [
        (RuntimeError, 0),
        (RuntimeError, 4),
        (RuntimeError, 13),
        (KeyboardInterrupt, 5),
        (KeyboardInterrupt, 7),
        (KeyboardInterrupt, 14),
    ],
)
def test_an_error_or_ctrl_c_leaves_all_as_it_was(clock, error, at_run, was_accelerated):
    """Runs 0 to 4 are untouched, 5 to 12 warm up and check two settings, and 13 begins the race, untouched again."""
    model, inputs = restless()
    if was_accelerated:
        accelerate(model.cell, backend="eager")
    before = state_of(model, inputs)
    runs = itertools.count()

    def run():
        logits = model(inputs)
        if next(runs) == at_run:
            raise error("stop")
        return logits

    with pytest.raises(error, match="stop"):
        clock.tune(model, run)
    assert state_of(model, inputs) == before
    model(inputs).sum().backward()
    torch.optim.SGD(model.parameters()).step()


class Plain:
    def __init__(self, value):
        self.value = value


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def add_one(holder):
    holder.value += 1
    return float(holder.value)


def add_in_place(array):
    array[0] += 1
    return float(array[0])


def densely(tensor):
    return float(tensor.mul_(2).to_dense().sum())


# (make, change and read)
STATES = {
    "a plain object": (lambda: Plain(0), add_one),
    "slots": (lambda: Slotted(0), add_one),
    "a namespace": (lambda: types.SimpleNamespace(value=0), add_one),
    "a tensor deep in objects": (lambda: Plain([Slotted(torch.zeros(()))]), lambda held: add_one(held.value[0])),
    "a UserDict": (lambda: collections.UserDict({0: 0}), add_in_place),
    "a NumPy array": (lambda: np.array([0, math.nan]), add_in_place),
    "a bytearray": (lambda: bytearray(1), add_in_place),
    "a NumPy Generator": (lambda: np.random.default_rng(0), lambda generator: generator.random()),
    "a RandomState": (lambda: np.random.RandomState(0), lambda generator: generator.randn()),
    "a Random": (lambda: random.Random(0), lambda generator: generator.gauss()),
    "a sparse tensor": (lambda: torch.eye(2).to_sparse(), densely),
    "an expanded tensor": (lambda: torch.tensor([[0], [math.nan]]).expand(2, 3), lambda each: add_in_place(each[:, 0])),
}


@pytest.mark.parametrize("kind", STATES)
def test_state_of_each_kind_is_put_back(clock, one_round, kind):
    make, advance = STATES[kind]
    model, inputs = looper()
    held = model.held = make()
    seen = set()

    def run():
        seen.add(advance(model.held))
        return model(inputs)

    report = clock.tune(model, run)
    assert model.held is held and seen == {advance(held)} == {advance(make())}
    assert "Not put back" not in str(report)


@pytest.mark.parametrize("is_in_a_tuple", [False, True])
def test_a_view_that_gains_a_history_is_put_back(clock, is_in_a_tuple):
    model, inputs = looper()
    model.register_buffer("both", torch.zeros(2, 5, device=DEVICE))
    model.state = (model.both[1],) if is_in_a_tuple else model.both[1]

    def state():
        return model.state[0] if is_in_a_tuple else model.state

    report = clock.tune(model, lambda: state().add_(model(inputs).sum((0, 1))) * 2)
    assert report.arguments is not None and report.untouched.largest_error == 0 and "Not put back" not in str(report)
    assert not (state().requires_grad or model.both.requires_grad or model.both.any())
    state().add_(1)
    assert model.both.tolist() == [[0] * 5, [1] * 5]


def test_what_cannot_be_put_back_is_named(clock, monkeypatch):
    monkeypatch.setattr(snapshot, "_MOST_BYTES_IN_OBJECTS", 100)
    model, inputs = looper()
    model.cell.helper = Plain({"batches": itertools.count(), "corpus": np.zeros(100)})
    model.carried = inputs.requires_grad_() + 1
    model.writer = Plain(io.StringIO())
    model.logger = logging.getLogger(__name__)
    report = clock.tune(model, lambda: model(model.carried.add_(1).clone()))
    assert report.not_put_back.keys() == {
        "cell.helper.value['batches']",
        "cell.helper.value['corpus']",
        "carried",
        "writer",
    }
    listed = str(report).partition("Not put back")[2]
    assert "cannot be rewound" in listed and "too large" in listed and "carried: run edits it in place" in listed


@pytest.mark.parametrize("runs_beforehand", [False, True])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_checkpointed_encoder_outside_the_model_gets_no_grad(clock, runs_beforehand, is_nested):
    model, inputs = looper()
    encoder = nn.Linear(WIDTH, WIDTH).to(DEVICE)
    encoder.bias.grad = torch.ones_like(encoder.bias)

    def inner(inputs):
        return checkpoint(encoder, inputs, use_reentrant=True) if is_nested else encoder(inputs)

    def encode():
        return checkpoint(inner, inputs.requires_grad_(), use_reentrant=True)

    encoded = encode()
    assert clock.tune(model, lambda: model(encoded if runs_beforehand else encode())).arguments is not None
    assert encoder.weight.grad is None and inputs.grad is None and encoder.bias.grad.eq(1).all()
    assert encoded.grad_fn.run_function is inner


def test_an_input_that_retains_its_gradient_gets_none(clock):
    model, inputs = looper()
    earlier = inputs.requires_grad_() * 2
    encoded = earlier.tanh()
    earlier.retain_grad()
    encoded.retain_grad()
    earlier.sum().backward(retain_graph=True)
    clock.tune(model, lambda: model(encoded))
    assert encoded.grad is None and earlier.grad.eq(1).all()


def test_a_wrapper_of_another_tools_survives_an_error(clock):
    model, inputs = looper()
    accelerate(model, backend="eager")
    ours = model.cell.forward
    wrapper = model.cell.forward = lambda *arguments: ours(*arguments)
    with pytest.raises(ZeroDivisionError):
        clock.tune(model, lambda: model(inputs) + 1 / 0)
    assert model.cell.forward is wrapper and backend_of(model.cell) == "eager"


def test_a_model_that_was_accelerated_is_measured_against_its_restored_self(clock):
    model, inputs = looper()
    accelerate(model, backend="eager")
    report = clock.tune(model, lambda: model(inputs))
    assert report.speed_up == pytest.approx(2) and backend_of(model) == "auto"
    assert clock.tune(model, lambda: model(inputs), lambda: 1).arguments is None
    assert b"attn_seq2seq" not in pickle.dumps(model)


def test_the_graph_behind_an_input_survives(clock):
    model, inputs = looper()
    encoder = nn.Linear(WIDTH, WIDTH).to(DEVICE)
    encoded = encoder(inputs).tanh()
    assert clock.tune(model, lambda: model(encoded)).arguments is not None
    assert encoder.weight.grad is None and not encoded.grad_fn.metadata
    model(encoded).sum().backward()


def test_a_graph_that_awaits_its_backward_pass_survives(clock):
    model, inputs = looper()
    waiting = model(inputs)
    clock.tune(model, lambda: model(inputs))
    waiting.sum().backward()


def test_no_cast_of_a_weight_is_left_in_the_callers_autocast(clock):
    """It would hide a later edit of that weight."""
    model, inputs = looper()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        clock.tune(model, lambda: model(inputs))
        with torch.no_grad():
            model.output.weight.zero_()
            model.output.bias.zero_()
            assert not model(inputs).any()


def training_step(model, inputs, optimiser):
    optimiser.zero_grad()
    loss = model(inputs).sum()
    loss.backward()
    optimiser.step()
    return loss


def swallows_errors(*arguments):
    try:
        return training_step(*arguments)
    except Exception:
        return torch.zeros(())


@pytest.mark.parametrize(
    ("run", "error", "message"),
    [
        (training_step, ValueError, "calls backward; return the loss instead"),
        (swallows_errors, ValueError, "calls backward"),
        (lambda model, inputs, _: torch.autograd.backward(model(inputs).sum()), ValueError, "calls backward"),
        (lambda model, inputs, optimiser: (model(inputs), optimiser.step()), ValueError, "steps an optimiser; leave"),
        (lambda model, inputs, _: model(inputs).sum().item(), TypeError, "no tensor, but float; return the loss"),
        (lambda model, inputs, _: looper()[0](inputs), ValueError, "none of the model's modules; give"),
    ],
)
def test_a_run_that_cannot_be_tuned_is_stopped_before_it_does_harm(clock, run, error, message):
    model, inputs = restless()
    optimiser = torch.optim.Adam([inputs, *model.parameters()])
    before = state_of(model, inputs)
    with pytest.raises(error, match=message):
        clock.tune(model, lambda: run(model, inputs, optimiser))
    assert state_of(model, inputs) == before and not optimiser.state
