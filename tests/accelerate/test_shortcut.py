"""A replayed loop's later steps take a shortcut, which must notice whatever the program changes between two of them."""

import contextlib
import gc
import itertools
import random
import sys
import types
import weakref
from unittest import mock

import pytest
import torch
from named import Attention, Loop, calls_of, halving, named_twins, source
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu
from torch.utils.flop_counter import FlopCounterMode
from twins import assert_alike, loss_of

from attn_seq2seq import restore
from attn_seq2seq.swaps.install import swap_of
from attn_seq2seq.swaps.rewrite import edits
from attn_seq2seq.swaps.rewrite.findings import MISS
from attn_seq2seq.swaps.rewrite.shortcut import Shortcut
from machine import DEVICE

rig = pytest.importorskip("rig")
pytestmark = pytest.mark.filterwarnings("ignore:.*(without a CUDA graph|Anomaly Detection)")
every_mode = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
STEPS, CHANGE_AT = 8, 5
SCALE = 1.0


class Changing(Loop):
    def __init__(self):
        super().__init__()
        self.activation, self.rate = torch.tanh, 0.5

    def step(self, state, encoded):
        return self.activation(super().step(state, encoded)).sin() * self.rate * SCALE

    def forward(self, encoded, change=lambda *_: None):
        states = [encoded.mean(1)]
        self.encoded = encoded
        with contextlib.ExitStack() as stack:
            for at in range(STEPS):
                if at == CHANGE_AT:
                    change(self, stack)
                states.append(self.step(states[-1], self.encoded))
        del self.encoded
        return states[1:]


class Attempts(list):
    graphs = None  # what `rig.graphs()` counts


@pytest.fixture
def shortcuts(monkeypatch):
    """Whether each attempt at a shortcut got through."""
    taken, call = Attempts(), Shortcut.call

    def noted(*arguments):
        result = call(*arguments)
        taken.append(result is not MISS)
        return result

    monkeypatch.setattr(Shortcut, "call", noted)
    with rig.graphs() as taken.graphs:
        yield taken


def program_of(mode, change=lambda *_: None, run=nn.Module.__call__):
    @mode()
    def program(model):
        model.zero_grad()
        states = run(model, source(), change)
        if torch.is_grad_enabled():
            loss_of(states).backward()
        return states, [parameter.grad for parameter in model.parameters()]

    return program


def warm_twins(mode, shortcuts, model=None):
    plain, fast = named_twins(model or Changing(), "step", cuda_graph=True)
    for _ in range(3):
        program_of(mode)(fast)
    shortcuts.clear()
    return plain, fast


def patched(owner, name, replace):
    return lambda _, stack: stack.enter_context(mock.patch.object(owner, name, replace(getattr(owner, name))))


def set_on_the_model(name, value):
    return lambda model, stack: stack.enter_context(mock.patch.object(model, name, value))


CHANGES = {
    "number": set_on_the_model("rate", 0.25),
    "function": set_on_the_model("activation", torch.sigmoid),
    "global": patched(sys.modules[__name__], "SCALE", lambda _: 2.0),
    "method": patched(Attention, "weights", halving),
    "torchs method": patched(nn.GRUCell, "forward", halving),
    "torchs function": patched(nn.functional, "linear", halving),
    "tensors method": patched(torch.Tensor, "sum", halving),
    "tensors unfused method": patched(torch.Tensor, "sin", halving),
    "hook": lambda model, stack: stack.enter_context(model.cell.register_forward_hook(lambda *given: given[2] / 2)),
    "other keys": lambda model, _: setattr(model, "encoded", model.encoded / 2),
    "fewer keys": lambda model, _: setattr(model, "encoded", model.encoded[:, :4]),
    "other grad mode": lambda _, stack: stack.enter_context(torch.set_grad_enabled(not torch.is_grad_enabled())),
    "autocast": lambda _, stack: stack.enter_context(torch.autocast(DEVICE.type, torch.bfloat16)),
    "restore": lambda model, _: restore(model),
}


@every_mode
@pytest.mark.parametrize("run", [nn.Module.__call__, Changing.forward], ids=["inside the model", "outside it"])
def test_every_step_after_the_first_takes_it(shortcuts, mode, run):
    plain, fast = warm_twins(mode, shortcuts)
    with calls_of(fast, "step") as calls:
        assert_alike(program_of(mode, run=run), plain, fast, ours=())
    assert calls == {"traced": STEPS}
    assert sum(shortcuts) == STEPS - 1 - (mode is torch.enable_grad)  # in training the first has a trace of its own


