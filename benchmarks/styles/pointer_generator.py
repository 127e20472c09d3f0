"""After atulkum/pointer_summarizer: coverage, everything viewed as (B·S,K), and a mask after the softmax."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .style import BOTH_HALVES, Style, call, falling_lengths, padding_mask


class Attention(nn.Module):
    def __init__(self, width: int, encoder_width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, encoder_width)
        self.coverage = nn.Linear(1, encoder_width, bias=False)
        self.energy = nn.Linear(encoder_width, 1, bias=False)

    def forward(
        self, state: Tensor, encoded: Tensor, keys: Tensor, real: Tensor, coverage: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The keys are (B·S,E). `real` (B,S) is 1.0 at words and 0.0 at padding."""
        batch, source, width = list(encoded.size())
        query = self.query(state).unsqueeze(1).expand(batch, source, width).contiguous()
        total = keys + query.view(-1, width)
        total = total + self.coverage(coverage.view(-1, 1))
        scores = self.energy(functional.tanh(total)).view(-1, source)

        masked = functional.softmax(scores, dim=1) * real
        weights = (masked / masked.sum(1, keepdim=True)).unsqueeze(1)
        context = torch.bmm(weights, encoded).view(-1, width)
        weights = weights.view(-1, source)
        return context, weights, coverage.view(-1, source) + weights


class Summariser(nn.Module):
    """The query is the LSTM's two states side by side, so each has half the width."""

    def __init__(self, width: int, encoder_width: int, words: int) -> None:
        super().__init__()
        self.key = nn.Linear(encoder_width, encoder_width, bias=False)
        self.attention = Attention(width, encoder_width)
        self.embedding = nn.Embedding(words, width // 4)
        self.feed = nn.Linear(encoder_width + width // 4, width // 4)
        self.lstm = nn.LSTM(width // 4, width // 2, batch_first=True)
        self.switch = nn.Linear(encoder_width + width + width // 4, 1)
        self.combine = nn.Linear(width // 2 + encoder_width, width // 2)
        self.output = nn.Linear(width // 2, words)

    def forward(self, encoded: Tensor, article: Tensor, real: Tensor, summary: Tensor) -> tuple[Tensor, Tensor]:
        """Each step's probabilities of the words, and its coverage loss."""
        batch, _, encoder_width = encoded.shape
        keys = self.key(encoded.view(-1, encoder_width))
        context = encoded.new_zeros(batch, encoder_width)
        # From zeros, an untrained model's second weights all but equal the coverage, and rounding picks min's gradient.
        coverage = real / real.sum(1, keepdim=True)
        zeros = encoded.new_zeros(1, batch, self.lstm.hidden_size)
        state = (zeros, zeros)
        probabilities, overlaps = [], []
        for tokens in summary.unbind(1):
            fed = self.feed(torch.cat((context, self.embedding(tokens)), 1))
            top, state = self.lstm(fed.unsqueeze(1), state)
            query = torch.cat([part.view(batch, -1) for part in state], 1)
            context, weights, next_coverage = self.attention(query, encoded, keys, real, coverage)
            overlaps.append(torch.min(weights, coverage).sum(1))
            coverage = next_coverage

            generating = torch.sigmoid(self.switch(torch.cat((context, query, fed), 1)))
            logits = self.output(self.combine(torch.cat((top.view(batch, -1), context), 1)))
            generated = generating * functional.softmax(logits, dim=1)
            probabilities.append(generated.scatter_add(1, article, (1 - generating) * weights))
        return torch.stack(probabilities, 1), torch.stack(overlaps, 1)


def build(
    batch: int = 8, source: int = 400, steps: int = 15, width: int = 512, encoder_width: int = 512, words: int = 1000
) -> Style:
    real = (~padding_mask(falling_lengths(batch, source), source)).float()
    article = torch.randint(words, (batch, source))
    inputs = (torch.randn(batch, source, encoder_width), article, real, torch.randint(words, (batch, steps)))
    return Style(Summariser(width, encoder_width, words), inputs, call, "attention", BOTH_HALVES)
