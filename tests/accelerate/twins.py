"""A user's decoder, and the comparison of a model with its accelerated twin."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from attn_seq2seq import accelerate
from machine import DEVICE

WIDTH, WORDS = 8, 7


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


def twins(model, backend="auto", device=DEVICE):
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


def assert_alike(program, plain, fast, atol=2e-5, rtol=1e-4):
    """`program(model)` gives the same for both, in the same dtypes, and draws the same random numbers."""
    found = []
    for model in (fast, plain):
        torch.manual_seed(1)
        found.append((program(model), torch.rand(4, device=DEVICE)))
    torch.testing.assert_close(*found, atol=atol, rtol=rtol)
