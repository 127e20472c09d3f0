"""What only looks like attention is left alone, and whatever a kernel could skip is there when it is needed."""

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
    T,
    assert_fused,
    assert_refused,
    calls_of,
    count_ops,
    loop_with,
    named_twins,
    source,
    train,
)
from torch import nn
from twins import assert_alike

from attn_seq2seq.swaps.rewrite import found_in
from machine import DEVICE

ALL_BUT_SCORES = ALL_PARTS - {"scores"}


def total(self, state, encoded):
    return self.key(encoded) + self.query(state)[:, None]


def second_use_after(self, state, encoded):
    hidden = self.hidden(state, encoded)
    return self.energy(hidden).squeeze(2) + hidden.mean(2)


def second_use_before(self, state, encoded):
    hidden = self.hidden(state, encoded)
    return hidden.amax(2) + self.energy(hidden).squeeze(2)


def kept_on_the_module(self, state, encoded):
    self.seen = self.hidden(state, encoded)
    return self.energy(self.seen).squeeze(2)


def with_dropout(self, state, encoded):
    return self.energy(nn.functional.dropout(self.hidden(state, encoded), 0.3, self.training)).squeeze(2)


def with_a_norm(self, state, encoded):
    return self.energy(nn.functional.layer_norm(total(self, state, encoded), (K,)).tanh()).squeeze(2)


def with_two_large_terms(self, state, encoded):
    return self.energy((total(self, state, encoded) + torch.randn_like(encoded[..., :K])).tanh()).squeeze(2)


def with_a_vector_for_each_source(self, state, encoded):
    return (self.hidden(state, encoded) * state[:, None, :K]).sum(2)


def with_a_sigmoid(self, state, encoded):
    return self.energy(total(self, state, encoded).sigmoid()).squeeze(2)


def with_alpha(self, state, encoded):
    return self.energy(torch.add(self.key(encoded), self.query(state)[:, None], alpha=2).tanh()).squeeze(2)


@pytest.mark.parametrize(
    "scores",
    [
        second_use_after,
        second_use_before,
        with_dropout,
        with_a_norm,
        with_two_large_terms,
        with_a_vector_for_each_source,
        with_a_sigmoid,
        with_alpha,
    ],
)
def test_a_score_that_is_left_alone(scores):
    assert_fused(train, loop_with(scores=scores), ALL_BUT_SCORES)


def test_dropout_inside_the_score_is_no_obstacle_in_evaluation():
    assert_fused(lambda model: train(model.eval()), loop_with(scores=with_dropout))


def test_a_tensor_that_is_kept_is_an_ordinary_one():
    plain, fast = named_twins(loop_with(scores=kept_on_the_module))

    def program(model):
        model(source(), 1)
        return model.attention.seen, torch.autograd.grad(model.attention.seen.sum(), model.attention.key.weight)

    assert_alike(program, plain, fast)
    assert type(fast.attention.seen) is torch.Tensor and not vars(fast.attention.seen)
    assert_alike(train, plain, fast)
    assert additive_steps(fast) == 0


def additive_steps(model):
    return T - count_ops(lambda: model(source()), "tanh", (B, S, K))


def test_a_plain_score_writes_no_hidden_layer():
    assert additive_steps(assert_fused(train)[1]) == T


@pytest.mark.parametrize("change", [torch.sin, lambda encoded: encoded.mul_(0.9)], ids=["anew", "in place"])
def test_keys_that_change_at_each_step(change):
    @torch.no_grad()
    def program(model):
        encoded = source()
        states = [encoded.mean(1)]
        for _ in range(4):
            encoded = change(encoded)
            states.append(model.step(states[-1], encoded))
        return states

    with pytest.warns(
        UserWarning, match=r"no attention in Attention.forward: its keys or values change.*named.py:\d+"
    ) as caught:
        assert_fused(program, parts=())
    assert len(caught) == 1


def test_a_module_that_showed_nothing_is_looked_at_again():
    plain, fast = named_twins()
    with pytest.warns(UserWarning, match="change at every call"):
        for _ in range(4):
            fast(source(), 1)
    assert_alike(lambda model: model(source()), plain, fast)
    assert found_in(fast.attention) == ALL_PARTS


@pytest.mark.parametrize(
    ("scores", "reason"),
    [
        (lambda self, state, encoded: state[:, :1] + encoded.amax(2), "no score or weighted sum"),
        (with_dropout, "goes into dropout"),
        (second_use_after, "goes into both linear and mean"),
    ],
)
def test_one_warning_says_why_and_nothing_else_is_printed(scores, reason, capfd):
    def forward(self, state, encoded):
        return state * self.scores(state, encoded).mean()

    plain, fast = named_twins(loop_with(scores=scores, forward=forward))
    with pytest.warns(UserWarning, match=reason) as caught:
        for _ in range(2):
            assert_alike(train, plain, fast)
    assert len(caught) == 1 and capfd.readouterr() == ("", "")


