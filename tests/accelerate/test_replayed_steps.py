"""`accelerate(cuda_graph=True)`: on real graphs where there is a GPU, and on the stand-in elsewhere."""

import copy
import gc
import pickle
import random
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from named import ALL_PARTS, Loop, T, calls_of, loop_with, named_twins, projections, source, train
from test_named_between_steps import from_outside
from test_named_random import PROGRAMS, run_program
from test_named_steps import Inline, Stateful
from test_named_styles import FUSED, build, inference, quick_for, training
from torch import nn
from twins import NAMED, assert_alike, loss_of, trained

from attn_seq2seq import accelerate, restore
from attn_seq2seq.ops import modes
from attn_seq2seq.ops.deferred import STEPS_PER_NODE
from attn_seq2seq.replay.shared_gradients import GradientPlan
from attn_seq2seq.swaps import pays
from attn_seq2seq.swaps.install import installed, swap_of
from attn_seq2seq.swaps.rewrite import found_in, running
from benchmarks import libraries
from benchmarks.replayed import decoder_of
from machine import DEVICE, HAS_GPU

rig = pytest.importorskip("rig")
pytestmark = pytest.mark.filterwarnings("error:.*without a CUDA graph")


@pytest.fixture
def graphs():
    with rig.graphs() as counts:
        yield counts


def replayed_twins(model=None, name="step", **options):
    return named_twins(model, name, cuda_graph=True, **options)


def assert_replayed(graphs, replays, program, plain, fast, **tolerances):
    """The same as untouched at every loop. After three, a loop replays so many graphs, and captures none."""
    for _ in range(3):
        assert_alike(program, plain, fast, ours=(), **tolerances)
    before = graphs.replays, graphs.captures
    assert_alike(program, plain, fast, ours=(), **tolerances)
    assert (graphs.replays - before[0], graphs.captures) == (replays, before[1])


def test_training_then_inference_with_the_fused_parts_inside(graphs):
    plain, fast = replayed_twins()
    assert_replayed(graphs, 2 * T, train, plain, fast)
    for mode in (torch.no_grad, torch.inference_mode):
        assert_replayed(graphs, T, mode()(lambda model: model(source())), plain, fast)
    assert found_in(fast, "step") == ALL_PARTS and projections(lambda: train(fast)) == 1


def test_state_on_self_an_edited_input_a_batch_norm_and_dropout(graphs):
    assert_replayed(graphs, 2 * T, train, *replayed_twins(Stateful()))


def test_a_name_that_holds_its_loop(graphs):
    assert_replayed(graphs, 2, lambda model: train(model, lambda own, x: own(x, 9)), *replayed_twins(Inline(), ""))


def test_a_loop_outside_the_model_with_a_fused_optimiser(graphs):
    def program(model):
        optimiser = torch.optim.SGD(model.parameters(), 0.1, fused=True)
        for _ in range(2):
            optimiser.zero_grad()
            loss_of(from_outside(model, encoded)).backward()
            optimiser.step()
        return list(model.parameters())

    encoded = source()
    assert_replayed(graphs, 4 * T, program, *replayed_twins())


def test_results_that_share_their_memory_still_do(graphs):
    class Aliasing(Loop):
        def step(self, state, encoded):
            state = super().step(state, encoded) * 2
            return state, state[:, :2], encoded[:, 0]

        def forward(self, encoded):
            state, outputs = encoded.mean(1), []
            for _ in range(T):
                state, part, first = self.step(state, encoded)
                part.mul_(3)
                outputs += [state, first]
            assert first.data_ptr() == encoded.data_ptr()
            return outputs

    assert_replayed(graphs, 2 * T, train, *replayed_twins(Aliasing()), atol=1e-4)  # the score's bias gets only rounding


def test_autocast_accumulation_and_two_forward_passes_before_one_backward(graphs):
    def program(model):
        model.zero_grad()
        for _ in range(2):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = loss_of([model(source()), model(source(2, 5))])
            loss.backward(retain_graph=True)
        loss.backward()
        return loss, [parameter.grad for parameter in model.parameters()]

    assert_replayed(graphs, 10 * T, program, *replayed_twins(), atol=0.6, rtol=0.1)


def test_a_second_derivative(graphs):
    def program(model):
        encoded = source().requires_grad_()
        (grad,) = torch.autograd.grad(loss_of(model(encoded)), encoded, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [encoded, *model.parameters()])

    plain, fast = replayed_twins()
    for _ in range(2):
        assert_alike(program, plain, fast, ours=(), atol=1e-3, rtol=1e-3)
    assert graphs.replays


