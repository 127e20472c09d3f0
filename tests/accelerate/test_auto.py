"""When "auto" takes over a call, and when the module runs its own code."""

import copy
import gc
import subprocess
import sys

import pytest
import torch
from named import ALL_PARTS, Attention, Loop
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from twins import Decoder, assert_alike, our_calls, tokens, trained, twins

from attn_seq2seq import accelerate
from attn_seq2seq.ops import backends, loops
from attn_seq2seq.swaps import pays
from attn_seq2seq.swaps.rewrite import found_in
from attn_seq2seq_kernels.maker import IS_AMD, IS_INTEL
from benchmarks import libraries
from machine import ROOT, child_environment

with_numba = pytest.mark.numba


def accelerated(module, **options):
    accelerate(module, **options)
    return module


def taken(module, rows, training, steps=3):
    """How many of its calls in a loop take our path."""
    is_layered = isinstance(module, nn.RNNBase)
    width = module.in_features if isinstance(module, nn.Linear) else module.input_size
    given = torch.ones((1, rows, width) if is_layered else (rows, width))
    with torch.set_grad_enabled(training), our_calls() as counts:
        outputs = [module(given) for _ in range(steps)]
    del outputs  # only now, since a loop lasts while its graph does
    return sum(counts.values())


@with_numba
@pytest.mark.parametrize(
    ("kind", "width", "rows", "training", "wanted"),
    [
        (nn.Linear, 64, 4, True, False),
        (nn.Linear, 256, 32, True, False),
        (nn.Linear, 512, 1, True, IS_INTEL),
        (nn.Linear, 1024, 1, True, True),
        (nn.Linear, 1024, 1, False, False),
        (nn.GRUCell, 512, 1, False, False),
        (nn.Linear, 512, 4, True, True),
        (nn.Linear, 1024, 16, True, True),
        (nn.Linear, 1024, 2000, True, False),
        (nn.LSTMCell, 64, 4, False, False),
        (nn.LSTMCell, 256, 16, False, False),
        (nn.LSTMCell, 512, 16, False, True),
        (nn.GRUCell, 128, 4, True, IS_INTEL),
        (nn.GRUCell, 256, 4, True, True),
        (nn.GRU, 256, 4, False, False),
        (nn.GRU, 1024, 64, True, True),
        (nn.LSTM, 64, 1, False, True),
        (nn.LSTM, 64, 16, True, True),
        (nn.LSTM, 48, 16, False, False),
        (nn.LSTM, 256, 64, True, torch.backends.cpu.get_cpu_capability() != "AVX512"),
        (nn.LSTM, 512, 64, True, True),
        (nn.LSTMCell, 128, 64, True, False),
    ],
)
def test_layers_by_size(kind, width, rows, training, wanted):
    assert bool(taken(accelerated(kind(width, width)), rows, training)) == wanted


@with_numba
def test_one_row_on_a_large_weight_goes_by_the_processors_maker():
    from attn_seq2seq_kernels.cpu.processor import HAS_AVX2

    assert bool(taken(accelerated(nn.LSTMCell(1024, 1024)), 1, False)) == (IS_AMD and HAS_AVX2)


def test_without_numba_only_larger_cells_pay(monkeypatch):
    monkeypatch.setattr(backends, "has_numba", lambda: False)
    assert [taken(accelerated(nn.GRUCell(width, width)), 4, True) for width in (256, 512)] == [0, 3]
    assert taken(accelerated(nn.GRUCell(512, 512)), 16, False) == 0


def test_a_named_backend_is_never_weighed(monkeypatch):
    layers = nn.Linear(4, 4), nn.GRUCell(4, 4)
    assert [taken(accelerated(copy.deepcopy(layer), backend="eager"), 2, True) for layer in layers] == [3, 3]
    assert [taken(accelerated(layer), 2, True) for layer in layers] == [0, 0]
    monkeypatch.setenv("ATTN_SEQ2SEQ_BACKEND", "eager")
    assert [taken(layer, 2, True) for layer in layers] == [3, 3]