@every_mode
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_takes_effect_at_once(shortcuts, mode, change):
    plain, fast = warm_twins(mode, shortcuts)
    tolerances = {"atol": 0.1, "rtol": 0.1} if change == "autocast" else {}
    assert_alike(program_of(mode, CHANGES[change]), plain, fast, ours=(), **tolerances)
    assert shortcuts[0] and (change == "restore" or not all(shortcuts))
    for _ in range(2):
        assert_alike(program_of(mode), plain, fast, ours=())


@every_mode
@pytest.mark.parametrize("at", [1, 2])
@pytest.mark.parametrize("change", ["other keys", "fewer keys", "number"])
def test_a_change_after_a_step_that_was_expected_to_repeat(shortcuts, mode, change, at, monkeypatch):
    plain, fast = warm_twins(mode, shortcuts)
    monkeypatch.setattr(sys.modules[__name__], "CHANGE_AT", at)
    for program in [program_of(mode, CHANGES[change])] * 2 + [program_of(mode)] * 2:
        shortcuts.clear()
        assert_alike(program, plain, fast, ours=())
    assert any(shortcuts)


@pytest.mark.parametrize("edited", ["encoded", "attention.key.weight", "attention.query.weight"])
@pytest.mark.parametrize("how", ["in place", "new data"])
def test_an_edit_of_a_steady_tensor(shortcuts, edited, how):
    def edit(model, _):
        tensor = model.encoded if edited == "encoded" else model.get_parameter(edited)
        if how == "in place":
            tensor.mul_(0.5)
        else:
            tensor.data = tensor.data / 2

    assert_alike(program_of(torch.no_grad, edit), *warm_twins(torch.no_grad, shortcuts), ours=())
    assert shortcuts[0] and not all(shortcuts)


@pytest.mark.parametrize("edited", ["encoded", "attention.key.weight"])
def test_on_a_gpu_a_loop_with_no_known_end_compares_all_that_it_copied_within_its_three_launches(
    shortcuts, edited, monkeypatch
):
    def edit(model, _):
        (model.encoded if edited == "encoded" else model.get_parameter(edited)).data.view(-1)[-1] += 1

    monkeypatch.setattr(edits, "is_checked_at_once", lambda tensor: False)
    plain, fast = warm_twins(torch.no_grad, shortcuts)
    program = program_of(torch.no_grad, run=Changing.forward)
    assert_alike(program, plain, fast, ours=())
    launches = []
    swap_of(fast, "step").on_traced_call = lambda *_: launches.append(shortcuts.graphs.launches)
    program(fast)
    assert [after - before for before, after in itertools.pairwise(launches)] == [3] * (STEPS - 1)
    with pytest.raises(RuntimeError, match="was edited between two of them"):
        program_of(torch.no_grad, edit, Changing.forward)(fast)
        source().sum().item()  # so that a GPU has answered
        program(fast)
    assert sum(shortcuts) >= 2 * (STEPS - 2) + CHANGE_AT - 1


def test_on_a_gpu_a_loop_that_goes_on_after_the_models_forward_still_compares(shortcuts, monkeypatch):
    monkeypatch.setattr(edits, "is_checked_at_once", lambda tensor: False)
    _, fast = named_twins(Loop(), "step", cuda_graph=True)
    with torch.no_grad():
        for _ in range(3):
            fast(source())
        encoded = source()
        state = fast(encoded, steps=1)[0].clone()
        encoded.data.neg_()
        with pytest.raises(RuntimeError, match="was edited between two of them"):
            for _ in range(2):
                state = fast.step(state, encoded)
                state.sum().item()  # so that a GPU has answered


@contextlib.contextmanager
def debugger():
    before = sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize(
    ("watcher", "reason"),
    [
        (lambda: FlopCounterMode(display=False), "dispatch mode"),
        (forward_ad.dual_level, "a transform"),
        (save_on_cpu, "hooks on saved tensors"),
        (lambda: nn.modules.module.register_module_forward_hook(lambda *_: None), "a global hook"),
        (lambda: torch.compiler.set_stance("force_eager"), "set_stance"),
        (debugger, "a debugger"),
    ],
)
def test_what_starts_to_watch_between_two_steps_sees_the_rest(shortcuts, watcher, reason):
    plain, fast = warm_twins(torch.enable_grad, shortcuts)
    with calls_of(fast, "step") as calls:
        program = program_of(torch.enable_grad, lambda _, stack: stack.enter_context(watcher()))
        assert_alike(program, plain, fast, ours=())
    assert calls.pop("traced") == CHANGE_AT and shortcuts[0]
    assert [(reason in given, count) for given, count in calls.items()] == [(True, STEPS - CHANGE_AT)]


