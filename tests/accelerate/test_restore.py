"""What `accelerate` is asked to change, and taking it back."""

import copy
import pickle

import named
import pytest
import subjects
import torch
from torch import distributed, nn
from torch.nn.utils import parametrizations, parametrize
from twins import LAYERS, NAMED, Decoder, assert_alike, loss_of, our_calls, tokens, trained, twins

from attn_seq2seq import accelerate, restore
from attn_seq2seq.swaps.install import swap_of
from attn_seq2seq.swaps.rewrite import found_in
from machine import DEVICE, ROOT


def train_once(model):
    return trained(model, tokens())


def step_once(subject):
    x, hidden, *_ = subjects.start(subject)
    loss_of(subject(x, hidden)).backward()
    return subjects.gradients(subject, x)


def anatomy(model):
    return [(type(module), set(vars(module))) for module in model.modules()]


def assert_untouched(program, plain, restored):
    with our_calls() as counts:
        assert_alike(program, plain, restored, atol=0, rtol=0, ours=())
    assert not counts


@pytest.mark.parametrize("kind", subjects.SWAPS)
def test_classes_attributes_and_pickles(kind):
    plain, fast = subjects.subjects(kind, NAMED)
    assert b"attn_seq2seq" in pickle.dumps(fast)
    assert_alike(step_once, plain, fast, ours=[plain.path])
    assert restore(fast) is None
    assert anatomy(fast) == anatomy(plain) and b"attn_seq2seq" not in pickle.dumps(fast)
    plain.zero_grad()
    fast.zero_grad()
    assert_untouched(step_once, plain, fast)


def test_an_untouched_model_stays_as_it_is():
    model = Decoder()
    model.attn_seq2seq_note = model.output.original = "the user's own"
    before = anatomy(model)
    restore(model)
    assert anatomy(model) == before
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        restore(model.state_dict())


def test_between_forward_and_backward_and_then_again():
    def program(model):
        loss = loss_of(model(tokens()))
        restore(model)
        loss.backward()
        return subjects.gradients(model)

    plain, fast = twins(Decoder())
    assert_alike(program, plain, fast, ours=LAYERS)
    accelerate(fast, backend="eager")
    assert_alike(train_once, plain, fast, ours=LAYERS)


def test_under_a_parametrisation_that_was_added_later():
    plain, fast = twins(Decoder())
    for model in (plain, fast):
        parametrizations.weight_norm(model.output)
        parametrizations.weight_norm(model.gru_cell, "weight_hh")
    restore(fast)
    assert type(fast.output).__mro__[1:] == type(plain.output).__mro__[1:]
    assert_untouched(train_once, plain, fast)
    for model in (plain, fast):
        parametrize.remove_parametrizations(model.output, "weight")
        parametrize.remove_parametrizations(model.gru_cell, "weight_hh")
    assert anatomy(fast) == anatomy(plain)


def test_under_fully_shard_that_was_added_later():
    from torch.distributed.fsdp import FSDPModule, fully_shard

    plain, fast = twins(Decoder(), "eager", "cpu")
    batch = tokens(device="cpu")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        for part in (fast.gru_cell, fast):
            fully_shard(part, mesh=distributed.init_device_mesh("cpu", (1,)))
        restore(fast)
        assert type(fast.gru_cell).__bases__ == (FSDPModule, nn.GRUCell) and type(fast.output) is nn.Linear
        for model in (plain, fast):
            loss_of(model.eval()(batch)).backward()
        torch.testing.assert_close([grad.full_tensor() for grad in subjects.gradients(fast)], subjects.gradients(plain))
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize(("first", "paths"), [({"layers": False}, {"attention"}), ({"attention": False}, {"linear"})])
def test_either_half_alone_and_then_the_rest(first, paths):
    plain, _ = subjects.subjects("bahdanau", NAMED)
    whole = accelerate(copy.deepcopy(plain))
    fast = copy.deepcopy(plain)
    done = accelerate(fast, backend=NAMED, **first)
    assert ("layer" in done) == ("attention" in paths) == (len(done) == 1)
    with our_calls() as counts:
        assert_alike(step_once, plain, fast)
    assert set(counts) == paths
    added = accelerate(fast, backend="eager")
    assert done | added == whole and not done.keys() & added.keys()
    assert {swap_of(fast.get_submodule(name)).backend for name in done} == {NAMED}
    assert_alike(step_once, plain, fast, ours=["attention", "linear"])


def test_a_second_call_finds_a_new_layer():
    _, model = twins(Decoder())
    model.output = nn.Linear(8, 3)
    assert list(accelerate(model)) == ["output"]


def stored(name, release="1e2a4b7"):
    """(restored, as that release pickled it with backend="eager")"""
    path = ROOT / f"tests/accelerate/stored/{name}-{release}.pt"
    plain, fast = (torch.load(path, weights_only=False).to(DEVICE) for _ in range(2))
    restore(plain)
    assert b"attn_seq2seq" not in pickle.dumps(plain)
    assert [type(module) for module in fast.modules()] == [type(module) for module in plain.modules()]
    assert {swap.backend for swap in map(swap_of, fast.modules()) if swap and swap.description} == {"eager"}
    return plain, fast


def test_named_attention_that_the_second_release_pickled():
    plain, fast = stored("named", "1f6f273")
    assert anatomy(plain) == anatomy(named.Loop())
    for _ in range(2):
        assert_alike(named.train, plain, fast, ours=["cell"])
    assert found_in(fast.attention) == named.ALL_PARTS


def test_layers_that_the_first_release_pickled():
    def run(layers):
        x = layers["linear"](layers["embedding"](torch.tensor([0, 2], device=DEVICE)))
        x, _ = layers["lstm_cell"](layers["gru_cell"](x))
        return layers["lstm"](layers["gru"](x[None])[0])

    plain, fast = stored("layers")
    with our_calls() as counts:
        assert_alike(lambda layers: trained(layers, run=run), plain, fast)
    assert counts == {"linear": 1, "cell": 4}
    assert list(accelerate(fast)) == ["embedding"]


def test_attention_that_the_first_release_pickled():
    def run(modules):
        kinds = [subjects.JoeyNMT] * 2 + [subjects.SpeechBrain] * 2 + [subjects.Tacotron]
        wrapped = [kind(module) for kind, module in zip(kinds, modules, strict=True)]
        return [subject(*subjects.start(subject, width=2)[:2]) for subject in wrapped]

    for kind in subjects.ATTENTION:
        subjects.subjects(kind, "eager")  # it imports the library, or skips
    with our_calls() as counts:
        assert_alike(lambda modules: trained(modules, run=run), *stored("attention"))
    assert counts["attention"] == 5
