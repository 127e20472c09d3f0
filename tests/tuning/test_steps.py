"""What each step returns is compared too, and recording it leaves the step's route as it is."""

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from tunable import STEPS, WIDTH, check, checking, is_accelerated, looper

from attn_seq2seq.nn import AdditiveAttention, AttentionDecoder
from attn_seq2seq.ops.attention.factors import AttentionFactors
from attn_seq2seq.swaps import LAYERS, install
from attn_seq2seq.swaps.base import Swap, class_method
from attn_seq2seq.tuning import recording, switching
from benchmarks import libraries
from machine import DEVICE

pytestmark = pytest.mark.usefixtures("one_round")


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(WIDTH, WIDTH)

    def decode(self, step_input, hidden, embed):
        return self.cell(embed(step_input), hidden)


class Scorer(nn.Module):
    """Its loss hardly depends on its states."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.decoder = Decoder()
        self.output = nn.Linear(WIDTH, 500)

    def forward(self, inputs):
        hidden = None
        losses = []
        for step_input in inputs:
            hidden = self.decoder.decode(step_input, hidden, self.embed)
            losses.append(self.output(hidden).logsumexp(-1))
        return torch.stack(losses).mean()


class Decode(Swap):
    """A named method, which notes all that a tracer would meet within it."""

    name = "decode"
    description = "a test's"

    def __init__(self, shift):
        super().__init__()
        self.shift = shift
        self.met = []

    def run(self, module, step_input, hidden, embed):
        inside = module.cell, embed
        self.met += [hook for layer in inside for hook in (*layer._forward_hooks, *layer._forward_pre_hooks)]
        self.met += [layer for layer in inside if "forward" in vars(layer)]
        self.met += [*torch_module._global_forward_hooks, *torch.overrides._get_current_function_mode_stack()]
        return class_method(module, self.name)(step_input, hidden, embed) + self.shift


def test_moved_states_are_rejected_though_a_mean_loss_hides_them(clock, monkeypatch):
    model, inputs = looper(Scorer)
    swap = LAYERS["torch.nn.modules.rnn.GRUCell"]
    right = swap.run
    shift = torch.tensor([0.2] + [0] * (WIDTH - 1), device=DEVICE)
    monkeypatch.setattr(swap, "run", lambda *arguments: right(*arguments) + shift)
    losses = {}

    @torch.no_grad()
    def run():
        losses[is_accelerated(model)] = model(inputs)
        return losses[is_accelerated(model)]

    report = clock.tune(model, run)
    assert losses[True].item() == pytest.approx(losses[False].item(), rel=1e-3)
    assert report.arguments is None and report.trials[0].rejection.startswith("decoder.cell's result differs by")


@pytest.mark.parametrize("shift", [0, 0.2])
def test_a_named_method_is_recorded_from_outside(monkeypatch, shift):
    model, inputs = looper(Scorer)
    swap = Decode(shift)
    monkeypatch.setattr(switching, "accelerate", lambda model, **_: install.install(model.decoder, swap))
    before = dict(vars(model.decoder))
    with torch.no_grad():
        rejection = check(model, lambda: model(inputs) * 0).rejection
    assert "decoder.decode's result" in rejection if shift else rejection is None
    assert not swap.met and vars(model.decoder) == before


def test_a_known_librarys_attention_is_still_fused_while_it_is_recorded(monkeypatch):
    if not libraries.is_installed("joeynmt"):
        pytest.skip("needs JoeyNMT")
    attention = libraries.load("joeynmt.attention").BahdanauAttention(WIDTH, WIDTH, WIDTH).to(DEVICE)
    encoded = torch.randn(2, 5, WIDTH, device=DEVICE)
    mask = torch.ones(2, 1, 5, device=DEVICE)

    def run():
        attention.compute_proj_keys(encoded)
        return [attention(query, mask, encoded) for query in encoded.split(1, dim=1)]

    with checking(attention, run, {"backend": "eager"}) as check_now:
        monkeypatch.setattr(AttentionFactors, "finish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            check_now()


@pytest.mark.filterwarnings("error")
def test_the_layers_of_our_own_modules_get_no_hook():
    decoder = AttentionDecoder(5, WIDTH, WIDTH, AdditiveAttention(WIDTH, WIDTH, WIDTH)).to(DEVICE)
    names = [name for name, _ in decoder.named_modules()]
    assert recording.call_sites(decoder, names) == (recording.CallSite("", None),)
    tokens = torch.zeros(2, 3, dtype=torch.long, device=DEVICE)
    encoded = torch.randn(2, 4, WIDTH, device=DEVICE)
    assert check(decoder, lambda: decoder(tokens, encoded)).rejection is None


def test_a_large_result_is_sampled_at_every_call(monkeypatch):
    monkeypatch.setattr(recording, "_MOST_VALUES", 20)
    model, inputs = looper()
    recorder = recording.StepRecorder(model, [recording.CallSite("cell", None)])
    states = []
    model.cell.register_forward_hook(lambda *arguments: states.append(arguments[-1]))
    with recorder.recording():
        model(inputs)
    samples = recorder.results()["cell's result"].view(STEPS, 20)
    assert all(torch.isin(sample, state.cpu()).all() for sample, state in zip(samples, states, strict=True))