def all_in_place(self, state, encoded):
    hidden = self.key(encoded)
    hidden += self.query(state)[:, None]
    hidden.tanh_()
    return hidden


def relu_in_place(self, state, encoded):
    return nn.ReLU(inplace=True)(total(self, state, encoded))


@pytest.mark.parametrize("hidden", [all_in_place, relu_in_place])
def test_a_score_that_is_written_in_place(hidden):
    assert_fused(train, loop_with(hidden=hidden))


@pytest.mark.parametrize(
    "repeat",
    [lambda query: query.tile(1, S, 1), lambda query: query.repeat_interleave(S, dim=1), lambda query: query],
    ids=["tile", "repeat_interleave", "broadcast"],
)
def test_rarer_spellings(repeat):
    def scores(self, state, encoded):
        hidden = torch.add(self.key(encoded), repeat(self.query(state)[:, None])).tanh()
        return torch.sum(nn.functional.dropout(hidden, 0.0) * self.energy.weight, axis=-1, keepdims=True).flatten(1)

    assert_fused(train, loop_with(scores=scores))


def query_edited_before_its_use(self, state, encoded):
    query = self.query(state)
    hidden = (self.key(encoded) + query[:, None]).tanh()
    query.mul_(3)
    return hidden


def query_edited_through_data(self, state, encoded):
    query = self.query(state)
    hidden = (self.key(encoded) + query[:, None].expand(-1, encoded.shape[1], -1)).tanh()
    query.data[:, 0] = 5
    return hidden


def edited_through_a_view(self, state, encoded):
    hidden = total(self, state, encoded)
    hidden.view(-1, K).mul_(state.new_full((K,), 2))
    return hidden.tanh()


def edited_under_its_view(self, state, encoded):
    hidden = total(self, state, encoded)
    flat = hidden.view(-1, K)
    hidden.tanh_()
    return flat.view_as(hidden)


def projection_edited(self, state, encoded):
    keys = self.key(encoded)
    keys[:, 0] += state[:, :K]
    return (keys + self.query(state)[:, None]).tanh()


def made_without_gradients(self, state, encoded):
    hidden = self.hidden_with_gradients(state, encoded)
    with torch.no_grad():
        frozen = hidden.sin()
    return hidden + frozen


@pytest.mark.parametrize(
    "hidden",
    [
        query_edited_before_its_use,
        query_edited_through_data,
        edited_through_a_view,
        edited_under_its_view,
        projection_edited,
        made_without_gradients,
    ],
)
def test_edits_and_modes_between_the_parts_of_a_score(hidden):
    assert_fused(train, loop_with(hidden=hidden, hidden_with_gradients=Attention.hidden), ALL_BUT_SCORES)


def test_a_query_that_is_edited_after_its_use():
    def scores(self, state, encoded):
        query = self.query(state)
        found = self.energy((self.key(encoded) + query[:, None]).tanh()).squeeze(2)
        return found + query.mul_(2).mean()

    assert_fused(train, loop_with(scores=scores))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


