"""A watch answers for Dynamo's guards, so it must fail wherever they do. They are the reference here."""

import collections
import contextlib
import dataclasses
import gc
import sys
import types
import weakref
from unittest import mock

import pytest
import torch
from named import E, halving
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from attn_seq2seq import accelerate
from attn_seq2seq.swaps.rewrite import watching
from attn_seq2seq.swaps.rewrite.tracer import Traces
from attn_seq2seq.swaps.rewrite.watching import QuickGuards, translation
from machine import DEVICE

SCALE = 1.0
SETTINGS = {"shift": 0.5}
learns = pytest.mark.skipif(not watching.compat.attributes_have_versions(), reason="attributes are always read")


def squash(state, slope=1.0, *, power=1):
    return (state * slope).tanh() ** power


def other_squash(state, slope=1.0, *, power=1):
    return state


def scaling(factor):
    return lambda state: state * factor


@dataclasses.dataclass
class Carry:
    state: torch.Tensor
    gain: float = 1.0


class Base(nn.Module):
    offset = 1.0

    def finish(self, state):
        return state + self.offset


class Everything(Base):
    def __init__(self):
        super().__init__()
        self.rnn, self.linear = nn.GRU(E, E), nn.Linear(E, E)
        self.stack = nn.Sequential(collections.OrderedDict(first=nn.Linear(E, E), second=nn.ReLU()))
        self.register_buffer("mean", torch.zeros(E))
        self.rate, self.order, self.options, self.name = 0.5, [1, 0], {"bias": 1.0}, "plain"
        self.settings, self.scale = types.SimpleNamespace(gain=2.0), scaling(3.0)

    def step(self, input, carry, index, *pair, mask=None):
        state, _ = self.rnn(input[None], carry.state[None])
        state = self.stack(self.linear(state[0])) * carry.gain - self.mean + self.keys.sum(1) + pair[0] * pair[1]
        state = squash(self.scale(state)) * self.rate * SCALE * self.settings.gain + SETTINGS["shift"]
        state = state.permute(self.order) + self.options["bias"] + self.options.get("more", 0)
        state = state * 2 if index < 10 and self.name == "plain" else state
        state = state + 1 if hasattr(self, "extra") or mask is not None or self.training else state
        self.last = state
        return self.finish(nn.functional.dropout(state.cos(), 0.0))


def rows(count=3, **options):
    return torch.randn(count, E, device=DEVICE, **options)


def frame_of(model, index=2, count=3):
    model.keys = torch.randn(count, 5, E, device=DEVICE)
    args = torch.randn(count, 7, E, device=DEVICE)[:, index], Carry(rows(count)), index, rows(count), rows(count)
    return {"function": Everything.step, "module": model, "args": args, "kwargs": {}}


def traced(model):
    traces = Traces()
    assert not isinstance(traces.add(*frame_of(model).values()), Exception)
    ((trace, _),) = traces._known
    return traces, trace


@pytest.fixture(scope="module")
def subject():
    model = Everything().to(DEVICE).eval()
    accelerate(model, backend="eager")  # so that the guards pass through stand-ins
    model.last = None
    return model, *traced(model)


def watch_of(model, trace, changing):
    """With `changing`, every dictionary is read entry by entry, as one is that the program keeps writing to."""
    paths = mock.MagicMock(__contains__=lambda *_: changing)
    frame = frame_of(model)
    return translation.write_watch(trace, frame, paths)(frame)


def setting(path, value):
    def change(model, _):
        *owners, name = path.split(".")
        owner = model
        for each in owners:
            owner = getattr(owner, each)
        return replaced(owner, name, value(getattr(owner, name)) if callable(value) else value)

    return change


