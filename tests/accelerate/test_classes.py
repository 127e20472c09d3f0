"""`accelerate` leaves classes alone, and respects whatever a program does to them."""

import copy
import functools
import gc
import inspect
import pickle
import types
import warnings
import weakref

import named
import pytest
import subjects
import torch
from subjects import ATTENTION, CELLS, LAYERS, SWAPS
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize
from twins import NAMED, WIDTH, Decoder, assert_alike, loss_of, our_calls, tokens, trained, twins

from attn_seq2seq import accelerate, restore
from attn_seq2seq.nn import GRUStep, LinearStep
from attn_seq2seq.swaps import why_left_alone
from benchmarks import libraries
from machine import DEVICE


def two_steps(subject):
    subject.zero_grad()
    x, hidden, *_ = subjects.start(subject)
    result = subject(subject(x, hidden), hidden)
    loss_of(result).backward()
    return result, subjects.gradients(subject, x)


def assert_own_code_runs(plain, fast):
    with our_calls() as counts:
        assert_alike(two_steps, plain, fast, ours=())
    assert plain.path not in counts


# Exact classes.


@pytest.mark.parametrize("kind", SWAPS)
def test_each_module_keeps_its_class_and_its_forwards_looks(kind):
    plain, fast = subjects.subjects(kind, NAMED)
    assert_alike(two_steps, plain, fast, ours=[plain.path])
    for ours, theirs in zip(fast.modules(), plain.modules(), strict=True):
        assert type(ours) is type(theirs) and inspect.ismethod(ours.forward) and ours.forward.__self__ is ours
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
        for name in ("__name__", "__doc__", "__code__", "__func__"):
            assert getattr(ours.forward, name) == getattr(theirs.forward, name)


def test_a_model_that_branches_on_a_layers_class():
    class Branching(Decoder):
        def forward(self, tokens):
            return super().forward(tokens) * (2 if type(self.lstm) is nn.LSTM else 1)

    assert_alike(lambda model: trained(model, tokens()), *twins(Branching()), ours=["cell"])


@pytest.mark.skipif(not hasattr(getattr(torch, "ao", None), "quantization"), reason="this torch cannot quantise")
def test_tools_that_look_at_exact_classes():
    def initialise(module):
        if type(module) is nn.Linear:
            nn.init.ones_(module.weight)

    quantization = torch.ao.quantization
    models = twins(nn.Sequential(nn.Linear(4, 4)), "eager", "cpu")
    assert all(model.apply(initialise)[0].weight.eq(1).all() for model in models)
    with warnings.catch_warnings(action="ignore"):  # they are deprecated
        plain, fast = map(quantization.quantize_dynamic, models)
        assert type(fast[0]) is type(plain[0]) is not nn.Linear
        assert torch.equal(fast(torch.eye(4)), plain(torch.eye(4)))
        models[1].qconfig = quantization.get_default_qat_qconfig()
        assert hasattr(quantization.prepare_qat(models[1])[0], "weight_fake_quant")


class Registered(named.Attention):
    registry = ()

    def __init_subclass__(cls):
        Registered.registry += (cls,)


class CallsItsParent(named.Attention):
    def forward(self, state, encoded):
        return super(self.__class__, self).forward(state, encoded)


class Overloaded(named.Attention):
    @functools.singledispatchmethod
    def forward(self, state, encoded):
        return encoded.mean(1)

    @forward.register
    def _(self, state: torch.Tensor, encoded):
        return named.Attention.forward(self, state, encoded)


@pytest.mark.filterwarnings("ignore:accelerate ")
@pytest.mark.parametrize("kind", [Registered, CallsItsParent, Overloaded])
def test_a_named_class_that_looks_at_itself(kind):
    plain, fast = named.named_twins(named.Loop(kind()))
    assert_alike(named.train, plain, fast)
    assert type(fast.attention) is kind and not Registered.registry


def test_a_named_module_whose_parametrisation_is_removed():
    plain, fast = named.Loop(), named.Loop()
    for model in (plain, fast):
        model.attention.gain = nn.Parameter(torch.ones(2, 2))
        parametrizations.weight_norm(model.attention, "gain")
    fast.load_state_dict(plain.state_dict())
    accelerate(fast.to(DEVICE), attention="attention", backend=NAMED)
    for model in (plain.to(DEVICE), fast):
        parametrize.remove_parametrizations(model.attention, "gain")
    assert_alike(named.train, plain, fast)
    assert type(fast.attention) is named.Attention


# Patches.


def doubling(function):
    @functools.wraps(function)
    def patched(*arguments, **options):
        result = function(*arguments, **options)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return patched


@pytest.mark.parametrize("backend", ["auto", NAMED])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", SWAPS)
def test_a_forward_that_is_patched_on_its_class(kind, when, backend, monkeypatch):
    plain, fast = subjects.subjects(kind, backend)
    two_steps(fast)
    monkeypatch.setattr(type(plain.layer), "forward", doubling(type(plain.layer).forward))
    if when == "before":
        restore(fast)
        with warnings.catch_warnings(action="ignore"):  # it may find nothing else
            assert "layer" not in accelerate(fast, backend=backend)
    assert_own_code_runs(plain, fast)
    assert "forward" in why_left_alone(fast.layer)


