"""Attention as public classes spell it: the same results, and by count, nothing of the keys' size at each step."""

import functools
import math
import random

import pytest
import torch
from named import counting_traces, found_by_name, named_twins, profiled
from public_styles import PUBLIC_STYLES
from twins import NAMED, assert_alike, loss_of, trained

from attn_seq2seq.ops.attention import eager_additive
from benchmarks.styles import ALL_STYLES, KEY_PROJECTION, SCORES, STYLES, WEIGHTED_SUM
from machine import DEVICE, HAS_GPU

EVERY = {
    name: functools.partial(build, batch=3, source=7, steps=4, width=16, encoder_width=24, words=11)
    for name, build in ALL_STYLES.items()
} | PUBLIC_STYLES
FUSED = [name for name in EVERY if name != "opennmt_coverage"]  # its keys change at every step
POSITIONS_LIE_DENSE = ("show_attend_read", "pointer")  # so their sum is a dot score over the channels


def quick_for(quick, names):
    """The other names are slow."""
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in sorted(names)]


def build(name, backend=NAMED, cuda_graph=False, **sizes):
    style = EVERY[name](**sizes)
    inputs = [given.to(DEVICE) if torch.is_tensor(given) else given for given in style.inputs]
    return style._replace(inputs=inputs), *named_twins(style.model, style.attention, backend, cuda_graph=cuda_graph)


def training(style):
    def program(model):
        encoded = style.inputs[0].clone().requires_grad_()
        return trained(model, encoded, *style.inputs[1:], run=style.run), encoded.grad

    return program


def inference(style, mode):
    return mode()(lambda model: style.run(model, style.inputs[0].clone(), *style.inputs[1:]))


def assert_all_is_found(name, style, fast):
    wanted = style.parts - {WEIGHTED_SUM} if name in POSITIONS_LIE_DENSE else style.parts
    found = found_by_name(fast, style.attention)
    assert found - ({KEY_PROJECTION} if name == "espnet_dot" else set()) == wanted  # a loop's first call may hoist that


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FUSED)
def test_training_then_inference(name):
    style, plain, fast = build(name)
    for program in [training(style)] * 2 + [inference(style, torch.no_grad)] * 2:
        assert_alike(program, plain, fast, atol=1e-4)
    assert_all_is_found(name, style, fast)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FUSED)
def test_inference_mode(name):
    style, plain, fast = build(name)
    for _ in range(2):
        assert_alike(inference(style, torch.inference_mode), plain, fast, ours=())
    assert_all_is_found(name, style, fast)


@pytest.mark.parametrize("name", [*STYLES, "heads"])
def test_on_every_backend(backend, name):
    style, plain, fast = build(name, backend, steps=3)
    assert_alike(training(style), plain, fast, atol=1e-4)
    assert_all_is_found(name, style, fast)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:accelerate runs the own code")  # a list of lengths needs a trace for each batch
@pytest.mark.parametrize("name", FUSED)
def test_sizes_that_change_and_sizes_that_coincide(name):
    _, plain, fast = build(name)
    for batch, source in ((1, 5), (4, 4), (2, 1), (16, 16), (3, 7)):
        style, *_ = build(name, batch=batch, source=source, steps=3)
        assert_alike(training(style), plain, fast, atol=5e-4)


@pytest.mark.parametrize(
    "name", quick_for(["text_recognition", "fairseq"], STYLES.keys() - {"pointer_generator"})
)  # it mixes dtypes itself
def test_autocast_keeps_the_dtypes(name):
    style, plain, fast = build(name)
    style = style._replace(run=torch.autocast(DEVICE.type, torch.bfloat16)(style.run))
    assert_alike(training(style), plain, fast, atol=0.3, rtol=0.1)
    assert_all_is_found(name, style, fast)


def allocations(events):
    """Their sizes, but for a convolution's own: with AVX-512, oneDNN pads its few channels to the keys' width."""
    spans = [(event.start_ns(), event.end_ns()) for event in events if event.name().startswith("aten::convolution")]
    made = [event for event in events if event.name() == "[memory]"]
    return [event.nbytes() for event in made if not any(start <= event.start_ns() <= end for start, end in spans)]


def large_writes(name, steps, mode):
    """After a warm-up, for the untouched and the accelerated model: the tensors that are as large as the source."""

    def run(model):
        encoded = style.inputs[0].clone().requires_grad_(torch.is_grad_enabled())
        outputs = style.run(model, encoded, *style.inputs[1:])
        if torch.is_grad_enabled():
            loss_of(outputs).backward()

    style, *models = build(name, source=1009, steps=steps)
    counts = []
    with mode():
        for model in models:
            run(model), run(model)
            sizes = allocations(profiled(functools.partial(run, model)))
            counts.append(sum(size >= 2 * 1009 * 16 * 4 and (HAS_GPU or size % 1009 == 0) for size in sizes))
    return counts


# Some sum outside the named module. The forecaster's length is fixed, and the synthesiser's features are wide.
WHOLE = [name for name in FUSED if EVERY[name]().parts >= {SCORES, WEIGHTED_SUM}]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("name", [name for name in WHOLE if name not in ("forecasting", "synthesis")])
def test_nothing_of_the_keys_size_is_written_at_each_step(name, mode, monkeypatch):
    monkeypatch.setattr(eager_additive, "_CPU_BLOCK_ELEMENTS", 3000)  # or a block of hidden units has that size
    (plain_few, few), (plain_many, many) = (large_writes(name, steps, mode) for steps in (3, 5))
    assert few == many
    assert plain_few < plain_many or mode is torch.no_grad


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, pytest.param(torch.inference_mode, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", [name for name in FUSED if KEY_PROJECTION in EVERY[name]().parts])
def test_the_keys_are_projected_once(name, mode):
    def projections(steps):
        style, _, fast = build(name, source=1009, steps=steps)
        run = functools.partial(inference(style, mode), fast)
        run(), run()
        products = [
            event for event in profiled(run) if event.name() in ("aten::mm", "aten::addmm", "aten::convolution")
        ]
        sizes = [max(map(math.prod, event.shapes())) for event in products]
        return sum(size % 1009 == 0 and size >= 2 * 1009 * 16 for size in sizes)

    assert projections(3) == projections(5) > 0


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in ALL_STYLES if name != "forecasting"])
def test_batches_whose_sizes_all_change_need_few_traces(name):
    choices = random.Random(0)
    with counting_traces() as traces:
        _, _, fast = build(name)
        for program in (training, functools.partial(inference, mode=torch.no_grad)):
            traces.clear()
            for _ in range(200):
                sizes = {
                    "batch": choices.randint(2, 9),
                    "source": choices.randint(4, 30),
                    "steps": choices.randint(3, 6),
                }
                style = EVERY[name](**sizes)
                program(
                    style._replace(inputs=[own.to(DEVICE) if torch.is_tensor(own) else own for own in style.inputs])
                )(fast)
            assert 0 < len(traces) <= 6


@pytest.mark.kernels
@pytest.mark.rig
@pytest.mark.skipif(HAS_GPU, reason="the emulator takes the CPU's tensors")
def test_the_captioner_on_the_emulator():
    import rig

    style, plain, fast = build("captioning", "triton", steps=2)
    with rig.emulate("sm_90"):
        for _ in range(2):
            training(style)(fast)
    with rig.emulate("sm_90") as launches:
        assert_alike(training(style), plain, fast, atol=1e-4)
    names = [launch.name for launch in launches]
    assert [names.count(name) for name in ("attention_forward", "attention_backward", "additive_gradients")] == [
        4,
        4,
        1,
    ]
