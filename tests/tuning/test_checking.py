"""A setting that differs from the untouched model is rejected, and one that only rounds differently is not."""

import collections
import contextlib
import dataclasses
import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from tunable import backend_of, check, is_accelerated, looper

from attn_seq2seq.ops.cells import affine
from attn_seq2seq.tuning.precision import precision_of
from machine import DEVICE

pytestmark = pytest.mark.usefixtures("one_round")


def rejections(report):
    return " ".join(str(report).partition("Rejected:")[2].split())


def assert_all_pass(report):
    assert report.arguments is not None and not rejections(report), report


def scale_gradient(tensor, factor):
    return tensor * factor + (tensor * (1 - factor)).detach()


@pytest.mark.parametrize("route", ["plain", "reentrant checkpoint"])
def test_a_wrong_gradient_in_our_path_is_rejected(clock, monkeypatch, route):
    model, inputs = looper()
    inputs.requires_grad_()
    right = affine.outer_sum

    def run():
        return model(inputs) if route == "plain" else checkpoint(model, inputs, use_reentrant=True)

    def cost():
        return 0.5 if backend_of(model) == "eager" else 1

    assert clock.tune(model, run, cost).arguments == {"backend": "eager"}
    monkeypatch.setattr(affine, "outer_sum", lambda *factors: right(*factors) * 1.01)
    report = clock.tune(model, run, cost)
    assert report.arguments is None and not is_accelerated(model)
    assert 'accelerate(model, backend="eager"): the gradient of ' in rejections(report)
    assert "differs by 1.0e-02" in rejections(report)
    assert all(leaf.grad is None for leaf in (inputs, *model.parameters()))


@pytest.mark.parametrize("is_made_by_run", [False, True])
def test_the_gradient_of_an_input_is_checked(clock, is_made_by_run):
    model, inputs = looper()
    inputs.requires_grad_()

    def run():
        leaf = inputs.detach().requires_grad_() if is_made_by_run else inputs
        return model(scale_gradient(leaf, 1.1 if backend_of(model) == "auto" else 1))

    report = clock.tune(model, run)
    assert report.arguments == {"backend": "eager"}
    assert "the gradient of an input of shape (3, 4, 8) differs" in rejections(report)


def test_a_wrong_gradient_shows_through_a_softmax(clock):
    model, inputs = looper()
    offset = torch.ones((), device=DEVICE, requires_grad=True)
    report = clock.tune(
        model, lambda: (scale_gradient(model(inputs), 1.1 if is_accelerated(model) else 1).softmax(-1), offset)
    )
    assert report.arguments is None


Pair = collections.namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass
class Box:
    held: object


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda logits, tokens: (logits + 0.01, tokens), "output['a'][1][0] differs by"),
        (lambda logits, tokens: (logits, tokens + (tokens == tokens.max())), "output['b'].held differs by"),
        (lambda logits, tokens: (logits * math.nan, tokens), "where it is not finite"),
        (lambda logits, tokens: (logits.double(), tokens), "its dtype"),
        (lambda logits, tokens: (logits[1:], tokens), "its shape"),
        (lambda logits, tokens: (logits, None), "output['b'].held differs"),
        (lambda logits, tokens: (logits.detach(), tokens), "the gradient of"),
        (lambda logits, tokens: 1 / 0, "it raised ZeroDivisionError: division by zero"),
    ],
)
def test_each_kind_of_difference_is_rejected(clock, spoil, message):
    model, inputs = looper()

    def run():
        logits = model(inputs)
        tokens = logits.argmax(-1)
        if backend_of(model) == "auto":
            logits, tokens = spoil(logits, tokens)
        return {"a": ["text", Pair(logits, 3)], "b": Box(tokens), "c": torch.empty(0)}

    report = clock.tune(model, run)
    assert report.arguments == {"backend": "eager"} and message in rejections(report)


def test_one_wrong_token_among_many_is_rejected(clock):
    model, inputs = looper()
    report = clock.tune(model, lambda: (model(inputs), torch.arange(5000).clamp(min=int(is_accelerated(model)))))
    assert report.arguments is None and "output[1] differs" in rejections(report)


def test_an_infinite_output_gets_no_gradient(clock):
    """As in the caller's own loss, which would be infinite if it used that output."""
    model, inputs = looper()
    upstream = []

    def run():
        logits = model(inputs) + torch.tensor([-math.inf, 0, 0, 0, 0], device=DEVICE)
        logits.register_hook(upstream.append)
        return logits

    clock.tune(model, run)
    assert not upstream[0][..., 0].any() and upstream[0][..., 1:].all()


def test_a_setting_that_raises_only_later_is_rejected(clock):
    model, inputs = looper()
    runs = itertools.count()

    def run():
        if backend_of(model) == "auto" and next(runs) == 4:
            raise MemoryError("no room")
        return model(inputs)

    report = clock.tune(model, run)
    assert report.arguments == {"backend": "eager"} and "MemoryError: no room" in rejections(report)
    assert report.trials[0].peak_bytes is not None  # so it had passed the check


