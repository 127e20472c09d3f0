"""After PyTorch's translation tutorial: a small decoder whose step is a method, with the keys projected in it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .style import ALL_PARTS, Style, call


class TutorialAttention(nn.Module):
    def __init__(self, width: int, encoder_width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(encoder_width, width)
        self.energy = nn.Linear(width, 1)

    def forward(self, state: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.energy(torch.tanh(self.query(state) + self.key(encoded)))
        weights = functional.softmax(scores.squeeze(2).unsqueeze(1), dim=-1)
        return torch.bmm(weights, encoded), weights


class TutorialDecoder(nn.Module):
    def __init__(self, width: int, encoder_width: int, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.attention = TutorialAttention(width, encoder_width)
        self.gru = nn.GRU(width + encoder_width, width, batch_first=True)
        self.output = nn.Linear(width, words)
        self.dropout = nn.Dropout(0.1)

    def forward(self, encoded: Tensor, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        tokens = torch.empty(len(encoded), 1, dtype=torch.long, device=encoded.device).fill_(0)
        hidden = hidden.unsqueeze(0)
        logits, alignment = [], []
        for step in range(targets.size(1)):
            own_logits, hidden, weights = self.forward_step(tokens, hidden, encoded)
            logits.append(own_logits)
            alignment.append(weights)
            tokens = targets[:, step].unsqueeze(1)
        return functional.log_softmax(torch.cat(logits, dim=1), dim=-1), torch.cat(alignment, dim=1)

    def forward_step(self, tokens: Tensor, hidden: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        embedded = self.dropout(self.embedding(tokens))
        context, weights = self.attention(hidden.permute(1, 0, 2), encoded)
        top, hidden = self.gru(torch.cat((embedded, context), dim=2), hidden)
        return self.output(top), hidden, weights


def build(
    batch: int = 32, source: int = 20, steps: int = 20, width: int = 128, encoder_width: int = 128, words: int = 3000
) -> Style:
    encoded = torch.randn(batch, source, encoder_width)
    inputs = (encoded, torch.randn(batch, width).tanh(), torch.randint(words, (batch, steps)))
    return Style(TutorialDecoder(width, encoder_width, words), inputs, call, "forward_step", ALL_PARTS)
