"""One small decoder, written twice: on torch's own ops, and as a step for `Replayer` on the package's."""

import torch
from torch import nn
from torch.nn import functional

from attn_seq2seq import Additive, AttentionMemory
from attn_seq2seq.ops.cells.affine import Weights
from attn_seq2seq.ops.cells.embedding import EmbeddingLoop
from attn_seq2seq.ops.cells.linear import LinearLoop
from attn_seq2seq.ops.cells.lstm import LSTM
from attn_seq2seq.ops.cells.step import CellLoop
from attn_seq2seq.replay import Replayer
from machine import DEVICE

WORDS, WIDTH = 7, 8


class ToyDecoder(nn.Module):
    """It has each kind of deferred gradient, and in `gain` one that is not deferred."""

    def __init__(self, backend="eager", dropout=0.0):
        super().__init__()
        self.backend = backend
        self.dropout = dropout
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.cell = nn.LSTMCell(2 * WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH)
        self.energy = nn.Linear(WIDTH, 1, bias=False)
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.replayer = Replayer("the toy step")
        self.to(DEVICE)

    def shared(self, encoded, keep):
        layers = self.embedding, self.cell, self.query, self.energy
        return self.key(encoded), encoded, keep, self.gain, *[p for layer in layers for p in layer.parameters()]

    def each(self, keys, values, keep, gain, table, w_ih, w_hh, b_ih, b_hh, w_query, b_query, vector, *varying):
        token, hidden, memory, context = varying
        embedded = functional.dropout(EmbeddingLoop([table]).step(token, None), self.dropout)
        cell = CellLoop(Weights(w_hh, b_hh, w_ih, b_ih), LSTM, self.backend)
        hidden, memory = cell.step((hidden, memory), torch.cat((embedded, context), 1))
        query = LinearLoop((w_query, b_query), self.backend).step(hidden)
        source = AttentionMemory(keys, values, score=Additive(vector), keep_mask=keep, backend=self.backend)
        context, weights = source.attend(query)
        return hidden, memory, context * gain, weights

    def plain_each(self, keys, values, keep, *rest):
        token, hidden, memory, context = rest[-4:]
        embedded = functional.dropout(self.embedding(token), self.dropout)
        hidden, memory = self.cell(torch.cat((embedded, context), 1), (hidden, memory))
        scores = self.energy((keys + self.query(hidden)[:, None]).tanh())[..., 0]
        weights = scores.masked_fill(~keep, -torch.inf).softmax(-1)
        return hidden, memory, (weights[..., None] * values).sum(1) * self.gain, weights

    def forward(self, tokens, encoded, keep, replay=True):
        """(contexts, weights), each with a leading axis of steps."""
        shared = self.shared(encoded, keep)
        if replay:
            step = self.replayer.start(self.each, shared, trace=(self.backend, self.dropout))
        else:

            def step(*varying):
                return self.plain_each(*shared, *varying)

        state = [encoded.new_zeros(len(tokens), WIDTH) for _ in range(3)]
        contexts, alignment = [], []
        for at in range(tokens.shape[1]):
            *state, weights = step(tokens[:, at], *state)
            contexts.append(state[-1])
            alignment.append(weights)
        return torch.stack(contexts), torch.stack(alignment)


def toy_batch(batch=3, source=5, steps=4):
    """(tokens, encoded, keep)"""
    keep = torch.arange(source) < torch.randint(1, source + 1, (batch, 1))
    encoded = torch.randn(batch, source, WIDTH).to(DEVICE).requires_grad_()
    return torch.randint(WORDS, (batch, steps)).to(DEVICE), encoded, keep.to(DEVICE)


def loss_of(results):
    return sum((x.float() * torch.arange(x.numel(), device=x.device).view(x.shape).cos()).sum() for x in results)


def trained(decoder, batch, replay, seed=0):
    """The results, and the gradients of the parameters and of the encoder's outputs."""
    torch.manual_seed(seed)
    results = decoder(*batch, replay=replay)
    return results, torch.autograd.grad(loss_of(results), [*decoder.parameters(), batch[1]])


def small_leaves(*shapes):
    return [torch.randn(shape).to(DEVICE).requires_grad_() for shape in shapes]
