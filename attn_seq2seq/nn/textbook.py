"""`AttentionEncoderDecoder` is the textbook encoder-decoder with attention."""

import torch
from torch import Tensor, nn

from ..ops import backends, checks
from ..ops.attention import arguments
from ..ops.attention.arguments import Lengths
from ..ops.attention.memory import AttentionMemory
from ..ops.attention.prepared import AttentionSettings
from . import layers
from .replayed import NamedLoop, Replayable, named_memory, textbook_step
from .steps import GRUStep


class AttentionEncoderDecoder(Replayable):
    """This model has a GRU encoder, and a GRU decoder whose only input is the context C_t.

    The decoder starts from the encoder's last state. At each step its state is the query, and the encoder's
    outputs are the keys and values. With `cuda_graph`, each step on CUDA is replayed from CUDA graphs.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        output_size: int,
        *,
        scale: float = 1.0,
        backend: str = "auto",
        cuda_graph: bool = False,
    ) -> None:
        super().__init__()
        self.scale = arguments.scale(scale)
        self.backend = backends.check_name(backend)
        self._set_cuda_graph(cuda_graph)
        self.encoder = nn.GRU(input_size, hidden_size)
        self.decoder = nn.GRU(hidden_size, hidden_size)
        self.linear = nn.Linear(hidden_size, output_size)

    def forward(self, src: Tensor, trg_len: int, lengths: Lengths | None = None) -> Tensor:
        """Return log-probabilities (trg_len,B,output_size) for `src` (S,B,input_size), padded at its end."""
        checks.floating("src", src)
        if src.dim() != 3 or src.shape[0] == 0 or src.shape[2] != self.encoder.input_size:
            raise ValueError(f"src must have shape (S,B,{self.encoder.input_size}) with S > 0, got {tuple(src.shape)}")
        if not isinstance(trg_len, (int, torch.SymInt)) or trg_len < 0:
            raise ValueError(f"trg_len must be a non-negative integer, got {trg_len!r}")
        lengths = arguments.lengths(lengths, src.shape[1], src.shape[0], src.device)
        encoded, state = self._encode(src, lengths)
        memory = AttentionMemory(encoded, scale=self.scale, lengths=lengths, batch_first=False, backend=self.backend)
        gru = GRUStep(self.decoder, backend=self.backend)
        graphed = self._graphed_step(memory, state)
        states = []
        for _ in range(trg_len):
            found = None if graphed is None else graphed(state=state)
            state = gru(memory.attend(state, need_weights=False)[0], state) if found is None else found[0]
            states.append(state)
        log_probs: Tensor = self.linear(torch.stack(states) if states else state.unsqueeze(0)[:0]).log_softmax(-1)
        return log_probs

    def _graphed_step(self, memory: AttentionMemory, like: Tensor) -> NamedLoop[AttentionSettings] | None:
        if not (self._replays(like) and self._can_fold({"decoder": nn.GRU})):
            return None
        settings, source = named_memory(memory)
        shared = {**source, **layers.cell_weights(self.decoder, 0)._asdict()}
        return NamedLoop(self.replayer, textbook_step, settings, shared)

    def _encode(self, src: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the encoder's outputs, and its state at the end of each source."""
        if lengths is None:
            encoded, last = self.encoder(src)
            return encoded, last.squeeze(0)
        # The encoder runs left to right, so padding changes no earlier output; packing would need a host sync.
        keep = torch.arange(src.shape[0], device=src.device)[:, None] < lengths
        encoded, _ = self.encoder(torch.where(keep[..., None], src, 0.0))
        ends = (keep.sum(0) - 1).clamp(min=0)
        last = encoded.gather(0, ends[None, :, None].expand(1, -1, encoded.shape[2])).squeeze(0)
        return encoded, torch.where(keep[0, :, None], last, 0.0)
