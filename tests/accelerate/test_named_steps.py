"""A name may be a method, keep state, or hold the whole loop."""

import copy
import logging
import pickle
import warnings

import pytest
import torch
from named import (
    ALL_PARTS,
    B,
    E,
    Loop,
    S,
    T,
    calls_of,
    counting_traces,
    loop_with,
    named_twins,
    projections,
    source,
    train,
)
from torch import nn
from twins import assert_alike, our_calls, trained

from attn_seq2seq import accelerate, restore
from attn_seq2seq.ops import modes
from attn_seq2seq.swaps.install import swap_of
from attn_seq2seq.swaps.rewrite import found_in, tracer
from benchmarks.styles import ALL_STYLES
from machine import DEVICE

pytestmark = pytest.mark.filterwarnings("error:accelerate ")


def assert_traced(program, plain, fast, method, calls, parts=ALL_PARTS):
    """The same as untouched. After two loops, so many calls are traced, and none is not."""
    for _ in range(2):
        assert_alike(program, plain, fast)
    with calls_of(fast, method) as counted:
        assert_alike(program, plain, fast)
    assert counted == {"traced": calls} and found_in(fast, method) == parts


def test_a_method_its_copies_and_its_restore():
    plain, fast = named_twins(name="step")
    for model in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), fast):
        assert_traced(train, plain, model, "step", T)
    assert accelerate(fast, attention="step") == {}
    restore(fast)
    assert vars(fast).keys() == vars(plain).keys() and not any(map(vars, fast.parameters()))


@pytest.mark.parametrize("layers", [True, False])
def test_the_layers_in_a_traced_step_follow_the_option(layers):
    _, fast = named_twins(name="step", layers=layers)
    train(fast), train(fast)
    with our_calls() as counts:
        train(fast)
    assert counts == ({"cell": T, "linear": T} if layers else {})