def test_distributed_data_parallel(graphs, one_process):
    plain, fast = replayed_twins()
    replica = nn.parallel.DistributedDataParallel(fast)
    replica.named_parameters = fast.named_parameters
    assert_replayed(graphs, 2 * T, train, plain, replica)


@pytest.mark.skipif(HAS_GPU, reason="a GPU gives an error instead")
@pytest.mark.parametrize("edited", ["key.weight", "energy.weight", "query.weight", "encoded"])
@torch.no_grad()
def test_an_edit_between_steps_that_leaves_no_trace(graphs, edited):
    def program(model):
        encoded = source()
        target = encoded if edited == "encoded" else model.attention.get_parameter(edited)
        return from_outside(model, encoded, lambda: target.data.mul_(1.1))

    assert_replayed(graphs, T, program, *replayed_twins())


def test_a_steady_step_takes_three_launches_each_way_and_more_steps_no_more_captures(graphs):
    def counts(steps):
        before = graphs.launches, graphs.captures
        train(fast, lambda model, encoded: model(encoded, steps))
        return graphs.launches - before[0], graphs.captures - before[1]

    _, fast = replayed_twins()
    counts(5), counts(5)
    (few, _), (more, _), (_, captures) = counts(5), counts(25), counts(500)
    assert more - few == 20 * 2 * 3 and captures == 0


