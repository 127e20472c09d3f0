"""What reaches a kernel through a Step or an accelerated module."""

import pytest
import torch
from subjects import ATTENTION, CELLS, STEPS, SWAPS, gradients, on_every_backend, start, subjects
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from twins import NAMED, assert_alike, our_calls, twins

from contracts import every_change, may_be_refused
from machine import DEVICE, HAS_GPU
from oracle import CHANGES

pytestmark = pytest.mark.usefixtures("native_rnns")
WITH_WEIGHTS = ["linear", *CELLS, *STEPS]
THIN = {"linear": 768, "linear_step": 768, "gru_cell": 448, "lstm_step": 384}  # widths at which that kernel runs
both_modes = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
on_a_cpu = pytest.mark.skipif(HAS_GPU, reason="the thin product is the CPU's")


def two_steps(subject, x, hidden):
    return subject(subject(x, hidden), hidden)


def replace_parameter(subject, index, change):
    name, parameter = list(subject.named_parameters())[index]
    owner, _, leaf = name.rpartition(".")
    setattr(subject.get_submodule(owner), leaf, nn.Parameter(change(parameter.detach())))


def doubled(tensor):
    return TwoTensor(tensor.detach(), tensor.detach().clone())


def negated_twice(tensor):
    return torch._neg_view(-tensor.detach())


def unwrapped(tensors):
    return [each.a if isinstance(each, TwoTensor) else each for each in tensors]


@pytest.fixture
def thin_products(monkeypatch):
    from attn_seq2seq_kernels.cpu import thin

    if not thin.HAS_AVX2:
        pytest.skip("needs AVX2")
    calls, forward = [], thin.forward
    monkeypatch.setattr(thin, "forward", lambda *arguments: calls.append(None) or forward(*arguments))
    return calls


@pytest.mark.parametrize("odd", [doubled, negated_twice])
@on_every_backend([*SWAPS, *STEPS])
def test_any_input_or_weight_whose_storage_is_not_its_value(backend, kind, odd):
    def outcome(subject, where, odd):
        torch.manual_seed(1)
        if isinstance(where, int):
            replace_parameter(subject, where, odd)
        given = dict(zip(("x", "hidden", "encoded", "mask"), start(subject), strict=True))
        if where in given:
            given[where] = odd(given[where]).requires_grad_()
        subject.start(given["encoded"], given["mask"])
        result = subject(given["x"], given["hidden"])
        result.square().sum().backward()
        return unwrapped([result, *gradients(subject, given["x"], given["hidden"], given["encoded"])])

    count = len(list(subjects(kind, backend)[0].parameters()))
    for where in ["x", "encoded" if kind in ATTENTION else "hidden", *range(count)]:
        plain, fast = subjects(kind, backend)
        wanted = outcome(plain, where, torch.detach if kind in STEPS else odd)  # torch's cells misread a TwoTensor
        try:
            torch.testing.assert_close(outcome(fast, where, odd), wanted)
        except TypeError as error:  # it has passed through a layer, into the query or the features
            assert kind in ATTENTION and isinstance(where, int)
            assert backend != "eager" and "a TwoTensor with no storage" in str(error)


@both_modes
@on_every_backend(WITH_WEIGHTS, interpreted=["gru_step"])
def test_weights_of_other_shapes_fail_wherever_torchs_do(backend, kind, mode, kernel_inputs_are_sound):
    def outcome(subject, index, change):
        torch.manual_seed(1)
        x, hidden, *_ = start(subject)
        alive = subject(x, hidden)
        for parameter in list(subject.parameters())[index]:
            parameter.data = change(parameter.data)
        with may_be_refused():
            return alive, subject(x, hidden)

    shapes = [CHANGES["narrower"], CHANGES["wider"], CHANGES["half"], lambda tensor: tensor[:-8].clone()]
    for index in [slice(None), *[slice(one, one + 1) for one in range(2 if "linear" in kind else 4)]]:
        for change in shapes:
            with mode():
                wanted, got = (outcome(subject, index, change) for subject in subjects(kind, backend))
            if got is not None or kind not in STEPS:  # a Step may refuse what torch broadcasts
                torch.testing.assert_close(got, wanted, msg=lambda text: f"{index}, {shapes.index(change)}: {text}")  # noqa: B023


@pytest.mark.numba
@on_a_cpu
@both_modes
@pytest.mark.parametrize("kind", THIN)
def test_odd_weights_at_the_thin_products_sizes(kind, mode, thin_products, kernel_inputs_are_sound):
    def outcome(subject, index, change):
        torch.manual_seed(1)
        original = list(subject.parameters())[index].detach()
        replace_parameter(subject, index, change)
        try:
            x, hidden, *_ = start(subject, 4, THIN[kind])
            result = subject(x, hidden)
            return result, torch.autograd.grad(result.sum(), x) if result.requires_grad else None
        except (RuntimeError, ValueError, TypeError):
            return None
        finally:
            replace_parameter(subject, index, lambda _: original)

    right = [torch.clone, negated_twice, lambda tensor: torch.stack([tensor, tensor], -1)[..., 0]]
    wrong = [CHANGES["wider"], torch.Tensor.double]
    models = subjects(kind, "numba", THIN[kind])
    with mode():
        for index in range(len(list(models[0].parameters()))):
            for change in right + wrong:
                wanted, got = (outcome(subject, index, change) for subject in models)
                assert (wanted is None) == (change in wrong)
                torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
            if kind == "linear":
                torch.testing.assert_close(*(unwrapped(outcome(each, index, doubled)[:1]) for each in models))
    assert thin_products


