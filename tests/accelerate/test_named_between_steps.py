"""What is kept between steps is never stale, and never outlives its batch."""

import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from named import (
    ALL_PARTS,
    Attention,
    B,
    E,
    K,
    Loop,
    S,
    assert_fused,
    count_ops,
    loop_with,
    named_twins,
    projections,
    source,
    train,
)
from torch import nn
from twins import assert_alike, drop_failed_backward, loss_of, trained

from attn_seq2seq import restore
from attn_seq2seq.ops import loops
from attn_seq2seq.swaps import pays
from attn_seq2seq.swaps.rewrite import edits, found_in
from machine import DEVICE

every_mode = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])


on_a_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU gives an error instead")


def from_outside(model, encoded, between=lambda: None, steps=4):
    states = [encoded.mean(1)]
    for _ in range(steps):
        states.append(model.step(states[-1], encoded))
        between()
    return states


@on_a_cpu
@every_mode
@pytest.mark.parametrize("edited", ["key.weight", "key.bias", "energy.weight", "energy.bias", "encoded"])
def test_a_loop_outside_the_model_sees_edits_that_leave_no_trace(mode, edited):
    @mode()
    def program(model):
        encoded = source()
        target = encoded if edited == "encoded" else model.attention.get_parameter(edited)
        return from_outside(model, encoded, lambda: target.data.mul_(1.1))

    assert_fused(program)


@every_mode
def test_a_loop_outside_the_model_hoists(mode):
    _, fast = named_twins()
    with mode():
        from_outside(fast, source())
        assert projections(lambda: from_outside(fast, source())) == 1


@every_mode
def test_what_is_kept_ends_with_the_models_forward(mode):
    @mode()
    def program(model):
        encoded = source()
        first = model(encoded)
        encoded.data.normal_()
        model.attention.key.weight.data.neg_()
        return first, model(encoded)

    assert_fused(program)


@torch.no_grad()
def test_restore_drops_what_is_kept():
    _, fast = named_twins()
    encoded = source()
    from_outside(fast, encoded)
    assert projections(lambda: from_outside(fast, encoded)) == 0
    kept = [weakref.ref(work) for _, work in loops._over_batches.values()]
    restore(fast)
    assert kept[-1]() is None


def test_a_model_whose_forward_is_one_step():
    class Step(Loop):
        def forward(self, state, encoded):
            return self.step(state, encoded)

    _, fast = named_twins(Step())

    def loop():
        encoded = source()
        return functools.reduce(lambda state, _: fast(state, encoded), range(5), encoded.mean(1))

    loop()
    assert projections(loop) == 1


@on_a_cpu
def test_an_inference_tensor_that_is_edited_within_the_models_forward():
    def stream(module, inputs, output):
        inputs[1][:, 0] += 1

    plain, fast = named_twins()
    for model in (plain, fast):
        model.attention.register_forward_hook(stream)
    assert_alike(torch.inference_mode()(lambda model: model(source())), plain, fast)
    assert found_in(fast.attention) == ALL_PARTS


def test_steps_that_each_have_a_backward_pass_of_their_own():
    def program(model):
        model.zero_grad()
        encoded = source().requires_grad_()
        losses = [loss_of(model.attention(torch.randn(3, E, device=DEVICE), encoded)) for _ in range(3)]
        for loss in losses:
            loss.backward()
        return encoded.grad, [parameter.grad for parameter in model.attention.parameters()]

    assert_fused(program)


def test_partial_repeated_and_second_derivatives():
    def program(model):
        encoded = source().requires_grad_()
        loss = loss_of(model(encoded))
        wanted = [encoded, *model.parameters()]
        partial = torch.autograd.grad(loss, model.attention.query.weight, retain_graph=True)
        whole = torch.autograd.grad(loss, wanted, retain_graph=True)
        first = torch.autograd.grad(loss, wanted, create_graph=True)
        return partial, whole, torch.autograd.grad(sum(grad.square().sum() for grad in first), wanted)

    assert_fused(program, atol=1e-3, rtol=1e-3)


def test_the_gradient_of_a_view_that_the_user_holds():
    def program(model):
        encoded = source().requires_grad_()
        held = (2 * encoded).transpose(0, 1).transpose(0, 1)
        states = [encoded.mean(1)]
        for rows in (3, 3, 2, 1):
            states.append(model.step(states[-1][:rows], held[:rows]))
        return torch.autograd.grad(loss_of(states), [held, encoded])

    assert_fused(program)


def viewing_steps(model, encoded, before=lambda view: None, after=lambda view: None):
    state = encoded.mean(1)
    for _ in range(5):
        view = encoded[:]
        before(view)
        state = model.step(state, view)
        after(view)
    return state


def test_a_new_view_at_each_step_is_steady():
    _, fast = assert_fused(lambda model: train(model, viewing_steps))
    assert projections(lambda: viewing_steps(fast, source().requires_grad_())) == 1


