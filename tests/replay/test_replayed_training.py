"""A replayed loop gives the results and gradients of torch's own ops."""

import copy
import pickle

import pytest
import torch
from replayed_decoder import ToyDecoder, loss_of, small_leaves, toy_batch, trained
from torch.utils.checkpoint import checkpoint

import rig
from attn_seq2seq import Additive, AttentionMemory
from attn_seq2seq.ops.cells.linear import LinearLoop
from attn_seq2seq.replay import Replayer
from machine import DEVICE
from plain_models import assert_same


def assert_trains_alike(decoder, batch):
    before = decoder.replayer.replays
    assert_same(trained(decoder, batch, replay=True), trained(decoder, batch, replay=False))
    assert decoder.replayer.replays - before == 2 * batch[0].shape[1]


def test_results_and_gradients_on_each_backend(graphs, backend):
    decoder = ToyDecoder(backend)
    for _ in range(2):  # the first loop's backward steps are checks, whose gradients come from plain ops
        assert_trains_alike(decoder, toy_batch(2, 3, 3))
    names = {name for kernels in graphs.kernels for name in kernels}
    assert ({"lstm_forward", "lstm_backward"} <= names) == (backend != "eager")


@pytest.mark.rig
@pytest.mark.kernels
@pytest.mark.skipif(DEVICE.type == "cuda", reason="the inputs are on a GPU")
def test_a_decoder_on_the_emulated_kernels():
    decoder = ToyDecoder("triton", dropout=0.25)
    with rig.emulate() as launches, rig.graphs(copy_kernel=True):
        for _ in range(2):
            assert_trains_alike(decoder, toy_batch(2, 3, 3))
    names = {launch.name for launch in launches}
    assert {"copy_batch", "attention_forward", "attention_backward", "lstm_backward", "additive_gradients"} <= names


def test_shapes_that_change_and_loops_past_one_slot(graphs):
    decoder = ToyDecoder()
    for shape in [(3, 5, 4), (3, 9, 70), (1, 1, 3), (3, 5, 33), (40, 30, 2), (3, 5, 1), (3, 9, 4)]:
        assert_trains_alike(decoder, toy_batch(*shape))


@pytest.mark.parametrize("modes", [(torch.no_grad, torch.inference_mode), (torch.inference_mode, torch.no_grad)])
def test_inference_in_either_mode_and_then_training(graphs, modes):
    decoder = ToyDecoder()
    for mode in modes:
        batch = toy_batch()
        with mode():
            assert_same(decoder(*batch), decoder(*batch, replay=False))
    assert decoder.replayer.replays == 8 and decoder.replayer.captures == 1
    assert_trains_alike(decoder, toy_batch())


def test_dropout_draws_the_untouched_models_numbers(graphs):
    decoder = ToyDecoder(dropout=0.5)
    for _ in range(2):
        batch = toy_batch()
        got, wanted = [(trained(decoder, batch, replay), torch.rand(3, device=DEVICE)) for replay in (True, False)]
        assert_same(got, wanted)
    assert decoder.replayer.replays == 16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_sees_each_update_of_the_weights(graphs, dtype):
    decoder = ToyDecoder()
    for _ in range(3):
        batch = toy_batch()
        with torch.autocast(DEVICE.type, dtype):
            results = decoder(*batch)
        got = results, torch.autograd.grad(loss_of(results), [*decoder.parameters(), batch[1]])
        torch.testing.assert_close(got, trained(decoder, batch, replay=False), atol=0.04, rtol=0.04, check_dtype=False)
        for parameter in decoder.parameters():
            parameter.data.mul_(-0.9)
    assert decoder.replayer.replays == 24


def test_gradients_accumulate_and_an_optimiser_steps(graphs):
    decoder = ToyDecoder()
    plain = copy.deepcopy(decoder)
    batches = [toy_batch(source=source) for source in (5, 6, 5, 5, 6, 5)]
    for model in (decoder, plain):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for at, batch in enumerate(batches):
            loss_of(model(*batch, replay=model is decoder)).backward()
            if at % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert_same(decoder.state_dict(), plain.state_dict())
    assert decoder.replayer.replays == 48


