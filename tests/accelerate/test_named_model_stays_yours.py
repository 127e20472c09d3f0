"""Naming a module changes nothing that Python, PyTorch or their tools can see. These are the traps of any tracer."""

import copy
import functools
import gc
import inspect
import pickle
import random
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from named import (
    ALL_PARTS,
    Attention,
    E,
    Loop,
    T,
    assert_fused,
    assert_own_code,
    assert_refused,
    calls_of,
    halving,
    loop_with,
    named_twins,
    projections,
    source,
    train,
)
from torch import distributed, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from twins import NAMED, assert_alike, loss_of, our_calls

from attn_seq2seq import accelerate, restore
from attn_seq2seq.swaps.rewrite import found_in
from attn_seq2seq.swaps.rewrite import named as named_step
from machine import DEVICE, Ops

# The names.


def test_what_is_reported_and_a_second_call():
    model = Loop()
    shown = repr(model)
    assert list(accelerate(model, layers=False, attention=["attention", "attention.key"])) == ["attention"]
    assert accelerate(model, layers=False, attention=("attention.energy", "attention")) == {}
    assert "attention" not in accelerate(model, attention="attention") and repr(model) == shown
    assert list(accelerate(model, attention="")) == [""]
    assert inspect.signature(model.forward) == inspect.signature(Loop().forward)


def test_the_outer_name_wins_even_if_it_comes_later():
    plain, fast = named_twins()
    accelerate(fast, attention="", backend=NAMED)
    assert_alike(train, plain, fast)
    with calls_of(fast.attention) as calls:
        assert_alike(train, plain, fast)
    assert found_in(fast) == ALL_PARTS and not calls


def test_an_unknown_name_shows_the_nearest_and_changes_nothing():
    model = nn.ModuleDict({"decoder": Loop()})
    for name in ("decoder.atention", "attention"):
        with pytest.raises(ValueError, match=rf"no module named '{name}'; the nearest are 'decoder\.attention'"):
            accelerate(model, attention=["decoder", name])
    for wrong in (model.decoder, None, [1]):
        with pytest.raises(TypeError, match="attention must be True, False, a name"):
            accelerate(model, attention=wrong)
    assert type(model.decoder) is Loop and type(model.decoder.cell) is nn.GRUCell


def with_its_own_forward():
    module = Attention()
    module.forward = functools.partial(Attention.forward, module)
    return module


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (with_its_own_forward, "set on the instance"),
        (lambda: nn.ModuleList([Attention()]), "name the modules in it"),
        (lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Tanh())), "own way to be pickled"),
    ],
)
def test_a_module_that_cannot_be_named(make, reason):
    model = Loop(make())
    with pytest.warns(UserWarning, match=f"no attention in attention: .*{reason}") as caught:
        assert accelerate(model, layers=False, attention="attention") == {}
    assert len(caught) == 1 and caught[0].filename == __file__ and type(model) is Loop


def test_no_name_of_the_users_is_hidden():
    model = Loop()
    model.original = model.attention.attributes = model.attention.description = layer = nn.Identity()
    accelerate(model, attention="attention")
    assert model.original is model.attention.attributes is model.attention.description is layer


def test_copies_pickles_and_restore():
    plain, fast = named_twins()
    train(fast)
    for copied in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_alike(train, plain, copied)
        assert found_in(copied.attention) == ALL_PARTS and list(copied.state_dict()) == list(plain.state_dict())
    restore(fast)
    for ours, theirs in zip(fast.modules(), plain.modules(), strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
    assert b"attn_seq2seq" not in pickle.dumps(fast) and not any(map(vars, fast.parameters()))


# Python in the module.


def numpy_noise(self, scores):
    return (scores + torch.as_tensor(np.random.rand(*scores.shape)).to(scores) * np.sqrt(2)).softmax(1)


def sampled(self, scores):
    return (scores * random.sample([1, 2, 3, 4], 1)[0]).softmax(1)


def with_a_generator(self, scores):
    return (scores * self.generator.random()).softmax(1)


def with_pythons_random(self, scores):
    return (scores * random.uniform(0, 1) / np.sqrt(scores.size(0))).softmax(1)


def with_a_counter(self, scores):
    self.count += 1
    return nn.functional.dropout(scores / self.count, 0.3).softmax(1)


def with_an_item(self, scores):
    self.largest = scores.max().item()
    return (scores * self.largest).softmax(1)


def with_its_own_modes(self, scores):
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16):
        shift = scores @ scores.T
    return (scores * shift[:, :1]).softmax(1)