_FOLDS_A_LINEAR = [kind for kind in ATTENTION if kind != "luong"]
PATCHES = [
    *[(kind, functional, "linear") for kind in ["linear", *_FOLDS_A_LINEAR]],
    *[(kind, nn.Linear, "forward") for kind in _FOLDS_A_LINEAR],
    *[(kind, torch, "tanh") for kind in _FOLDS_A_LINEAR],
    *[(kind, functional, "softmax") for kind in ATTENTION],
    ("content", nn.Softmax, "forward"),
    ("embedding", functional, "embedding"),
    ("embedding", torch, "embedding"),
    *[(kind, torch._VF, kind) for kind in CELLS],
    ("gru", nn.GRU, "permute_hidden"),
]


@pytest.mark.parametrize(("kind", "owner", "name"), PATCHES)
def test_a_function_that_our_path_stands_for_is_patched(kind, owner, name, monkeypatch):
    plain, fast = subjects.subjects(kind, NAMED)
    assert_alike(two_steps, plain, fast, ours=[plain.path])
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, doubling(getattr(owner, name)))
        assert_own_code_runs(plain, fast)
    assert_alike(two_steps, plain, fast, ours=[plain.path])


@pytest.mark.parametrize("kind", [*CELLS, "gru_step"])
def test_a_patched_linear_does_not_reach_a_cell(kind, monkeypatch):
    monkeypatch.setattr(functional, "linear", doubling(functional.linear))
    assert_alike(two_steps, *subjects.subjects(kind, NAMED), ours=["cell"])


@pytest.mark.parametrize(("kind", "step"), [(nn.Linear, LinearStep), (nn.GRUCell, GRUStep)])
def test_a_step_calls_a_layer_whose_class_is_patched(kind, step, monkeypatch):
    monkeypatch.setattr(kind, "forward", doubling(kind.forward))
    layer, given = kind(4, 4), [torch.randn(2, 4)] * (1 if kind is nn.Linear else 2)
    assert torch.equal(step(layer)(*given), layer(*given))


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_librarys_helper_method_is_patched(where, monkeypatch):
    plain, fast = subjects.subjects("tacotron", NAMED)
    for layer in (plain.layer, fast.layer) if where == "instance" else [type(plain.layer)]:
        monkeypatch.setattr(layer, "_get_alignment_energies", doubling(layer._get_alignment_energies))
    assert_own_code_runs(plain, fast)


def test_the_location_layers_class_is_patched(monkeypatch):
    plain, fast = subjects.subjects("tacotron", NAMED)
    kind = type(plain.layer.location_layer)
    monkeypatch.setattr(kind, "forward", doubling(kind.forward))
    assert_own_code_runs(plain, fast)


@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize("source", ["its own file", "the release's file"])
def test_a_copy_of_a_library_is_swapped_only_if_its_code_is_the_same(source, is_changed, tmp_path):
    subjects.subjects("luong", NAMED)  # it skips without the library
    released = libraries.load("joeynmt.attention")
    text = inspect.getsource(released)
    product = "query @ self.proj_keys.transpose(1, 2)"
    assert product in text
    text = text.replace(product, f"{product} / query.shape[-1] ** 0.5" if is_changed else f"{product}  # a comment")
    (tmp_path / "fork.py").write_text(text, encoding="utf-8")
    fork = types.ModuleType(released.__name__)
    exec(compile(text, tmp_path / "fork.py" if source == "its own file" else released.__file__, "exec"), vars(fork))
    plain, fast = twins(subjects.JoeyNMT(fork.LuongAttention(WIDTH, WIDTH)))
    if is_changed:
        assert_own_code_runs(plain, fast)
    elif source == "its own file":
        assert_alike(two_steps, plain, fast, ours=["attention"])
    else:
        assert_alike(two_steps, plain, fast)


@pytest.mark.parametrize("kind", SWAPS)
def test_a_global_hook_sees_every_layer(kind):
    def program(subject):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(len(type(module).__name__))):
            return two_steps(subject), seen

    assert_alike(program, *subjects.subjects(kind, NAMED), ours=())


# Where a weight is read from.


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_recurrent_layers_flat_weights_are_replaced(kind, native_rnns):
    def program(subject):
        subject.layer._flat_weights[1] = functional.dropout(subject.layer.weight_hh_l0, 0.5)
        return two_steps(subject)

    assert_alike(program, *subjects.subjects(kind, NAMED), ours=["cell"])


@pytest.mark.parametrize("kind", [*LAYERS, "bahdanau"])
def test_a_weight_in_the_instances_attributes_hides_the_parameter(kind, native_rnns):
    def program(subject):
        layer = getattr(subject.layer, "energy_layer", subject.layer)
        name, parameter = next(iter(layer.named_parameters()))
        vars(layer)[name] = 3 * parameter
        return two_steps(subject)

    assert_alike(program, *subjects.subjects(kind, NAMED), ours=())


