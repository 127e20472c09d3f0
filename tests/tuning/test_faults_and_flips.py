"""A fault in any one gradient that our paths form is rejected, and a ReLU or max-pool that rounding flips is not."""

import contextlib
import itertools

import pytest
import torch
from torch import nn
from tunable import WIDTH, Looper, check, checking, looper

from attn_seq2seq.ops.attention.factors import AttentionFactors, SharedGradients
from attn_seq2seq.ops.cells import affine, embedding, linear, step
from attn_seq2seq.swaps import LAYERS
from attn_seq2seq.tuning.switching import Switcher
from benchmarks.styles import ALL_STYLES
from machine import DEVICE, HAS_GPU

KEY_WIDTH = 16
VALUE_WIDTH = 24

# Where each gradient is formed: (class, method, its place in the result or a test for that).
ATTENTION = {
    "query": (AttentionFactors, "add", 0),
    "features": (AttentionFactors, "add", 1),
    **{name: (AttentionFactors, "finish", place) for place, name in enumerate(SharedGradients._fields)},
    # A weighted sum with a memory of its own has the values in the place of the keys, so the width tells them apart.
    "keys": (AttentionFactors, "finish", lambda place, grad: place == 0 and grad.shape[-1] == KEY_WIDTH),
    "values": (AttentionFactors, "finish", lambda place, grad: place < 2 and grad.shape[-1] == VALUE_WIDTH),
}
LINEAR_AND_EMBEDDING = {
    "linear weight": (linear.LinearFactors, "finish", 0),
    "linear bias": (linear.LinearFactors, "finish", 1),
    "linear input": (linear.LinearNode._backward_cls, "apply", 0),
    "table": (embedding.EmbeddingFactors, "finish", 0),
}
CELL = {
    **{name: (affine.CopiedCellFactors, "finish", place) for place, name in enumerate(affine.Weights._fields)},
    "cell input": (step.CellStep._backward_cls, "apply", 2),
    "hidden state": (step.CellStep._backward_cls, "apply", -2),
    "cell state": (step.CellStep._backward_cls, "apply", -1),
}


@contextlib.contextmanager
def planted(place, spoil, in_float64=False):
    """Gives the list of the gradients that were spoilt. Like a kernel's fault, by default it misses float64."""
    owner, method, where = place
    right = getattr(owner, method)
    spoilt = []

    def wrong(*arguments):
        found = right(*arguments)
        parts = list(found)
        for index, grad in enumerate(found):
            if grad is None or (grad.dtype == torch.float64 and not in_float64):
                continue
            if where(index, grad) if callable(where) else index == where % len(found):
                spoilt.append(grad)
                parts[index] = spoil(grad)
        return getattr(found, "_make", tuple)(parts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, wrong)
        yield spoilt


def autocast(is_on):
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_on)


def with_a_relu_network(name, seed, is_autocast=False, dtype=torch.float32, reused=None, **sizes):
    """A style's model in a list with a network that follows it, a run of both, and the attention's name.

    If `reused` is such a list, it gets this seed's weights and is given again.
    """
    torch.manual_seed(seed)
    sizes = {"batch": 4, "source": 7, "steps": 4, "width": KEY_WIDTH, "encoder_width": VALUE_WIDTH, "words": 12} | sizes
    style = ALL_STYLES[name](**sizes)
    inputs = [each.to(DEVICE) if torch.is_tensor(each) else each for each in style.inputs]
    inputs = [each.to(dtype) if torch.is_tensor(each) and each.is_floating_point() else each for each in inputs]
    inputs[0].requires_grad_()
    model = style.model.to(DEVICE, dtype)
    with torch.no_grad():
        width = style.run(model, *inputs)[0].shape[-1]
    hidden = 8 * sizes["width"]
    layers = nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.MaxPool1d(2)
    network = nn.Sequential(*layers).to(DEVICE, dtype)
    if reused is not None:
        nn.ModuleList(reused).load_state_dict(nn.ModuleList([model, network]).state_dict())
        model, network = reused

    def run():
        with autocast(is_autocast):
            return network(style.run(model, *inputs)[0])

    return [model, network], run, f"0.{style.attention}".rstrip(".")


# (the gradients, the setting, the model's options, the fault's factor)
# A CPU's autocast leaves cells to torch, so they are checked with bfloat16 weights too.
NAMED = {"layers": False, "attention": "0.attentions.0"}
AUTOCAST = {"is_autocast": True}
CASES = {
    "attention, float32": (ATTENTION, NAMED, {}, 1.05),
    "attention, autocast": (ATTENTION, NAMED, AUTOCAST, 2),
    "layers, float32": (LINEAR_AND_EMBEDDING | CELL, {}, {}, 1.05),
    "layers, autocast": (LINEAR_AND_EMBEDDING | (CELL if HAS_GPU else {}), {}, AUTOCAST, 2),
    "cells, bfloat16": (CELL, {}, {"dtype": torch.bfloat16}, 3),
}