@pytest.mark.parametrize(
    ("layer", "given"),
    [(nn.Linear(600, 600), torch.ones(1, 600)), (nn.Embedding(2000, 200), torch.tensor([3, 3]))],
    ids=["linear", "embedding"],
)
def test_a_layer_is_taken_from_its_second_call_before_a_backward_pass(layer, given):
    plain, fast = twins(layer, "auto", "cpu")
    with our_calls() as counts:
        losses = []  # as in any training loop, the last iteration's graph is still alive
        for _ in range(3):
            losses.append(fast(given).sum())
            losses[-1].backward()
        for _ in range(2):  # nor does a result that is dropped start a loop
            fast(given)
    assert not counts
    assert taken_in_a_loop(fast, given) == 2
    assert_alike(lambda model: trained(model, run=lambda own: [own(given) for _ in range(3)]), plain, fast)


@pytest.mark.parametrize(
    "through",
    [
        lambda layer, given: torch.func.grad(lambda rows: (layer(rows) * layer(rows)).sum())(given),
        lambda layer, given: torch.func.vmap(layer)(given),
        lambda layer, given: torch.func.jvp(layer, (given,), (given,))[1],
        lambda layer, given: make_fx(layer)(given)(given),
        lambda layer, given: torch.export.export(layer, (given,)).module()(given),
        lambda layer, given: torch.compile(layer, backend="eager", fullgraph=True)(given),
    ],
    ids=["grad", "vmap", "jvp", "make_fx", "export", "compile"],
)
def test_a_first_call_that_is_traced_runs_torchs_code_and_leaves_nothing(through):
    plain, fast = twins(nn.Linear(600, 600), "auto", "cpu")
    given = torch.randn(1, 600)
    with our_calls() as counts:
        assert torch.equal(through(fast, given), through(plain, given))
    assert not counts
    gc.collect()
    assert not loops.is_in_a_loop(fast.weight)


def taken_in_a_loop(layer, given):
    with our_calls() as counts:
        sum(layer(given).sum() for _ in range(3)).backward()
    return sum(counts.values())


def test_each_call_of_a_linear_gets_the_verdict_for_its_own_rows():
    layer = accelerated(nn.Linear(600, 600))
    with our_calls() as counts:
        outputs = [layer(torch.ones(rows, 600)) for rows in (1, 1, 1, 1, 900, 1, 2, 2)]
    assert counts["linear"] == 6
    torch.cat(outputs).sum().backward()
    torch.testing.assert_close(layer.weight.grad, torch.full((600, 600), 909.0))
    assert taken_in_a_loop(layer, torch.ones(2, 600)) == 2  # though the last loop's graph is still alive


@with_numba
def test_one_row_on_a_weight_of_4_mb_needs_a_loop():
    layer = nn.Linear(1024, 1024)
    assert pays.linear("auto", 1024**2, torch.ones(1, 1024), layer.weight) is pays.Verdict.IN_A_LOOP


