"""Uses that are legal in PyTorch, and that a deferred gradient or a kept result could get wrong."""

import contextlib
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from subjects import (
    ATTENTION,
    CELLS,
    LAYERS,
    SOURCE,
    STEPS,
    SWAPS,
    WIDTH,
    gradients,
    on_every_backend,
    random,
    start,
    subjects,
)
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from twins import NAMED, assert_alike, drop_failed_backward, loss_of, our_calls, twins

from attn_seq2seq.ops import deferred, loops
from machine import DEVICE, HAS_GPU, Ops

ALL = [*SWAPS, *STEPS]
HALF = torch.float16
autocast = functools.partial(torch.autocast, DEVICE.type, HALF)


def check(program, kind, backend=NAMED, **tolerance):
    plain, fast = subjects(kind, backend)
    assert_alike(program, plain, fast, ours=[plain.path], **tolerance)


class EditsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(2)


# What waits for the end of the loop must be ours alone.


@on_every_backend(ALL)
def test_another_node_edits_the_incoming_gradient(backend, kind):
    def program(subject):
        x, hidden, encoded, _ = start(subject)
        state = x
        for _ in range(3):
            state = EditsItsGradient.apply(state) + subject(state, hidden)
        (state * random(*state.shape)).sum().backward()
        return gradients(subject, x, hidden, encoded)

    check(program, kind, backend, atol=1e-4)


@pytest.mark.parametrize("edited", ["gradient", "inputs"])
@on_every_backend(ALL)
def test_a_hook_zeroes_what_a_step_has_finished_with(backend, kind, edited):
    def program(subject):
        x, hidden, *_ = start(subject)
        grad, other_x, other_hidden = random(*x.shape, requires_grad=False), x.clone(), hidden.clone()
        first = subject(x, hidden)
        passed = other_x.view_as(x)
        targets = [grad] if edited == "gradient" else [other_x.detach(), other_hidden.detach()]
        passed.register_hook(lambda _: [target.zero_() for target in targets] and None)
        torch.autograd.backward([first, subject(passed, other_hidden)], [torch.ones_like(first), grad])
        return gradients(subject)

    check(program, kind, backend)


@on_every_backend(ALL)
def test_weights_that_are_dropped_through_data_before_each_step(backend, kind, native_rnns):
    def program(subject):
        x, hidden, *_ = start(subject)
        state = x
        matrices = {weight: weight.detach().clone() for weight in subject.parameters() if weight.dim() == 2}
        for _ in range(3):
            for weight, whole in matrices.items():
                weight.data = nn.functional.dropout(whole, 0.5)
            state = subject(state, state + hidden)
        loss_of(state).backward()
        return state, gradients(subject, x, hidden)

    check(program, kind, backend)


