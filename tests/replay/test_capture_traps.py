"""The ways in which a CUDA graph goes wrong, silently or not, and what replay does about each."""

import contextlib
import gc
import itertools
import threading
from unittest import mock

import pytest
import torch
from replayed_decoder import ToyDecoder, loss_of, small_leaves, toy_batch, trained
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from attn_seq2seq.ops.cells import linear
from attn_seq2seq.replay import Replayer, can_replay, capture, compat, inspection
from machine import DEVICE, HAS_GPU
from plain_models import assert_same
from rig.graphs.stand_in import DRIVER
from rig.graphs.watching import watch

on_the_stand_in = pytest.mark.skipif(HAS_GPU, reason="it looks into the stand-in")


def scaled(weight, x):
    return ((weight * x).tanh(),)


def three_steps(step, weight, x):
    (result,) = step(*step(*step(x)))
    return result, torch.autograd.grad(result.sum(), [weight, x])


def assert_steps_alike(replayer, each, weight, x):
    loop = replayer.start(each, [weight], trace=each)
    assert_same(three_steps(loop, weight, x), three_steps(lambda x: each(weight, x), weight, x))
    return loop


# Silently wrong.


def test_results_and_gradients_are_the_callers_to_keep_and_edit(graphs):
    weight, *inputs = small_leaves(3, 3, 3, 3, 3)
    step = Replayer("step").start(lambda weight, x: (weight * x,), [weight], trace=0)
    results = [step(x)[0] for x in inputs]
    results[1].mul_(2)
    assert_same(results, [weight * x * (2 if at == 1 else 1) for at, x in enumerate(inputs)])
    found = torch.autograd.grad(results, inputs, [torch.full_like(weight, at) for at in range(4)])
    assert_same(found, [weight * at for at in (0, 2, 2, 3)])
    assert graphs.replays == 8


def test_an_input_may_be_edited_after_its_step(graphs):
    def each(weight, total):
        return weight * total, total + weight.tanh()

    def run(step, edits):
        total, results = torch.zeros_like(weight), []
        for _ in range(4):
            result, updated = step(total)
            total = total.copy_(updated) if edits else updated
            results.append(result)
        return torch.autograd.grad(loss_of(results), weight)

    (weight,) = small_leaves(3)
    assert_same(run(Replayer("step").start(each, [weight], trace=0), True), run(lambda x: each(weight, x), False))
    assert graphs.replays == 8


def test_results_have_the_strides_that_the_step_gives(graphs):
    def each(x):
        return (x + 1).T, (x * 2)[:, ::2], x.sum(0).expand(5, -1), x.sum(), x.argmax(1), x[:0] + 1, x.T.tanh()

    step = Replayer("step").start(each, [], trace=0)
    for x in small_leaves((3, 4), (3, 4)):
        torch.testing.assert_close(step(x), each(x), check_stride=True)
    assert graphs.replays == 2


def test_each_form_of_an_input_has_its_own_graph(graphs):
    replayer = Replayer("step")
    step = replayer.start(lambda x: (functional.dropout(x, 0.5) * 2,), [], trace=0)
    whole = torch.randn(4, 4, device=DEVICE)
    forms = [whole, whole[:1], whole.T, whole.double(), whole[0].expand(4, 4), whole.clone().requires_grad_()]
    forms += [whole[:, :2], whole[:0]]
    for seed, x in enumerate(forms * 2):
        torch.manual_seed(seed)
        (found,) = step(x)
        torch.manual_seed(seed)
        torch.testing.assert_close(found, functional.dropout(x, 0.5) * 2, check_stride=x.numel() > 0)
        assert found.requires_grad == x.requires_grad
    assert (replayer.captures, replayer.replays) == (len(forms), 2 * len(forms))


def test_a_slice_keeps_a_gap_that_does_not_depend_on_what_it_was_cut_from(graphs):
    def each(x):
        seen.append(x.stride())
        return (x + 1,)

    replayer, seen = Replayer("step"), []
    for steps in (2, 50):
        replayer.start(each, [], trace=0)(torch.ones(3, steps, 8, device=DEVICE)[:, 1])
    assert seen[:2] == [(16, 1)] * 2 and (replayer.captures, replayer.replays) == (1, 2)


def test_one_tensor_may_be_given_twice(graphs):
    weight, x = small_leaves(3, 3)
    step = Replayer("step").start(lambda a, b, x, y: (a * x, b * y * y), [weight, weight], trace=0)
    total = sum(torch.add(*step(x, x)).sum() for _ in range(3))
    assert_same(torch.autograd.grad(total, [weight, x]), (3 * (x + x * x), 3 * weight * (1 + 2 * x)))
    assert graphs.replays == 6


