"""No input makes an attention kernel touch memory that it does not own, or misread what it does own."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

from attn_seq2seq import AttentionMemory, FusedAttention, attend
from attn_seq2seq.ops import gate
from attn_seq2seq.ops.attention import arguments
from contracts import every_change, may_be_refused
from machine import DEVICE
from oracle import OracleMemory, assert_as_reference, one_step, ours, tensors, through_halves

PARTS = ["query", "keys", "values", "vector", "bias", "feature_weight", "features"]
PROGRAMS = {"whole": one_step(lengths=[5, 2]), "halves": through_halves(lengths=[5, 2])}
every_program = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)


def problem(score="location"):
    return tensors(score, value_width=8).leaves()


def stateless(t, backend):
    return attend(t.query, t.keys, t.values, score=t.score(), features=t.features, backend=backend)


@pytest.mark.parametrize(
    "tensor",
    [
        lambda: TwoTensor(torch.ones(2), torch.ones(2)),
        lambda: torch.ones(2).as_subclass(type("Subclass", (torch.Tensor,), {})),
        lambda: torch._neg_view(torch.ones(2)),
        lambda: torch._efficientzerotensor(2),
        lambda: torch.ones(2, 2).to_sparse(),
        lambda: torch.ones(2, 2).to_sparse_csr(),
        lambda: torch.ones(2, 2).to_mkldnn(),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        lambda: torch.ones(4, device="meta")[1:],
        lambda: torch.ones(0, device="meta"),
        lambda: [1.0],
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")  # some of these are in beta
def test_what_is_not_ordinary(tensor):
    given = tensor()
    assert not gate.is_ordinary(given)
    assert not gate.admits(getattr(given, "device", DEVICE), None, given)
    for ordinary in (torch.ones(0), torch.ones(2), torch.ones(3), torch.ones(2, 2)):
        assert not gate.CheckedLayouts([ordinary]).covers([given])


def test_a_tensor_on_another_device():
    assert gate.admits(torch.device("cpu"), torch.ones(2), None)
    assert not gate.admits(torch.device("cuda", 0), torch.ones(2))


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[1:], lambda x: x.T, lambda x: x[2:, 1::2], lambda x: x[3].expand(9, 6)]
)
def test_storage_must_reach_the_last_element(view):
    tensor = view(torch.ones(4, 6))
    checked = gate.CheckedLayouts([view(torch.ones(4, 6))])
    assert gate.is_ordinary(tensor) and checked.covers([tensor])
    tensor.untyped_storage().resize_(4 * 6 * 4 - 4)
    assert not checked.covers([tensor])
    with pytest.raises(RuntimeError, match="needs 96 bytes of storage, but has 92"):
        gate.is_ordinary(tensor)


def test_checked_layouts_do_not_cover_fewer_or_more_tensors():
    checked = gate.CheckedLayouts([torch.ones(2), torch.ones(2)])
    assert [checked.covers([torch.ones(2) for _ in range(count)]) for count in (1, 2, 3)] == [False, True, False]


def test_a_stamp_outlasts_a_switch_of_autocast_but_not_a_change_of_layout():
    tensor = torch.ones(2, 2)
    stamp = gate.Stamp([tensor])
    with torch.autocast("cpu"):
        assert stamp.holds()
    tensor.data = tensor.data.T
    assert not stamp.holds()


@every_program
@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_a_subclass_without_storage_gets_the_formula(backend, name, program):
    def outcome(make):
        t = inputs.leaves()
        part = getattr(t, name).detach()
        setattr(t, name, TwoTensor(part, 2 * part).requires_grad_())
        context, weights = program(make, t)
        found = context, *torch.autograd.grad(context.square().sum() + weights.square().sum(), getattr(t, name))
        return [(each.a, each.b) for each in found]

    inputs = problem()
    torch.testing.assert_close(outcome(ours(backend)), outcome(OracleMemory))


@pytest.mark.parametrize("name", PARTS)
def test_a_named_kernel_says_that_it_cannot_read_a_subclass(backend, name):
    t = problem()
    wanted = stateless(t, "eager")[0]
    setattr(t, name, TwoTensor(getattr(t, name).detach(), getattr(t, name).detach().clone()))
    if backend == "eager":
        torch.testing.assert_close(stateless(t, backend)[0].a, wanted)
    else:
        with pytest.raises(TypeError, match=f"cannot read {name}, a TwoTensor"):
            stateless(t, backend)


def test_a_subclass_in_the_autograd_function():
    t = problem("dot")
    keys = TwoTensor(t.keys.detach(), -t.keys.detach())
    torch.testing.assert_close(FusedAttention.apply(t.query, keys)[0].b, OracleMemory(keys.b).attend(t.query)[0])


@every_program
@pytest.mark.parametrize("name", PARTS)
def test_a_pending_negation(backend, name, program):
    def negated(make, t):
        given = t.leaves()
        vars(given).update(vars(t), **{name: torch._neg_view(-getattr(t, name))})
        return program(make, given)

    assert_as_reference(program, tensors("location", value_width=8), backend, ours_program=negated)


@pytest.mark.parametrize("negated", [0, 1], ids=["query", "keys"])
def test_the_imaginary_part_of_a_conjugate(backend, negated):
    given = [torch.randn(shape, device=DEVICE) for shape in ((2, 1), (2, 5, 1))]
    wanted = OracleMemory(given[1]).attend(given[0])
    given[negated] = torch.complex(given[negated], -given[negated]).conj().imag
    torch.testing.assert_close(attend(*given, backend=backend), wanted)
    torch.testing.assert_close(FusedAttention.apply(*given, None, None, None, 1.0, backend), wanted)


MOVES = {
    "share_memory_": lambda tensor: tensor.share_memory_().neg_(),
    "set_": lambda tensor: tensor.set_(tensor.flip(-1)),
    "other strides": lambda tensor: tensor.as_strided_(tensor.shape, (*tensor.stride()[:-1], 0)),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("name", ["keys", "values"])
def test_inference_tensors_that_move_between_steps(backend, name, move):
    with torch.inference_mode():
        t = problem()
        memory = t.memory(ours(backend))
        memory.attend(t.query, features=t.features)
        move(getattr(t, name))
        torch.testing.assert_close(memory.attend(t.query, features=t.features), one_step()(OracleMemory, t))


def test_keys_that_are_cut_short_at_the_same_address(backend):
    t = tensors("dot").leaves()
    memory = t.memory(ours(backend))
    memory.attend(t.query)
    t.keys.data = t.keys.data[:, :3]
    torch.testing.assert_close(memory.attend(t.query), one_step()(OracleMemory, t))


@pytest.mark.parametrize("name", ["lengths", "keep_mask"])
def test_lengths_or_a_mask_that_lose_a_row(backend, name):
    t = problem("dot")
    lengths = torch.tensor([4, 2], device=DEVICE)
    given = {"lengths": lengths, "keep_mask": torch.arange(5, device=DEVICE) < lengths[:, None]}
    memory = t.memory(ours(backend), **{name: given[name]})
    given[name].data = given[name][:1].clone()
    with pytest.raises(ValueError, match="other shapes"):
        memory.attend(t.query)


@pytest.mark.numba
@pytest.mark.skipif(DEVICE.type != "cpu", reason="the inputs are on a GPU")
def test_a_subclass_in_a_compiled_graph_gets_the_formula():
    graphs = []
    compiled = torch.compile(attend, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    t = problem("dot")
    keys = TwoTensor(t.keys.detach(), -t.keys.detach())
    torch.testing.assert_close(compiled(t.query, keys)[0].b, OracleMemory(keys.b).attend(t.query)[0])
    assert "attn_seq2seq" not in graphs[0]


@pytest.mark.parametrize("when", ["before the first step", "between steps", "before backward"])
@pytest.mark.parametrize("name", ["query", "keys", "values", "vector", "feature_weight", "features"])
def test_storage_that_was_freed(backend, name, when):
    t = problem()
    memory = t.memory(ours(backend))
    if when != "before the first step":
        context, _ = memory.attend(t.query, features=t.features)
    getattr(t, name).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed") as caught:
        context.sum().backward() if when == "before backward" else memory.attend(t.query, features=t.features)
    del caught  # a report of it would print the tensor


@every_change
@pytest.mark.parametrize("when", ["between steps", "before backward", "during backward", "before the last node"])
@every_program
def test_a_tensor_that_is_given_other_data(backend, program, when, change, kernel_inputs_are_sound):
    """Torch gives no meaning to most of these, so any exception will do."""
    for name in PARTS if backend == "numba" else ["keys"]:
        t = problem()
        tensor = getattr(t, name)
        memory = t.memory(ours(backend), lengths=[5, 2])

        def apply(*_, tensor=tensor):
            tensor.data = change(tensor.data)

        with may_be_refused():
            first, _ = program(lambda *_, memory=memory, **__: memory, t)
            if when == "between steps":
                apply()
            second, _ = program(lambda *_, memory=memory, **__: memory, t)
            if when == "before backward":
                apply()
            first.register_hook(apply if when == "during backward" else lambda _: None)
            if when == "before the last node":
                first.grad_fn.register_hook(apply)
            (first.sum() + second.sum()).backward()


@every_change
@pytest.mark.parametrize("name", ["query", "features", "keys"])
def test_a_tensor_that_is_given_other_data_late_in_backward(backend, change, name, kernel_inputs_are_sound):
    """By then the steps' layouts have been checked."""
    t = problem()
    tensor = getattr(t, name)
    memory = t.memory(ours(backend))
    contexts = [memory.attend(t.query, features=t.features)[0] for _ in range(4)]
    contexts[0].register_hook(lambda _: setattr(tensor, "data", change(tensor.data)))
    with may_be_refused():
        sum(context.sum() for context in contexts).backward()