@pytest.mark.parametrize("kind", [kind for kind in SWAPS if kind not in ("gru", "lstm")])
def test_parameters_may_be_swapped_while_the_last_loss_is_alive(kind):
    def program(subject):
        alive = two_steps(subject)
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            subject.to(DEVICE).load_state_dict({name: -value for name, value in subject.state_dict().items()})
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        return alive[0], two_steps(subject)

    plain, fast = subjects.subjects(kind, NAMED)
    assert_alike(program, plain, fast, ours=[plain.path])


# Other holders of `forward`.


@pytest.mark.parametrize("kind", ["linear", "lstm", "luong"])
def test_a_tool_keeps_our_forward_and_puts_it_back_after_restore(kind):
    plain, fast = subjects.subjects(kind, NAMED)
    layer = fast.layer
    layer.kept_forward = layer.forward
    layer.forward = functools.partial(lambda own, *arguments: own.kept_forward(*arguments), layer)
    for model in (copy.deepcopy(fast), fast):
        assert_alike(two_steps, plain, model, ours=[plain.path])
    restore(fast)
    assert_own_code_runs(plain, fast)
    layer.forward = layer.kept_forward
    assert_own_code_runs(plain, fast)
    assert "layer" in accelerate(fast, backend=NAMED)
    assert_alike(two_steps, plain, fast, ours=[plain.path])


@pytest.mark.filterwarnings("ignore:Calling .zero_grad")
@pytest.mark.parametrize("make_copy", [copy.copy, lambda layer: layer._replicate_for_data_parallel()])
@pytest.mark.parametrize("kind", [nn.Linear, nn.GRUCell])
def test_a_shallow_copy_calls_itself(kind, make_copy):
    def program(layer):
        copied = make_copy(layer)
        copied._parameters = {name: nn.Parameter(2 * value.detach()) for name, value in layer.named_parameters()}
        return trained(copied, x), layer(x)

    x = torch.randn(2, 4, device=DEVICE)
    plain, fast = twins(kind(4, 4))
    with our_calls() as counts:
        assert_alike(program, plain, fast)
    assert counts.total() == 2


def test_a_forward_outlives_its_module_and_frees_it_when_it_goes():
    plain, fast = named.named_twins()
    stored, encoded = pickle.dumps(fast), named.source()
    gc.disable()
    try:
        model = pickle.loads(stored)
        forward, weight = model.forward, weakref.ref(model.cell.weight_hh)
        del model
        with torch.no_grad():
            torch.testing.assert_close(forward(encoded, 1), plain(encoded, 1))
            step = pickle.loads(pickle.dumps(fast.cell)).forward
            torch.testing.assert_close(step(encoded[0]), plain.cell(encoded[0]))
        del forward
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("how", ["torch.compile", "module.compile"])
def test_many_modules_are_compiled_one_by_one_as_they_would_be_untouched(how):
    def count_graphs(speed_up):
        graphs = []
        torch.compiler.reset()
        for index in range(10):  # past the limit of one function's recompiles
            kind = type(f"Block{index}", (nn.Module,), {})
            exec("kind.forward = lambda self, x: self.layer(x).sin()", {"kind": kind})
            block = kind()
            block.layer = nn.Linear(2, 2)
            speed_up(block)
            options = {"backend": lambda graph, _: graphs.append(graph) or graph}
            (torch.compile(block, **options) if how == "torch.compile" else block.compile(**options) or block)(
                torch.ones(2)
            )
        return len(graphs)

    assert count_graphs(lambda block: accelerate(block, attention="")) == count_graphs(lambda block: None) == 10


# Lists of modules, and calls that fail.


@pytest.mark.parametrize("container", [list, tuple])
def test_a_list_of_modules(container):
    plain = nn.ModuleList([nn.Linear(named.E, named.E), named.Loop()]).to(DEVICE)
    fast = copy.deepcopy(plain)
    done = accelerate(container(fast), attention="1.attention", backend=NAMED)
    assert {"0", "1.attention", "1.cell"} <= done.keys()
    for _ in range(2):
        assert_alike(lambda models: named.train(models, lambda own, x: own[1](own[0](x))), plain, fast)
    assert named.found_in(fast[1].attention) == named.ALL_PARTS
    restore(container(fast))
    assert b"attn_seq2seq" not in pickle.dumps(fast)
    with pytest.raises(TypeError, match=r"model\[1\] must be an nn\.Module, got str"):
        accelerate([fast[0], "decoder"])


@pytest.mark.filterwarnings("error")
def test_a_warning_that_is_an_error_changes_nothing():
    model = nn.ModuleDict({"first": named.Loop(), "second": nn.ModuleList([nn.Linear(2, 2)])})
    with pytest.raises(UserWarning, match="it has no forward"):
        accelerate(model, attention=["first.attention", "second"])
    assert b"attn_seq2seq" not in pickle.dumps(model)