@contextlib.contextmanager
def replaced(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def twice(swap):
    swap()
    try:
        yield
    finally:
        swap()


def argument(at, make):
    def change(_, frame):
        args = list(frame["args"])
        args[at] = make(args)
        return mock.patch.dict(frame, args=tuple(args))

    return change


def swap_the_default_dtype():
    torch.set_default_dtype(torch.float64 if torch.get_default_dtype() == torch.float32 else torch.float32)


def rotate(layers):
    name = next(iter(layers._modules))
    layers._modules[name] = layers._modules.pop(name)


CHANGES = {
    "number": setting("rate", 0.25),
    "number's type": setting("options", {"bias": 1}),
    "string": setting("name", "other"),
    "mode": setting("training", True),
    "list": lambda model, _: twice(model.order.reverse),
    "entry": lambda model, _: mock.patch.dict(model.options, bias=2.0),
    "new entry": lambda model, _: mock.patch.dict(model.options, more=2.0),
    "new attribute": lambda model, _: mock.patch.object(model, "extra", 1, create=True),
    "object's attribute": setting("settings.gain", 1.0),
    "class's attribute": lambda *_: replaced(Base, "offset", 2.0),
    "shadowed attribute": lambda *_: mock.patch.object(Everything, "offset", 2.0, create=True),
    "inherited method": lambda *_: replaced(Base, "finish", halving(Base.finish)),
    "method on the instance": lambda model, _: mock.patch.object(model, "finish", torch.sin),
    "tensors method": lambda *_: mock.patch.object(torch.Tensor, "cos", halving(torch.Tensor.cos)),
    "torchs function": lambda *_: replaced(nn.functional, "dropout", halving(nn.functional.dropout)),
    "recurrent function": lambda *_: mock.patch.object(torch._VF, "gru", halving(torch.gru)),
    "global": lambda *_: replaced(sys.modules[__name__], "SCALE", 2.0),
    "global's entry": lambda *_: mock.patch.dict(SETTINGS, shift=0.0),
    "code": lambda *_: replaced(squash, "__code__", other_squash.__code__),
    "default": lambda *_: replaced(squash, "__defaults__", (2.0,)),
    "keyword's default": lambda *_: mock.patch.dict(squash.__kwdefaults__, power=2),
    "closure": lambda model, _: replaced(model.scale.__closure__[0], "cell_contents", 1.0),
    "step": lambda _, frame: mock.patch.dict(frame, function=halving(Everything.step)),
    "layer": setting("linear", lambda _: nn.Identity()),
    "layer's class": setting("linear.__class__", lambda _: type("Other", (nn.Linear,), {})),
    "layer's attributes": setting("linear.__dict__", lambda own: {**own, "_forward_hooks": {0: print}}),
    "layer's forward": setting("linear.forward", lambda _: torch.sin),
    "order of layers": lambda model, _: twice(lambda: rotate(model.stack)),
    "hook": lambda model, _: model.stack.second.register_forward_pre_hook(print),
    "global hook": lambda *_: nn.modules.module.register_module_forward_hook(print),
    "no bias": setting("linear.bias", None),
    "weight's class": setting("linear.weight.__class__", lambda _: type("Other", (nn.Parameter,), {})),
    "frozen weight": setting("linear.weight.requires_grad", False),
    "weight's data": setting("linear.weight.data", lambda data: data.double()),
    "flat weights": lambda model, _: twice(model.rnn._flat_weights.reverse),
    "buffer": setting("mean", lambda mean: mean[:1]),
    "keys": setting("keys", lambda keys: keys[:2]),
    "shape": argument(0, lambda _: rows(4)),
    "strides": argument(3, lambda _: rows().T.contiguous().T),
    "dtype": argument(3, lambda _: rows(dtype=torch.float64)),
    "gradient": argument(3, lambda _: rows(requires_grad=True)),
    "subclass": argument(3, lambda _: nn.Parameter(rows(), requires_grad=False)),
    "nested tensor": argument(3, lambda _: torch.nested.nested_tensor([rows(), rows(2)])),
    "no tensor": argument(3, lambda _: 1.0),
    "alias": argument(3, lambda args: args[4]),
    "argument's attribute": argument(1, lambda args: Carry(args[1].state, 2.0)),
    "index": argument(2, lambda _: 10),
    "keyword": lambda _, frame: mock.patch.dict(frame["kwargs"], mask=1),
    "fewer arguments": lambda _, frame: mock.patch.dict(frame, args=frame["args"][:-1]),
    "grad mode": lambda *_: torch.no_grad(),
    "inference mode": lambda *_: torch.inference_mode(),
    "dispatch mode": lambda *_: FlopCounterMode(display=False),
    "function mode": lambda *_: BaseTorchFunctionMode(),
    "default dtype": lambda *_: twice(swap_the_default_dtype),
    "autocast": lambda *_: torch.autocast(DEVICE.type, torch.bfloat16),
    "default device": lambda *_: torch.device("meta"),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("changing", [False, True], ids=["by version", "by entry"])
@pytest.mark.parametrize("change", CHANGES)
def test_it_fails_where_the_guards_do(subject, change, changing):
    model, _, trace = subject
    frame = frame_of(model)
    watch = watch_of(model, trace, changing)
    assert watch.holds(frame)
    with CHANGES[change](model, frame):
        fits = change != "nested tensor" and trace.fits(frame)
        if fits and change in ("default", "shadowed attribute"):
            pytest.skip("this torch's guards do not notice it")
        assert not fits and not watch.holds(frame)


def jit_traced(function):
    return lambda x: torch.jit.trace(function, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("under", [torch.func.grad, torch.func.vmap, jit_traced])
def test_it_fails_under_a_transform_or_a_tracer_that_has_none_of_its_tensors(subject, under):
    def probe(x):
        answers.append(watch.holds(frame))
        return x.sum()

    if under is jit_traced and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no such tracer")
    model, _, trace = subject
    frame, watch, answers = frame_of(model), watch_of(model, trace, changing=False), []
    under(probe)(torch.ones(2))
    assert answers[0] is False and watch.holds(frame)


def test_it_fails_under_inference_mode_though_gradients_were_off_before():
    with torch.no_grad():
        model = Everything().to(DEVICE).eval()
        _traces, trace = traced(model)
        frame, watch = frame_of(model), watch_of(model, trace, changing=False)
        assert watch.holds(frame)
        with torch.inference_mode():
            assert not watch.holds(frame)


def test_it_fails_under_another_default_device():
    model = Everything().to(DEVICE).eval()
    with torch.device(DEVICE):
        _traces, trace = traced(model)
        frame, watch = frame_of(model), watch_of(model, trace, changing=False)
        assert watch.holds(frame)
    assert not watch.holds(frame)
    with torch.device("meta"):
        assert not watch.holds(frame)


def test_no_objects_attributes_go_by_version_where_python_does_not_keep_that(subject, monkeypatch):
    model, _, trace = subject
    monkeypatch.setattr(watching.compat, "attributes_have_versions", lambda: False)
    frame, watch = frame_of(model), watch_of(model, trace, changing=False)
    with CHANGES["number"](model, frame):
        assert not watch.holds(frame) and not watch.changed()


def fits_of(trace, frames):
    """For each frame, whether Dynamo's guards had to answer."""
    guards, asked = QuickGuards(trace), []
    fits = trace.fits
    with mock.patch.object(trace, "fits", lambda frame: asked.__setitem__(-1, True) or fits(frame)):
        for frame in frames:
            asked.append(False)
            assert guards.fit(frame)
    return asked, guards


@learns
def test_new_tensors_another_index_and_state_on_self_do_not_need_the_guards(subject):
    model, _, trace = subject
    asked, _ = fits_of(trace, (frame_of(model, index) for index in [2, 3, 4, 5, 6, 2]))
    assert asked == [True] * 3 + [False] * 3  # two misses show that the model's attributes keep changing


@learns
def test_other_sizes_need_the_guards_once_and_no_new_watch(subject):
    model, _, trace = subject
    with mock.patch.object(watching, "write_watch", wraps=translation.write_watch) as written:
        asked, guards = fits_of(trace, (frame_of(model, count=count) for count in [3, 3, 3, 3, 4, 4, 3, 3]))
    assert asked[3:] == [False, True, False, True, False] and written.call_count == 2
    watch = guards.watch
    assert guards.fit(frame_of(model, count=5)) and guards.watch is watch and not watch.holds(frame_of(model))
    assert not guards.fit(frame_of(model, count=1)) and not watch.holds(frame_of(model, count=1))


@learns
@pytest.mark.parametrize(("calls", "starts"), [(3, 3), (watching._CALM + 1, 6)], ids=["each loop", "each epoch"])
def test_only_attributes_that_are_often_set_are_read_one_by_one(subject, calls, starts):
    def frames():
        frame = frame_of(model)
        for _ in range(6):
            model.linear.train().eval()
            yield from [frame] * calls

    model, _, trace = subject
    asked, _ = fits_of(trace, frames())
    assert sum(asked) == starts


def test_parameters_that_keep_changing_start_few_watches(subject):
    def frames():
        for _ in range(2 * watching._CALLS_PER_LATER_START):
            with replaced(model.linear, "bias", nn.Parameter(torch.zeros(E, device=DEVICE))):
                yield frame_of(model)

    model, _, trace = subject
    with mock.patch.object(QuickGuards, "_watch_anew", autospec=True, side_effect=QuickGuards._watch_anew) as started:
        asked, _ = fits_of(trace, frames())
    assert all(asked) and started.call_count == watching._FREE_STARTS + 2


def test_an_unknown_kind_of_step_is_followed_by_dynamos_own_expression(subject, monkeypatch):
    model, _, trace = subject
    monkeypatch.delitem(watching.compat._STEPS, "CodeGuardAccessor")
    frame, watch = frame_of(model), watch_of(model, trace, changing=True)
    assert watch.holds(frame)
    with CHANGES["code"](model, frame):
        assert not watch.holds(frame)


def test_the_guards_answer_where_no_watch_can_be_written(subject, monkeypatch):
    model, _, trace = subject
    monkeypatch.delitem(watching.compat._KINDS, "NO_TENSOR_ALIASING")
    asked, guards = fits_of(trace, [frame_of(model)] * 3)
    assert all(asked) and guards.watch is None
    with torch.no_grad():
        assert not guards.fit(frame_of(model))


def test_it_keeps_neither_a_batch_nor_the_model_alive():
    model = Everything().to(DEVICE).eval()
    _traces, trace = traced(model)
    gc.collect()
    gc.disable()
    try:
        frame = frame_of(model)
        asked, guards = fits_of(trace, [frame] * 2)
        assert asked == [True, False]
        references = [weakref.ref(own) for own in (model, model.keys, *frame["args"][:2])]
        del model.keys, model, frame
        assert [reference() for reference in references] == [None] * 4 and guards.watch is not None
    finally:
        gc.enable()