def test_a_pending_negation_among_steps_that_look_alike(backend):
    def gradients(make, negate):
        t = tensors("dot").leaves()
        memory = t.memory(make)
        contexts = [memory.attend(query)[0] for query in (t.query * 1, negate(t.query * 1), t.query * 2, t.query * 3)]
        upstream = [torch.ones_like(context) for context in contexts]
        upstream[0] = negate(upstream[0])
        return contexts, torch.autograd.grad(contexts, [t.query, t.keys], upstream)

    with torch.random.fork_rng():
        expected = gradients(OracleMemory, torch.neg)
    torch.testing.assert_close(gradients(ours(backend), torch._neg_view), expected)


@every_change
@every_program
def test_a_hook_that_gives_back_another_tensor(backend, program, change, kernel_inputs_are_sound):
    saved = []
    for changed in range(17 if backend == "numba" else 5):
        saved.clear()

        def pack(tensor):
            saved.append(tensor.detach())
            return len(saved) - 1

        def unpack(index, changed=changed):
            return change(saved[index]) if index == changed else saved[index]

        with saved_tensors_hooks(pack, unpack):
            context, _ = program(ours(backend), problem())
        with may_be_refused():
            context.sum().backward()
    assert 0 < len(saved) <= 17


@every_program
def test_make_fx_gives_a_graph_that_is_right_on_other_inputs(backend, program):
    def run(make, *parts):
        t = problem()
        vars(t).update(zip(PARTS, parts, strict=True))
        return program(make, t)

    first, second = ([getattr(t, name).detach() for name in PARTS] for t in (problem(), problem()))
    graph = make_fx(lambda *parts: run(ours(backend), *parts))(*first)
    torch.testing.assert_close(graph(*second), run(OracleMemory, *second))