def with_a_transform(self, scores):
    return torch.func.vmap(lambda row: row.softmax(0))(scores) * torch.func.grad(lambda x: x.sin().sum())(scores)


def with_a_warning(self, scores):
    warnings.warn("the user's own", DeprecationWarning, stacklevel=1)
    return scores.softmax(1)


def with_retain_grad(self, scores):
    scores.retain_grad()
    return scores.softmax(1)


def with_new_data(self, scores):
    scores.data = scores.data * 2
    return scores.softmax(1)


def with_a_handler(self, scores):
    try:
        return scores.view(5, 5)
    except RuntimeError:
        return scores.softmax(1)


def asks_whether_it_is_compiled(self, scores):
    return scores if torch.compiler.is_compiling() else scores.softmax(1)


def with_state(self, scores):
    self.history.append(scores.detach().max().item())
    self.count += 1
    return nn.functional.dropout(scores / self.count + sum(self.history), 1 / (1 + self.count)).softmax(1)


def with_a_checkpoint(self, scores):
    return checkpoint(lambda given: nn.functional.dropout(given, 0.3), scores, use_reentrant=False).softmax(1)


def with_a_tensor_hook(self, scores):
    self.count += 1
    scores.register_hook(lambda grad: grad * self.count)
    return scores.softmax(1)


def with_a_lazy_layer(self, scores):
    return self.lazy(nn.functional.dropout(scores, 0.3)).softmax(1)


def with_a_branch_on_values(self, scores):
    return scores.softmax(1) if scores.sum() > 0 else scores.sigmoid()


def with_compiled_code(self, scores):
    return torch.compile(lambda given: given.softmax(1), backend="eager", fullgraph=True)(scores)


def with_python(weights):
    model = loop_with(weights=weights)
    model.attention.generator, model.attention.history, model.attention.count = random.Random(1), [], 0
    model.attention.lazy = nn.LazyLinear(7)
    return model


def train_with_python(model):
    random.seed(0), np.random.seed(0)
    return train(model), random.random(), np.random.rand(), model.attention.history, model.attention.count


@pytest.mark.filterwarnings("error::UserWarning:attn_seq2seq")
@pytest.mark.parametrize(
    "weights",
    [with_pythons_random, with_a_counter, with_an_item, with_its_own_modes, with_a_lazy_layer, with_compiled_code],
)
def test_python_that_a_trace_keeps(weights):
    plain, fast = assert_fused(train_with_python, with_python(weights))
    with calls_of(fast.attention) as calls:
        assert_alike(train_with_python, plain, fast)
    assert calls == {"traced": T}


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        (numpy_noise, "NumPy's random"),
        (sampled, "cannot be traced whole" if torch.__version__ < "2.12" else "random"),
        (with_a_generator, "random.Random"),
        (with_a_handler, ""),
        (asks_whether_it_is_compiled, "is_compiling"),
        (with_a_checkpoint, "checkpoint"),
        (with_a_tensor_hook, ""),
        (with_a_transform, ""),
        (with_a_branch_on_values, "test_named_model_stays_yours.py:"),
        (with_a_warning, "cannot be traced whole"),
        (with_retain_grad, "cannot be traced whole"),
        (with_new_data, ""),
    ],
)
def test_python_that_a_trace_would_change_runs_as_written_and_the_other_methods_keep_their_gain(weights, reason, capfd):
    fast, _ = assert_refused(reason, train_with_python, with_python(weights))
    assert found_in(fast.attention) == {"scores", "key projection"}
    assert capfd.readouterr() == ("", "")


def test_a_handler_that_only_a_value_reaches():
    def weights(self, scores):
        try:
            return scores.softmax(1) * torch.linalg.cholesky(scores.sum().view(1, 1))
        except RuntimeError:
            return scores.softmax(1)

    assert_refused("except clause", train, loop_with(weights=weights))


def test_a_step_that_will_not_settle(monkeypatch):
    monkeypatch.setattr(named_step, "_MOST_TRACES", 2)
    assert_refused("it has needed 2 traces, the last because of ", train_with_python, with_python(with_state))


