"""A user's decoder, and the comparison of a model with its accelerated twin."""

import collections
import contextlib
import copy
import functools
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from attn_seq2seq import AttentionMemory, accelerate
from attn_seq2seq.ops.cells.embedding import EmbeddingNode
from attn_seq2seq.ops.cells.linear import LinearNode
from attn_seq2seq.ops.cells.step import Kernels
from attn_seq2seq.swaps.attention import AttentionSwap
from machine import DEVICE, HAS_GPU, HAS_NUMBA, HAS_TRITON

WIDTH, WORDS = 8, 7
# "auto" steps aside at such sizes, and a test of our path would then pass on torch's code.
NAMED = ("triton" if HAS_TRITON else "eager") if HAS_GPU else ("numba" if HAS_NUMBA else "eager")
LAYERS = ("linear", "embedding", "cell")
_OUR_PATHS = {
    "linear": (LinearNode, "forward"),
    "embedding": (EmbeddingNode, "forward"),
    "cell": (Kernels, "run_gates"),
    "attention": (AttentionSwap, "attend"),
}


class Decoder(nn.Module):
    """Every kind of layer that `accelerate` knows, called at each step, and two that are called once."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.embedding, self.keys = nn.Embedding(WORDS, width), nn.Linear(width, width)
        self.encoder = nn.GRU(width, width, batch_first=True)
        self.gru_cell, self.lstm_cell = nn.GRUCell(width, width), nn.LSTMCell(width, width, bias=False)
        self.gru, self.lstm = nn.GRU(width, width, 2, batch_first=True), nn.LSTM(width, width, 2)
        self.output, self.dropout = nn.Linear(width, WORDS), nn.Dropout(0.2)

    def step(self, embedded, keys, state):
        first, second, third, fourth = state
        first = self.gru_cell(embedded + keys.mean(1), first)
        second = self.lstm_cell(self.dropout(first), second)
        output, third = self.gru(second[0][:, None], third)
        output, fourth = self.lstm(output.transpose(0, 1), fourth)
        return self.output(output[0]).relu_(), (first, second, third, fourth)

    def forward(self, tokens, call=lambda step, *inputs: step(*inputs)):
        embedded = self.embedding(tokens)
        keys, state, outputs = self.keys(self.encoder(embedded)[0]), (None,) * 4, []
        for step_input in embedded.unbind(1):
            output, state = call(self.step, step_input, keys, state)
            outputs.append(output)
        return torch.stack(outputs)


def tokens(batch=2, steps=3, device=DEVICE):
    return torch.randint(WORDS, (batch, steps), device=device)


def twins(model, backend=NAMED, device=DEVICE):
    """(untouched, accelerated)"""
    plain, fast = model.to(device), copy.deepcopy(model).to(device)
    assert accelerate(fast, backend=backend)
    return plain, fast


def loss_of(outputs):
    wanted = [output for output in tree_leaves(outputs) if output.requires_grad]
    return sum(
        (each.float() * torch.arange(each.numel()).to(each.device).view(each.shape).cos()).sum() for each in wanted
    )


def trained(model, *inputs, run=None):
    """The outputs, and each parameter's gradient."""
    model.zero_grad()
    outputs = model(*inputs) if run is None else run(model, *inputs)
    loss_of(outputs).backward()
    return outputs, {name: parameter.grad for name, parameter in model.named_parameters()}


@contextlib.contextmanager
def our_calls():
    """Counts the calls that take our path, by kind."""
    counts = collections.Counter()

    def counted(kind, function):
        @functools.wraps(function)
        def call(*arguments, **options):
            counts[kind] += 1
            return function(*arguments, **options)

        return call

    with contextlib.ExitStack() as stack:
        for kind, (owner, name) in _OUR_PATHS.items():
            stack.enter_context(mock.patch.object(owner, name, counted(kind, getattr(owner, name))))
        yield counts


def record_memories(monkeypatch):
    """A list that gets the memory of each fused step, whether that is whole or in halves."""

    def recorded(method):
        return lambda memory, *arguments, **options: memories.append(memory) or method(memory, *arguments, **options)

    memories = []
    for name in ("attend", "scores"):
        monkeypatch.setattr(AttentionMemory, name, recorded(getattr(AttentionMemory, name)))
    return memories


def assert_alike(program, plain, fast, atol=2e-5, rtol=1e-4, ours=None):
    """`program(model)` gives the same for both, in the same dtypes, and draws the same random numbers.

    `ours` names the kinds of call that must take our path; by default, any one.
    """

    def outcome(model):
        torch.manual_seed(1)
        return program(model), torch.rand(4, device=DEVICE)

    with our_calls() as counts:
        got = outcome(fast)
    torch.testing.assert_close(got, outcome(plain), atol=atol, rtol=rtol)
    assert counts if ours is None else set(ours) <= set(counts), f"our path ran only for {dict(counts)}"


def drop_failed_backward():
    """Torch's engine keeps the tasks of a failed pass until the next pass. At exit, they can crash it."""
    torch.ones((), requires_grad=True).neg().backward()
