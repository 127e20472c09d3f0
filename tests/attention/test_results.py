"""Results and gradients, over shapes, dtypes, strides and masks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_seq2seq import FusedAttention, attend
from attn_seq2seq.ops.attention import eager_additive
from machine import DEVICE
from oracle import (
    DTYPES,
    SCORES,
    OracleMemory,
    assert_as_reference,
    mask,
    one_step,
    ours,
    random_mask,
    results,
    tensors,
)

every_score = pytest.mark.parametrize("score", SCORES)


def test_the_worked_example(any_route):
    wanted = torch.tensor([[0.5, 0.3, 0.2], [0.3, 0.5, 0.2], [0.2, 0.3, 0.5]], device=DEVICE)
    values = torch.randn(1, 3, 4, device=DEVICE)
    context, weights = attend(wanted.log()[None], torch.eye(3, device=DEVICE)[None], values, backend=any_route)
    torch.testing.assert_close(weights[0], wanted)
    torch.testing.assert_close(context[0, 0], 0.5 * values[0, 0] + 0.3 * values[0, 1] + 0.2 * values[0, 2])


@every_score
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("value_width", [None, 24])
def test_a_loop_in_every_dtype(backend, score, dtype, value_width):
    def program(make, t):
        memory = t.memory(make, lengths=[37, 20], scale=0.75)
        return [*memory.attend(t.query, features=t.features), *memory.attend(-t.query, features=t.features)]

    assert_as_reference(program, tensors(score, 2, 37, 63, value_width), backend, dtype)


@every_score
@pytest.mark.parametrize(
    ("batch", "source", "width", "value_width", "queries"),
    [(1, 1, 1, 1, 1), (2, 1, 5, None, None), (1, 3, 1, None, 2), (1, 9, 128, 512, None), (1, 3, 2048, None, None)],
)
def test_edge_sizes(backend, score, batch, source, width, value_width, queries):
    assert_as_reference(one_step(), tensors(score, batch, source, width, value_width, queries), backend)


@pytest.mark.parametrize(("score", "features"), [("dot", None), ("coverage", None), ("location", 64)])
def test_the_widest_inputs(backend, score, features):
    inputs = tensors(score, 1, 2, 4096, 4096, features=features)
    assert_as_reference(one_step(), inputs, backend, torch.bfloat16)


@every_score
@pytest.mark.parametrize("value_width", [None, 40])
def test_long_rows_which_are_split(backend, score, value_width, short_rows_count_as_long):
    inputs = tensors(score, 2, 140, 40, value_width)
    keep = random_mask(2, 140)
    keep[0, :64] = False  # whole splits with nothing kept
    assert_as_reference(one_step(lengths=[135, 7], keep_mask=keep, scale=0.5), inputs, backend, torch.float32)


def test_split_rows_with_beams_and_an_empty_source(backend):
    inputs = tensors("dot", 2, 260, 512, queries=2)
    assert_as_reference(one_step(random_mask(2, 2, 260), lengths=[0, 259]), inputs, backend, torch.float16)


@pytest.mark.parametrize("score", ["tanh", "coverage", "location"])
@pytest.mark.parametrize("block", [20, 150, 1000])
def test_the_eager_additive_score_in_small_blocks(monkeypatch, score, block):
    for name in ("_CPU_BLOCK_ELEMENTS", "_GPU_BLOCK_ELEMENTS"):
        monkeypatch.setattr(eager_additive, name, block)
    assert_as_reference(one_step(lengths=[7, 0, 3, 1, 6]), tensors(score, 5, 7, 8, queries=2), "eager")


@pytest.mark.parametrize("offset", [0, 15, 60])
def test_large_keys_and_queries_that_cancel(backend, offset):
    inputs = tensors("tanh", queries=3)
    inputs.keys, inputs.query = inputs.keys + offset, inputs.query - offset
    assert_as_reference(one_step(), inputs, backend)


@every_score
@pytest.mark.parametrize(("batch", "source", "queries"), [(0, 4, None), (2, 0, None), (2, 0, 3), (2, 3, 0)])
def test_empty_inputs(any_route, score, batch, source, queries):
    program = one_step(lengths=[source] * batch)
    got = assert_as_reference(program, tensors(score, batch, source, queries=queries), any_route)
    assert not got["output 0"].any()


@every_score
@pytest.mark.parametrize(
    "options", [{"lengths": [3, 0]}, {"keep_mask": [[1, 1, 1], [0, 0, 0]]}], ids=["length", "mask"]
)
@pytest.mark.parametrize("long", [False, True])
def test_an_empty_row_gives_zeros(any_route, score, options, long, request):
    if long:
        request.getfixturevalue("short_rows_count_as_long")
    options = {name: mask(value) if name == "keep_mask" else value for name, value in options.items()}
    got = assert_as_reference(one_step(**options), tensors(score, 2, 3), any_route)
    assert not any(got[name][1].any() for name in ("output 0", "output 1", "grad query", "grad keys"))


@every_score
def test_left_padding_past_the_first_block(any_route, score):
    keep = torch.arange(80, device=DEVICE) >= torch.tensor([[70], [3]], device=DEVICE)
    got = assert_as_reference(one_step(keep_mask=keep[:, None]), tensors(score, 2, 80, queries=3), any_route)
    assert torch.equal(got["output 1"] > 0, keep[:, None].expand(2, 3, 80))


@every_score
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("hidden_by", ["lengths", "keep_mask", "step_mask"])
def test_padding_may_hold_anything(any_route, score, poison, hidden_by, request):
    if hidden_by == "keep_mask":
        request.getfixturevalue("short_rows_count_as_long")
    keep = mask([[1, 1, 1, 0, 0], [1, 0, 0, 0, 0]])
    program = one_step(**{hidden_by: [3, 1] if hidden_by == "lengths" else keep})

    def poisoned(make, t):
        for tensor in (t.keys, t.values, t.features):
            if tensor is not None:
                tensor.detach()[~keep] = poison
        return program(make, t)

    inputs = tensors(score, value_width=6 if poison == torch.inf else None)
    with torch.no_grad():
        t = inputs.leaves()
        wanted = poisoned(ours(any_route), t)[0]
        options = {"score": t.score(), "features": t.features, "keep_mask": keep, "backend": any_route}
        torch.testing.assert_close(attend(t.query, t.keys, t.values, need_weights=False, **options)[0], wanted)
    assert_as_reference(program, inputs, any_route, ours_program=poisoned)


@every_score
def test_nan_in_a_kept_key_is_not_hidden(any_route, score):
    inputs = tensors(score, value_width=4).leaves()
    inputs.keys.detach()[0, 1, 2] = torch.nan
    context, _ = one_step(lengths=[4, 2])(ours(any_route), inputs)
    assert context[0].isnan().all() and context[1].isfinite().all()


@pytest.mark.parametrize("options", [{}, {"lengths": [2, 0]}, {"keep_mask": [[0, 1, 1], [0, 0, 0]]}], ids=str)
@pytest.mark.parametrize("value_width", [None, 4])
def test_kept_scores_that_all_overflow_give_nan(any_route, options, value_width):
    inputs = tensors("dot", 2, 3, value_width=value_width)
    inputs.query, inputs.keys = torch.full((2, 8), -1e25), torch.full((2, 3, 8), 1e25)
    options = {name: mask(value) if name == "keep_mask" else value for name, value in options.items()}
    got = results(one_step(**options), ours(any_route), inputs.leaves())
    assert all(got[name][0].isnan().all() for name in ("output 0", "grad query")) and got["output 1"][0, 1].isnan()
    assert not options or not any(got[name][1].any() for name in ("output 0", "output 1"))


def test_the_vectors_gradient_for_inputs_near_zero(any_route):
    inputs = tensors("tanh", value_width=8)
    inputs.query, inputs.keys = inputs.query * 1e-6, inputs.keys * 1e-6
    exact = results(one_step(), OracleMemory, inputs.leaves(torch.float64))["grad vector"]
    got = results(one_step(), ours(any_route), inputs.leaves())["grad vector"]
    assert (got - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.parametrize("key", [-120.0, 400.0], ids=["near -30000", "past 65504"])
def test_extreme_fp16_scores(any_route, key):
    query = torch.full((1, 4), 62.5, dtype=torch.float16, device=DEVICE, requires_grad=True)
    keys = torch.full((1, 3, 4), key, dtype=torch.float16, device=DEVICE, requires_grad=True)
    context, weights = attend(query, keys, lengths=[2], backend=any_route)
    assert weights.tolist() == [[0.5, 0.5, 0.0]] and (context == key).all()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(context.sum(), (query, keys)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("likeness", [1.0, 0.03])
def test_a_query_that_resembles_one_key(backend, dtype, likeness):
    inputs = tensors("dot", 2, 20, 512)
    inputs.query = inputs.keys[:, -1] * likeness
    assert_as_reference(one_step(), inputs, backend, dtype)


@every_score
def test_padding_and_neighbours_change_nothing(backend, score):
    inputs = tensors(score, 3, 9).leaves()

    def first_source(batch, padded_to):
        features = None if inputs.features is None else inputs.features[:batch, :padded_to]
        context, weights = attend(
            inputs.query[:batch],
            inputs.keys[:batch, :padded_to],
            score=inputs.score(),
            lengths=[4, 5, 2][:batch],
            features=features,
            backend=backend,
        )
        return context[0], weights[0, :5]

    torch.testing.assert_close(first_source(1, 5), first_source(3, 9))


@every_score
def test_results_repeat_bit_for_bit(backend, score):
    inputs = tensors(score, 2, 37, 20).leaves()
    first, second = (results(one_step(lengths=[37, 9]), ours(backend), inputs) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@every_score
@pytest.mark.parametrize("queries", [None, 1, 3])
def test_time_major(any_route, score, queries):
    def program(make, t):
        keys, values = t.keys.transpose(0, 1).contiguous(), t.values.transpose(0, 1).contiguous()
        memory = make(keys, values, score=t.score(), lengths=[5, 2, 3], batch_first=False)
        return memory.attend(t.query if queries is None else t.query.transpose(0, 1), features=t.features)

    assert_as_reference(program, tensors(score, 3, 5, value_width=6, queries=queries), any_route)


def test_beams_may_share_features(backend):
    inputs = tensors("location", queries=3)
    inputs.features, inputs.vector = inputs.features[:, 0], inputs.vector[None]
    assert_as_reference(one_step(), inputs, backend)


class _RepeatFirst(torch.autograd.Function):
    """A stride of 0 whose gradient is left unsummed: the tolerance is per element, and a sum can hide errors."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor[:1].expand_as(tensor)

    @staticmethod
    def backward(ctx, grad):
        return grad