def test_a_failed_assert_is_an_assertion_error_and_leaves_the_modes_as_they_were():
    def weights(self, scores):
        with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16):
            check_finite(scores)  # noqa: F821
        return scores.softmax(1)

    plain, fast = assert_fused(train, loop_with(weights=weights))
    if DEVICE.type == "cpu":  # on a GPU a failure ends the context
        with calls_of(fast.attention) as calls, pytest.raises(AssertionError, match="it is not finite"):
            fast(source().requires_grad_() * torch.nan)
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and not calls
    assert_alike(train, plain, fast)
    assert copy.deepcopy(fast)


# Pytest would rewrite an `assert` that is written here.
exec("def check_finite(x):\n    assert x.isfinite().all(), 'it is not finite'", globals())


def test_an_error_in_a_traced_call_is_not_retried():
    def forward(self, state, encoded):
        self.total.add_(1)
        return Attention.forward(self, state, encoded)[self.rows]

    _, fast = named_twins(loop_with(forward=forward), backend="eager", layers=False)
    fast.cpu().attention.total, fast.attention.rows = torch.zeros(()), torch.arange(3)
    fast(source().cpu())
    fast.attention.rows += 9
    with pytest.raises(IndexError):
        fast(source().cpu())
    assert fast.attention.total == T + 1 and found_in(fast.attention) == ALL_PARTS


def test_an_error_is_not_retried_and_leaves_no_mode_behind():
    def weights(self, scores):
        self.count += 1
        raise KeyError("the user's own")

    _, fast = named_twins(loop_with(weights=weights, count=0))
    with pytest.raises(KeyError, match="the user's own"):
        fast(source())
    assert fast.attention.count == 1 and not torch.overrides.has_torch_function_unary(source())


def test_a_debugger_sees_the_modules_lines():
    def trace(frame, *_):
        seen.add(frame.f_code)

    seen = set()
    plain, fast = assert_fused(train)
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        fast(source())
        assert Attention.hidden.__code__ in seen
        assert_own_code("debugger", train, plain, fast)
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("layers", [True, False])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(Attention, "forward"), (Attention, "hidden"), (nn.Linear, "forward"), (nn.functional, "linear"), (torch, "tanh")],
)
def test_a_function_that_is_patched_after_the_trace(owner, name, layers, monkeypatch):
    plain, fast = named_twins(layers=layers)
    assert_alike(train, plain, fast, ours=())
    assert found_in(fast.attention) == ALL_PARTS
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, halving(getattr(owner, name)))
        assert_alike(train, plain, fast, ours=())
    assert_alike(train, plain, fast, ours=())


@pytest.mark.filterwarnings("ignore:accelerate ")
def test_a_method_that_is_patched_on_an_instance_or_on_tensors_after_the_trace(monkeypatch):
    plain, fast = assert_fused(torch.no_grad()(lambda model: model(source())))
    train(fast)
    for model in (plain, fast):
        model.attention.query.forward = halving(model.attention.query.forward)
    assert_alike(train, plain, fast)
    monkeypatch.setattr(torch.Tensor, "sum", halving(torch.Tensor.sum))
    assert_alike(torch.no_grad()(lambda model: model(source())), plain, fast)


def test_the_users_own_compile_and_its_settings_are_untouched():
    from torch import _dynamo

    graphs, settings = [], _dynamo.config.get_config_copy()
    _, fast = assert_fused(train, loop_with())
    assert _dynamo.config.get_config_copy() == settings and torch.backends.mkldnn.enabled
    assert not _dynamo.eval_frame._debug_get_cache_entry_list(Attention.forward.__code__)
    torch.compile(fast.attention, backend=lambda graph, _: graphs.append(graph) or graph)(source()[:, 0], source())
    assert len(graphs) == 1
    torch.compiler.reset()


@pytest.mark.parametrize("how", ["setting", "environment"])
def test_dynamo_is_disabled(how, monkeypatch):
    from torch import _dynamo

    plain, fast = named_twins(loop_with())
    fast(source(), 1)
    if how == "environment":
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with _dynamo.config.patch(disable=how == "setting"):
        assert_own_code("Dynamo is disabled", train, plain, fast)


@pytest.mark.filterwarnings("error")
def test_the_profiler_with_shapes():
    plain, fast = named_twins(loop_with())
    with torch.profiler.profile(record_shapes=True, acc_events=True):
        assert_alike(train, plain, fast)
    assert found_in(fast.attention) == ALL_PARTS