@pytest.mark.parametrize("kind", ["linear", *ATTENTION, *(["gru_cell", "lstm_cell"] if HAS_GPU else [])])
@pytest.mark.parametrize("update", ["fused Adam", ".data"])
@pytest.mark.parametrize("cache", [True, False], ids=["cache", "no cache"])
def test_a_cast_does_not_outlive_an_update(kind, update, cache):
    def program(subject):
        x, hidden, encoded, mask = start(subject)
        alive = subject(x, hidden)
        alive.sum().backward()
        results = [alive]
        for _ in range(2):
            with autocast(cache_enabled=cache):
                subject.start(encoded, mask)
                results.append(subject(x, hidden))
            if update == ".data":
                for parameter in subject.parameters():
                    parameter.data.mul_(2)
            else:
                for parameter in subject.parameters():
                    parameter.grad = torch.ones_like(parameter)
                torch.optim.Adam(subject.parameters(), lr=0.3, fused=True).step()
        return results

    check(program, kind, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("cache", [True, False], ids=["cache", "no cache"])
def test_autocast_still_defers_a_layers_gradient(cache):
    def matmuls(layer):
        with autocast(cache_enabled=cache):
            loss = sum(layer(random(2, 16)).sum() for _ in range(5))
        with Ops() as ops:
            loss.backward()
        return ops.writing(16 * 24).count("mm")

    assert list(map(matmuls, twins(nn.Linear(16, 24)))) == [5, 1]


@on_every_backend(["linear", "gru_cell", "lstm_step"], interpreted=())
def test_backward_inside_autocast_keeps_the_precision_of_forward(backend, kind):
    def program(subject):
        x, hidden, *_ = start(subject)
        loss = loss_of(subject(subject(x, hidden), hidden))
        with autocast(enabled=subject is fast):
            loss.backward()
        return gradients(subject, x, hidden)

    plain, fast = subjects(kind, backend)
    assert_alike(program, plain, fast, ours=[plain.path])


def test_autocast_leaves_a_float64_input_to_torchs_error():
    for layer in twins(nn.Linear(WIDTH, WIDTH)):
        with autocast(), pytest.raises(RuntimeError, match="type"):
            layer(random(2, WIDTH).double())


def test_autocast_casts_a_weight_as_seldom_as_torch_does():
    def casts(layer):
        with autocast(), Ops() as ops:
            results = [layer(random(2, 16)) for _ in range(5)]
        return ops.writing(16 * 24).count("_to_copy"), results[-1].dtype

    assert list(map(casts, twins(nn.Linear(16, 24)))) == [(1, HALF)] * 2


@pytest.mark.parametrize("kind", ["linear", "embedding", *CELLS, "bahdanau", "content", "tacotron"])
def test_a_parametrisation_that_is_added_later_runs_once_a_call(kind):
    def program(subject):
        for module in list(subject.modules()):
            for name in [name for name, _ in module.named_parameters(recurse=False) if "weight" in name]:
                parametrize.register_parametrization(module, name, nn.Dropout(0.3))
        x, hidden, *_ = start(subject)
        loss_of(subject(subject(x, hidden), hidden)).backward()
        return gradients(subject, x)

    assert_alike(program, *subjects(kind, NAMED), ours=())


@pytest.mark.parametrize("kind", ALL)
def test_a_backward_pass_that_fails_halfway_frees_its_batch(kind):
    def fail(_):
        raise MemoryError

    _, fast = subjects(kind, NAMED)
    x, hidden, encoded, _ = start(fast)
    batch = [weakref.ref(tensor.untyped_storage()) for tensor in (x, hidden, encoded)]
    with our_calls() as counts:
        first = fast(x, hidden)
        first.register_hook(fail)
        loss = fast(first, hidden).sum()
    gc.disable()
    try:
        with contextlib.suppress(MemoryError):
            loss.backward()
        del x, hidden, encoded, first, loss
        fast(*start(fast)[:2]).sum().backward()
        assert [storage() for storage in batch] == [None] * 3 and counts[fast.path] >= 2
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("ending", ["it fails", "it wants no shared gradient"])
def test_factors_go_with_their_pass_while_the_graph_lives(kind, ending, monkeypatch):
    def fail(_):
        if failing:
            raise MemoryError

    def program(subject):
        nonlocal failing
        x, hidden, *_ = start(subject)
        first = subject(x, hidden)
        first.register_hook(fail)
        loss = loss_of(subject(first, hidden))
        failing = ending == "it fails"
        with contextlib.suppress(MemoryError):
            torch.autograd.grad(loss, [first, *subject.parameters()] if failing else first, retain_graph=True)
        failing = False
        drop_failed_backward()
        assert not any(each() for each in left)
        loss.backward()
        return gradients(subject, x)

    failing, left, wait = False, [], deferred._Waiting.__init__
    monkeypatch.setattr(
        deferred._Waiting, "__init__", lambda own, given: left.append(weakref.ref(given)) or wait(own, given)
    )
    check(program, kind)
    assert left


def peak_bytes(run):
    """Of the tensors that `run` makes."""

    class Peak(Ops):
        def __torch_dispatch__(self, *arguments, **options):
            result = super().__torch_dispatch__(*arguments, **options)
            alive.update(leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf))
            totals.append(sum(storage.nbytes() for storage in alive))
            return result

    alive, totals = weakref.WeakSet(), []
    with Peak():
        run()
    return max(totals)


