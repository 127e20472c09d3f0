"""Where steps can be replayed, `autotune` tries that first, and counts its memory but not its capturing."""

import pytest
import torch
from torch import nn
from tunable import WIDTH, candidates_of, is_accelerated, tiny

from attn_seq2seq import accelerate, explain
from attn_seq2seq.tuning import candidates, measure
from attn_seq2seq.tuning.switching import replayers_of
from benchmarks import libraries
from machine import DEVICE, HAS_GPU
from rig import graphs

pytestmark = pytest.mark.usefixtures("few_rounds")


def settings_for(model, run):
    return candidates.settings(candidates_of(model, run), ["auto"])


@pytest.mark.parametrize(("name", "step"), [("tutorial", "forward_step"), ("forecasting", "")])
def test_replay_is_tried_first_and_its_captures_are_neither_timed_nor_charged(clock, monkeypatch, name, step):
    monkeypatch.setattr(measure, "peak_bytes", lambda work, _: (work(), 1000)[1])
    _, model, inputs = tiny(name)
    with graphs() as counts:

        def run():
            captures = counts.captures
            outputs = model(*inputs)
            clock.now += 500 * (counts.captures - captures)
            return outputs

        report = clock.tune(model, run, lambda: 0.25 if is_accelerated(model) else 1, seconds=13)
        first = report.trials[0]
        assert first.arguments == report.arguments == {"attention": step, "cuda_graph": True}
        assert len(report.trials) > 1 and first.times == [0.25] * 3
        (replayer,) = replayers_of(model)
        assert replayer.nbytes and first.peak_bytes == 1000 + replayer.nbytes and report.untouched.peak_bytes == 1000
        captures, replays = counts.captures, counts.replays
        sum(output.sum() for output in model(*inputs)).backward()
        assert counts.captures == captures > 0 and counts.replays > replays


@pytest.mark.skipif(HAS_GPU, reason="the inputs are on a GPU")
def test_replay_is_not_tried_on_a_cpu():
    _, model, inputs = tiny("fairseq")
    assert settings_for(model, lambda: model(*inputs))[0] == {"attention": "attention"}


def test_a_known_librarys_step_is_replayed_with_no_name():
    if not libraries.is_installed("torchaudio"):
        pytest.skip("needs torchaudio")
    tacotron = libraries.load("torchaudio.models.tacotron2")
    model = tacotron._Decoder(4, 1, WIDTH, WIDTH, 10, 0.1, True, WIDTH, WIDTH, 2, 3, 0.1, WIDTH, 0.5).to(DEVICE)
    inputs = torch.randn(2, 5, WIDTH), torch.randn(2, 4, 3), torch.tensor([5, 3])
    with graphs():
        first, *others = settings_for(model, lambda: model(*(input.to(DEVICE) for input in inputs)))
    assert first == {"cuda_graph": True} and not any("cuda_graph" in setting for setting in others)


def test_attention_of_no_known_form_is_still_replayed():
    class Nearest(nn.Module):
        def forward(self, keys, query):
            return (keys - query).abs().sum(-1).softmax(-1)

    model = Nearest()
    keys = torch.randn(2, 5, WIDTH, device=DEVICE)
    queries = [torch.randn(2, 1, WIDTH, device=DEVICE) for _ in range(3)]
    model.register_buffer("placed", keys)
    with graphs():
        settings = settings_for(model, lambda: [model(keys, query) for query in queries])
    assert settings == [{"attention": "", "cuda_graph": True}]


def test_explain_says_that_a_step_was_replayed_with_its_layers():
    _, model, inputs = tiny("tutorial")
    with graphs():
        accelerate(model, backend="eager", attention="forward_step", cuda_graph=True)
        found = explain(model, lambda: model(*inputs))
    assert found.steps["forward_step"].replayed.taken == 3 and "CUDA graphs: replayed in 3 of 3 calls" in str(found)
    assert "gru, output: within a replayed step" in str(found) and "not called" not in str(found)