def test_anomaly_detection_ends_the_replays(shortcuts):
    _, fast = warm_twins(torch.enable_grad, shortcuts)
    reasons = []
    swap_of(fast, "step").on_traced_call = lambda _, reason: reasons.append(reason)
    fast(source(), lambda _, stack: stack.enter_context(torch.autograd.detect_anomaly()))
    assert ["anomaly" in str(reason) for reason in reasons] == [at >= CHANGE_AT for at in range(STEPS)]


def test_a_backward_pass_and_an_update_that_leaves_no_trace(shortcuts):
    def program(model):
        encoded = source()
        optimiser = torch.optim.SGD(model.parameters(), 0.1, fused=True)
        state = encoded.mean(1)
        for _ in range(3):
            state = state.detach().requires_grad_()
            for _ in range(4):
                state = model.step(state, encoded)
            optimiser.zero_grad()
            loss_of(state).backward()
            optimiser.step()
        return state, list(model.parameters())

    assert_alike(program, *warm_twins(torch.enable_grad, shortcuts), ours=())
    assert any(shortcuts)


def test_an_edited_input_that_comes_to_share_its_memory(shortcuts):
    class Summing(Loop):
        def step(self, state, encoded, total):
            total += 1
            return super().step(state, encoded)

    @torch.no_grad()
    def program(model):
        encoded = source()
        states = [encoded.mean(1)]
        total = torch.zeros_like(states[0])
        for at in range(STEPS):
            states.append(model.step(states[-1], encoded, states[-1].detach() if at == CHANGE_AT else total))
        return states, total

    twins = named_twins(Summing(), "step", cuda_graph=True)
    for _ in range(3):
        assert_alike(program, *twins, ours=())
    assert any(shortcuts)


@every_mode
def test_a_step_that_appends_to_a_list_and_branches_on_its_index_takes_it(shortcuts, mode):
    class Logging(Loop):
        def step(self, state, encoded, index):
            self.history.append(super().step(state, encoded))
            return state * 2 if index > STEPS else state + 1

        def forward(self, encoded, _):
            self.history, state = [], encoded.mean(1)
            for index in range(2, STEPS + 2):
                state = self.step(state, encoded, index)
            return [state + self.history[0], *self.history]

    plain, fast = warm_twins(mode, shortcuts, Logging())
    for _ in range(3):
        shortcuts.clear()
        assert_alike(program_of(mode), plain, fast, ours=())
    assert sum(shortcuts) >= STEPS - 3


def test_a_step_that_draws_from_python_draws_once_though_its_keys_change(shortcuts):
    class Drawing(Changing):
        def step(self, state, encoded):
            self.drawn = random.uniform(0, 1)
            return super().step(state, encoded)

    def program(model):
        random.seed(0)
        return program_of(torch.no_grad, CHANGES["other keys"])(model), torch.tensor([model.drawn, random.random()])

    plain, fast = warm_twins(torch.no_grad, shortcuts, Drawing())
    with calls_of(fast, "step") as calls:
        assert_alike(program, plain, fast, ours=())
    assert calls == {"traced": STEPS}


def test_a_trace_is_dropped_when_an_object_dies_whose_id_it_compares(shortcuts):
    """Another object could get that id. It lies in a list, since a watch would keep an attribute alive."""

    class Configured(Changing):
        def step(self, state, encoded):
            return super().step(state, encoded) * self.settings[0].gain

    def settings(gain):
        module = types.ModuleType("settings")
        module.gain = gain
        return [module]

    def replace(model, _):
        (trace, _), *_ = swap_of(model, "step")._traces._known
        del model.settings
        assert trace.guards() is None
        model.settings = settings(2.0)

    _, fast = named_twins(Configured(), "step", cuda_graph=True)
    fast.settings = settings(2.0)
    for _ in range(3):
        program_of(torch.no_grad)(fast)
    gc.collect()
    shortcuts.clear()
    program_of(torch.no_grad, replace)(fast)
    assert shortcuts[:CHANGE_AT] == [True] * (CHANGE_AT - 1) + [False]


@every_mode
def test_it_keeps_no_batch_and_no_graphs_alive(shortcuts, mode):
    _, fast = warm_twins(mode, shortcuts)
    gc.collect()
    gc.disable()
    try:
        encoded = source()
        with mode():
            Changing.forward(fast, encoded)
        references = [weakref.ref(encoded.untyped_storage()), weakref.ref(swap_of(fast, "step").replayer)]
        del encoded
        assert references[0]() is None
        del fast
        assert references[1]() is None
    finally:
        gc.enable()
    assert any(shortcuts)
