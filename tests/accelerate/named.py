"""A user's own attention in a loop, and its comparison with a twin in which it is named."""

import collections
import contextlib
import copy
import functools
import warnings

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from twins import NAMED, assert_alike, trained

from attn_seq2seq import accelerate
from attn_seq2seq.swaps.install import swap_of
from attn_seq2seq.swaps.naming import every_method
from attn_seq2seq.swaps.rewrite import found_in
from machine import DEVICE

B, S, E, K, T = 3, 7, 12, 10, 4
ALL_PARTS = {"scores", "weighted sum", "key projection"}


class Attention(nn.Module):
    """Each method is a place where a test puts something unusual."""

    def __init__(self):
        super().__init__()
        self.key, self.query, self.energy = nn.Linear(E, K), nn.Linear(E, K), nn.Linear(K, 1)

    def hidden(self, state, encoded):
        return torch.tanh(self.key(encoded) + self.query(state)[:, None])

    def scores(self, state, encoded):
        return self.energy(self.hidden(state, encoded)).squeeze(2)

    def weights(self, scores):
        return scores.softmax(1)

    def forward(self, state, encoded):
        weights = self.weights(self.scores(state, encoded))
        return (weights[..., None] * encoded).sum(1)


class Loop(nn.Module):
    def __init__(self, attention=None):
        super().__init__()
        self.attention = attention or Attention()
        self.cell = nn.GRUCell(E, E)

    def step(self, state, encoded):
        return self.cell(self.attention(state, encoded), state)

    def forward(self, encoded, steps=T):
        states = [encoded.mean(1)]
        for _ in range(steps):
            states.append(self.step(states[-1], encoded))
        return torch.stack(states[1:])


def loop_with(**methods):
    return Loop(type("Unusual", (Attention,), methods)())


def halving(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) / 2)


def source(batch=B, length=S):
    return torch.randn(batch, length, E, device=DEVICE)


def named_twins(model=None, name="attention", backend=NAMED, **options):
    """(untouched, accelerated)"""
    plain = (model or Loop()).to(DEVICE)
    fast = copy.deepcopy(plain)
    assert name in accelerate(fast, attention=name, backend=backend, **options)
    return plain, fast


def train(model, run=None):
    encoded = source().requires_grad_()
    return trained(model, encoded, run=run), encoded.grad


def found_by_name(model, name):
    return found_in(*every_method(model)[name])


def assert_fused(program, model=None, parts=ALL_PARTS, **tolerances):
    """The same as untouched, twice over, with just these parts found."""
    plain, fast = named_twins(model)
    for _ in range(2):
        assert_alike(program, plain, fast, ours=(), **tolerances)
    assert found_in(fast.attention) == set(parts)
    return plain, fast


@contextlib.contextmanager
def calls_of(module, method="forward"):
    """Counts a named step's calls: under "traced", or under the reason why its own code ran."""
    step, calls = swap_of(module, method), collections.Counter()
    step.listener = lambda reason: calls.update([reason])
    step.on_traced_call = lambda *_: calls.update(["traced"])
    try:
        yield calls
    finally:
        step.listener = step.on_traced_call = None


def assert_own_code(reason, program, plain, fast):
    """The same as untouched, with the user's own code at every call, and for this reason."""
    with calls_of(fast.attention) as calls:
        assert_alike(program, plain, fast, ours=())
    assert calls and all(reason in given for given in calls), calls


def assert_refused(reason, program, model):
    """As `assert_own_code`, once tracing has been tried, and with one warning."""
    plain, fast = named_twins(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_alike(program, plain, fast, ours=())
        assert_own_code(reason, program, plain, fast)
    (message,) = [str(each.message) for each in caught if "accelerate" in str(each.message)]
    assert reason in message
    return fast, message


def profiled(run):
    """The ops and the allocations. A dispatch mode would count them too, but makes a named step run its own code."""
    with profile(
        activities=[ProfilerActivity.CPU], record_shapes=True, profile_memory=True, acc_events=True
    ) as profiler:
        run()
    return profiler.profiler.kineto_results.events()


def count_ops(run, name, shape):
    """The calls of this op that have an input of this shape."""
    return sum(event.name() == f"aten::{name}" and list(shape) in event.shapes() for event in profiled(run))


def projections(run):
    return count_ops(run, "addmm", (B * S, E))


@contextlib.contextmanager
def counting_traces():
    """A list that gets each graph that Dynamo makes."""
    from attn_seq2seq.swaps.rewrite import tracer

    made, program = [], tracer.Program
    tracer.traces_of.cache_clear()

    class Counted(program):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(self)

    tracer.Program = Counted
    try:
        yield made
    finally:
        tracer.Program = program
