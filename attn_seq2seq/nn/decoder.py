"""`AttentionDecoder` is a GRU decoder around any attention module."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops import backends, checks, gate
from ..ops.attention import arguments
from ..ops.attention.arguments import Lengths
from ..ops.attention.memory import AttentionMemory
from ..ops.cells.affine import Weights
from ..ops.cells.gru import GRU
from ..ops.cells.step import CellLoop
from ..ops.output_loss import output_loss, summed_loss
from . import layers, replayed
from .attention import Attention
from .replayed import DecoderConstants, NamedLoop, Replayable, named_memory
from .steps import call_cell


class DecoderState(NamedTuple):
    """Each step hands this state to the next. Each tensor starts with (B,), or with (B,N) for N beams."""

    hidden: Tensor
    feed: Tensor | None  # the last step's output, with input feeding
    history: Tensor | None  # the attention module's


class _FusedCell:
    """Steps an unhooked `nn.GRUCell` on our kernels. The tokens' share of its gates is formed before the loop."""

    def __init__(self, cell: nn.GRUCell, input_feeding: bool, backend: str) -> None:
        layers.check_whole(cell, "the decoder's cell")
        self._weight = cell.weight_ih
        self._bias = cell.bias_ih
        feed_weight = self._weight[:, cell.input_size - cell.hidden_size :] if input_feeding else None
        self._loop = CellLoop(Weights(cell.weight_hh, cell.bias_hh, feed_weight, None), GRU, backend, "GRU step")

    def read(self, embedded: Tensor) -> Tensor:
        return nn.functional.linear(embedded, self._weight[:, : embedded.shape[-1]], self._bias)

    def step(self, tokens: Tensor, feed: Tensor | None, hidden: Tensor) -> Tensor:
        """Return the new hidden state, for `tokens` from `read`."""
        return self._loop.step((hidden,), feed, tokens)[0]


class _CalledCell:
    """Steps a cell that has hooks or a `forward` of its own, by calling it."""

    def __init__(self, cell: nn.Module) -> None:
        self._cell = cell

    def read(self, embedded: Tensor) -> Tensor:
        return embedded

    def step(self, tokens: Tensor, feed: Tensor | None, hidden: Tensor) -> Tensor:
        return call_cell(self._cell, tokens if feed is None else torch.cat((tokens, feed), -1), (hidden,))[0]


class DecoderMemory(NamedTuple):
    """The steps of one loop share this memory. Callers only pass it on."""

    source: Any  # an AttentionMemory or, with no attention, the one context (B,H)
    cell: _FusedCell | _CalledCell
    graphed: NamedLoop[DecoderConstants] | None = None  # the whole step, with `cuda_graph`