@pytest.mark.parametrize(("kind", "outputs", "rows"), [(nn.Linear, 6000, 48), (nn.GRUCell, 64, 512)])
def test_checkpointed_steps_take_at_most_twice_the_memory(kind, outputs, rows):
    def train(layer):
        losses = [checkpoint(lambda x: layer(x).logsumexp(1).sum(), x, use_reentrant=False) for x in steps]
        sum(losses).backward()

    steps = [random(rows, 64, requires_grad=False) for _ in range(30)]
    with our_calls() as counts:
        plain, fast = (peak_bytes(functools.partial(train, layer)) for layer in twins(kind(64, outputs)))
    assert fast <= 2 * plain and counts


@pytest.mark.parametrize("kind", [*LAYERS, "bahdanau", "luong", "tacotron"])
@pytest.mark.parametrize("is_half", [False, True], ids=["fp32", "autocast"])
def test_selective_checkpointing_with_backward_on_another_thread(kind, is_half, native_rnns):
    # Torch's own cells edit their matmuls' results, so for them nothing may be kept.
    keeps = [] if kind in CELLS else [torch.ops.aten.mm.default, torch.ops.aten.bmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, keeps)

    def program(subject):
        with autocast(enabled=is_half, cache_enabled=False):
            x, hidden, encoded, _ = start(subject)
            state = x
            for _ in range(3):
                state = checkpoint(subject, state, hidden, use_reentrant=False, context_fn=contexts).float()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(loss_of(state).backward).result()
        return gradients(subject, x, encoded)

    plain, fast = subjects(kind, NAMED)
    if is_half:
        assert_alike(program, plain, fast, atol=1e-2, rtol=1e-2, ours=[] if kind in LAYERS else ["attention"])
    else:
        assert_alike(program, plain, fast, ours=[plain.path])


# Edits that torch tolerates, since it saves a copy or nothing.


def _add_to_a_transposed_input(layer):
    x = random(3, 2, WIDTH)
    hidden = (2 * x).transpose(0, 1)
    hidden += layer(hidden)
    return hidden, x


def _write_into_the_buffer_that_is_read(layer):
    x = random(2, 4, WIDTH)
    buffer, state = x.clone(), None
    for step in range(3):
        buffer[:, step + 1 : step + 2], state = layer(buffer[:, step : step + 1], state)
    return buffer, x


def _edit_parameters(layer, names, x_needs_grad):
    x = random(2, WIDTH, requires_grad=x_needs_grad)
    result = layer(x)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if names in name:
                parameter.mul_(2)
    return result, x


def _edit_a_frozen_layers_inputs(layer):
    x = random(2, WIDTH)
    given = [x.clone(), x.clone(), x]
    layer.requires_grad_(False)
    result = layer(given[0], given[1:] if isinstance(layer, nn.LSTMCell) else given[1])
    given[0].mul_(2)
    if isinstance(layer, nn.LSTMCell):  # a GRU's gates read the state
        given[1].mul_(2)
    return result, x


def _detach_the_output_in_place(layer):
    x = random(1, 2, WIDTH)
    output, state = layer(x)
    return (output.detach_(), state), x


def _edit_the_output_and_the_state(layer):
    x = random(1, 2, WIDTH)
    output, state = layer(x)
    return (output.mul_(2), state.add_(1)), x


_edit_biases = functools.partial(_edit_parameters, names="bias", x_needs_grad=True)
_edit_weights = functools.partial(_edit_parameters, names="weight", x_needs_grad=False)
EDITS = [
    (nn.Linear, _add_to_a_transposed_input),
    (functools.partial(nn.LSTM, batch_first=True), _write_into_the_buffer_that_is_read),
    *[(kind, _edit_biases) for kind in (nn.Linear, nn.GRUCell, nn.LSTMCell)],
    *[(kind, _edit_weights) for kind in (nn.Linear, nn.GRUCell, nn.LSTMCell)],
    *[(kind, _edit_a_frozen_layers_inputs) for kind in (nn.GRUCell, nn.LSTMCell)],
    (nn.GRU, _detach_the_output_in_place),
    (nn.GRU, _edit_the_output_and_the_state),
]


@pytest.mark.skipif(HAS_GPU, reason="torch's CUDA layers save other tensors")
@pytest.mark.parametrize(("kind", "edit"), EDITS)
def test_an_edit_that_torch_tolerates(backend, kind, edit):
    def program(layer):
        results, x = edit(layer)
        loss_of(results).backward()
        return results, gradients(layer, x)

    assert_alike(program, *twins(kind(WIDTH, WIDTH), backend))