@pytest.mark.parametrize("batches", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_the_steps_are_replayed_after_each_shapes_first_loop(graphs, batches):
    _, fast = replayed_twins()
    choices, seen, steps, replays = random.Random(0), set(), 0, 0
    for _ in range(batches):
        length, before = choices.randint(20, max(24, batches)), graphs.replays
        trained(fast, source(length=length), 50)
        if length in seen:
            steps, replays = steps + 2 * 50, replays + graphs.replays - before
        seen.add(length)
    assert replays >= 0.95 * steps > 0


@pytest.mark.parametrize(
    "shrink", [lambda x, rows: x[:rows], lambda x, rows: x[torch.arange(rows)]], ids=["prefix", "index"]
)
def test_a_batch_that_shrinks_within_a_loop_adds_no_graphs(graphs, shrink):
    def program(model, sizes):
        encoded = source(8)
        states = [encoded.mean(1)]
        for rows in sizes:
            encoded = encoded if rows == len(encoded) else shrink(encoded, rows)
            states.append(model.step(states[-1][:rows], encoded))
        return states

    plain, fast = replayed_twins()
    with torch.no_grad():
        assert_replayed(graphs, 3, lambda model: program(model, [8, 8, 8]), plain, fast)
        captures = graphs.captures
        assert_alike(lambda model: program(model, [8, 8, 7, 7, 6, 5, 5, 3, 2]), plain, fast, ours=())
    assert graphs.captures == captures


def syncing(self, scores):
    return (scores * scores.max().item()).softmax(1)


def counting(self, scores):
    self.count += 1
    return (scores / self.count).softmax(1)


@pytest.mark.parametrize(("weights", "reason"), [(syncing, "waits for the device"), (counting, "Python number")])
def test_a_step_that_cannot_be_replayed_is_still_fused_and_gets_one_warning(graphs, weights, reason):
    model = loop_with(weights=weights)
    model.attention.count = 1
    plain, fast = replayed_twins(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_replayed(graphs, 0, train, plain, fast)
    assert [reason in str(each.message) for each in caught] == [True] and found_in(fast, "step") == ALL_PARTS


class Watching(Loop):
    def step(self, state, encoded):
        weights = self.attention.weights(self.attention.scores(state, encoded))
        return self.cell((weights[..., None] * encoded).sum(1), state), weights

    def forward(self, encoded, watch=None, steps=T):
        state, self.alignment = encoded.mean(1), []
        for at in range(steps):
            state, weights = self.step(state, encoded)
            if watch is not None:
                watch(weights, at)
            self.alignment.append(weights)
        return state, torch.stack(self.alignment).square()


def watching(watch, steps=T):
    def program(model):
        trained = train(model, lambda own, encoded: own(encoded, watch, steps))
        return trained, [weights.grad for weights in model.alignment if weights.retains_grad]

    return program


every_watch = pytest.mark.parametrize("watch", [torch.Tensor.retain_grad, lambda own: own.register_hook(torch.sign)])


@every_watch
def test_weights_whose_gradient_is_watched_keep_all_of_it(graphs, watch):
    with pytest.warns(RuntimeWarning, match="gradient is hooked or retained"):
        assert_replayed(graphs, 0, watching(lambda weights, _: watch(weights)), *replayed_twins(Watching()))


@every_watch
def test_weights_that_are_first_watched_late_in_a_loop_end_the_replays(graphs, watch):
    plain, fast = replayed_twins(Watching())
    assert_replayed(graphs, 16, watching(None, 8), plain, fast)
    program = watching(lambda weights, at: at > 5 and watch(weights), 8)
    with pytest.warns(RuntimeWarning, match="gradient is hooked or retained") as caught:
        program(fast)
        assert "in this backward pass" in str(caught[0].message)
        assert_replayed(graphs, 0, program, plain, fast)


class Mixing(nn.Module):
    """Its plans name no size, so those of two traces have the same text. The first state needs no gradient."""

    def __init__(self):
        super().__init__()
        self.gains = nn.ParameterList([torch.randn(12), torch.randn(12)])

    def step(self, state, encoded, which):
        return (state * self.gains[0 if which == "first" else 1] + encoded).tanh()

    def forward(self, encoded, later="first", change=lambda encoded: encoded):
        states = [torch.ones(12, device=DEVICE)[None, None]]
        for at in range(T):
            encoded = change(encoded) if at == 1 else encoded
            states.append(self.step(states[-1].mean((0, 1), keepdim=True), encoded, later if at else "first"))
        return sum(state.sum() for state in states)


def deterministic(encoded):
    torch.use_deterministic_algorithms(True)
    return encoded


@pytest.mark.parametrize(
    "options",
    [{}, {"later": "second"}, {"change": lambda encoded: encoded[:, :4]}, {"change": deterministic}],
    ids=["the same", "another parameter", "fewer keys", "other settings"],
)
def test_a_first_step_shares_the_others_loop_only_if_all_is_the_same(graphs, options):
    def program(model):
        try:
            return train(model, lambda model, encoded: model(encoded, **options))
        finally:
            torch.use_deterministic_algorithms(False)

    plain, fast = replayed_twins(Mixing())
    for _ in range(4):
        assert_alike(program, plain, fast, ours=())
    replayer = swap_of(fast, "step").replayer
    before = graphs.replays
    with mock.patch.object(replayer, "start", wraps=replayer.start) as started:
        assert_alike(program, plain, fast, ours=())
    assert (started.call_count > 1, graphs.replays - before) == (bool(options), 2 * T)


def test_a_numpy_scalar_is_no_obstacle(graphs):
    def weights(self, scores):
        return (scores / np.sqrt(scores.size(1)) / self.root).softmax(1)

    model = loop_with(weights=weights)
    model.attention.root = np.sqrt(2)
    plain, fast = replayed_twins(model)
    assert_replayed(graphs, 2 * T, train, plain, fast)
    sources = []
    swap_of(fast, "step").on_traced_call = lambda plan, _: sources.append(plan.source)
    train(fast)
    assert "sqrt" not in sources[-1] and "root" not in sources[-1]  # on a GPU they would be tensors on the host
    plain.attention.root = fast.attention.root = np.sqrt(3)
    assert_replayed(graphs, 2 * T, train, plain, fast)


def test_restore_frees_the_graphs_and_a_copy_makes_its_own(graphs):
    plain, fast = replayed_twins()
    train(fast)
    for copied in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_replayed(graphs, 2 * T, train, plain, copied)
    replayer = swap_of(fast, "step").replayer
    assert replayer.nbytes > 0
    restore(fast)
    assert replayer.nbytes == 0


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_no_batch_is_kept_alive(graphs, mode):
    _, fast = replayed_twins()
    with mode():
        for _ in range(2):
            from_outside(fast, source())
        gc.disable()
        try:
            encoded = source()
            alive = weakref.ref(encoded.untyped_storage())
            from_outside(fast, encoded)
            del encoded
            assert alive() is None and graphs.replays
        finally:
            gc.enable()


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_inside_the_users_own_capture_it_keeps_its_gain_with_no_graph_of_ours(graphs, cuda_graph, monkeypatch):
    """The stand-in records through a dispatch mode, which stops a trace. So a CPU only says that it is capturing."""
    monkeypatch.setattr(pays, "may_trace", lambda *_: True)  # as on a GPU
    plain, fast = named_twins(name="step", backend="auto", cuda_graph=cuda_graph)
    encoded = source()
    with torch.no_grad():
        fast(encoded), fast(encoded)
        replays, plans = graphs.replays, []
        swap_of(fast, "step").on_traced_call = lambda plan, _: plans.append(plan.parts)
        with graphs.capture(DEVICE) if HAS_GPU else modes.recording() as graph:
            result = fast(encoded)
        assert plans == [ALL_PARTS] * T and graphs.replays == replays
        if HAS_GPU:
            encoded.normal_()
            graph.replay()
        torch.testing.assert_close(result, plain(encoded))


def test_it_needs_a_step_and_a_second_call_adds_it(graphs):
    model = Loop().to(DEVICE)
    with pytest.raises(ValueError, match="needs a step to replay"):
        accelerate(model, cuda_graph=True)
    assert b"attn_seq2seq" not in pickle.dumps(model)
    accelerate(model, attention="step", backend=NAMED)
    assert "replayed" in accelerate(model, cuda_graph=True)["step"] and accelerate(model, cuda_graph=True) == {}
    train(model)
    assert graphs.replays


def library_twins(library):
    if not libraries.is_installed(library):
        pytest.skip(f"needs {library}")
    plain, inputs, run = decoder_of(library, 2, 6, T, 16)
    fast = copy.deepcopy(plain.to(DEVICE))
    accelerate(fast, backend=NAMED, cuda_graph=True)
    return plain, fast, lambda model: run(model, *[tensor.to(DEVICE, copy=True) for tensor in inputs])


@pytest.mark.parametrize("library", ["torchaudio", "speechbrain", "joeynmt"])
def test_a_known_librarys_step_needs_no_name(graphs, library):
    plain, fast, run = library_twins(library)
    assert_replayed(graphs, 2 * T, lambda model: trained(model, run=run), plain, fast, atol=1e-4)
    assert_replayed(graphs, T, torch.no_grad()(lambda model: run(model.eval())), plain, fast)
    (step,) = [swap for swap in installed(fast) if hasattr(swap, "findings")]
    assert step.findings.parts == {"scores", "weighted sum"}


@pytest.mark.parametrize("library", ["speechbrain", "joeynmt"])
def test_more_steps_need_no_more_graphs_or_plans_though_each_steps_input_then_has_other_strides(graphs, library):
    _, fast, run = library_twins(library)
    for _ in range(3):
        trained(fast, run=run)
    captures, replays = graphs.captures, graphs.replays
    _, inputs, run = decoder_of(library, 2, 6, 9, 16)
    with mock.patch.object(running, "Plan", wraps=running.Plan) as planned:
        trained(fast, *[tensor.to(DEVICE) for tensor in inputs], run=run)
    assert (graphs.captures, graphs.replays, planned.call_count) == (captures, replays + 2 * 9, 0)


@pytest.mark.parametrize("library", ["torchaudio", "speechbrain", "joeynmt"])
def test_a_long_loops_factors_are_multiplied_out_in_blocks_and_summed(graphs, library, monkeypatch):
    """The first step has a trace of its own, yet joins the others' last block unless it computes something else."""
    monkeypatch.setattr("attn_seq2seq.replay.shared_gradients.BLOCK_BYTES", 0)
    steps = 2 * STEPS_PER_NODE + 3
    plain, inputs, run = decoder_of(library, 2, 6, steps, 16)
    fast = copy.deepcopy(plain.to(DEVICE))
    accelerate(fast, backend=NAMED, cuda_graph=True)

    def program(model):
        return trained(model, *[tensor.to(DEVICE) for tensor in inputs], run=run)

    for _ in range(2):
        program(fast)
    multiply_out = GradientPlan.multiply_out
    with mock.patch.object(GradientPlan, "multiply_out", autospec=True, side_effect=multiply_out) as products:
        assert_alike(program, plain, fast, ours=(), atol=1e-3)
    blocks = sorted(len(call.args[1][0]) for call in products.call_args_list)
    assert blocks == ([1, 2] if library == "speechbrain" else [3]) + [STEPS_PER_NODE] * 2


@pytest.mark.skipif(HAS_GPU, reason="it is about other devices")
def test_on_a_cpu_it_changes_nothing():
    plain, fast, run = library_twins("joeynmt")
    with calls_of(fast, "_forward_step") as calls:
        assert_alike(lambda model: trained(model, run=run), plain, fast, ours=["attention"])
    assert "traced" not in calls


@pytest.mark.parametrize("name", quick_for(["synthesis", "tutorial", "captioning", "heads"], FUSED))
def test_the_styles(graphs, name):
    style, plain, fast = build(name, cuda_graph=True)
    for program in [training(style)] * 3 + [inference(style, torch.no_grad)] * 2:
        assert_alike(program, plain, fast, atol=1e-4, ours=())
    assert graphs.replays


@pytest.mark.filterwarnings("ignore:accelerate ")
@pytest.mark.parametrize(
    "first", [0, *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, PROGRAMS // 2, 5)]]
)
def test_random_spellings(graphs, first):
    for seed in range(first, first + 5):
        run_program(seed, cuda_graph=True)
    assert graphs.replays