@pytest.mark.parametrize("sources", [(5, 5), (5, 40), (40, 5)])
def test_two_forward_passes_before_one_backward(graphs, sources):
    decoder = ToyDecoder()
    for _ in range(2):
        batches = [toy_batch(source=source) for source in sources]
        leaves = [*decoder.parameters(), *(batch[1] for batch in batches)]
        losses = [sum(loss_of(decoder(*batch, replay=replay)) for batch in batches) for replay in (True, False)]
        assert_same(*[torch.autograd.grad(loss, leaves) for loss in losses])
    assert decoder.replayer.replays == 32


def test_two_loops_that_take_turns(graphs):
    def each(weight, offset, state):
        return (LinearLoop((weight, None), "eager").step(state).tanh() * offset,)

    def run(start):
        first, second = start(offsets[0]), start(offsets[1])
        result = state
        for _ in range(4):
            (result,) = second(*first(result))
        return result, torch.autograd.grad(result.sum(), [weight, state, *offsets])

    replayer = Replayer("step")
    weight, state, *offsets = small_leaves((4, 4), (2, 4), (2, 4), (2, 4))
    wanted = run(lambda offset: lambda state: each(weight, offset, state))
    assert_same(run(lambda offset: replayer.start(each, (weight, offset), trace=0)), wanted)
    assert replayer.replays == 16


def test_factors_are_multiplied_out_with_their_own_loops_keys(graphs):
    def each(keys, vector, query):
        return (AttentionMemory(keys, score=Additive(vector), backend="eager").attend(query)[0],)

    def run(start):
        first, second = start(keys), start(other_keys)
        first(query)  # so the first loop's slot is older than the second's steps, and waits for them
        (result,) = first(*second(query))
        return torch.autograd.grad(loss_of([result]), leaves)

    replayer = Replayer("step")
    keys, other_keys, vector, query = leaves = small_leaves((2, 5, 4), (2, 5, 4), 4, (2, 4))
    wanted = run(lambda keys: lambda query: each(keys, vector, query))
    for _ in range(2):
        assert_same(run(lambda keys: replayer.start(each, (keys, vector), trace=0)), wanted)
    assert replayer.replays == 10


def test_a_retained_graph_gives_the_same_gradients_again(graphs):
    decoder, batch = ToyDecoder(), toy_batch()
    _, wanted = trained(decoder, batch, replay=False)
    loss = loss_of(decoder(*batch))
    leaves = [*decoder.parameters(), batch[1]]
    for retain_graph in (True, True, False):
        assert_same(torch.autograd.grad(loss, leaves, retain_graph=retain_graph), wanted)
        trained(decoder, toy_batch(), replay=True)
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(loss, leaves)


def test_a_backward_pass_that_fails_leaves_nothing_for_the_next(graphs):
    decoder, batch = ToyDecoder(), toy_batch()
    trained(decoder, batch, replay=True)
    contexts, _ = results = decoder(*batch)
    second_step = contexts.grad_fn.next_functions[1][0]
    hook = second_step.register_prehook(lambda _: 1 / 0)
    leaves = [*decoder.parameters(), batch[1]]
    with pytest.raises(ZeroDivisionError):
        torch.autograd.grad(loss_of(results), leaves, retain_graph=True)
    hook.remove()
    assert_same(torch.autograd.grad(loss_of(results), leaves), trained(decoder, batch, replay=False)[1])


def test_a_loop_goes_on_after_a_backward_pass_and_an_update(graphs):
    def each(weight, state):
        return ((state @ (2 * weight)).tanh(),)

    def run(start):
        weight = torch.nn.Parameter(initial.detach().clone())
        step, result = start(weight), state
        for _ in range(3):
            (result,) = step(*step(result.detach()))
            weight.data -= 0.3 * torch.autograd.grad(result.sum(), weight)[0]
        return weight

    replayer = Replayer("step")
    initial, state = small_leaves((4, 4), (2, 4))
    wanted = run(lambda weight: lambda state: each(weight, state))
    assert_same(run(lambda weight: replayer.start(each, [weight], trace=0)), wanted)
    assert replayer.replays == 12