@pytest.mark.parametrize("kind", ATTENTION)
def test_under_autocast_attentions_inputs_and_weights_may_be_edited_before_backward(kind):
    def program(subject):
        with autocast():
            x, hidden, encoded, _ = start(subject)
            result = subject(x, hidden)
        with torch.no_grad():
            for tensor in (encoded, x, *subject.parameters()):
                tensor.mul_(2)
        loss_of(result).backward()
        return gradients(subject, x, encoded)

    check(program, kind, atol=1e-2, rtol=1e-2)


# Tracers and counters.


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch cannot trace")
@pytest.mark.filterwarnings("ignore")  # it is deprecated, and warns of every shape that it reads
@pytest.mark.parametrize("kind", [*LAYERS, "bahdanau", "luong"])
def test_jit_trace(kind):
    plain, fast = subjects(kind, NAMED)
    x, hidden, encoded, mask = start(plain)
    with torch.no_grad():
        fast.start(encoded.detach(), mask)
    traced = torch.jit.trace(fast, (hidden, x))
    torch.testing.assert_close(traced(x, hidden), plain(x, hidden))


@pytest.mark.parametrize("kind", ["linear", "gru_cell", "gru"])
def test_symbolic_trace(kind):
    plain, fast = subjects(kind, NAMED)
    x, hidden, *_ = start(plain)
    assert torch.fx.symbolic_trace(fast).code == torch.fx.symbolic_trace(plain).code
    torch.testing.assert_close(torch.fx.symbolic_trace(fast)(x, hidden), plain(x, hidden))


@pytest.mark.parametrize("kind", [nn.Linear, nn.Embedding, nn.GRUCell, nn.LSTMCell, nn.GRU, nn.LSTM])
def test_a_new_layer_of_an_accelerated_layers_class(kind):
    x = torch.ones(1, 2, 8, device=DEVICE)
    x = x.long() if kind is nn.Embedding else x[0] if issubclass(kind, nn.RNNCellBase) else x
    assert_alike(lambda layer: type(layer)(8, 3).to(DEVICE)(x), *twins(kind(2, 2)), ours=())


@pytest.mark.parametrize(("kind", "width"), [(nn.LSTMCell, 512), (nn.GRUCell, 512), (nn.Linear, 1024)])
def test_a_flop_counter_counts_every_matmul(kind, width):
    def count(layer):
        x = random(8, width)
        state = {"LSTMCell": [(x, x)], "GRUCell": [x], "Linear": []}[kind.__name__]
        with FlopCounterMode(display=False) as counter:
            with torch.no_grad():
                layer(x, *state)
            loss_of([layer(x, *state) for _ in range(2)]).backward()
        return counter.get_total_flops()

    assert_alike(count, *twins(kind(width, width)), atol=0, rtol=0)


# What attention keeps between steps.


def _through_numpy(mask):
    mask.numpy()[:, 0] = mask.numpy()[:, 0] == 0


MASK_EDITS = {
    "in place": lambda mask: mask[:, 0].logical_not_(),
    ".data": lambda mask: mask.data[:, 0].logical_not_(),
    **({} if HAS_GPU else {"NumPy": _through_numpy}),
}


