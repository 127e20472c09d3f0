"""What a memory keeps between steps never goes stale, and never outlives its loop."""

import copy
import functools
import pickle
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from attn_seq2seq import AttentionMemory
from attn_seq2seq.ops import deferred
from machine import DEVICE
from oracle import SCORE_CASES, assert_as_reference, ours, tensors

every_score = pytest.mark.parametrize("score", SCORE_CASES)


def steps(memory, t, count=2):
    return [output for step in range(count) for output in memory.attend(t.query * (step + 1), features=t.features)]


@every_score
def test_keys_edited_after_hooks_have_copied_them(backend, score):
    def program(make, t):
        return steps(t.memory(make, lengths=[5, 2]), t)

    def edited(make, t):
        keys = t.keys.clone()
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), torch.clone):
            outputs = steps(make(keys, score=t.score(), lengths=[5, 2]), t)
        keys.detach().mul_(3)
        return outputs

    assert_as_reference(program, tensors(score), backend, ours_program=edited)


def test_backward_holds_one_copy_of_keys_that_a_hook_gives_each_step():
    t, copies, most = tensors("tanh").leaves(), [], []

    def unpack(tensor):
        tensor = tensor.clone()
        if tensor.shape == t.keys.shape:
            copies.append(weakref.ref(tensor.untyped_storage()))
            most.append(sum(alive() is not None for alive in copies))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        loss = sum(output.sum() for output in steps(t.memory(ours("eager")), t, 6))
    loss.backward()
    assert len(most) == 6 and max(most) == 2 and all(alive() is None for alive in copies)


@every_score
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_keys_that_are_thawed_in_the_middle_of_a_loop(backend, score, dtype):
    def program(make, t):
        t.keys.requires_grad_(False)
        memory = t.memory(make)
        first = steps(memory, t, 1)
        t.keys.requires_grad_()
        return first + steps(memory, t)

    assert_as_reference(program, tensors(score, value_width=6), backend, dtype)


def test_keys_that_are_given_other_storage(backend):
    def program(make, t):
        memory = t.memory(make)
        with torch.no_grad():
            first = steps(memory, t, 1)
            t.keys.data = (2 * t.keys).mT.contiguous().mT
            return first + steps(memory, t, 1)

    assert_as_reference(program, tensors(), backend, torch.float16)


@every_score
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda what: pickle.loads(pickle.dumps(what))], ids=["copy", "pickle"]
)
def test_a_copy_of_a_memory_works(backend, score, clone):
    t = tensors(score).leaves()
    t.keys.detach().mul_(2).mul_(2)  # so that the copy's version differs
    memory = t.memory(ours(backend), lengths=[5, 2])
    wanted = steps(memory, t)
    copied, keys = clone((memory, t.keys))
    got = steps(copied, t)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(torch.autograd.grad(got[0].sum(), keys), torch.autograd.grad(wanted[0].sum(), t.keys))


def test_a_memory_that_was_pickled_with_its_settings_under_their_old_name():
    t = tensors("dot").leaves()
    memory = t.memory(ours("eager"), lengths=[5, 2])
    before, after = pickle.dumps(memory, protocol=2).split(b"\nAttentionSettings\n")
    torch.testing.assert_close(steps(pickle.loads(before + b"\nSettings\n" + after), t), steps(memory, t))


@every_score
def test_selective_checkpointing_that_keeps_matmul_results(backend, score, monkeypatch):
    monkeypatch.setattr(deferred, "STEPS_PER_NODE", 2)
    matmuls = [getattr(torch.ops.aten, name).default for name in ("mm", "bmm", "addmm", "baddbmm", "mv")]
    options = {"use_reentrant": False, "context_fn": functools.partial(create_selective_checkpoint_contexts, matmuls)}

    def program(make, t):
        return steps(t.memory(make, scale=0.5, lengths=[64, 9] * 4), t, 3)

    def checkpointed(make, t):
        memory = t.memory(make, scale=0.5, lengths=[64, 9] * 4)
        step = functools.partial(checkpoint, memory.attend, features=t.features, **options)
        return [output for count in (1, 2, 3) for output in step(t.query * count)]

    assert_as_reference(
        program, tensors(score, 8, 64, 256 if score == "dot" else 8), backend, ours_program=checkpointed
    )


@every_score
def test_reentrant_checkpointing(backend, score):
    def gradients(wrap):
        t = inputs.leaves()
        memory = t.memory(ours(backend), lengths=[5, 2])
        step = wrap(lambda query: memory.attend(query, features=t.features)[0])
        step(step(t.query)).square().sum().backward()
        return {name: leaf.grad for name, leaf in t.floats().items()}

    inputs = tensors(score)
    got = gradients(lambda step: functools.partial(checkpoint, step, use_reentrant=True))
    torch.testing.assert_close(got, gradients(lambda step: step))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda t: {"query": t.query[:, :7]}, "width K = 8"),
        (lambda t: {"query": t.query.half()}, "query is torch.float16"),
        (lambda t: {"query": t.query.to("meta")}, "query is on meta"),
        (lambda t: {"query": t.query.tolist()}, "query must be a tensor"),
        (lambda t: {"features": None}, "every step needs features"),
        (lambda t: {"features": t.features[:, :4]}, "features must have shape"),
        (lambda t: {"keep_mask": torch.ones(2, 5, device=DEVICE)}, "keep_mask must be torch.bool"),
        (lambda t: {"keep_mask": [True]}, "keep_mask must be a tensor"),
    ],
)
def test_a_bad_step_after_a_good_one_is_still_refused(backend, changes, message):
    t = tensors("location").leaves()
    memory, good = t.memory(ours(backend)), {"query": t.query, "features": t.features}
    memory.attend(**good)
    with pytest.raises((TypeError, ValueError), match=message):
        memory.attend(**good | changes(t))


def test_each_step_may_be_laid_out_differently(backend):
    def program(make, t):
        memory, keep = t.memory(make), torch.arange(10, device=DEVICE).view(5, 2).T % 3 > 0
        return [
            output
            for query in (t.query, t.query.mT.contiguous().mT, t.query[:1].expand(2, -1))
            for features in (t.features, t.features.mT.contiguous().mT)
            for mask in (keep, keep.contiguous())
            for output in memory.attend(query, features=features, keep_mask=mask)[:1]
        ]

    assert_as_reference(program, tensors("location"), backend)


@pytest.mark.gpu
def test_steps_on_several_streams():
    def on_streams(make, t):
        memory, outputs = t.memory(make), []
        for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10_000_000)
                outputs += steps(memory, t)
            torch.cuda.current_stream().wait_stream(stream)
        return outputs

    def program(make, t):
        return steps(t.memory(make), t) + steps(t.memory(make), t)

    assert_as_reference(program, tensors("tanh"), "triton", ours_program=on_streams)


def test_fake_tensors_need_no_storage(recwarn):
    with torch._subclasses.FakeTensorMode():
        context, _ = AttentionMemory(torch.ones(2, 5, 8)).attend(torch.ones(2, 8))
    assert context.shape == (2, 8) and not recwarn.list
