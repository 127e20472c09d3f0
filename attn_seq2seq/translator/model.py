"""The network: a bidirectional GRU encoder, and an `AttentionDecoder`."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ..nn import AdditiveAttention, Attention, AttentionDecoder, DotAttention, GeneralAttention, LocationAttention
from .settings import Settings
from .vocabulary import PAD, START


def pad(sequences: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Tokens (B,S) on `device`, and their lengths (B,) on the CPU."""
    width = max(map(len, sequences))
    tokens = torch.tensor([[*sequence, *[PAD] * (width - len(sequence))] for sequence in sequences])
    return tokens.to(device), torch.tensor([len(sequence) for sequence in sequences])


def _attention(kind: str, size: int, backend: str) -> Attention | None:
    match kind:
        case "dot":
            return DotAttention(size, scale=size**-0.5, backend=backend)
        case "general":
            return GeneralAttention(size, size, scale=size**-0.5, backend=backend)
        case "additive":
            return AdditiveAttention(size, size, size, backend=backend)
        case "location":
            return LocationAttention(size, size, size, filters=8, kernel_size=7, backend=backend)
    return None


def check_sizes(weights: dict[str, Tensor], settings: Settings, source_size: int, target_size: int) -> None:
    """Before a `Network` is built: these shapes bound its memory."""
    embedding, hidden = settings.embedding_size, settings.hidden_size
    for name, shape in {
        "embedding.weight": (source_size, embedding),
        "decoder.embedding.weight": (target_size, embedding),
        "decoder.cell.weight_ih": (3 * hidden, embedding + hidden),
        "decoder.output.weight": (target_size, hidden),
    }.items():
        if weights[name].shape != shape:
            raise ValueError(
                f"size mismatch: its vocabularies, embedding_size {embedding} and hidden_size {hidden} "
                f"need {shape} for {name}, which is {tuple(weights[name].shape)}"
            )


class Network(nn.Module):
    def __init__(self, settings: Settings, source_size: int, target_size: int, backend: str) -> None:
        super().__init__()
        embedding, hidden = settings.embedding_size, settings.hidden_size
        self.embedding = nn.Embedding(source_size, embedding)
        self.dropout = nn.Dropout(settings.dropout)
        self.encoder = nn.GRU(embedding, hidden // 2, batch_first=True, bidirectional=True)
        attention = _attention(settings.attention, hidden, backend)
        self.decoder = AttentionDecoder(
            target_size, embedding, hidden, attention, dropout=settings.dropout, backend=backend
        )

    @torch.no_grad()
    def start_from_frequencies(self, targets: Iterable[Sequence[int]]) -> None:
        """Otherwise the decoder saturates to learn the tokens' frequencies, and then learns slowly."""
        bias = self.decoder.output.bias
        counts = torch.tensor([token for target in targets for token in target]).bincount(minlength=len(bias)) + 1
        bias.copy_((counts / counts.sum()).log())

    def encode(self, source: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's outputs (B,S,H), and its summary (B,H): the last state of each direction."""
        embedded = self.dropout(self.embedding(source))
        packed = pack_padded_sequence(embedded, lengths, batch_first=True, enforce_sorted=False)
        with torch.autocast(source.device.type, enabled=False):  # cuDNN would take fp16, whose gradients underflow
            outputs, last = self.encoder(packed)
        return pad_packed_sequence(outputs, batch_first=True)[0], torch.cat((last[0], last[1]), 1)

    def forward(self, source: Tensor, lengths: Tensor, target: Tensor) -> Tensor:
        """The negative log-likelihood of `target` (B,T), summed over its tokens."""
        previous = nn.functional.pad(target[:, :-1], (1, 0), value=START)
        return self.decoder.loss(previous, target, *self.encode(source, lengths), lengths=lengths, ignore_index=PAD)