@pytest.mark.parametrize("order", [2, 3])
def test_higher_derivatives_with_dropout(graphs, order):
    def derivative(replay):
        torch.manual_seed(1)
        loss = loss_of(decoder(*batch, replay=replay)).square()
        for _ in range(order - 1):
            loss = sum(grad.square().sum() for grad in torch.autograd.grad(loss, leaves, create_graph=True))
        return torch.autograd.grad(loss, leaves), torch.rand(2, device=DEVICE)

    decoder, batch = ToyDecoder(dropout=0.25).double(), toy_batch(steps=3)
    batch = batch[0], batch[1].detach().double().requires_grad_(), batch[2]
    leaves = [*decoder.parameters(), batch[1]]
    for _ in range(2):
        torch.testing.assert_close(derivative(True), derivative(False))
    assert decoder.replayer.replays >= 12


def test_a_second_derivative_for_an_input_that_is_larger_than_its_memory(graphs):
    def second_derivative(step):
        (grad,) = torch.autograd.grad(step(x.expand(500, 3))[0].sum(), x, create_graph=True)
        return torch.autograd.grad(grad.sum(), x)

    def each(rows):
        return (rows.mean(0) ** 3,)

    (x,) = small_leaves(3)
    assert_same(second_derivative(Replayer("step").start(each, [], trace=0)), second_derivative(each))
    assert graphs.replays == 1


def test_batched_gradients(graphs):
    decoder, batch = ToyDecoder(), toy_batch()
    trained(decoder, batch, replay=True)
    upstream = torch.randn(2, 4, 3, 8, device=DEVICE)
    outputs = [decoder(*batch, replay=replay)[0] for replay in (True, False)]
    leaves = [batch[1], decoder.gain]
    assert_same(*[torch.autograd.grad(output, leaves, upstream, is_grads_batched=True) for output in outputs])
    assert decoder.replayer.replays == 12


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_loop(graphs, use_reentrant):
    decoder, batch = ToyDecoder(dropout=0.5), toy_batch()
    _, wanted = trained(decoder, batch, replay=False)
    torch.manual_seed(0)
    loss_of(checkpoint(decoder, *batch, use_reentrant=use_reentrant)).backward()
    assert_same([leaf.grad for leaf in (*decoder.parameters(), batch[1])], wanted)
    assert decoder.replayer.replays == (4 if use_reentrant else 0)  # its first run has no gradients


def test_frozen_weights_and_a_later_thaw(graphs):
    decoder, batch = ToyDecoder(), toy_batch()
    for frozen in (decoder.query.bias, decoder.cell.bias_hh, decoder.cell, decoder):
        decoder.requires_grad_()
        frozen.requires_grad_(False)
        leaves = [leaf for leaf in (*decoder.parameters(), batch[1]) if leaf.requires_grad]
        for _ in range(2):
            assert_same(*[torch.autograd.grad(loss_of(decoder(*batch, replay=flag)), leaves) for flag in (True, False)])
    assert decoder.replayer.replays == 64


def test_a_gradient_that_would_be_none_stays_none(graphs):
    replayer = Replayer("step")
    used, unused, x, y = small_leaves(3, 3, 3, 3)
    for _ in range(2):
        step = replayer.start(lambda a, b, x, y: (a * x, b * y, x.detach() + 1), (used, unused), trace=0)
        result, _, constant = step(x, y)
        found = torch.autograd.grad(result.sum(), [used, unused, x, y], allow_unused=True)
        assert_same(found, (x, None, used, None))
        assert not constant.requires_grad
    assert replayer.replays == 4


