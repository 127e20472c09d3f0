"""Finding attention with no name from the user."""

import copy
import functools
import pickle
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from tunable import WIDTH, candidates_of, looper, tiny

from attn_seq2seq import accelerate, demo
from attn_seq2seq.swaps import rewrite
from attn_seq2seq.swaps.rewrite import tracer
from benchmarks import libraries
from benchmarks.styles import ALL_STYLES, STEP_STYLES
from machine import DEVICE

pytestmark = [pytest.mark.usefixtures("one_round"), pytest.mark.filterwarnings("error")]


def names_tried(report):
    return [trial.arguments.get("attention") for trial in report.trials if trial.arguments.keys() <= {"attention"}]


# The whole step comes before the attention alone.
WHOLE_STEPS = {"concatenation": ["decoder", "decoder.attention"], "synthesis": ["decode", "attention"]}
WHOLE_STEPS["tutorial"] = ["forward_step", "attention"]


@pytest.mark.parametrize("name", ALL_STYLES)
def test_each_styles_step_is_found_and_no_other_method_is_traced(name, traces):
    style, model, inputs = tiny(name)
    found = candidates_of(model, lambda: model(*inputs))
    wanted = WHOLE_STEPS.get(name, [style.attention])
    assert found.to_fuse == [[each] for each in wanted] and style.attention in wanted
    assert not found.passed_over and len(set(traces)) <= len(wanted)
    assert b"attn_seq2seq" not in pickle.dumps(model)


@pytest.mark.parametrize("name", STEP_STYLES)
def test_a_method_or_a_loop_passes_the_check_and_its_line_does_the_same(clock, name):
    style, model, inputs = tiny(name)
    fresh = copy.deepcopy(model)
    report = clock.tune(model, lambda: model(*inputs), seconds=22)
    assert report.arguments == {"attention": style.attention}
    assert "Rejected" not in str(report) and "Passed over" not in str(report) and "No attention" not in str(report)
    assert ("The name holds a whole loop" in str(report)) == (name == "forecasting")
    assert style.attention in accelerate(fresh, **report.arguments)


def test_the_settings_share_the_traces_that_found_the_step(clock, traces):
    class Own(demo.TutorialAttention):
        """No other test has traced this class."""

    model = Own(12, WIDTH).to(DEVICE)
    image = torch.randn(3, 5, 12, device=DEVICE)
    states = [torch.randn(3, WIDTH, device=DEVICE) for _ in range(3)]
    report = clock.tune(model, lambda: [model(image, state) for state in states])
    assert len(report.trials) == 6 and len(traces) == 2  # with the layers swapped, and without


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return self.inner(*inputs)


class Speaker(nn.Module):
    """Its prenet and its dropout wrapper read the same tensor at every step, as attention does."""

    def __init__(self):
        super().__init__()
        self.prenet = nn.Sequential(nn.Linear(12, WIDTH), nn.ReLU())
        self.dropout = Wrapper(nn.Dropout(0.5))
        self.attention = demo.TutorialAttention(12, WIDTH)

    def forward(self, image, voice):
        states = (self.prenet(voice).sum(1) + self.dropout(voice)[:, 0, :WIDTH] for _ in range(3))
        return [self.attention(image, state) for state in states]


def test_a_prenet_and_a_dropout_wrapper_are_neither_offered_nor_listed():
    model = Speaker().to(DEVICE)
    image, voice = torch.randn(2, 3, 5, 12, device=DEVICE)
    found = candidates_of(model, lambda: model(image, voice))
    assert found.to_fuse == [["attention"]] and not found.passed_over


def test_a_decorated_method_that_run_calls_in_its_own_loop_is_found():
    def decorated(method):
        return functools.wraps(method)(lambda *arguments: method(*arguments))

    class Decoder(nn.Module):
        @decorated
        def step(self, keys, query):
            return torch.bmm(torch.bmm(query, keys.mT).softmax(-1), keys)

    model = nn.ModuleDict({"decoder": Decoder(), "output": nn.Linear(WIDTH, 2)}).to(DEVICE)
    keys = torch.randn(2, 5, WIDTH, device=DEVICE)
    queries = [torch.randn(2, 1, WIDTH, device=DEVICE) for _ in range(3)]
    found = candidates_of(model, lambda: [model.output(model.decoder.step(keys, query)) for query in queries])
    assert found.to_fuse == [["decoder.step"]]