MOVES = {
    "data": lambda decoder: setattr(decoder.gain, "data", -decoder.gain.data),
    "to": lambda decoder: decoder.double().float(),
    "assign": lambda decoder: decoder.load_state_dict(ToyDecoder().state_dict(), assign=True),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_parameters_that_move_between_loops(graphs, move):
    decoder = ToyDecoder()
    for _ in range(2):
        batch = toy_batch()
        assert_same(trained(decoder, batch, replay=True), trained(decoder, batch, replay=False))
        move(decoder)
        decoder.gain.data.add_(1)
    assert decoder.replayer.replays == 16


def test_parameters_that_keep_moving_stop_causing_captures(graphs):
    replayer, weight, captures = Replayer("step"), nn.Parameter(torch.ones(3, device=DEVICE)), []
    for _ in range(8):
        weight.data = torch.randn(3, device=DEVICE)
        assert_steps_alike(replayer, scaled, weight, *small_leaves(3))
        captures.append(replayer.captures)
    assert captures[0] < captures[3] == captures[-1]


def test_a_parameter_whose_storage_moves_between_the_passes(graphs):
    replayer, weight, (x,) = Replayer("step"), nn.Parameter(torch.randn(3, device=DEVICE)), small_leaves(3)
    assert_steps_alike(replayer, scaled, weight, x)
    (result,) = replayer.start(scaled, [weight], trace=scaled)(x)
    weight.untyped_storage().resize_(1 << 20)  # as sharded training frees it, and gathers it again
    assert_same(*[torch.autograd.grad(y.sum(), [weight, x]) for y in (result, *scaled(weight, x))])


def test_a_parameter_that_is_edited_between_the_passes_is_an_error(graphs):
    weight, (x,) = nn.Parameter(torch.randn(3, device=DEVICE)), small_leaves(3)
    (result,) = Replayer("step").start(scaled, [weight], trace=0)(x)
    weight.detach().neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_copied_tensor_that_is_edited_is_an_error_only_if_it_must_be_copied_again(graphs):
    replayer, (weight, other, x) = Replayer("step"), small_leaves(3, 3, 3)
    assert_steps_alike(replayer, scaled, weight, x)
    wanted = torch.autograd.grad(scaled(weight, x)[0].sum(), x)
    (result,) = replayer.start(scaled, [weight], trace=scaled)(x)
    weight.detach().neg_()
    assert_same(torch.autograd.grad(result.sum(), x, retain_graph=True), wanted)
    replayer.start(scaled, [other], trace=scaled)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_backward_sees_a_shared_tensor_as_forward_did_though_its_data_be_replaced(graphs):
    replayer, (weight, other, x) = Replayer("step"), small_leaves(3, 3, 3)
    assert_steps_alike(replayer, scaled, weight, x)
    wanted = torch.autograd.grad(scaled(weight, x)[0].sum(), x)
    (result,) = replayer.start(scaled, [weight], trace=scaled)(x)
    weight.data = -weight.data
    replayer.start(scaled, [other], trace=scaled)(x)
    assert_same(torch.autograd.grad(result.sum(), x), wanted)


def test_a_constant_that_the_step_reads_outlives_its_owner(graphs):
    constants = [torch.full((3,), 2.0, device=DEVICE)]
    step = Replayer("step").start(lambda x: (x * constants[0],), [], trace=0)
    x = torch.ones(3, device=DEVICE)
    step(x)
    constants.clear()
    assert step(x)[0].tolist() == [2, 2, 2]


def test_a_weight_is_cast_once_per_loop_whatever_autocasts_cache_holds(graphs):
    replayer, weight = Replayer("step"), nn.Parameter(torch.randn(64, 64, device=DEVICE))
    x = torch.randn(1, 64, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    for _ in range(2):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            wanted = functional.linear(x, weight)
            (found,) = replayer.start(lambda weight, x: (functional.linear(x, weight),), [weight], trace=0)(x)
        torch.testing.assert_close(found, wanted)
        weight.data.neg_()
    assert graphs.kernels[-1] == ["mm", "copy_batch"]
    assert found.grad_fn.saved_tensors[0].nbytes < weight.nbytes / 8  # the cast is not in the stash


def test_a_change_of_autocast_or_of_a_setting_takes_another_graph(graphs, monkeypatch):
    replayer, x = Replayer("step"), torch.randn(4, 4, device=DEVICE)
    step = replayer.start(lambda x: (x @ x,), [], trace=0)
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.bfloat16):
        with torch.autocast(DEVICE.type, dtype) if dtype != torch.float32 else contextlib.nullcontext():
            assert step(x)[0].dtype == dtype
    assert replayer.captures == 3
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    replayer.start(lambda x: (x @ x,), [], trace=0)(x)
    assert replayer.captures == 4


def test_hooks_on_shared_tensors_run_once_with_the_whole_gradient(graphs):
    weight, (x,), seen = nn.Parameter(torch.randn(3, device=DEVICE)), small_leaves(3), []
    weight.register_hook(seen.append)
    assert_steps_alike(Replayer("step"), scaled, weight, x)
    assert len(seen) == 2 and weight.grad is None
    assert_same(*seen)


# Steps that are refused.


def edits_what_it_saved(weight, x):
    return ((weight * x).tanh().add_(1),)


def draws_from(generator):
    return lambda weight, x: (weight * x + 0 * torch.rand(3, device=x.device, generator=generator),)


REFUSED = {
    "item": (lambda weight, x: (weight * x + 0 * x.sum().item(),), "waits for the device"),
    "tolist": (lambda weight, x: (weight * x + 0 * x.tolist()[0],), "could not be captured|both"),
    "a mask": (lambda weight, x: (weight * x + x[x > 0].sum(),), "waits for the device"),
    "a generator": (draws_from(torch.Generator(DEVICE)), "a generator of its own"),
    "two devices": (lambda weight, x: (weight * x + 0 * len(torch.ones(1, device="meta")),), "tensors on both"),
    "complex": (lambda weight, x: (torch.complex(weight, x).abs(),), "complex"),
}


@pytest.mark.parametrize(("each", "reason"), REFUSED.values(), ids=REFUSED)
def test_a_step_that_cannot_be_captured_runs_plainly_with_one_warning(graphs, each, reason):
    replayer = Replayer("the step")
    with pytest.warns(RuntimeWarning, match=f"the step runs without a CUDA graph, since .*({reason})") as caught:
        loops = [assert_steps_alike(replayer, each, *small_leaves(3, 3)) for _ in range(2)]
    assert [str(warning.message) for warning in caught] == [loops[1].refusal] == list(replayer.refusals.values())
    assert graphs.captures == 0
    assert assert_steps_alike(replayer, scaled, *small_leaves(3, 3)).refusal is None and graphs.replays == 6


def test_a_refused_rehearsal_does_not_spoil_a_loop_that_is_under_way(graphs):
    replayer, (weight, other, x) = Replayer("step"), small_leaves(3, 3, 3)
    step = replayer.start(scaled, [weight], trace=0)
    step(x)
    with pytest.warns(RuntimeWarning, match="waits for the device"):
        replayer.start(REFUSED["item"][0], [other], trace=1)(x)
    assert_same(step(x), scaled(weight, x))
    assert graphs.replays == 2


@pytest.mark.parametrize("edited", ["shared", "varying", "other"])
def test_a_rehearsal_repeats_no_edit(graphs, edited):
    def each(shared, varying):
        mean = {"shared": shared, "varying": varying, "other": tensors["other"]}[edited]
        return (functional.batch_norm(rows, mean, torch.ones_like(mean), training=True, momentum=0.5),)

    rows = torch.full((4, 3), 8.0, device=DEVICE)
    tensors = {name: torch.zeros(3, device=DEVICE) for name in ("shared", "varying", "other")}
    with pytest.warns(RuntimeWarning, match="edits a tensor that it did not make"):
        Replayer("step").start(each, [tensors["shared"]], trace=0)(tensors["varying"])
    assert tensors[edited].tolist() == [4, 4, 4]


def test_a_step_that_edits_what_it_saved_gets_autograds_own_error(graphs):
    weight, x = small_leaves(3, 3)
    with pytest.warns(RuntimeWarning, match="edits a tensor that its backward pass needs"):
        (result,) = Replayer("step").start(edits_what_it_saved, [weight], trace=0)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_weight_that_is_not_an_argument_still_gets_its_gradient(graphs):
    weight, x = small_leaves(3, 3)
    step = Replayer("step").start(lambda x: scaled(weight, x), [], trace=0)
    with pytest.warns(RuntimeWarning, match="not one of its arguments"):
        assert_same(three_steps(step, weight, x), three_steps(lambda x: scaled(weight, x), weight, x))


def test_cudnns_dropout_between_layers_is_refused():
    def call(dropout):
        x = torch.ones(1, 1, 1)
        options = {"dropout": dropout, "train": True, "bidirectional": False, "batch_sizes": [], "dropout_state": None}
        return inspection.OpCall(torch.ops.aten._cudnn_rnn.default, (x, [x], 4, x, x, x, 2, 1, 0, 2, False), options)

    inspector = inspection.Inspector(torch.device("cpu"))
    inspector._check(call(0.0))
    with pytest.raises(capture.UnreplayableError, match="dropout between its layers"):
        inspector._check(call(0.5))


def test_only_a_host_scalar_that_the_step_spells_out_may_be_fixed_in_a_graph():
    x, outside = torch.ones(3, device="meta"), torch.tensor(2.0)
    with inspection.Inspector(x.device) as inspector:
        constant = torch.tensor(2.0)
        x * constant
        for use in (lambda: x * outside, lambda: x * torch.rand(()), lambda: constant.to("meta"), constant.neg_):
            with pytest.raises(capture.UnreplayableError):
                use()
    assert len(inspector.findings.constants) == 1


def test_a_step_may_assign_through_a_mask(graphs):
    def each(weight, x):
        scores = weight * x
        scores[x < 0] = -1.0
        return (scores * torch.tensor(0.5),)

    assert_steps_alike(Replayer("step"), each, *small_leaves(9, 9))
    assert graphs.replays == 6


def test_an_error_of_the_steps_own_is_raised_and_refuses_nothing(graphs):
    replayer = Replayer("step")
    weight, wrong, x = small_leaves(3, 4, 3)
    with pytest.raises(RuntimeError, match="must match the size"):
        replayer.start(scaled, [weight], trace=scaled)(wrong)
    assert assert_steps_alike(replayer, scaled, weight, x).refusal is None and graphs.replays == 6


MODES = {
    "a dispatch mode": lambda: FlopCounterMode(display=False),
    "saved-tensor hooks": torch.autograd.graph.save_on_cpu,
    "anomaly detection": lambda: torch.autograd.set_detect_anomaly(True),
    "ROCm": lambda: mock.patch.object(torch.version, "hip", "7.0"),
    "a missing private name": lambda: mock.patch.object(compat, "MISSING", ["torch._foreach_add_"]),
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_no_graph_is_used_under(graphs, mode):
    replayer, (weight, x) = Replayer("step"), small_leaves(3, 3)
    assert_steps_alike(replayer, scaled, weight, x)
    with mode():
        loop = replayer.start(scaled, [weight], trace=scaled)
        assert_same(loop(x), scaled(weight, x))
    assert "without a CUDA graph" in loop.refusal and graphs.replays == 6
    loop(x)
    assert loop.refusal is None and graphs.replays == 7


def test_a_capture_that_begins_in_the_middle_of_a_loop(graphs):
    weight, x = (tensor.detach() for tensor in small_leaves(3, 3))
    step = Replayer("step").start(scaled, [weight], trace=0)
    step(*step(x))
    with graphs.capture(DEVICE) as graph:
        assert not can_replay(x)
        results = step(x)
    x.neg_()
    graph.replay()
    assert_same(results, scaled(weight, x))
    assert can_replay(x) and "inside another capture" in step.refusal


def test_a_cpu_tensor_cannot_be_replayed():
    x = torch.ones(3)
    loop = Replayer("step").start(scaled, [x], trace=0)
    assert not can_replay(x) and "not on a CUDA device" in loop.refusal
    assert_same(loop(x), scaled(x, x))


# The check of the first replay.


def test_a_step_whose_python_changes_fails_the_check(graphs):
    def each(weight, x):
        return (functional.dropout(weight * x, 0.5) + (0 if watch.capturing is None else 1),)

    def run(step):
        torch.manual_seed(1)
        return three_steps(step, weight, x), torch.rand(2, device=DEVICE)

    weight, x = small_leaves(30, 30)
    with pytest.warns(RuntimeWarning, match="other results") as caught:
        assert_same(run(Replayer("step").start(each, [weight], trace=0)), run(lambda x: each(weight, x)))
    assert len(caught) == 1 and graphs.replays == 1


def test_a_wrong_deferred_gradient_fails_the_check_and_never_reaches_the_caller(graphs, monkeypatch):
    hand_over = linear.LinearFactors.hand_over
    doubled = lambda factors: hand_over([(2 * grad, rows) for grad, rows in factors])  # noqa: E731
    monkeypatch.setattr(linear.LinearFactors, "hand_over", doubled)
    decoder, batch = ToyDecoder(dropout=0.5), toy_batch()
    with pytest.warns(RuntimeWarning, match="other gradients") as caught:
        for _ in range(2):
            assert_same(trained(decoder, batch, replay=True), trained(decoder, batch, replay=False))
    assert len(caught) == 1 and graphs.replays == 4 + 1


def test_an_overflow_puts_the_check_off(graphs):
    replayer, (weight, x) = Replayer("step"), small_leaves(3, 3)
    for scale, checks in [(torch.inf, 1), (1.0, 2)]:
        (result,) = replayer.start(scaled, [weight], trace=0)(x)
        torch.autograd.grad(result.sum() * scale, [weight, x])
        assert len(replayer.log.checked) == checks


class SyncsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + 0 * grad.sum().item()


def test_a_backward_pass_that_cannot_be_captured_is_run_on_plain_ops(graphs):
    def each(weight, x):
        return (SyncsInBackward.apply(weight * x),)

    with pytest.warns(RuntimeWarning, match="waits for the device") as caught:
        assert_steps_alike(Replayer("step"), each, *small_leaves(3, 3))
    assert len(caught) == 1 and graphs.replays == 3


# Crashes and leaks.


@on_the_stand_in
def test_a_capture_that_fails_leaves_the_process_able_to_train(graphs):
    def syncs_only_when_captured(weight, x):
        if watch.capturing is not None:
            x.tolist()
        return scaled(weight, x)

    earlier = Replayer("an earlier step")
    assert_steps_alike(earlier, scaled, *small_leaves(3, 3))
    with pytest.warns(RuntimeWarning, match="could not be captured"):
        assert_steps_alike(Replayer("step"), syncs_only_when_captured, *small_leaves(3, 3))
    assert not DRIVER.is_stuck_in_capture and DRIVER.current_stream() is DRIVER.default_stream
    assert gc.isenabled() and DRIVER.get_sync_debug_mode() == "default"
    captures = graphs.captures
    with pytest.warns(RuntimeWarning, match="an earlier capture on cpu failed"):
        assert_steps_alike(Replayer("a later step"), scaled, *small_leaves(3, 3))
    assert_steps_alike(earlier, scaled, *small_leaves(3, 3))
    assert graphs.captures == captures and earlier.replays == 12


@on_the_stand_in
def test_the_conditions_of_each_capture(graphs, monkeypatch):
    def each(weight, x):
        if watch.capturing is not None:
            events.append((DRIVER.current_stream(), gc.isenabled(), watch.capturing.capture_error_mode))
        return scaled(weight, x)

    events = []
    monkeypatch.setattr(compat, "clear_cublas_workspaces", lambda: events.append("cleared"))
    for _ in range(2):
        assert_steps_alike(Replayer("step"), each, *small_leaves(3, 3))
    places = [at for at, event in enumerate(events) if event != "cleared"]
    ((stream, collects, error_mode),) = {events[at] for at in places}
    assert len(places) == 2 and not collects and error_mode == "thread_local"
    assert stream.waited_for == {DRIVER.default_stream} and stream in DRIVER.default_stream.waited_for
    assert events.count("cleared") == 2 * graphs.captures


@on_the_stand_in
def test_a_loop_on_another_stream_waits_for_the_last(graphs):
    replayer, streams = Replayer("step"), [DRIVER.Stream(), DRIVER.Stream()]
    for stream in streams:
        with DRIVER.stream(stream):
            assert_steps_alike(replayer, scaled, *small_leaves(3, 3))
    assert streams[0] in streams[1].waited_for


def test_threads_share_one_replayers_buffers(graphs):
    def work(weight, x):
        try:
            for _ in range(20):
                assert_steps_alike(replayer, scaled, weight, x)
        except Exception as error:
            errors.append(error)

    replayer, errors = Replayer("step"), []
    assert_steps_alike(replayer, scaled, *small_leaves(5000, 5000))
    threads = [threading.Thread(target=work, args=small_leaves(5000, 5000)) for _ in range(3)]
    for act, thread in itertools.product((threading.Thread.start, threading.Thread.join), threads):
        act(thread)
    assert errors == [] and replayer.replays == 6 * 61


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(graphs):
    weight, x = (torch.randn(3, device="cuda:1", requires_grad=True) for _ in range(2))
    assert_steps_alike(Replayer("step"), scaled, weight, x)
    assert graphs.replays == 6 and torch.cuda.current_device() == 0