class Cubed(torch.autograd.Function):
    """It reads its input by address, as a custom kernel would."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        assert x.data_ptr()
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda ctx, grad: 2 * grad)


@pytest.mark.parametrize("function", [Reversed.apply, Cubed.apply, DoubledInPlace.apply])
@pytest.mark.parametrize("place", ["keys", "sum"])
def test_a_custom_function_in_the_score(function, place):
    def hidden(self, state, encoded):
        if place == "keys":
            return (function(self.key(encoded)) + self.query(state)[:, None]).tanh()
        return function(total(self, state, encoded)).tanh()

    assert_refused("test_named_near_misses.py:", train, loop_with(hidden=hidden))


@torch.library.custom_op("tests::halve_", mutates_args=["tensor"])
def halve_(tensor: torch.Tensor) -> None:
    tensor.mul_(0.5)


EDITS = {
    "aten": lambda query: torch.ops.aten.mul_(query, 3),
    "custom operator": halve_,
    "out": lambda query: torch.sin(query, out=query),
    "foreach": lambda query: torch._foreach_mul_([query], 3),
    "inplace=True": lambda query: nn.functional.hardtanh(query, -0.1, 0.1, True),
    "a shape": lambda query: query.t_().mul_(2),
    "numpy": lambda query: np.copyto(query.numpy(), 1),
}


@pytest.mark.filterwarnings("ignore:accelerate ")
@pytest.mark.parametrize("edit", [name for name in EDITS if DEVICE.type == "cpu" or name != "numpy"])
@torch.no_grad()
def test_an_input_of_the_score_is_edited_after_its_use(edit):
    def scores(self, state, encoded):
        query = self.query(state)
        before = (self.key(encoded) + query[:, None]).tanh()
        EDITS[edit](query)
        return self.energy(before).squeeze(2) * query.mean()

    plain, fast = named_twins(loop_with(scores=scores))
    assert_alike(lambda model: model(source()), plain, fast, ours=())
    assert edit == "numpy" or found_in(fast.attention) == ALL_BUT_SCORES


@pytest.mark.filterwarnings("ignore:accelerate fuses no attention")
@pytest.mark.parametrize("where", ["first", "between", "last"])
def test_the_keys_are_edited_through_data_inside_the_step(where):
    def forward(self, state, encoded):
        def edit(here):
            if here == where:
                encoded.data[:, 0] *= 0.5

        edit("first")
        weights = self.weights(self.scores(state, encoded))
        edit("between")
        context = (weights[..., None] * encoded).sum(1)
        edit("last")
        return context

    plain, fast = named_twins(loop_with(forward=forward))
    assert_alike(train, plain, fast)
    with calls_of(fast.attention) as calls:
        assert_alike(train, plain, fast)
    assert calls == {"traced": T}


def test_the_step_edits_an_input_that_later_shares_its_memory_with_the_keys():
    class Editing(Attention):
        def forward(self, state, encoded, scratch):
            scratch.mul_(0.5)
            return super().forward(state, encoded)

    @torch.no_grad()
    def program(model):
        encoded, state = source(), source()[:, 0]
        apart = [model.attention(state, encoded, source()) for _ in range(4)]
        return apart, [model.attention(state, encoded, encoded.detach()) for _ in range(3)]

    assert_fused(program, Loop(Editing()))


def test_results_have_torchs_strides_and_are_no_views():
    def forward(self, state, encoded):
        scores = nn.functional.dropout(torch.einsum("bse,be->sb", encoded, state), 0.3)
        return torch.bmm(scores.softmax(0).T[:, None], encoded)

    def program(model):
        encoded = source().requires_grad_()
        results = [model.attention(source()[:, 0], encoded) for _ in range(T)]
        return [result.detach_() for result in results]

    assert_fused(program, loop_with(forward=forward), ALL_PARTS - {"key projection"})


def unseen(function, tensor):
    with torch._C.DisableTorchFunction():  # as TorchScript and C++ extensions are
        return function(tensor)


ESCAPES = {
    "no function mode": lambda hidden: unseen(torch.sin, hidden).mean(),
    "dlpack": lambda hidden: torch.from_dlpack(torch.utils.dlpack.to_dlpack(hidden.detach())).mean(),
    "address": lambda hidden: bool(hidden.data_ptr()) * 2,
    "attribute": lambda hidden: (setattr(hidden, "note", 3), hidden.note)[1],
    "as_subclass": lambda hidden: hidden.as_subclass(torch.Tensor).mean(),
    "type": lambda hidden: 2 if type(hidden) is torch.Tensor else 3,
}


@pytest.mark.filterwarnings("ignore:accelerate ")
@pytest.mark.parametrize("escape", ESCAPES)
def test_the_hidden_layer_is_an_ordinary_tensor(escape):
    def scores(self, state, encoded):
        hidden = self.hidden(state, encoded)
        return self.energy(hidden).squeeze(2) * ESCAPES[escape](hidden)

    plain, fast = named_twins(loop_with(scores=scores))
    for _ in range(2):
        assert_alike(train, plain, fast)


def test_a_view_from_a_custom_function_is_not_looked_through():
    def run(model, encoded):
        states = [encoded.mean(1)]
        for step in range(9):
            states.append(model.step(states[-1], Reversed.apply(encoded)[:] if step % 3 == 2 else encoded[:]))
        return states

    assert_fused(lambda model: train(model, run))


@pytest.mark.parametrize("wrong", [(3, 5, E + 1), (2, 5, E)])
def test_a_wrong_shape_gets_torchs_own_error(wrong):
    messages = []
    for model in named_twins():
        model(source())
        with pytest.raises(RuntimeError) as caught:
            model.attention(torch.ones(3, E, device=DEVICE), torch.ones(wrong, device=DEVICE))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_a_returned_view_that_the_sum_reads_gets_its_whole_gradient():
    def forward(self, state, encoded):
        self.row = self.weights(self.scores(state, encoded)).unsqueeze(1)
        return torch.bmm(self.row, encoded)[:, 0]

    assert_fused(
        lambda model: torch.autograd.grad(model(source()).sum(), model.attention.row), loop_with(forward=forward)
    )


def test_the_base_of_a_returned_view_gets_its_whole_gradient():
    def hidden(self, state, encoded):
        keys = self.key(encoded).mul(2)
        self.first = keys[:, 0]
        return torch.tanh(keys + self.query(state)[:, None])

    def program(model):
        return torch.autograd.grad(model(source()).sum(), model.attention.first._base)

    assert_fused(program, loop_with(hidden=hidden))