def _relaid(tensor, how):
    """The same values in another layout; "expanded" repeats the first source instead."""
    if tensor is None or how == "contiguous":
        return tensor
    if how == "reversed axes":
        axes = list(reversed(range(tensor.dim())))
        return tensor.permute(axes).contiguous().permute(axes)
    if how == "sliced":
        return torch.stack((tensor, tensor), -1)[..., 1]
    if how == "misaligned":
        return torch.cat((tensor.new_zeros(1), tensor.flatten()))[1:].view(tensor.shape)
    return _RepeatFirst.apply(tensor)


_LAYOUTS = st.sampled_from(["contiguous", "reversed axes", "sliced", "misaligned", "expanded"])


@settings(max_examples=20)
@given(data=st.data())
def test_any_shape_strides_and_masks(backend, data):
    _check_a_random_problem(backend, data.draw)


@settings(max_examples=300)
@given(data=st.data(), block=st.sampled_from([300, 1 << 18]))
def test_any_problem_on_the_eager_backend(monkeypatch, data, block):
    monkeypatch.setattr(eager_additive, "_CPU_BLOCK_ELEMENTS", block)
    _check_a_random_problem("eager", data.draw)


@pytest.mark.numba
@pytest.mark.skipif(DEVICE.type != "cpu", reason="the inputs are on a GPU")
@settings(max_examples=300)
@given(data=st.data())
def test_any_problem_on_the_numba_backend(poisoned_buffers, data):
    _check_a_random_problem("numba", data.draw)


