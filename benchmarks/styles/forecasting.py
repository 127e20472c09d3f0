"""After DA-RNN's decoder: attention inline in a loop of fixed length, over a concatenation of repeated states."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .style import ALL_PARTS, Style, call


class Forecaster(nn.Module):
    def __init__(self, width: int, encoder_width: int) -> None:
        super().__init__()
        joint = nn.Linear(2 * width + encoder_width, encoder_width)
        self.score = nn.Sequential(joint, nn.Tanh(), nn.Linear(encoder_width, 1))
        self.feed = nn.Linear(encoder_width + 1, 1)
        self.lstm = nn.LSTM(1, width)
        self.output = nn.Linear(width + encoder_width, 1)

    def forward(self, encoded: Tensor, history: Tensor) -> tuple[Tensor]:
        """From the encoder's states (B,S,E) and the series so far (B,T), its next value."""
        batch, source, _ = encoded.shape
        hidden = encoded.new_zeros(1, batch, self.lstm.hidden_size)
        cell = encoded.new_zeros(1, batch, self.lstm.hidden_size)
        for step in range(history.size(1)):
            repeated = [state.repeat(source, 1, 1).permute(1, 0, 2) for state in (hidden, cell)]
            pairs = torch.cat((*repeated, encoded), dim=2)
            weights = functional.softmax(self.score(pairs.view(-1, pairs.size(2))).view(-1, source), dim=1)
            context = torch.bmm(weights.unsqueeze(1), encoded)[:, 0, :]
            fed = self.feed(torch.cat((context, history[:, step].unsqueeze(1)), dim=1))
            _, (hidden, cell) = self.lstm(fed.unsqueeze(0), (hidden, cell))
        return (self.output(torch.cat((hidden[0], context), dim=1)),)


def build(
    batch: int = 128, source: int = 40, steps: int = 40, width: int = 64, encoder_width: int = 64, words: int = 1
) -> Style:
    """It has no words."""
    inputs = (torch.randn(batch, source, encoder_width), torch.randn(batch, steps))
    return Style(Forecaster(width, encoder_width), inputs, call, "", ALL_PARTS)
