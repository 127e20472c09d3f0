"""What replay costs, as counts: launches, captures, kernels and memory."""

import contextlib
import gc
import random
import weakref

import pytest
import torch
from replayed_decoder import ToyDecoder, loss_of, small_leaves, toy_batch, trained
from torch.profiler import ProfilerActivity, profile

from attn_seq2seq.ops.cells import linear
from attn_seq2seq.replay import Replayer, loop, shared_gradients
from machine import DEVICE, running_kernels
from plain_models import assert_same

NO_LAUNCH = {"as_strided", "detach", "empty", "empty_strided", "new_empty", "select", "set_", "slice", "unbind", "view"}


def summed(keys, x):
    return ((x + keys.mean(0)).tanh(),)


def test_a_steady_step_makes_three_launches_each_way_and_runs_no_op(graphs):
    def count(steps):
        """The launches of ours, and torch's ops, each way."""
        tokens, encoded, keep = toy_batch(steps=steps)
        step = decoder.replayer.start(decoder.each, decoder.shared(encoded, keep), trace=0)
        state = small_leaves(*[(3, 8)] * 3)
        found = []
        for way in ("forward", "backward"):
            before = graphs.launches
            with profile(activities=[ProfilerActivity.CPU]) as profiler:
                if way == "backward":
                    torch.autograd.backward(state, state)
                for token in tokens.T if way == "forward" else ():
                    *state, _ = step(token, *state)
            found.append((graphs.launches - before, {event.key: event.count for event in profiler.key_averages()}))
        return found

    decoder = ToyDecoder(dropout=0.1)
    count(3)
    for (few, _), (many, _) in zip(count(10), count(20), strict=True):
        assert many - few == 3 * 10
    with graphs.doing_nothing() if DEVICE.type == "cpu" else contextlib.nullcontext():  # or the stand-in's ops show
        count(3)
        for (_, few), (_, many) in zip(count(10), count(20), strict=True):
            growing = {name[6:] for name, n in many.items() if name.startswith("aten::") and n - few.get(name, 0) >= 10}
            assert growing <= NO_LAUNCH | {"fill_"}  # CUDA's replay sets the generator's offset with that


@pytest.mark.parametrize("steps", [100, pytest.param(500, marks=pytest.mark.slow)])
def test_a_longer_loop_captures_no_more(graphs, steps):
    decoder = ToyDecoder()
    trained(decoder, toy_batch(steps=5), replay=True)
    captures = graphs.captures
    trained(decoder, toy_batch(steps=steps), replay=True)
    assert graphs.captures == captures and graphs.replays == 2 * (5 + steps)


@pytest.mark.parametrize(("block_bytes", "blocks"), [(0, [32, 32, 6]), (shared_gradients.BLOCK_BYTES, [70])])
def test_factors_are_multiplied_out_in_blocks_first_and_last_step_included(graphs, monkeypatch, block_bytes, blocks):
    monkeypatch.setattr(shared_gradients, "BLOCK_BYTES", block_bytes)
    decoder, products = ToyDecoder(), []
    trained(decoder, toy_batch(), replay=True)
    finish = linear.LinearFactors.finish
    monkeypatch.setattr(linear.LinearFactors, "finish", lambda *a: products.append(len(a[0][0][0])) or finish(*a))
    trained(decoder, toy_batch(batch=3, steps=70), replay=True)
    assert products == [3 * steps for steps in blocks]


@pytest.mark.kernels
def test_the_kernels_in_each_graph(graphs):
    with running_kernels():
        trained(ToyDecoder("triton"), toy_batch(2, 3, 3), replay=True)
    _, _, forward, _, backward, _ = graphs.kernels
    products = ["addmm", "addmm", "lstm_forward", "addmm"]
    assert forward == ["embedding", "cat", *products, "attention_forward", "mul", "copy_batch"]
    of_gain, products = ["mul", "mul", "sum"], ["mm", "add", "lstm_backward", "mm", "mm"]
    assert backward == [*of_gain, "attention_backward", *products, "copy_batch", "_foreach_add_"]


@pytest.mark.slow
def test_two_hundred_batches_of_many_lengths_are_all_replayed(graphs):
    decoder, lengths = ToyDecoder(), random.Random(0)
    for _ in range(200):
        trained(decoder, toy_batch(2, lengths.randint(20, 200), 50), replay=True)
    assert graphs.replays == 2 * 200 * 50