class Stateful(Loop):
    """As the Tacotrons: state on `self`, a sum that is edited in place, dropout, and an embedding."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(5, E, padding_idx=0), nn.BatchNorm1d(E)

    def step(self, token, encoded, total):
        context = self.attention(self.state + self.embedding(token), encoded)
        self.state = nn.functional.dropout(self.cell(self.norm(context), self.state), 0.2)
        self.memo["last"] = context
        total += self.state
        return total[:, :2] * 2

    def forward(self, encoded):
        self.state, self.memo, total = encoded.mean(1), {}, torch.zeros_like(encoded[:, 0])
        outputs = [self.step(token, encoded, total) for token in torch.randint(5, (T, B), device=DEVICE)]
        return outputs, total, self.state, self.memo, self.norm.running_mean.clone()


def test_state_on_self_an_edited_input_and_dropout():
    assert_traced(train, *named_twins(Stateful(), "step"), "step", T)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_several_layers_with_dropout_between_them(kind):
    class Stacked(Loop):
        def step(self, state, encoded):
            output, self.state = self.rnn(self.attention(state, encoded)[None], self.state)
            return output[0]

        def forward(self, encoded):
            self.state = None
            return super().forward(encoded)

    model = Stacked()
    model.rnn = kind(E, E, 3, dropout=0.4)
    plain, fast = named_twins(model, "step")
    assert_traced(train, plain, fast, "step", T)
    with our_calls() as counts:
        train(fast)
    assert counts["cell"] == (3 * T if DEVICE.type == "cpu" else 0)  # cuDNN has masks of its own


def recording(self, scores):
    weights = scores.softmax(1)
    self.history.append(weights)
    return weights


def test_a_step_that_appends_to_a_list_needs_no_more_traces_for_more_steps():
    def count_traces(steps):
        with counting_traces() as traces, torch.no_grad():
            plain, fast = named_twins(loop_with(weights=recording))
            plain.attention.history, fast.attention.history = [], []
            history = fast.attention.history
            assert_alike(lambda model: (model(source(), steps), model.attention.history), plain, fast)
        assert fast.attention.history is history and len(history) == steps and found_in(fast.attention) == ALL_PARTS
        return len(traces)

    assert 0 < count_traces(500) <= count_traces(5) <= 2


@pytest.mark.filterwarnings("ignore:accelerate runs the own code")
def test_a_list_that_is_appended_to_and_read_under_another_name():
    def weights(self, scores):
        self.history.append(scores)
        return (scores + self.same[-1] * len(self.same)).softmax(1)

    def program(model):
        model.attention.history = model.attention.same = []
        return train(model)

    assert_alike(program, *named_twins(loop_with(weights=weights)))


def test_a_vocabulary_on_the_module_is_not_walked():
    class Words(dict):
        def __iter__(self):
            raise AssertionError

        values = items = __iter__

    _, fast = named_twins(loop_with())
    fast.attention.words = Words.fromkeys(range(50_000))
    train(fast)
    assert found_in(fast.attention) == ALL_PARTS


# Names that hold the loop.


class Inline(Loop):
    def forward(self, encoded, steps=T):
        own = self.attention
        edited = encoded.clone()
        edited[:, 0] = 1
        states = [edited.mean(1)]
        for _ in range(steps):
            weights = own.energy(torch.tanh(own.key(edited) + own.query(states[-1])[:, None])).softmax(1)
            states.append(self.cell(torch.bmm(weights.mT, edited)[:, 0], states[-1]))
        return torch.stack(states[1:])


@pytest.mark.parametrize(
    ("kind", "steps"), [(Inline, 3), (Inline, 9), (Loop, 3), pytest.param(Inline, 64, marks=pytest.mark.slow)]
)
def test_a_loop_of_fixed_length_keeps_its_gain(kind, steps):
    plain, fast = named_twins(kind(), "")
    assert_traced(lambda model: train(model, lambda own, encoded: own(encoded, steps)), plain, fast, "forward", 1)
    assert projections(lambda: fast(source().requires_grad_(), steps)) == 1


def test_a_model_that_takes_only_tokens():
    class Whole(Loop):
        def forward(self, tokens):
            return super().forward(self.embedding(tokens))

    model = Whole()
    model.embedding = nn.Embedding(9, E)
    plain, fast = named_twins(model, "")
    assert_traced(lambda own: trained(own, torch.randint(9, (B, S), device=DEVICE)), plain, fast, "forward", 1)


def test_keys_that_the_loop_edits_are_not_shared():
    class Editing(Loop):
        def forward(self, encoded):
            states = [encoded.mean(1)]
            for _ in range(3):
                states.append(self.step(states[-1], encoded))
                encoded.data[:, 0] += states[-1]
            return states

    with warnings.catch_warnings(action="ignore"):
        assert_traced(train, *named_twins(Editing(), ""), "forward", 1, parts=set())


@pytest.mark.parametrize("lengths", [(3, 3, 4, 5), (9, 9, 9, 9)], ids=["changing", "long"])
@pytest.mark.parametrize("kind", [Loop, Inline])
def test_a_loop_that_cannot_be_unrolled(kind, lengths, monkeypatch):
    monkeypatch.setattr(tracer, "MOST_STEPS", 5)
    tracer.traces_of.cache_clear()
    plain, fast = named_twins(kind(), "")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for steps in lengths:
            assert_alike(lambda model, steps=steps: train(model, lambda own, x: own(x, steps)), plain, fast)
    if kind is Loop:  # the method that it calls is traced instead
        assert not caught and projections(lambda: fast(source().requires_grad_(), 7)) == 1
        assert swap_of(fast, "step") and not swap_of(copy.deepcopy(fast), "step")
    else:
        (warning,) = caught
        assert "test_named_steps.py:" in str(warning.message)
        assert "move the loop's body into a method, and name that" in str(warning.message)


def test_a_long_loop_is_given_up_early_though_its_lines_read_a_new_tensor_twice(monkeypatch):
    monkeypatch.setattr(tracer, "MOST_STEPS", 5)
    style = ALL_STYLES["forecasting"](batch=2, source=3, steps=500, width=4, encoder_width=4)
    _, fast = named_twins(style.model, "")
    inputs = [tensor.to(DEVICE) for tensor in style.inputs]
    with pytest.warns(UserWarning, match="more than 5 steps"), torch.no_grad():
        for _ in range(3):
            fast(*inputs)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older torch may trace again for each instance's forward")
def test_one_trace_serves_every_copy():
    with counting_traces() as traces:
        plain, fast = named_twins(name="step")
        train(fast), train(fast)
        count = len(traces)
        assert_traced(train, plain, copy.deepcopy(fast), "step", T)
        assert_traced(train, plain, named_twins(copy.deepcopy(plain), "step")[1], "step", T)
    assert len(traces) == count


@pytest.mark.parametrize("how", ["a check for NaN", "a log line"])
def test_the_attention_keeps_its_gain_past_what_stops_the_steps_trace(how, caplog):
    class Careful(Loop):
        def step(self, state, encoded):
            context = self.attention(state, encoded)
            if how == "a log line":
                logging.getLogger(__name__).warning("a step")
            elif context.isnan().any():
                raise FloatingPointError
            return self.cell(context, state)

    plain, fast = named_twins(Careful(), "step")
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            assert_alike(train, plain, fast)
    caplog.clear()
    assert projections(lambda: fast(source().requires_grad_())) == 1 and found_in(fast, "step") == ALL_PARTS
    assert caplog.messages == ["a step"] * T * (how == "a log line")


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a build with CUDA")
@pytest.mark.parametrize(("cell", "gates"), [(torch.gru_cell, 3), (torch.lstm_cell, 4)])
def test_cudas_cells_can_be_traced_for_any_batch(cell, gates):
    """A CPU takes another route through them, so this uses fake tensors."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    shapes = ShapeEnv()
    with (
        FakeTensorMode(shape_env=shapes, allow_fallback_kernels=False),
        torch._dispatch.python.enable_python_dispatcher(),
    ):
        batch = shapes.create_unbacked_symint()
        torch._check(batch > 1)
        state = torch.empty(batch, E, device="cuda")
        weight = torch.empty(gates * E, E, device="cuda")
        bias = torch.empty(gates * E, device="cuda")
        result = cell(state, state if gates == 3 else (state, state), weight, weight, bias, bias)
    assert str((result if gates == 3 else result[0]).shape[0]) == str(batch)


def test_nothing_is_traced_during_a_capture():
    plain, fast = named_twins(loop_with())
    fast(source(), 1)
    with calls_of(fast.attention) as calls, modes.recording(), torch.no_grad():
        assert_alike(lambda model: model(source()), plain, fast, ours=())
    assert list(calls) == ["no trace fitted it during a capture; run the loop twice beforehand"]