@pytest.mark.parametrize(
    ("varying", "backend"),
    [
        ("weight", "eager"),
        ("keys", "eager"),
        ("mask", "eager"),
        pytest.param("mask", "triton", marks=pytest.mark.kernels),
    ],
    indirect=["backend"],
)
def test_a_gradient_is_not_deferred_if_what_it_is_formed_from_varies(graphs, varying, backend):
    def each(weight, keys, vector, state, keep):
        scale = state.detach().mean()  # which no autograd graph shows
        query = LinearLoop((weight * scale if varying == "weight" else weight, None), "eager").step(state)
        keys = keys * scale if varying == "keys" else keys
        keep = keep if varying == "mask" else None
        memory = AttentionMemory(keys, score=Additive(vector), keep_mask=keep, backend=backend)
        return (memory.attend(query)[0],)

    def run(step):
        result = state
        for keep in masks:
            (result,) = step(result, keep)
        return torch.autograd.grad(loss_of([result]), shared)

    replayer = Replayer("step")
    *shared, state = small_leaves((4, 4), (2, 5, 4), 4, (2, 4))
    masks = torch.rand(4, 2, 5, device=DEVICE) < 0.7
    for _ in range(2):
        assert_same(run(replayer.start(each, shared, trace=0)), run(lambda *given: each(*shared, *given)))
    assert replayer.replays == 16


def test_work_on_shared_tensors_that_the_step_then_edits(graphs):
    def each(weight, state):
        total = weight.clone()
        total += state
        blank = torch.zeros(4, device=state.device)
        blank[:2] = state[:2]
        return (total.tanh() * weight.exp() + blank + torch.zeros(4, device=state.device),)

    replayer = Replayer("step")
    for _ in range(2):
        weight, state = small_leaves(4, 4)
        step = replayer.start(each, [weight], trace=0)
        results = step(*step(*step(state))), each(weight, *each(weight, *each(weight, state)))
        assert_same(*[(result, torch.autograd.grad(result, [weight, state], weight)) for result in results])
    assert replayer.replays == 12 and not any("exp" in kernels for kernels in graphs.kernels)


def test_random_numbers_and_unlike_constants_are_not_mistaken_for_earlier_work(graphs):
    def each(counts, x):
        return x + torch.rand_like(counts, dtype=x.dtype), counts + 1, counts + 1.0

    counts, x = torch.arange(4, device=DEVICE), torch.zeros(4, device=DEVICE)
    step = Replayer("step").start(each, [counts], trace=0)
    for seed in range(3):
        torch.manual_seed(seed)
        found = step(x)
        torch.manual_seed(seed)
        assert_same(found, each(counts, x))
    assert graphs.replays == 3


def test_torchs_own_recurrent_layers_and_convolutions(graphs):
    def each(*tensors):
        *weights, kernel, x, hidden, memory = tensors
        output, hidden, memory = torch.lstm(x[None], (hidden, memory), weights, True, 2, 0.0, True, False, False)
        return torch.conv1d(output.transpose(0, 1), kernel, padding=1)[:, 0], hidden, memory

    def run(step):
        results = step(*step(*step(*state)))
        return results, torch.autograd.grad(loss_of(results), [*shared, *state])

    replayer = Replayer("step")
    shared = [*torch.nn.LSTM(4, 4, 2).to(DEVICE).parameters(), *small_leaves((1, 1, 3))]
    for _ in range(2):
        state = small_leaves((3, 4), (2, 3, 4), (2, 3, 4))
        assert_same(run(replayer.start(each, shared, trace=0)), run(lambda *given: each(*shared, *given)))
    assert replayer.replays == 12


def test_distributed_data_parallel(graphs, tmp_path):
    decoder = ToyDecoder()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(decoder)
        for _ in range(3):
            batch = toy_batch()
            decoder.zero_grad()
            loss_of(wrapped(*batch)).backward()
            assert_same([leaf.grad for leaf in decoder.parameters()], trained(decoder, batch, replay=False)[1][:-1])
    finally:
        torch.distributed.destroy_process_group()
    assert decoder.replayer.replays == 24


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda decoder: pickle.loads(pickle.dumps(decoder))])
def test_a_copy_starts_empty_and_replays_its_own_weights(graphs, duplicate):
    decoder = ToyDecoder()
    assert_trains_alike(decoder, toy_batch())
    twin = duplicate(decoder)
    assert (twin.replayer.captures, twin.replayer.nbytes) == (0, 0) and decoder.replayer.nbytes > 0
    twin.gain.data.neg_()
    assert_trains_alike(twin, toy_batch())