def test_every_run_draws_the_same_random_numbers(clock):
    model, inputs = looper()
    model.generator = torch.Generator()

    def run():
        scale = random.random() + np.random.rand() + torch.rand((), generator=model.generator)
        return model(torch.dropout(inputs, 0.5, True) * scale)

    report = clock.tune(model, run)
    assert_all_pass(report)
    assert report.untouched.largest_error < 1e-6


def test_the_difference_between_untouched_runs_is_allowed_for(clock):
    model, inputs = looper()
    own = torch.Generator(DEVICE)
    report = clock.tune(model, lambda: model(inputs + torch.randn(inputs.shape, generator=own, device=DEVICE)))
    assert_all_pass(report)
    assert "so the check is weak" in str(report)


def test_a_run_that_changes_its_batch_is_an_error(clock):
    model, inputs = looper()
    rows = itertools.cycle([2, 3, 4])
    with pytest.raises(ValueError, match="use the same batch each time"):
        clock.tune(model, lambda: model(inputs[:, : next(rows)]))


@pytest.mark.parametrize("fill", [-math.inf, -1e9, math.nan])
def test_masked_outputs_neither_fail_the_check_nor_blind_it(clock, fill):
    model, inputs = looper()
    mask = torch.arange(5, device=DEVICE) == 0
    report = clock.tune(model, lambda: (model(inputs) + 0.01 * (backend_of(model) == "auto")).masked_fill(mask, fill))
    assert report.arguments == {"backend": "eager"} and "output differs by" in rejections(report)
    assert ("holds NaN" in str(report)) == math.isnan(fill)


MODES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast(DEVICE.type, torch.bfloat16),
}


@pytest.mark.parametrize("is_outside", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_the_callers_modes_hold_outside_or_inside_run(clock, mode, is_outside):
    model, inputs = looper()
    outside, inside = (MODES[mode], contextlib.nullcontext) if is_outside else (contextlib.nullcontext, MODES[mode])

    def run():
        with inside():
            return model(inputs).float()

    with outside():
        report = clock.tune(model, run)
    assert_all_pass(report)
    assert ("bfloat16; forward and backward" if mode == "autocast" else "forward only") in str(report)


def test_autocast_counts_though_no_module_returns_its_dtype(clock):
    model = torch.nn.LayerNorm(4).to(DEVICE)
    with MODES["autocast"]():
        report = clock.tune(model, lambda: model(torch.eye(4, device=DEVICE)) @ model.weight)
    assert "bfloat16" in str(report)


def weighted(gradients, wrong, dtype=torch.float32):
    """A model and a run whose extra weights get these gradients, or the wrong ones if accelerated in this dtype."""
    model, inputs = looper()
    model.extra = nn.ParameterDict({name: torch.ones(4, device=DEVICE) for name in gradients})
    model.to(dtype)

    def run():
        factors = gradients | wrong if is_accelerated(model) and model.output.weight.dtype == dtype else gradients
        return model(inputs.to(dtype)).mean() + sum(factors[name] * model.extra[name].sum() for name in factors)

    return model, run


@pytest.mark.parametrize(
    ("wrong", "named"),
    [({"zero": -3e-7}, None), ({"zero": 0}, None), ({"zero": 1e-4}, "zero"), ({"small": 1.01e-3}, "small")],
)
def test_a_gradient_is_judged_by_its_own_size_unless_it_is_negligible(wrong, named):
    rejection = check(*weighted({"large": 1.0, "small": 1e-3, "zero": 1e-7}, wrong)).rejection
    assert rejection is None if named is None else rejection.startswith(f"the gradient of extra.{named} differs")


@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float64, 2e-7), (torch.float32, 1e-3), (torch.bfloat16, 0.03)])
def test_the_limit_follows_the_dtype(dtype, allowed):
    assert check(*weighted({"weight": 1.0}, {"weight": 1 + allowed}, dtype)).rejection is None
    assert check(*weighted({"weight": 1.0}, {"weight": 1 + 10 * allowed}, dtype)).rejection is not None


def test_a_small_weights_zeroed_gradient_is_named_under_autocast(clock):
    with MODES["autocast"]():
        report = clock.tune(*weighted({"large": 1.0, "small": 1e-4}, {"small": 0}))
    assert report.arguments is None and "the gradient of extra.small differs by 1.0e+00" in rejections(report)
    assert "Every setting that was tried was rejected" in str(report)


@pytest.mark.parametrize(
    "convert", [np.array, lambda array: array[::-1], np.sum, lambda array: array.astype(">f4"), lambda array: array > 0]
)
def test_numpy_results_are_compared(clock, convert):
    model, inputs = looper()

    @torch.no_grad()
    def run():
        return convert((model(inputs) + (backend_of(model) == "auto")).cpu().numpy()), np.array(["text"])

    report = clock.tune(model, run)
    assert report.arguments == {"backend": "eager"} and "output[0] differs" in rejections(report)


def test_cudnns_tf32_is_allowed_for(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert precision_of(torch.nn.GRU(2, 2), gpu, [torch.float32]) == "tf32"
    assert precision_of(torch.nn.GRUCell(2, 2), gpu, [torch.float32]) == "float32"
    assert precision_of(torch.nn.GRU(2, 2), gpu, [torch.float32, torch.bfloat16]) == "bfloat16"