@pytest.mark.filterwarnings("ignore:accelerate fuses no attention")
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("how", ["hook", "retain_grad", "autograd.grad"])
def test_each_steps_own_view_gets_its_own_gradient(how, when):
    def program(model):
        def watch(view):
            if how == "hook":
                view.register_hook(lambda grad: grad * grad.abs().mean())
            else:
                views.append(view)
            if how == "retain_grad":
                view.retain_grad()

        views = []
        if how == "autograd.grad":
            return torch.autograd.grad(viewing_steps(model, source().requires_grad_(), **{when: watch}).sum(), views)
        return train(model, functools.partial(viewing_steps, **{when: watch})), [view.grad for view in views]

    assert_alike(program, *assert_fused(lambda model: train(model, viewing_steps)))


def test_a_hook_that_comes_too_late_for_a_view_is_an_error():
    _, fast = assert_fused(lambda model: train(model, viewing_steps))
    hooks = iter([None, None, torch.neg, None, None])
    loss = viewing_steps(
        fast, source().requires_grad_(), after=lambda view: (hook := next(hooks)) and view.register_hook(hook)
    ).sum()
    with pytest.raises(RuntimeError, match="Register the hook before the call"):
        loss.backward()
    drop_failed_backward()


def test_a_batch_that_grows_or_moves():
    def run(model, encoded):
        picks = (slice(1), slice(2), slice(1, 3), slice(3), slice(0, 3, 2), (slice(3), slice(4)), slice(3))
        picks = [pick for pick in picks for _ in range(2)]
        return [model.attention(encoded[pick].mean(1), encoded[pick]) for pick in picks]

    assert_fused(lambda model: train(model, run))