def test_a_transformer_encoder_keeps_its_fast_path():
    def forward(self, state, encoded):
        padding = (torch.arange(encoded.shape[1], device=DEVICE) > 4).expand(len(encoded), -1)
        return Attention.forward(self, state, self.encoder(encoded, src_key_padding_mask=padding))

    model = loop_with(forward=forward)
    model.attention.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(E, 2, 4, batch_first=True), 1)
    assert_refused("", torch.no_grad()(lambda model: model(source())), model.eval())


def test_a_failed_trace_keeps_no_batch():
    _, fast = named_twins(loop_with(weights=with_a_branch_on_values))
    gc.disable()
    try:
        encoded = source()
        alive = weakref.ref(encoded.untyped_storage())
        with pytest.warns(UserWarning, match="own code"):
            fast(encoded, 2)
        del encoded
        assert alive() is None
    finally:
        gc.enable()


def test_the_process_is_left_as_it_was():
    validates = torch.distributions.Distribution._validate_args
    _, fast = assert_fused(train)
    assert torch.distributions.Distribution._validate_args == validates
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        assert fast.double().attention.key.weight.dtype == torch.float64
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


# Hooks.


@pytest.mark.filterwarnings("ignore:accelerate ")
@pytest.mark.parametrize("layer", ["key", "query", "energy"])
def test_hooks_that_are_added_later_see_every_call(layer):
    def program(model):
        seen = []
        hooked = model.attention.get_submodule(layer)
        with (
            hooked.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)) or 2 * output),
            hooked.register_full_backward_hook(lambda _, grads, upstream: seen.append((grads, upstream))),
        ):
            return train(model), seen

    assert_alike(program, *assert_fused(train))


def test_global_hooks_see_the_children():
    def program(model):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda _, inputs, output: seen.append(output.sum())):
            return train(model), seen

    assert_own_code("a global hook", program, *assert_fused(train))


def test_a_hook_on_the_projected_keys_that_changes_the_gradient():
    def hidden(self, state, encoded):
        keys = self.key(encoded)
        keys.register_hook(torch.sign)
        return torch.tanh(keys + self.query(state)[:, None])

    assert_refused("", train, loop_with(hidden=hidden))


@pytest.mark.parametrize("how", ["kept by a hook", "cached"])
def test_the_gradient_of_the_key_layers_output(how):
    def hidden(self, state, encoded):
        if self.keys is None or how != "cached":
            self.keys = self.key(encoded)
        return torch.tanh(self.keys + self.query(state)[:, None])

    def program(model):
        model.attention.keys = None
        outputs = model(source())
        return torch.autograd.grad(
            loss_of(outputs), model.attention.keys if how == "cached" else model.attention.key.last
        )

    model = loop_with(hidden=hidden)
    model.attention.key.register_forward_hook(lambda layer, _, output: setattr(layer, "last", output))
    plain, fast = named_twins(model)
    for _ in range(3):
        assert_alike(program, plain, fast)
    assert "weighted sum" in found_in(fast.attention)


def test_the_gradient_of_the_weights_is_whole():
    def weights(self, scores):
        self.seen.append(scores.softmax(1))
        return self.seen[-1]

    def program(model):
        model.attention.seen = []
        return torch.autograd.grad(loss_of(model(source())), model.attention.seen)

    assert_fused(program, loop_with(weights=weights))


@pytest.mark.parametrize("layer", ["key", "energy"])
def test_a_parametrisation_that_draws_random_numbers(layer):
    plain, fast = named_twins()
    for model in (plain, fast):
        nn.utils.parametrize.register_parametrization(model.attention.get_submodule(layer), "weight", nn.Dropout(0.3))
    assert_alike(train, plain, fast)
    assert "weighted sum" in found_in(fast.attention)


# Torch's modes and tools.