def test_a_checkpointed_step_does_not_join_a_running_loop():
    def run(layer, state):
        state = layer(layer(layer(state)))
        with our_calls() as counts:
            state = checkpoint(layer, state, use_reentrant=False)
        assert not counts
        return state

    start = torch.randn(1, 600, requires_grad=True)
    assert_alike(lambda model: trained(model, start, run=run), *twins(nn.Linear(600, 600), "auto", "cpu"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_step_takes_the_same_route_when_it_runs_again(reentrant):
    def run(model, state):
        for _ in range(3):
            state = checkpoint(lambda given: model[1](model[0](given), given), state, use_reentrant=reentrant)
        return state

    models = twins(nn.ModuleList([nn.Linear(512, 512), nn.GRUCell(512, 512)]), "auto", "cpu")
    start = torch.randn(2, 512, requires_grad=True)
    assert_alike(lambda model: trained(model, start, run=run), *models, ours=["cell"])


@with_numba
def test_results_repeat_bit_for_bit():
    model = accelerated(Decoder(512).eval())
    batch = tokens(4, device="cpu")
    with our_calls() as counts:
        torch.testing.assert_close(trained(model, batch), trained(model, batch), atol=0, rtol=0)
    assert counts["cell"]


def joeynmt(attention, batch, source):
    if not libraries.is_installed("joeynmt"):
        pytest.skip("needs joeynmt")
    return libraries.joeynmt(batch, source, 2, "gru", attention, width=256, words=9)


@with_numba
@pytest.mark.parametrize(
    ("attention", "batch", "training", "wanted"),
    [
        ("bahdanau", 4, False, False),
        ("bahdanau", 4, True, False),
        ("bahdanau", 32, False, True),
        ("bahdanau", 32, True, True),
        ("luong", 32, False, False),
        ("luong", 32, True, True),
    ],
)
def test_a_librarys_attention_by_size(attention, batch, training, wanted):
    model, inputs, run = joeynmt(attention, batch, 30)
    with torch.set_grad_enabled(training), our_calls() as counts:
        run(accelerated(model, layers=False), *inputs)
    assert bool(counts["attention"]) == wanted


class Wide(Attention):
    def __init__(self, width):
        nn.Module.__init__(self)
        self.key, self.query, self.energy = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 1)


def found_at(batch, source, width=256):
    model = Loop(Wide(width))
    model.cell = nn.GRUCell(width, width)
    accelerated(model, attention="attention")(torch.randn(batch, source, width), 4)
    return found_in(model.attention)


@with_numba
@pytest.mark.filterwarnings("error")
def test_named_attention_by_size():
    assert found_at(2, 10) == set()
    assert found_at(3, 50) == {"key projection", "scores", "weighted sum"}
    assert found_at(16, 60) == ALL_PARTS


def test_a_named_module_that_is_too_small_is_not_traced_and_does_not_import_dynamo():
    program = """
import sys
sys.path.append("..")
import torch, named, attn_seq2seq
model = named.Loop()
attn_seq2seq.accelerate(model, attention="attention")
with named.calls_of(model.attention) as calls:
    model(torch.randn(3, 7, named.E)).sum().backward()
assert any("no gain is expected" in reason for reason in calls) and "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], env=child_environment(), cwd=ROOT / "tests/accelerate", check=True)


@pytest.mark.parametrize(
    ("place", "training", "wanted"),
    [
        ("GPU", True, {"attention"}),
        ("GPU", False, {"attention"}),
        ("GPU_IN_A_GRAPH", True, {"attention", "linear", "cell"}),
        ("GPU_IN_A_GRAPH", False, {"attention"}),
        ("NO_KERNELS", True, set()),
    ],
)
def test_other_devices(place, training, wanted, monkeypatch):
    monkeypatch.setattr(pays, "_place", lambda tensor: pays._Place[place])
    monkeypatch.setattr(pays, "_could_be_capturing", lambda: place == "GPU_IN_A_GRAPH")
    model, inputs, run = joeynmt("bahdanau", 8, 30)
    with torch.set_grad_enabled(training), our_calls() as counts:
        run(accelerated(model), *inputs)
    assert set(counts) == wanted


@pytest.mark.parametrize(
    ("library", "capturing", "wanted"),
    [("triton or eager", False, "GPU"), ("triton or eager", True, "GPU_IN_A_GRAPH"), ("eager", True, "NO_KERNELS")],
)
def test_the_place_follows_the_backend(library, capturing, wanted, monkeypatch):
    monkeypatch.setattr(backends, "choose", lambda *_: library)
    monkeypatch.setattr(pays, "is_capturing", lambda device: capturing)
    assert pays._place(torch.empty(1, device="meta")).name == wanted


def test_a_model_that_moves_after_accelerate_is_weighed_again():
    cell = accelerated(nn.GRUCell(512, 512))
    assert taken(cell, 4, True) == 3
    with our_calls() as counts:
        assert cell.to("meta")(torch.ones(4, 512, device="meta")).is_meta
    assert not counts