def missed_faults(case, seed, factor=None, in_float64=False):
    places, setting, options, usual_factor = CASES[case]
    factor = usual_factor if factor is None else factor
    models, run, _ = with_a_relu_network("espnet", seed, **options)
    setting = {"backend": "eager"} | setting
    missed = []
    with checking(models, run, setting) as check_now:
        assert check_now().rejection is None
        for name, place in places.items():
            # Behind a softmax the bias's gradient is zero, which no factor would change.
            spoil = (lambda grad: grad + 0.1) if name == "bias" else (lambda grad: grad * factor)
            with planted(place, spoil, in_float64) as spoilt:
                result = check(models, run, **setting) if in_float64 else check_now()  # which keeps float64's errors
            assert spoilt, f"our path formed no gradient of the {name}"
            if result.rejection is None:
                missed.append(name)
    return missed


@pytest.mark.parametrize("case", CASES)
def test_a_fault_in_any_one_gradient_is_rejected(case):
    assert not missed_faults(case, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize("case", CASES)
def test_a_small_fault_in_any_one_gradient_is_rejected_if_float64_has_it_too(case, seed):
    assert not missed_faults(case, seed, factor=1.05, in_float64=True)


def share_stand_ins(monkeypatch):
    """Let the checks of one model share their traces, as the settings of one `autotune` do."""
    stand_ins = {}

    class Sharing(Switcher):
        def __init__(self, model):
            super().__init__(model)
            self._stand_ins = stand_ins

    monkeypatch.setattr("attn_seq2seq.tuning.runner.Switcher", Sharing)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", pytest.param("triton" if HAS_GPU else "numba", marks=pytest.mark.numba)])
@pytest.mark.parametrize("is_coarse", [False, True])
@pytest.mark.parametrize("name", ALL_STYLES)
def test_no_right_setting_is_rejected_over_ten_seeds(name, is_coarse, backend, traces, monkeypatch):
    # The pointer-generator's own `scatter_add` raises under a CPU's autocast.
    coarse = {"dtype": torch.bfloat16} if name == "pointer_generator" else AUTOCAST
    share_stand_ins(monkeypatch)
    models = None
    for seed, has_layers in itertools.product(range(10), (False, True)):
        models, run, attention = with_a_relu_network(name, seed, reused=models, **(coarse if is_coarse else {}))
        place = LINEAR_AND_EMBEDDING["linear weight"] if has_layers else ATTENTION["query"]
        with planted(place, lambda grad: grad) as formed:
            assert check(models, run, backend=backend, layers=has_layers, attention=attention).rejection is None
        assert formed
    assert len(traces) <= 12  # up to three kinds of call, with layers and without, in two precisions


class AtAKink(Looper):
    """One unit after the decoder lies within a rounding error of where its derivative jumps."""

    def __init__(self, kink):
        super().__init__()
        self.kink = kink
        self.register_buffer("threshold", torch.zeros(3, 4, 5))

    def forward(self, inputs):
        return self.kink(super().forward(inputs) - self.threshold)


KINKS = {"relu": torch.relu, "max-pool": lambda units: torch.stack((-units, units)).max(0).values}


@pytest.fixture(params=KINKS)
def flipping(request, monkeypatch):
    """A model, and its inputs, in which our linear layer's rounding flips one unit."""
    model, inputs = looper(lambda: AtAKink(KINKS[request.param]))
    with torch.no_grad():
        model.threshold[-1, 0, 0] = Looper.forward(model, inputs)[-1, 0, 0] + 1e-7
    swap = LAYERS["torch.nn.modules.linear.Linear"]
    right = swap.run
    monkeypatch.setattr(swap, "run", lambda *given: right(*given) + 3 * torch.finfo(given[-1].dtype).eps)
    return model, inputs


def test_a_flipped_unit_is_put_down_to_rounding(clock, one_round, flipping):
    model, inputs = flipping
    report = clock.tune(model, lambda: model(inputs))
    assert report.arguments is not None and "Rejected" not in str(report)
    assert report.winner.largest_error > 0.02 and "in float64 it is gone" in " ".join(str(report).split())
    assert model.cell.weight_hh.dtype == torch.get_default_dtype() == torch.float32


def test_float64_finds_a_fault_that_is_smaller_than_a_flip(flipping):
    model, inputs = flipping
    with planted(CELL["weight_hh"], lambda grad: grad * 1.01, in_float64=True):
        rejection = check(model, lambda: model(inputs)).rejection
    assert rejection.startswith("in float64 too, the gradient of cell.weight_hh differs by 1.0e-02")


def test_a_flip_does_not_excuse_a_fault_that_float64_misses(flipping):
    model, inputs = flipping
    with planted(CELL["weight_hh"], lambda grad: grad * 3):
        assert check(model, lambda: model(inputs)).rejection.startswith("the gradient of cell.weight_hh differs")


def test_the_report_says_if_float64_cannot_run(flipping):
    model, inputs = flipping
    outside = torch.eye(5, WIDTH, device=DEVICE)
    result = check(model, lambda: model(inputs) @ outside)
    assert result.rejection is None and "could not be confirmed in float64: RuntimeError" in result.note