def test_past_the_cap_a_new_shape_runs_without_a_graph(graphs, monkeypatch):
    monkeypatch.setattr(loop, "MAX_SHAPES", 2)
    replayer, refusals = Replayer("step"), []
    with pytest.warns(RuntimeWarning, match="graphs for 2 already") as caught:
        for source in (1, 2, 3, 4, 2):
            keys, x = small_leaves((source, 3), 3)
            step = replayer.start(summed, [keys], trace=0)
            assert_same(step(x), summed(keys, x))
            refusals.append(step.refusal is not None)
    assert refusals == [False, False, True, True, False] and len(caught) == 1 and replayer.captures == 2


def test_a_shape_has_at_most_eight_backward_graphs(graphs):
    replayer, (x,) = Replayer("step"), small_leaves(3)
    results = replayer.start(lambda x: tuple(x * factor for factor in range(10)), [], trace=0)(x)
    found = [torch.autograd.grad(result.sum(), x, retain_graph=True)[0].tolist() for result in results]
    assert found == [[factor] * 3 for factor in range(10)] and replayer.captures == 1 + 8


def test_a_loop_that_outlives_closing_lets_go_of_its_graph(graphs):
    replayer, (keys, x) = Replayer("step"), small_leaves((5, 3), 3)
    step = replayer.start(summed, [keys], trace=0)
    step(x)
    replayer.close()
    assert_same(step(x), summed(keys, x))
    assert replayer.captures == 2 and replayer.nbytes > 0


def test_a_loop_that_may_not_capture_replays_only_what_has_a_graph(graphs):
    replayer, (keys, x) = Replayer("step"), small_leaves((5, 3), (4, 3))
    replayer.start(summed, [keys], trace=0)(x)
    step = replayer.start(summed, [keys], trace=0, may_capture=False)
    for rows, replays in [(4, 2), (3, 2), (2, 2), (4, 3)]:
        assert_same(step(x[:rows]), summed(keys, x[:rows]))
        assert replayer.replays == replays and (step.refusal is None) == (rows == 4)
    assert replayer.captures == 1


def test_buffers_follow_the_largest_shape(graphs):
    def buffer_bytes(sources):
        replayer = Replayer("step")
        for source in sources:
            keys, x = small_leaves((source, 64), (source, 64))
            replayer.start(summed, [keys], trace=0)(x)[0].sum().backward()
        (workspace,) = replayer._workspaces.values()
        assert replayer.nbytes > workspace.arena.nbytes  # it counts the pool too
        return workspace.arena.nbytes

    alone = buffer_bytes([200])
    assert buffer_bytes(range(200, 0, -10)) == alone
    assert buffer_bytes(range(10, 201, 10)) <= 4 * alone


def test_closing_frees_everything_and_a_waiting_backward_pass_is_still_right(graphs):
    decoder, batch = ToyDecoder(dropout=0.5), toy_batch()
    _, wanted = trained(decoder, batch, replay=True)
    (workspace,) = decoder.replayer._workspaces.values()
    watched = [weakref.ref(storage) for storage in workspace.arena._storages.values()]
    watched += [weakref.ref(graph.replay.__self__) for graph in workspace.graphs.values()]
    del workspace
    torch.manual_seed(0)
    loss = loss_of(decoder(*batch))
    gc.disable()
    try:
        decoder.replayer.close()
        assert decoder.replayer.nbytes == 0
        assert_same(torch.autograd.grad(loss, [*decoder.parameters(), batch[1]]), wanted)
        assert [reference() for reference in watched] == [None] * len(watched)
    finally:
        gc.enable()
    assert_same(trained(decoder, batch, replay=True)[1], wanted)


def test_a_logged_loss_keeps_no_batch_alive(graphs):
    decoder = ToyDecoder()
    gc.disable()
    try:
        for _ in range(2):
            tokens, encoded, keep = toy_batch()
            encoded = encoded * 1
            watched = [weakref.ref(tensor.untyped_storage()) for tensor in (tokens, encoded, keep)]
            loss = loss_of(decoder(tokens, encoded, keep))
            loss.backward()
            del tokens, encoded, keep
            assert [reference() for reference in watched] == [None] * 3 and loss.grad_fn is not None
    finally:
        gc.enable()
