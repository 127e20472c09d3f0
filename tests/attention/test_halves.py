"""`scores` and `weighted_sum`."""

import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attn_seq2seq import AttentionMemory
from attn_seq2seq.ops import deferred
from machine import DEVICE, ROOT
from oracle import DTYPES, SCORES, assert_as_reference, mask, ours, random_mask, tensors, through_halves

every_score = pytest.mark.parametrize("score", SCORES)


@every_score
@pytest.mark.parametrize(("dtype", "value_width"), list(zip(DTYPES, [None, 24, None], strict=True)), ids=str)
def test_sigmoid_attention(any_route, score, dtype, value_width):
    program = through_halves(random_mask(2, 2, 37), lengths=[37, 20], keep_mask=random_mask(2, 37), scale=0.75)
    assert_as_reference(program, tensors(score, 2, 37, 21, value_width, queries=2), any_route, dtype)


@every_score
def test_long_rows(backend, score, short_rows_count_as_long):
    assert_as_reference(through_halves(lengths=[135, 7], scale=0.1), tensors(score, 2, 140, 40, 24), backend)


@every_score
def test_the_softmax_of_the_scores_is_the_weights(any_route, score):
    t = tensors(score, 3).leaves()
    memory = t.memory(ours(any_route), lengths=[5, 2, 0], scale=0.5)
    scores, (context, weights) = (step(t.query, features=t.features) for step in (memory.scores, memory.attend))
    assert torch.equal(scores.isneginf(), weights == 0)
    torch.testing.assert_close(scores[:2].softmax(-1), weights[:2])
    torch.testing.assert_close(memory.weighted_sum(weights), context)


@every_score
@pytest.mark.parametrize("value_width", [None, 6])
@pytest.mark.parametrize("uses", ["scores", "sum", "scores sum attend scores sum", "attend sum"])
def test_any_mix_on_one_memory(backend, score, value_width, uses, monkeypatch):
    monkeypatch.setattr(deferred, "STEPS_PER_NODE", 4)

    def program(make, t):
        memory, outputs = t.memory(make, lengths=[5, 2], scale=0.5), []
        for rows, use in zip((2, 1, 2, 2, 2), uses.split(), strict=False):
            own, query, features = memory.select(slice(rows)), t.query[:rows], t.features
            features = None if features is None else features[:rows]
            if use == "scores":
                outputs.append(own.scores(query, features=features).clamp(min=-50))
            else:
                outputs += [own.weighted_sum(query[:, :5])] if use == "sum" else own.attend(query, features=features)
        return outputs

    assert_as_reference(program, tensors(score, value_width=value_width), backend)


@every_score
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_padding_may_hold_anything_and_be_sent_anything(any_route, score, poison):
    keep = mask([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0]])

    def program(make, t, fill=0.0):
        memory = t.memory(make, keep_mask=keep)
        scores = memory.scores(t.query, features=t.features)
        scores.register_hook(lambda grad: grad.masked_fill(~keep, fill))
        weights = scores.sigmoid() + torch.where(keep, 0, fill).to(scores.dtype)
        context = memory.weighted_sum(weights)
        (grad_weights,) = torch.autograd.grad(context.sum(), weights, retain_graph=True)
        return context, grad_weights

    def poisoned(make, t):
        for tensor in (t.keys, t.values, t.features):
            if tensor is not None:
                tensor.detach()[~keep] = poison
        return program(make, t, poison)

    inputs = tensors(score, value_width=6 if poison == torch.inf else None)
    got = assert_as_reference(program, inputs, any_route, ours_program=poisoned)
    assert not got["output 0"][1].any() and not got["output 1"][~keep].any()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_weights_of_any_dtype_and_strides(backend, dtype):
    keys, weights = torch.randn(2, 5, 8, device=DEVICE), torch.randn(5, 2, device=DEVICE).to(dtype).requires_grad_()
    context = AttentionMemory(keys, backend=backend).weighted_sum(weights.T)
    torch.testing.assert_close(context, torch.einsum("sb,bsv->bv", weights.float(), keys))
    torch.testing.assert_close(
        torch.autograd.grad(context.sum(), weights)[0], keys.sum(2).T.to(dtype), atol=0.02, rtol=0.02
    )