@pytest.mark.parametrize("edit", MASK_EDITS.values(), ids=MASK_EDITS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@on_every_backend(["bahdanau", "luong", "content", "tacotron"])
def test_a_mask_that_is_edited_between_steps(backend, kind, mode, edit):
    def program(subject):
        x, hidden, encoded, _ = start(subject)
        first = subject(x, hidden)
        edit(subject.layer.mask if kind == "content" else subject.batch[1].squeeze(1))
        if kind == "tacotron":  # torch saves its mask
            return first, subject(x, hidden)
        results = first, subject(x, hidden)
        return results, torch.autograd.grad(loss_of(results), encoded) if first.requires_grad else None

    with mode():
        check(program, kind, backend)


@pytest.mark.parametrize("layout", ["bf16", "strided", "as it is", "autocast"])
@on_every_backend(ATTENTION)
def test_values_that_a_streaming_decoder_edits(backend, kind, layout):
    def program(subject):
        x, hidden, encoded, mask = start(subject)
        if layout == "bf16":
            x, encoded, _ = x.bfloat16(), encoded.bfloat16(), subject.bfloat16()
        if layout == "strided":
            encoded = encoded.mT.contiguous().mT
        subject.start(encoded, mask)
        first = subject(x, hidden)
        encoded.neg_()
        return first, subject(x, hidden)

    if (kind, layout) == ("location", "bf16"):
        pytest.skip("SpeechBrain starts it from fp32 weights")
    with torch.inference_mode(), autocast(enabled=layout == "autocast"):
        check(program, kind, backend, **({} if layout in ("strided", "as it is") else {"atol": 3e-2, "rtol": 3e-2}))


@on_every_backend(["bahdanau", "location", "tacotron"])
def test_a_folded_weight_that_is_edited_unseen_between_steps(backend, kind):
    def program(subject):
        x, hidden, *_ = start(subject)
        first = subject(x, hidden)
        for parameter in subject.parameters():
            parameter.data.neg_()
        return first, subject(x, hidden)

    with torch.no_grad():
        check(program, kind, backend)


@pytest.mark.parametrize("kind", ["bahdanau", "luong"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_joeynmts_mask_keeps_only_what_is_positive(kind, dtype):
    def program(subject):
        x, hidden, encoded, _ = start(subject)
        subject.start(encoded, torch.tensor([[2, -1, 0, 1, 1]] * 2, dtype=dtype, device=DEVICE))
        return subject(x, hidden)

    check(program, kind)


BROADCAST = {
    "keys": lambda x, keys, values, mask: (x, keys[:1], values, mask),
    "a key's positions": lambda x, keys, values, mask: (x, keys[:, :1], values, mask),
    "a key's width": lambda x, keys, values, mask: (x, keys[..., :1], values, mask),
    "the keys' rank": lambda x, keys, values, mask: (x, keys[0], values, mask),
    "the keys' dtype": lambda x, keys, values, mask: (x, keys.half(), values, mask),
    "the query": lambda x, keys, values, mask: (x[:1], keys, values, mask),
    "the mask": lambda x, keys, values, mask: (x, keys, values, mask[:1]),
    "the mask's positions": lambda x, keys, values, mask: (x, keys, values, mask[:, :1]),
}


@pytest.mark.parametrize("change", BROADCAST.values(), ids=BROADCAST)
@pytest.mark.parametrize("kind", ["content", "tacotron"])
def test_what_the_library_broadcasts_or_promotes(kind, change):
    def program(subject):
        x, _, encoded, mask = start(subject)
        x, keys, encoded, mask = change(x, encoded.sin(), encoded, mask)
        if kind == "tacotron":
            return subject.layer(x, encoded, keys, random(2, 2, SOURCE), ~mask)
        subject.layer.precomputed_enc_h, subject.layer.mask = keys, mask
        return subject.layer(encoded, None, x)

    assert_alike(program, *subjects(kind, NAMED), ours=["linear"])


@pytest.mark.parametrize("kind", ["location", "tacotron"])
def test_earlier_weights_that_are_broadcast(kind):
    def program(subject):
        x, hidden, encoded, mask = start(subject)
        if kind == "tacotron":
            return subject.layer(x, encoded, encoded, random(1, 2, SOURCE), ~mask)
        subject(x, hidden)
        subject.layer.prev_attn = subject.layer.prev_attn[:1]
        return subject(x, hidden)

    assert_alike(program, *subjects(kind, NAMED), ours=["linear"])


SETTINGS = {
    "a scaling of zero": ("content", lambda layer: setattr(layer, "scaling", 0.0)),
    "a negative scaling": ("location", lambda layer: setattr(layer, "scaling", -1.0)),
    "a scaling that is a tensor": ("content", lambda layer: setattr(layer, "scaling", torch.tensor(2.0))),
    "a softmax over the batch": ("content", lambda layer: setattr(layer.softmax, "dim", 0)),
    "another normaliser": ("content", lambda layer: setattr(layer, "softmax", nn.Sigmoid())),
    "a finite score for padding": ("tacotron", lambda layer: setattr(layer, "score_mask_value", 0.0)),
    "a hooked location layer": ("tacotron", lambda layer: layer.location_layer.register_forward_hook(_tripled)),
}


def _tripled(module, inputs, output):
    return 3 * output


@pytest.mark.parametrize(("kind", "change"), SETTINGS.values(), ids=SETTINGS)
def test_a_setting_that_the_kernels_lack(kind, change):
    def program(subject):
        change(subject.layer)
        return subject(*start(subject)[:2]).nan_to_num(7.0)

    assert_alike(program, *subjects(kind, NAMED), ours=["linear"])


@pytest.mark.parametrize("kind", ATTENTION)
def test_under_saved_tensor_hooks_attention_keeps_nothing(kind):
    _, fast = subjects(kind, NAMED)
    x, hidden, *_ = start(fast)
    before = set(loops._over_batches)
    with save_on_cpu(), our_calls() as counts:
        first = fast(x, hidden)
    assert counts["attention"] == 1 and set(loops._over_batches) <= before
    fast(first, hidden)
    assert not set(loops._over_batches) <= before


@pytest.mark.parametrize("watch", ["retain_grad", "hook", "autograd.grad"])
@on_every_backend(ATTENTION)
def test_the_returned_weights_get_their_whole_gradient(backend, kind, watch):
    """Padding included, whose weights are zero."""

    def program(subject):
        x, *_ = start(subject)
        contexts, weights = zip(
            *[subject.layer(*arguments) for arguments in [_arguments_of(subject, x)] * 2], strict=True
        )
        loss = loss_of(contexts) + weights[0].square().sum()
        if watch == "autograd.grad":
            return torch.autograd.grad(loss, weights)
        for each in weights:
            each.retain_grad() if watch == "retain_grad" else each.register_hook(lambda grad: grad.flip(-1))
        loss.backward()
        return [each.grad for each in weights if each.retains_grad], gradients(subject, x)

    check(program, kind, backend)


@on_every_backend(["content", "tacotron"])
def test_nan_in_the_padding_of_the_values_reaches_no_result_or_gradient(backend, kind):
    def outcome(filling):
        torch.manual_seed(1)
        fast.zero_grad()
        x, hidden, encoded, mask = start(fast)
        fast(x, hidden)  # the keys are made from clean values
        fast.batch = encoded.masked_fill(~mask[..., None], filling), *fast.batch[1:]
        result = fast(x, hidden)
        loss_of(result).backward()
        return result, gradients(fast, x, encoded)

    _, fast = subjects(kind, backend)
    torch.testing.assert_close(outcome(torch.nan), outcome(0.0))


def _arguments_of(subject, x):
    found = []
    with subject.layer.register_forward_pre_hook(lambda _, arguments: found.append(arguments)):
        subject(x, x)
    return found[0]


# Threads, and FSDP.


@pytest.mark.parametrize("kind", ["linear", "embedding", "gru_cell", "bahdanau", "luong"])
def test_a_thread_neither_joins_nor_ends_another_threads_loop(kind):
    """Its graph would otherwise share a node with the other's, and their passes may run at once."""

    def collectors(result):
        found, nodes = set(), [result.grad_fn]
        while nodes:
            node = nodes.pop()
            found |= {node} if "CollectFactors" in node.name() else set()
            nodes += [child for child, _ in node.next_functions if child is not None]
        return found

    _, fast = subjects(kind, NAMED)
    if kind in ATTENTION:
        fast.layer.requires_grad_(False)  # which leaves the attention's own loop
    x, hidden, *_ = start(fast)
    first = fast(x, hidden)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(fast, x, hidden).result()
    assert collectors(first) == collectors(fast(x, hidden)) != collectors(other)


@pytest.mark.parametrize("kind", SWAPS)
def test_what_fsdp_manages_runs_its_own_code(kind):
    """It frees a module's weights after each call, and takes their gradient after each call's backward."""
    for managed in range(len(list(subjects(kind, NAMED)[1].layer.modules()))):
        _, fast = subjects(kind, NAMED)
        name, module = list(fast.layer.named_modules())[managed]
        module._is_fsdp_managed_module = True
        with our_calls() as counts:
            fast(*start(fast)[:2])
        is_ours = name.rpartition(".")[2] in (
            "",
            "energy_layer",
            "mlp_attn",
            "mlp_loc",
            "softmax",
            "v",
            "location_dense",
        )
        assert (fast.path not in counts) == is_ours, name
