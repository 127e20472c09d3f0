"""After NVIDIA's Tacotron 2 decoder: its state on `self`, weights summed in place, and a mask through `.data`."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .style import BOTH_HALVES, Style, call, falling_lengths, padding_mask

_FILTERS = 32
_KERNEL = 31


class LocationSensitiveAttention(nn.Module):
    def __init__(self, width: int, encoder_width: int, key_width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, key_width, bias=False)
        self.key = nn.Linear(encoder_width, key_width, bias=False)
        self.energy = nn.Linear(key_width, 1, bias=False)
        self.convolution = nn.Conv1d(2, _FILTERS, _KERNEL, padding=_KERNEL // 2, bias=False)
        self.location = nn.Linear(_FILTERS, key_width, bias=False)

    def forward(
        self, hidden: Tensor, encoded: Tensor, keys: Tensor, history: Tensor, padding: Tensor
    ) -> tuple[Tensor, Tensor]:
        location = self.location(self.convolution(history).transpose(1, 2))
        scores = self.energy(torch.tanh(self.query(hidden.unsqueeze(1)) + location + keys)).squeeze(-1)
        scores.data.masked_fill_(padding, -float("inf"))
        weights = functional.softmax(scores, dim=1)
        return torch.bmm(weights.unsqueeze(1), encoded).squeeze(1), weights


class Synthesiser(nn.Module):
    """The prenet has a quarter of the cells' width, and the keys an eighth."""

    def __init__(self, width: int, encoder_width: int, bands: int) -> None:
        super().__init__()
        narrow = width // 4
        self.prenet = nn.ModuleList([nn.Linear(bands, narrow, bias=False), nn.Linear(narrow, narrow, bias=False)])
        self.attention_cell = nn.LSTMCell(narrow + encoder_width, width)
        self.attention = LocationSensitiveAttention(width, encoder_width, max(width // 8, 16))
        self.decoder_cell = nn.LSTMCell(width + encoder_width, width)
        self.output = nn.Linear(width + encoder_width, bands)
        self.gate = nn.Linear(width + encoder_width, 1)

    def start(self, encoded: Tensor, padding: Tensor) -> None:
        batch, source, encoder_width = encoded.shape
        states = [encoded.new_zeros(batch, self.decoder_cell.hidden_size) for _ in range(4)]
        self.attention_hidden, self.attention_memory, self.decoder_hidden, self.decoder_memory = states
        self.weights = encoded.new_zeros(batch, source)
        self.summed = encoded.new_zeros(batch, source)
        self.context = encoded.new_zeros(batch, encoder_width)
        self.encoded = encoded
        self.keys = self.attention.key(encoded)
        self.padding = padding

    def decode(self, frame: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        state = self.attention_hidden, self.attention_memory
        self.attention_hidden, self.attention_memory = self.attention_cell(torch.cat((frame, self.context), -1), state)
        self.attention_hidden = functional.dropout(self.attention_hidden, 0.1, self.training)

        history = torch.cat((self.weights.unsqueeze(1), self.summed.unsqueeze(1)), dim=1)
        self.context, self.weights = self.attention(
            self.attention_hidden, self.encoded, self.keys, history, self.padding
        )
        self.summed += self.weights

        fed = torch.cat((self.attention_hidden, self.context), -1)
        self.decoder_hidden, self.decoder_memory = self.decoder_cell(fed, (self.decoder_hidden, self.decoder_memory))
        self.decoder_hidden = functional.dropout(self.decoder_hidden, 0.1, self.training)
        features = torch.cat((self.decoder_hidden, self.context), dim=1)
        return self.output(features), self.gate(features), self.weights

    def forward(self, encoded: Tensor, padding: Tensor, frames: Tensor) -> tuple[Tensor, ...]:
        """The frames are (B, T times the bands). Gives the next frames, the stop gates and the weights."""
        frames = frames.view(len(frames), -1, self.output.out_features).transpose(0, 1)
        for layer in self.prenet:
            frames = functional.dropout(functional.relu(layer(frames)), 0.5, training=True)
        self.start(encoded, padding)
        return tuple(map(torch.stack, zip(*[self.decode(frames[step]) for step in range(len(frames))], strict=True)))


def build(
    batch: int = 16, source: int = 120, steps: int = 20, width: int = 1024, encoder_width: int = 512, words: int = 80
) -> Style:
    padding = padding_mask(falling_lengths(batch, source), source)
    inputs = (torch.randn(batch, source, encoder_width), padding, torch.randn(batch, steps * words))
    return Style(Synthesiser(width, encoder_width, words), inputs, call, "decode", BOTH_HALVES)