@pytest.mark.skipif(HAS_GPU, reason="torch's CUDA cells refuse it")
@pytest.mark.parametrize(("kind", "name"), [("linear", "bias"), ("gru_cell", "bias_ih"), ("lstm_cell", "bias_hh")])
def test_a_bias_with_a_row_for_each_input(kind, name):
    def program(subject):
        setattr(subject.layer, name, nn.Parameter(torch.randn(2, len(getattr(subject.layer, name)))))
        two_steps(subject, *start(subject)[:2]).square().sum().backward()
        return gradients(subject)

    assert_alike(program, *subjects(kind, NAMED), ours=())


@both_modes
@pytest.mark.parametrize("kind", ["linear", "gru_cell", "lstm_cell"])
def test_a_weight_on_the_meta_device_gets_torchs_code(kind, mode):
    def outcome(subject):
        replace_parameter(subject, 0, lambda weight: weight.to("meta"))
        x, hidden, *_ = start(subject, 4, 768)
        try:
            result = subject(x, hidden)
        except RuntimeError as error:  # whether torch refuses the mix depends on the device
            assert "device" in str(error)
            return str(error)
        return result.shape, result.device

    plain, fast = subjects(kind, NAMED, 768)
    with mode(), our_calls() as counts:
        assert outcome(fast) == outcome(plain)
    assert not counts


@pytest.mark.numba
@on_a_cpu
@pytest.mark.parametrize("when", ["inference", "between steps", "before backward"])
@pytest.mark.parametrize("kind", THIN)
def test_a_weight_whose_storage_was_freed(kind, when, thin_products):
    _, fast = subjects(kind, "numba", THIN[kind])
    x, hidden, *_ = start(fast, 4, THIN[kind])
    with torch.set_grad_enabled(when != "inference"):
        result = fast(x, hidden)
        next(fast.parameters()).untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="storage was freed"):
            result.sum().backward() if when == "before backward" else fast(x, hidden)
    assert thin_products


def _change_what_is_saved(subject, width, change):
    """Each saved tensor in turn. Torch gives no meaning to that, so any exception will do."""
    saved, changed = [], 0
    while changed <= len(saved):
        saved.clear()

        def pack(tensor):
            saved.append(tensor.detach())
            return len(saved) - 1

        def unpack(index, changed=changed):
            return change(saved[index]) if index == changed else saved[index]

        x, hidden, *_ = start(subject, 4, width)
        with saved_tensors_hooks(pack, unpack):
            result = subject(x, hidden)
        with may_be_refused():
            result.sum().backward()
        changed += 1
    assert saved


@every_change
@pytest.mark.parametrize("kind", ["gru_cell", "lstm_step"])
def test_a_cells_saved_tensors_change(backend, kind, change, kernel_inputs_are_sound):
    _, fast = subjects(kind, backend)
    with our_calls() as counts:
        _change_what_is_saved(fast, 8, change)
        x, hidden, *_ = start(fast)
        result = two_steps(fast, x, hidden)
    hidden.data = change(hidden.data)
    with may_be_refused():
        result.sum().backward()
    assert counts["cell"]


@pytest.mark.numba
@on_a_cpu
@pytest.mark.parametrize("change", [*CHANGES.values(), torch._neg_view], ids=[*CHANGES, "negated"])
@pytest.mark.parametrize("kind", ["linear", "gru_cell"])
def test_the_thin_products_saved_tensors_change(kind, change, thin_products, kernel_inputs_are_sound):
    _change_what_is_saved(subjects(kind, "numba", THIN[kind])[1], THIN[kind], change)
    assert thin_products


@on_every_backend([*SWAPS, *STEPS])
def test_make_fx_gives_a_graph_that_is_right_on_other_inputs(backend, kind):
    def run(subject, x, hidden, encoded, mask):
        subject.start(encoded, mask)
        return two_steps(subject, x, hidden)

    plain, fast = subjects(kind, backend)
    with torch.no_grad():
        first, second = start(plain), start(plain)
        graph = make_fx(lambda *given: run(fast, *given))(*first)
        torch.testing.assert_close(graph(*second), run(plain, *second))


@pytest.mark.numba
@on_a_cpu
@pytest.mark.parametrize("kind", [nn.Linear, nn.GRUCell])
def test_autocast_is_not_bypassed_by_the_thin_product(kind, thin_products):
    plain, fast = twins(kind(768, 768), "numba")
    x = torch.randn(4, 768, device=DEVICE)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), torch.autocast("cpu", torch.bfloat16):
            assert_alike(lambda model: model(x), plain, fast, atol=0, rtol=0, ours=())
    assert not thin_products
    with torch.no_grad():
        fast(x)
    assert thin_products