def test_a_function_mode_sees_the_ops(backend):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            return 2 * result if function.__name__ == "softmax" else result

    t = problem("dot")
    with Doubling():
        _, weights = AttentionMemory(t.keys, backend=backend).attend(t.query)
    torch.testing.assert_close(weights, 2 * OracleMemory(t.keys).attend(t.query)[1])


@pytest.mark.parametrize(("device", "may_return_early"), [("cuda", True), ("mps", False), ("xpu", False)])
def test_only_cuda_copies_host_lengths_without_blocking(monkeypatch, device, may_return_early):
    copies = []
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _, non_blocking: copies.append(non_blocking) or tensor)
    arguments.lengths([5, 2], 2, 5, torch.device(device, 0))
    assert copies == [may_return_early]


def test_an_operator_refuses_what_its_kernel_cannot_read():
    """A compiled graph calls it with no other route."""
    state = torch.ones(2, 4)
    gates = torch.ones(2, 12)
    rest = [None] * 6
    with pytest.raises(ValueError, match="do not fit each other"):
        torch.ops.attn_seq2seq.gru_gates("eager", gates, gates[:1], [state], *rest)
    state.untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="storage was freed"):
        torch.ops.attn_seq2seq.gru_gates("eager", gates, gates, [state], *rest)