def _check_a_random_problem(backend, draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    batch, source, width = draw(st.integers(1, 3)), draw(st.integers(1, 70)), draw(st.integers(1, 70))
    queries, value_width = draw(st.none() | st.integers(1, 3)), draw(st.none() | st.integers(1, 40))
    inputs = tensors(draw(st.sampled_from(list(SCORES))), batch, source, width, value_width, queries)
    layouts = {name: draw(_LAYOUTS) for name in inputs.floats()}
    lengths = torch.randint(source + 1, (batch,), dtype=draw(st.sampled_from([torch.int32, torch.int64])))
    step_mask = random_mask(*draw(st.sampled_from([(batch,), (batch, 1), (batch, queries or 1)])), source)
    optional = {"lengths": lengths.to(DEVICE), "keep_mask": random_mask(batch, source), "step_mask": step_mask}
    options = {name: _relaid(value, draw(_LAYOUTS)) for name, value in optional.items() if draw(st.booleans())}

    def program(make, t):
        relaid = type(t)(**vars(t) | {name: _relaid(getattr(t, name), how) for name, how in layouts.items()})
        return one_step(**options)(make, relaid)

    assert_as_reference(program, inputs, backend)


@every_score
@pytest.mark.parametrize("value_width", [None, 6])
def test_stateless_attend(any_route, score, value_width):
    options = {"scale": 0.5, "lengths": [5, 3], "keep_mask": random_mask(2, 5)}

    def stateless(_, t):
        return attend(t.query, t.keys, t.values, score=t.score(), features=t.features, backend=any_route, **options)

    assert_as_reference(one_step(**options), tensors(score, value_width=value_width), any_route, ours_program=stateless)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("value_width", [None, 6])
def test_the_autograd_function(backend, dtype, value_width):
    keep = random_mask(2, 5)

    def fused(_, t):
        context, weights = FusedAttention.apply(t.query, t.keys, t.values, [5, 3], keep, scale=0.5, backend=backend)
        assert context.grad_fn.name() == "FusedAttentionBackward"
        return context, weights

    program = one_step(lengths=[5, 3], keep_mask=keep, scale=0.5)
    assert_as_reference(program, tensors(value_width=value_width), backend, dtype, ours_program=fused)


@pytest.mark.parametrize("roles", ["qkk", "kkk", "kkv", "vkv"])
def test_the_autograd_function_with_one_tensor_in_several_roles(backend, roles):
    def pick(t):
        return [{"q": t.query, "k": t.keys, "v": t.values}[role] for role in roles]

    assert_as_reference(
        lambda make, t: make(*pick(t)[1:], scale=0.2).attend(pick(t)[0]),
        tensors(value_width=8),
        backend,
        ours_program=lambda _, t: FusedAttention.apply(*pick(t), scale=0.2, backend=backend),
    )


@every_score
@pytest.mark.parametrize("long", [False, True])
def test_without_weights(any_route, score, long, request):
    if long:
        request.getfixturevalue("short_rows_count_as_long")

    def program(make, t):
        memory = t.memory(make, lengths=[5, 0], scale=0.5)
        context, weights = memory.attend(t.query, features=t.features, need_weights=False)
        assert weights is None
        with torch.no_grad():
            return context, *memory.attend(t.query, features=t.features, need_weights=False)

    assert_as_reference(program, tensors(score), any_route)