class AttentionDecoder(Replayable):
    """This is Luong et al.'s (2015) decoder. At each step:

        hidden    = GRU([embedding(token), previous output], hidden)
        context   = attention(hidden)
        output    = tanh(W [context, hidden])
        log_probs = log_softmax(V output)

    Args:
        attention: Its `query_size` must be `hidden_size`. With None this is the plain encoder-decoder,
            whose context at every step is the initial hidden state: the encoder's summary of the source.
        input_feeding: If False, the GRU does not get the previous output.
        dropout: Applied to the embeddings and the outputs.
        backend: The GRU step's. The attention module has its own.
        cuda_graph: On CUDA, replay each step from CUDA graphs, forward and backward. Elsewhere it changes nothing.
    """

    def __init__(
        self,
        vocabulary_size: int,
        embedding_size: int,
        hidden_size: int,
        attention: Attention | None = None,
        *,
        input_feeding: bool = True,
        dropout: float = 0.0,
        backend: str = "auto",
        cuda_graph: bool = False,
    ) -> None:
        super().__init__()
        if attention is not None and attention.query_size != hidden_size:
            raise ValueError(f"attention takes queries of size {attention.query_size}, not hidden_size {hidden_size}")
        self.input_feeding = input_feeding
        self.backend = backends.check_name(backend)
        self._set_cuda_graph(cuda_graph)
        self.embedding = nn.Embedding(vocabulary_size, embedding_size)
        self.cell = nn.GRUCell(embedding_size + (hidden_size if input_feeding else 0), hidden_size)
        self.attention = attention
        context_size = hidden_size if attention is None else attention.encoder_size
        self.combine = nn.Linear(context_size + hidden_size, hidden_size, bias=False)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(hidden_size, vocabulary_size)

    def start(
        self,
        encoder_outputs: Tensor,
        hidden: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        keep_mask: Tensor | None = None,
    ) -> tuple[DecoderState, DecoderMemory]:
        """Return `step`'s state and memory, from `encoder_outputs` (B,S,E) and `hidden` (B,H), zero by default."""
        batch, _ = arguments.keys_and_values(encoder_outputs, None, True, "encoder_outputs")
        if hidden is None:
            if self.attention is None:
                raise ValueError("with no attention, hidden is all that the decoder sees of the source; pass it")
            hidden = encoder_outputs.new_zeros(batch, self.cell.hidden_size)
        checks.floating("hidden", hidden, encoder_outputs.device)
        checks.shape("hidden", hidden, {"(B,H)": (batch, self.cell.hidden_size)})
        source: AttentionMemory | Tensor = hidden
        if self.attention is not None:
            source = self.attention.memory(encoder_outputs, lengths=lengths, keep_mask=keep_mask)
        plain = layers.is_plain(self.cell, nn.GRUCell)
        cell = _FusedCell(self.cell, self.input_feeding, self.backend) if plain else _CalledCell(self.cell)
        feed = torch.zeros_like(hidden) if self.input_feeding else None
        return DecoderState(hidden, feed, None), DecoderMemory(source, cell, self._graphed_step(source, hidden))

    def step(
        self, tokens: Tensor, state: DecoderState, memory: DecoderMemory
    ) -> tuple[Tensor, DecoderState, Tensor | None]:
        """Return (log_probs, the next state, weights) for `tokens` (B,), or (B,N) with N beams on one memory."""
        checks.shape("tokens", tokens, {"the state's": tuple(state.hidden.shape[:-1])})
        if memory.graphed is not None and not self._still_serves(memory.graphed):
            memory = memory._replace(graphed=None)
        output, state, weights = self._advance(self._embed(tokens, memory), state, memory)
        return self.output(output).log_softmax(-1), state, weights

    def forward(
        self,
        tokens: Tensor,
        encoder_outputs: Tensor,
        hidden: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        keep_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return log_probs (B,T,vocabulary) and weights (B,T,S), teacher-forced on the input `tokens` (B,T)."""
        start = self.start(encoder_outputs, hidden, lengths=lengths, keep_mask=keep_mask)
        outputs, weights = self._teacher_force(tokens, *start)
        return self.output(outputs).log_softmax(-1), weights

    def loss(
        self,
        tokens: Tensor,
        targets: Tensor,
        encoder_outputs: Tensor,
        hidden: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        keep_mask: Tensor | None = None,
        ignore_index: int = -100,
    ) -> Tensor:
        """Return the summed negative log-likelihood of `targets` (B,T).

        On a CPU it is faster and smaller than computing that from `forward`.
        """
        checks.shape("targets", targets, {"the tokens'": tuple(tokens.shape)})
        start = self.start(encoder_outputs, hidden, lengths=lengths, keep_mask=keep_mask)
        outputs = self._teacher_force(tokens, *start)[0]
        if not layers.is_plain(self.output, nn.Linear):
            return summed_loss(self.output(outputs).flatten(0, 1), targets.flatten(), ignore_index)
        outputs = outputs.flatten(0, 1)
        return output_loss(outputs, self.output.weight, self.output.bias, targets.flatten(), ignore_index)

    def _teacher_force(
        self, tokens: Tensor, state: DecoderState, memory: DecoderMemory
    ) -> tuple[Tensor, Tensor | None]:
        if tokens.dim() != 2 or tokens.shape[0] != state.hidden.shape[0] or tokens.shape[1] == 0:
            batch = state.hidden.shape[0]
            raise ValueError(f"tokens must have shape (B,T) with B = {batch} and T > 0, got {tuple(tokens.shape)}")
        embedded = self._embed(tokens.T, memory).unbind()
        if self.input_feeding or (self.attention is not None and self.attention.has_history):
            outputs = []
            alignment = []
            for projected in embedded:
                output, state, weights = self._advance(projected, state, memory)
                outputs.append(output)
                if weights is not None:
                    alignment.append(weights)
            output = torch.stack(outputs, 1)
            weights = torch.stack(alignment, 1) if alignment else None
        else:  # attention does not feed back, so all steps can attend at once
            states = [state.hidden]
            graphed = None if memory.graphed is None else self._graphed_cell(memory.graphed.constants)
            for projected in embedded:
                found = None if graphed is None else graphed(projected=projected, hidden=states[-1], feed=None)
                states.append(memory.cell.step(projected, None, states[-1]) if found is None else found[0])
            output, weights, _ = self._read(torch.stack(states[1:], 1), None, memory)
        return output, weights

    def _embed(self, tokens: Tensor, memory: DecoderMemory) -> Tensor:
        return memory.cell.read(self.dropout(self.embedding(tokens)))

    def _advance(
        self, projected: Tensor, state: DecoderState, memory: DecoderMemory
    ) -> tuple[Tensor, DecoderState, Tensor | None]:
        found = None if memory.graphed is None else memory.graphed(projected=projected, **state._asdict())
        if found is None:
            hidden = memory.cell.step(projected, state.feed, state.hidden)
            output, weights, history = self._read(hidden, state.history, memory)
        else:
            hidden, output, *attended = found
            weights, history = [*attended, None, None][:2]
        return output, DecoderState(hidden, output if self.input_feeding else None, history), weights

    def _read(
        self, hidden: Tensor, history: Tensor | None, memory: DecoderMemory
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self.attention is None:
            context = replayed.summary_for(hidden, memory.source)
            weights = None
        else:
            context, weights, history = self.attention(hidden, memory.source, history)
        return self.dropout(self.combine(torch.cat((context, hidden), -1)).tanh()), weights, history

    def _graphed_step(self, source: AttentionMemory | Tensor, like: Tensor) -> NamedLoop[DecoderConstants] | None:
        if not self._replays(like):
            return None
        own = {"cell": nn.GRUCell, "combine": nn.Linear, "dropout": nn.Dropout}
        if not self._can_fold(own | replayed.attention_layers(self.attention)):
            return None
        settings, of_source = (None, {"summary": source}) if isinstance(source, Tensor) else named_memory(source)
        convolution = getattr(self.attention, "convolution", None)
        shared = {
            **of_source,
            **self._cell_weights(),
            **replayed.named_parameters("combine", self.combine),
            **replayed.named_parameters("query", getattr(self.attention, "query", None)),
            **replayed.named_parameters("convolution", convolution),
        }
        options = replayed.convolution_options(convolution)
        constants = DecoderConstants(self.backend, self._dropout_rate(), settings, options)
        return NamedLoop(self.replayer, replayed.decoder_step, constants, shared)

    def _still_serves(self, graphed: NamedLoop[DecoderConstants]) -> bool:
        """True if nothing that the graphed step assumes has changed since `start`."""
        return not gate.is_traced() and graphed.is_unedited() and graphed.constants.dropout == self._dropout_rate()

    def _graphed_cell(self, constants: DecoderConstants) -> NamedLoop[DecoderConstants]:
        return NamedLoop(self.replayer, replayed.cell_step, constants, self._cell_weights())

    def _cell_weights(self) -> replayed.Named:
        weight_ih = self.cell.weight_ih if self.input_feeding else None
        return {"weight_hh": self.cell.weight_hh, "bias_hh": self.cell.bias_hh, "weight_ih": weight_ih}

    def _dropout_rate(self) -> float:
        return self.dropout.p if self.dropout.training else 0.0
