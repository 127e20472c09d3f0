"""`explain` says what ran and why the rest did not, and leaves no trace."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from tunable import STEPS, WIDTH, Looper, looper, tiny

from attn_seq2seq import accelerate, explain
from attn_seq2seq.swaps import pays
from attn_seq2seq.swaps.rewrite import findings, layer_calls
from attn_seq2seq.tuning.switching import installed_swaps
from benchmarks import libraries
from machine import DEVICE, HAS_GPU


def text_of(explanation):
    return " ".join(str(explanation).split())


@pytest.mark.parametrize("name", ["concatenation", "synthesis", "forecasting"])
def test_it_names_the_parts_that_ran_fused(name):
    style, model, inputs = tiny(name)
    accelerate(model, backend="eager", layers=False, attention=style.attention)
    found = explain(model, lambda: model(*inputs))
    calls = "1 of 1 call" if name == "forecasting" else "3 of 3 calls"
    assert f"{style.attention or 'the model itself'}: traced in {calls}, on eager" in str(found)
    for part in findings.PARTS:
        assert (f"{part}: fused in {calls}" if part in style.parts else f"{part}: not fused: none was") in str(found)
    assert "not replayed: cuda_graph is off" in str(found) and not found.modules


def test_the_layers_within_a_step_are_counted_or_said_to_be_absorbed():
    _, model, inputs = tiny("tutorial")
    model.unused = nn.Linear(2, 2)
    accelerate(model, backend="eager", attention=["forward_step", "attention"])
    shown = text_of(explain(model, lambda: model(*inputs)))
    assert "embedding, attention.query, gru, output: taken over in 3 of 3 calls, on eager" in shown
    assert "attention.key, attention.energy: absorbed by fused attention" in shown and "unused: not called" in shown
    assert "attention: not called, unless within a traced step" in shown


class Dot(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)

    def forward(self, keys, query):
        return torch.bmm(torch.bmm(self.query(query), keys.mT).softmax(-1), keys)


def explain_steps(model, keys_for_a_step=lambda keys: keys, backend="eager"):
    keys = torch.randn(2, 5, WIDTH, device=DEVICE)
    queries = [torch.randn(2, 1, WIDTH, device=DEVICE) for _ in range(3)]
    accelerate(model.to(DEVICE), backend=backend, attention="")
    return text_of(explain(model, lambda: [model(keys_for_a_step(keys), query) for query in queries]))


@pytest.mark.filterwarnings("ignore:accelerate ")
def test_a_part_that_is_not_fused_gets_its_reason_and_the_users_line():
    shown = explain_steps(Dot(), torch.clone)
    assert re.search(rf"scores: not fused: {findings.CHANGING_KEYS}[^:]*test_explain.py:\d+", shown)


@pytest.mark.filterwarnings("ignore:accelerate ")
def test_a_step_that_cannot_be_traced_gets_its_reason_and_the_users_line():
    class Printing(Dot):
        def forward(self, keys, query):
            print(end="")
            return super().forward(keys, query)

    shown = explain_steps(Printing())
    assert re.search(r"the model itself: not traced: it cannot be traced whole.*test_explain.py:\d+", shown)
    assert "scores" not in shown and "query: taken over in 3 of 3 calls" in shown


@pytest.mark.skipif(HAS_GPU, reason="a GPU has other reasons")
def test_it_says_when_auto_declines():
    shown = explain_steps(Dot(), backend="auto")
    assert f"the model itself: not traced: {pays.TOO_SMALL}" in shown
    assert f"query: not taken over: {pays.TOO_SMALL}" in shown


def test_a_checkpointed_step_says_so():
    _, model, inputs = tiny("fairseq")
    accelerate(model, backend="eager", attention="attention")
    found = explain(model, lambda: checkpoint(model, *inputs, use_reentrant=False))
    assert "attention: not traced: it is checkpointed" in str(found)


def test_a_layer_that_is_taken_over_at_some_calls_gets_both_counts():
    model = nn.GRU(WIDTH, WIDTH).to(DEVICE)
    inputs = torch.randn(2, 4, WIDTH, device=DEVICE)
    accelerate(model, backend="eager")
    found = explain(model, lambda: [model(inputs), model(inputs[:1]), model(inputs[1:])])
    assert "taken over in 2 of 3 calls, on eager; in 1, it is not called one step at a time" in text_of(found)


def test_a_layer_that_accelerate_left_alone_gets_its_reason():
    class Scaled(nn.Linear):
        pass

    model, inputs = looper()
    model.output = Scaled(WIDTH, 5).to(DEVICE)
    accelerate(model, backend="eager")
    assert "output: not taken over: Scaled is a subclass of Linear" in str(explain(model, lambda: model(inputs)))


def test_tied_layers_are_counted_together():
    model = nn.Sequential(nn.Embedding(5, WIDTH), nn.Linear(WIDTH, 5)).to(DEVICE)
    model[1].weight = model[0].weight
    tokens = torch.zeros(2, dtype=torch.long, device=DEVICE)
    accelerate(model, backend="eager")
    assert "0 and 1: taken over in 2 of 2 calls, on eager" in str(explain(model, lambda: model(tokens)))


def test_a_known_librarys_attention_is_counted():
    if not libraries.is_installed("joeynmt"):
        pytest.skip("needs JoeyNMT")
    model = libraries.load("joeynmt.attention").BahdanauAttention(WIDTH, WIDTH, WIDTH).to(DEVICE)
    encoded = torch.randn(2, 5, WIDTH, device=DEVICE)
    mask = torch.ones(2, 1, 5, device=DEVICE)

    def run():
        model.compute_proj_keys(encoded)
        return [model(query, mask, encoded) for query in encoded.split(1, dim=1)]

    accelerate(model, backend="eager")
    found = explain(model, run)
    assert found.modules[""].taken == 5 and "energy_layer: absorbed" in str(found)


@pytest.mark.numba
@pytest.mark.skipif(HAS_GPU, reason="the inputs are on a GPU")
@pytest.mark.parametrize(("dtype", "backend"), [(torch.float32, "numba"), (torch.float64, "eager")])
def test_it_names_the_backend_that_auto_chose(dtype, backend):
    model = nn.GRUCell(4, 384, dtype=dtype)
    accelerate(model)
    assert f"1 of 1 call, on {backend}" in str(explain(model, lambda: model(torch.ones(2, 4, dtype=dtype))))


def test_the_names_in_a_list_start_with_the_index():
    models = [nn.Linear(WIDTH, WIDTH).to(DEVICE), Looper().to(DEVICE)]
    inputs = torch.randn(STEPS, 4, WIDTH, device=DEVICE)
    accelerate(models, backend="eager")
    found = explain(models, lambda: models[1](models[0](inputs)))
    assert {name: tally.taken for name, tally in found.modules.items()} == {"0": 1, "1.cell": STEPS, "1.output": STEPS}


def test_an_untouched_model_is_said_to_be_so():
    model, inputs = looper()
    assert "Nothing in the model is accelerated" in str(explain(model, lambda: model(inputs)))


@pytest.mark.parametrize("failing_run", [None, 4])
def test_it_leaves_the_state_and_the_setting_as_they_were(failing_run):
    decoder, inputs = looper()
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), decoder).to(DEVICE)
    accelerate(model, backend="eager")
    swaps, state, random_state = installed_swaps(model), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    runs = []

    def run():
        runs.append(model(inputs))
        if len(runs) == failing_run:
            raise KeyboardInterrupt
        return runs[-1]

    if failing_run:
        with pytest.raises(KeyboardInterrupt):
            explain(model, run)
    else:
        assert explain(model, run).modules["2.cell"].taken == STEPS
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and all(own.grad is None for own in model.parameters())
    assert installed_swaps(model) == swaps and not any(swap.listener for swap in swaps) and not layer_calls.listeners