def test_a_bank_of_layers_on_one_input_costs_no_trace(traces):
    class Bank(nn.ModuleList):
        def forward(self, inputs):
            return [layer(inputs).softmax(-1) for layer in self]

    model, inputs = looper(lambda: Bank(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    assert not candidates_of(model, lambda: model(inputs)).to_fuse and not traces


def test_a_loop_that_is_too_long_is_passed_over_with_its_line(monkeypatch):
    class Inline(nn.Module):
        def forward(self, keys):
            query = keys[:, :1]
            for _ in range(30):
                query = torch.bmm(torch.bmm(query, keys.mT).softmax(-1), keys)
            return query

    monkeypatch.setattr(tracer, "MOST_STEPS", 2)
    model, keys = looper(Inline)
    found = candidates_of(model, lambda: model(keys))
    assert not found.to_fuse
    assert re.search(r"more than 2 steps \(.*test_discovery.py:\d+\).*body into a method", found.passed_over[""])


def test_a_step_that_cannot_be_traced_gives_way_to_its_attention():
    class Printing(Wrapper):
        def forward(self, *inputs):
            print(end="")
            return self.inner(*inputs)

    _, model, inputs = tiny("captioning")
    model.attention = Printing(model.attention)
    found = candidates_of(model, lambda: model(*inputs))
    assert found.to_fuse == [["attention.inner"]]
    assert re.search(r"cannot be traced whole.*test_discovery.py:\d+", found.passed_over["attention"])


def test_layers_attention_and_both_are_tried_on_auto_and_on_a_named_backend(clock):
    _, model, inputs = tiny("captioning")
    settings = [{"attention": "attention"}, {"layers": False, "attention": "attention"}, {}]
    wanted = [backend | setting for setting in settings for backend in ({}, {"backend": "eager"})]
    report = clock.tune(model, lambda: model(*inputs))
    assert [trial.arguments for trial in report.trials] == wanted and "Rejected" not in str(report)


def test_two_attentions_are_named_together(clock):
    _, first, inputs = tiny("captioning")
    model = nn.ModuleList([first, copy.deepcopy(first)])
    report = clock.tune(model, lambda: [each(*inputs) for each in model], seconds=15)
    assert 'accelerate(model, attention=["0.attention", "1.attention"])' in str(report)


def test_the_model_itself_may_be_the_step(clock):
    _, model, (image, *_) = tiny("captioning")
    hidden = torch.randn(3, 8, device=DEVICE)
    with torch.no_grad():
        report = clock.tune(model.attention, lambda: [model.attention(image, hidden + step) for step in range(3)])
    assert report.arguments == {"attention": ""} and rewrite.is_named(model.attention)


def test_a_projection_that_is_repeated_without_attention_is_hoisted(clock):
    class Conditioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(WIDTH, WIDTH)

        def forward(self, encoded, step):
            return (self.project(encoded) + step).amax(1)

    model, encoded = looper(Conditioned)
    report = clock.tune(model, lambda: [model(encoded, step) for step in range(3)])
    assert names_tried(report) == ["", None] and "Rejected" not in str(report)
    assert "the model itself: only its key projection can be hoisted" in str(report)


def test_a_module_of_each_step_that_holds_no_attention_is_neither_traced_nor_listed(clock, traces):
    model, inputs = looper()
    model.output = nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh()).to(DEVICE)
    report = clock.tune(model, lambda: model(inputs))
    assert names_tried(report) == [None] and not traces
    assert "Passed over" not in str(report) and "No attention was found" in str(report)


def test_an_attention_that_cannot_be_named_is_passed_over(clock):
    _, model, inputs = tiny("captioning")
    model.attention.forward = model.attention.forward
    assert "attention: its forward is set on the instance" in str(clock.tune(model, lambda: model(*inputs)))


def test_a_checkpointed_attention_is_passed_over(clock):
    _, model, inputs = tiny("captioning")
    report = clock.tune(model, lambda: checkpoint(model, *inputs, use_reentrant=False))
    assert "attention: it is checkpointed" in str(report) and "Rejected" not in str(report)


def test_an_attention_that_raises_when_named_is_passed_over(clock):
    _, model, inputs = tiny("captioning")
    model.attention.register_forward_hook(lambda module, *_: 1 / 0 if rewrite.is_named(module) else None)
    assert "attention: naming it raised ZeroDivisionError" in str(clock.tune(model, lambda: model(*inputs)))


def joeynmt():
    if not libraries.is_installed("joeynmt"):
        pytest.skip("needs JoeyNMT")
    attention = libraries.load("joeynmt.attention").BahdanauAttention(WIDTH, WIDTH, WIDTH).to(DEVICE)
    encoded = torch.randn(2, 5, WIDTH, device=DEVICE)
    mask = torch.ones(2, 1, 5, device=DEVICE)

    def run():
        attention.compute_proj_keys(encoded)
        return [attention(query, mask, encoded) for query in encoded.split(1, dim=1)]

    return nn.ModuleDict({"attention": attention}), run


def test_a_known_librarys_attention_needs_no_name(clock):
    report = clock.tune(*joeynmt())
    on_auto = [trial.arguments for trial in report.trials if "backend" not in trial.arguments]
    assert on_auto == [{}, {"layers": False}, {"attention": False}]
    assert "Rejected" not in str(report) and "Passed over" not in str(report)


def test_a_hook_that_stops_the_fusion_is_named(clock):
    model, run = joeynmt()
    model.attention.energy_layer.register_forward_hook(lambda *_: None)
    assert "attention: its layer energy_layer has a hook" in str(clock.tune(model, run))