def test_scores_past_fp16s_range_and_in_float64(any_route):
    query, keys = torch.full((1, 4), 62.5, device=DEVICE), torch.full((1, 2, 4), 400.0, device=DEVICE)
    scores = AttentionMemory(keys.half(), lengths=[1], backend=any_route).scores(query.half())
    assert scores.dtype == torch.float32 and scores.tolist() == [[1e5, -torch.inf]]
    assert AttentionMemory(keys.double()).scores(query.double()).dtype == torch.float64


@every_score
@pytest.mark.parametrize(("batch", "source", "queries"), [(0, 4, None), (2, 0, None), (2, 3, 0)])
def test_empty_inputs(backend, score, batch, source, queries):
    assert_as_reference(
        through_halves(lengths=[source] * batch), tensors(score, batch, source, queries=queries), backend
    )


@pytest.mark.parametrize("queries", [None, 3])
def test_time_major(any_route, queries):
    def program(make, t):
        memory = make(t.keys.transpose(0, 1), score=t.score(), lengths=[5, 2, 3], batch_first=False)
        weights = memory.scores(t.query if queries is None else t.query.transpose(0, 1)).sigmoid()
        return memory.weighted_sum(weights), weights

    assert_as_reference(program, tensors("tanh", 3, queries=queries), any_route)


@every_score
def test_results_may_be_edited_in_place(backend, score):
    def program(make, t, halve=lambda result: result / 2):
        memory = t.memory(make, lengths=[5, 2])
        return [halve(memory.weighted_sum(halve(memory.scores(t.query, features=t.features)).sigmoid()))]

    assert_as_reference(
        program, tensors(score), backend, ours_program=lambda *given: program(*given, lambda x: x.div_(2))
    )


@every_score
def test_checkpoints_and_second_derivatives(backend, score):
    def program(make, t):
        memory = t.memory(make, lengths=[5, 2])

        def step(query):
            return memory.weighted_sum(memory.scores(query, features=t.features).sigmoid())

        loss = checkpoint(step, checkpoint(step, t.query, use_reentrant=False) / 4, use_reentrant=False).square().sum()
        return loss / 8, *(grad / 8 for grad in torch.autograd.grad(loss, [t.query, t.keys], create_graph=True))

    assert_as_reference(program, tensors(score), backend)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (torch.ones(2, 4), r"weights must have shape \(B,S\) or \(B,N,S\) .* S = 5 .* got \(2, 4\)"),
        (torch.ones(3, 1, 5), r"batch B = 2 .* got \(3, 1, 5\)"),
        (torch.ones(2, 5).long(), "weights must be floating point"),
        ([1.0], "weights must be a tensor, got list"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        AttentionMemory(torch.ones(2, 5, 8)).weighted_sum(weights)


def test_the_api_pages_examples(backend):
    page, shown = (ROOT / "docs" / "api.md").read_text("utf-8"), {"torch": torch}
    exec(re.search(r"### Between.*?```python\n(.*?)```", page, re.DOTALL)[1], shown)

    def program(make, t):
        memory, at_first = t.memory(make, lengths=[5, 3]), torch.eye(1, 5).to(t.keys)
        outputs = [*shown["sigmoid_attention"](memory, t.query), *shown["forward_attention"](memory, t.query, at_first)]
        assert outputs[-1][:, :2].all() and not outputs[-1][:, 2:].any()
        return *outputs, *shown["attention_with_dropout"](memory, t.query, training=False)

    assert_as_reference(program, tensors("tanh"), backend)
    leaves = tensors("dot", 4, 30).leaves()
    context, weights = shown["attention_with_dropout"](leaves.memory(ours(backend)), leaves.query, training=True)
    assert not weights.all()
    torch.testing.assert_close(context, torch.einsum("bs,bsk->bk", weights, leaves.keys))