class Halved(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result / 2 if func is torch.tanh else result


def checkpointed_steps(model, encoded):
    return checkpoint(
        model.step, checkpoint(model.step, encoded.mean(1), encoded, use_reentrant=False), encoded, use_reentrant=False
    )


OWN_CODE = {
    "compile": lambda model, encoded: torch.compile(model, backend="aot_eager", fullgraph=True)(encoded, 2),
    "func": lambda model, encoded: torch.func.grad(lambda given: model.attention(given.mean(1), given).sum())(encoded),
    "make_fx": lambda model, encoded: make_fx(lambda given: model(given, 2))(source())(encoded),
    "symbolic_trace": lambda model, encoded: torch.fx.symbolic_trace(model.attention)(encoded.mean(1), encoded),
    "function mode": lambda model, encoded: _under(Halved(), model, encoded),
    "checkpointed steps": checkpointed_steps,
    "checkpointed loop": lambda model, encoded: checkpoint(model, encoded, use_reentrant=False),
    "export": lambda model, encoded: torch.export.export(model, (source(),)).module()(encoded),
}
if hasattr(torch.jit, "trace"):
    OWN_CODE["jit.trace"] = lambda model, encoded: torch.jit.trace(model, source(), check_trace=False)(encoded)


def _under(context, model, encoded):
    with context:
        return model(encoded)


@pytest.mark.parametrize("name", OWN_CODE)
def test_under_a_tracer_or_a_checkpoint_its_own_code_runs(name):
    torch.compiler.reset()
    plain, fast = named_twins()
    assert_alike(lambda model: train(model, OWN_CODE[name]), plain, fast, ours=())
    assert not found_in(fast.attention)
    assert_alike(train, plain, fast)
    assert found_in(fast.attention) == ALL_PARTS


@pytest.mark.parametrize(
    ("context", "reason"),
    [(Ops, "dispatch mode"), (lambda: torch.compiler.set_stance("fail_on_recompile"), "set_stance")],
    ids=["dispatch mode", "stance"],
)
def test_under_a_dispatch_mode_or_a_stance_its_own_code_runs(context, reason):
    assert_own_code(reason, lambda model: train(model, lambda own, x: _under(context(), own, x)), *assert_fused(train))


def test_a_default_device_keeps_the_gain():
    torch.set_default_device(DEVICE)
    try:
        _, fast = assert_fused(train)
        assert projections(lambda: fast(source())) == 1
    finally:
        torch.set_default_device(None)


def test_reentrant_checkpointing():
    assert_fused(lambda model: train(model, functools.partial(checkpoint, use_reentrant=True)))


def test_a_recurrent_layer_inside_the_named_module():
    class Step(Attention):
        def forward(self, state, encoded):
            return self.gru(super().forward(state, encoded)[None], state[None])[0][0]

    step = Step()
    step.gru = nn.GRU(E, E)
    _, fast = assert_fused(train, Loop(step))
    with our_calls() as counts, calls_of(fast.attention) as calls:
        train(fast)
    assert counts["cell"] == 2 * T and calls == {"traced": T}


def test_several_threads_share_a_model():
    def gradients(model, encoded):
        return torch.autograd.grad(loss_of(model(encoded)), list(model.parameters()))

    plain, fast = named_twins()
    batches = [source(size % 3 + 1, size + 2) for size in range(12)]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(functools.partial(gradients, fast), batches))
    torch.testing.assert_close(got, [gradients(plain, batch) for batch in batches], atol=2e-5, rtol=1e-4)
    assert found_in(fast.attention) == ALL_PARTS


def test_distributed_data_parallel(one_process):
    plain, fast = named_twins()
    replica = nn.parallel.DistributedDataParallel(fast)
    for _ in range(2):  # a parameter without a gradient stops the second iteration
        assert_alike(train, plain, replica_as(fast, replica))
    assert found_in(fast.attention) == ALL_PARTS


def replica_as(model, replica):
    """Called as the replica, with the model's own names for the parameters."""
    replica.named_parameters = model.named_parameters
    return replica


def test_a_sharded_layer_inside_the_named_module(one_process):
    from torch.distributed.fsdp import fully_shard

    plain, fast = named_twins()
    fully_shard(fast.attention.key, mesh=distributed.init_device_mesh(DEVICE.type, (1,)), reshard_after_forward=True)
    encoded = source().requires_grad_()
    for model in (plain, fast):
        loss_of(model(encoded)).backward()
    torch.testing.assert_close(fast.attention.key.weight.grad.full_tensor(), plain.attention.key.weight.grad)
    assert not found_in(fast.attention)


def test_torch_compile_with_graph_breaks():
    torch.compiler.reset()
    plain, fast = named_twins(loop_with(weights=with_a_branch_on_values))
    fast.attention.compile(backend="eager")
    assert_alike(train, plain, fast)
    assert_alike(
        lambda model: train(model, lambda own, x: torch.compile(own, backend="eager")(x, 2)), plain, fast, ours=()
    )


@pytest.mark.filterwarnings("error:accelerate runs")
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_a_parametrised_key_layer(norm):
    model = Loop()
    getattr(nn.utils.parametrizations, norm)(model.attention.key)
    assert_fused(train, model, ALL_PARTS if norm == "weight_norm" else {"weighted sum"})  # the other's weight moves