def test_a_beam_search_that_repeats_and_reorders_its_sources():
    @torch.no_grad()
    def program(model):
        encoded = source(1).expand(4, -1, -1)
        state = torch.randn(4, E, device=DEVICE)
        for step in range(6):
            order = state[:, 0].argsort()[: 4 - step // 3]
            state = model.step(state[order], encoded if step < 3 else encoded[order])
        return state

    assert_fused(program)


def test_edits_before_backward_that_torch_tolerates():
    def program(model):
        model.zero_grad()
        outputs = model(source())
        with torch.no_grad():
            for name in ("key.weight", "key.bias", "energy.bias"):
                model.attention.get_parameter(name).add_(0.1)
        loss_of(outputs).backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_fused(program)


def test_an_edit_before_backward_that_torch_refuses():
    for model in named_twins():
        outputs = model(source().requires_grad_())
        model.attention.key.weight.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            outputs.sum().backward()


@pytest.mark.parametrize("run", [from_outside, lambda model, encoded: model(encoded)], ids=["outside", "inside"])
@pytest.mark.parametrize("mode", ["backward", "dropped", torch.no_grad, torch.inference_mode])
def test_no_batch_is_kept_alive(run, mode):
    _, fast = named_twins()
    gc.disable()
    try:
        with (torch.enable_grad if isinstance(mode, str) else mode)():
            encoded = source().requires_grad_(torch.is_grad_enabled()) * 2
            alive = weakref.ref(encoded.untyped_storage())
            outputs = run(fast, encoded)
        if mode == "backward":
            loss = loss_of(outputs)
            loss.backward()
        del encoded, outputs
        assert alive() is None and found_in(fast.attention) == ALL_PARTS
    finally:
        gc.enable()


@pytest.mark.filterwarnings("error")
def test_a_device_without_kernels_only_hoists(monkeypatch):
    monkeypatch.setattr(pays, "has_kernels", lambda *_: False)
    _, fast = assert_fused(train, parts={"key projection"})
    assert projections(lambda: fast(source())) == 1


@pytest.mark.parametrize("every", ["step", "loop"])
@pytest.mark.parametrize("kind", [torch.clone, nn.Parameter])
@pytest.mark.parametrize("name", ["weight", "bias"])
@torch.no_grad()
def test_the_key_layer_gets_new_weights_that_may_have_the_old_address(name, kind, every):
    def program(model):
        def draw():
            shape = getattr(key, name).shape
            delattr(key, name)
            setattr(key, name, kind(torch.randn(shape, device=DEVICE)))

        key, encoded, states = model.attention.key, source(), []
        for _ in range(3):
            draw()
            states += from_outside(model, encoded, draw if every == "step" else lambda: None)
        return states

    plain, fast = named_twins()
    assert_alike(program, plain, fast, ours=())
    assert "weighted sum" in found_in(fast.attention)


class GivenKeys(Attention):
    def hidden(self, state, encoded):
        return torch.tanh(encoded[..., :K] + self.query(state)[:, None])


EDITS = {
    "numpy": lambda encoded: np.negative(encoded.detach().numpy(), out=encoded.detach().numpy()),
    "swapped rows": lambda encoded: encoded.data.copy_(encoded.data.roll(1, 1)),
    "one in the middle": lambda encoded: encoded.data[1, 3, 0].add_(50),
    "the last element": lambda encoded: encoded.data[-1, -1, K - 1].add_(50),
}


@on_a_cpu
@pytest.mark.parametrize("length", [S, 1001], ids=["copied", "checksummed"])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("kind", [Attention, GivenKeys])
def test_the_keys_are_edited_between_steps_as_old_pointer_networks_do(kind, edit, length):
    def run(model, encoded):
        return from_outside(model, encoded, lambda: EDITS[edit](encoded))

    plain, fast = named_twins(Loop(kind()))
    assert_alike(lambda model: trained(model, source(length=length).requires_grad_(), run=run), plain, fast)
    assert "scores" in found_in(fast.attention)


@on_a_cpu
def test_weights_are_averaged_between_two_loops_of_one_forward():
    class Twice(Loop):
        def forward(self, encoded):
            first = super().forward(encoded)
            self.attention.key.weight.data.lerp_(self.attention.query.weight.data, 0.5)
            return first, super().forward(encoded)

    assert_fused(train, Twice())


def test_a_buffer_is_refilled_between_batches_with_gradients_on():
    def program(model):
        encoded, results = source(), []
        for _ in range(2):
            encoded.data.normal_()
            results.append(trained(model, encoded))
        return results

    assert_fused(program)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(edits, "is_checked_at_once", lambda tensor: False)


def editing_the_third_step(model, encoded):
    calls = iter(range(9))
    with model.cell.register_forward_hook(lambda *_: (next(calls) == 2 and encoded.data.neg_(), None)[1]):
        return model(encoded)


@pytest.mark.parametrize(
    "run",
    [
        editing_the_third_step,
        torch.no_grad()(lambda model, encoded: from_outside(model, encoded, encoded.data.neg_, steps=2)),
        lambda model, encoded: from_outside(model, encoded, encoded.data.sin_)[-1].sum().backward(),
    ],
    ids=["within the model", "outside, in inference", "outside, in training"],
)
def test_where_a_check_would_stall_an_edit_between_steps_is_an_error(run, as_on_a_gpu):
    _, fast = assert_fused(train)
    with pytest.raises(RuntimeError, match=r"Attention\.forward share was edited between two of them, through \.data"):
        run(fast, source())
        source().sum().item()  # so that a GPU has answered
        fast(source())
    train(fast)


def test_where_a_check_would_stall_nan_and_edits_between_loops_are_no_error(as_on_a_gpu):
    def program(model):
        encoded = source()
        encoded[0] = torch.nan
        first = model(encoded)
        encoded.data[1:].normal_()
        return first[:, 1:], model(encoded)[:, 1:], model(source())

    assert_fused(program)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("row", [0, B - 1], ids=["a row that is left", "a row that has gone"])
def test_where_a_check_would_stall_a_shrunk_batch_is_compared_as_far_as_it_goes(as_on_a_gpu, mode, row):
    @mode()
    def program(model):
        encoded = source()
        state = encoded.mean(1)
        for at, batch in enumerate((B, B, B, B - 1, B - 1, B - 1)):
            if at == 4:
                encoded.data[row].neg_()
            state = model.step(state[:batch], encoded[:batch])
            source().sum().item()  # so that a GPU has answered
        return state

    plain, fast = assert_fused(train)
    if row:
        assert_alike(program, plain, fast, ours=())
    else:
        with pytest.raises(RuntimeError, match="was edited between two of them"):
            program(fast)


def test_time_first_keys_are_edited_in_place_between_steps():
    @torch.no_grad()
    def program(model):
        encoded = torch.randn(S, B, E, device=DEVICE)
        return [from_outside(model, encoded.mul_(0.9).transpose(0, 1), steps=3) for _ in range(2)]

    assert_fused(program)


def test_a_gradient_penaltys_backward_after_the_losss():
    def program(model):
        model.zero_grad()
        encoded = source().requires_grad_()
        loss = loss_of(model(encoded))
        (grad,) = torch.autograd.grad(loss, encoded, create_graph=True)
        loss.backward(retain_graph=True)
        grad.square().sum().backward()
        return encoded.grad, [parameter.grad for parameter in model.parameters()]

    assert_fused(program, atol=1e-3, rtol=1e-3)


def test_a_parameters_hook_runs_once_on_its_whole_gradient():
    def program(model):
        seen = []
        with model.attention.key.weight.register_hook(lambda grad: seen.append(grad.clone()) or grad.square()):
            return train(model), seen

    assert_fused(program)


def test_other_work_on_steady_tensors_is_done_once_too():
    def scores(self, state, encoded):
        return (torch.tanh(self.key(encoded)) * self.query(state)[:, None]).sum(2)

    _, fast = assert_fused(train, loop_with(scores=scores))
    assert count_ops(lambda: fast(source()), "tanh", (B, S, K)) == 1


def test_weights_that_are_worked_out_once_outlive_the_loop():
    def weights_from_the_source(self, state, encoded):
        return state * (encoded.mean(2).exp()[..., None] * encoded).sum(1)

    assert_fused(train, loop_with(forward=weights_from_the_source), {"weighted sum"})


@torch.no_grad()
def test_where_a_check_would_stall_an_edit_that_raises_a_version_is_seen_at_any_step(as_on_a_gpu):
    def program(model):
        encoded, steps = source(), iter(range(9))
        return from_outside(model, encoded, lambda: next(steps) == 5 and encoded.mul_(2), steps=9)

    assert_fused(program)
