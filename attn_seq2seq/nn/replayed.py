"""Express the decoders' steps as functions of tensors alone, which is what `cuda_graph=True` replays."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from attn_seq2seq_kernels.interface import Source

from ..ops import compat, gate
from ..ops.attention.memory import AttentionMemory, put_together, take_apart
from ..ops.attention.prepared import AttentionSettings
from ..ops.cells.affine import Weights
from ..ops.cells.gru import GRU
from ..ops.cells.linear import LinearLoop
from ..ops.cells.step import CellLoop
from ..replay import Replayer, ReplayLoop, can_replay
from . import layers
from .attention import (
    AdditiveAttention,
    Attended,
    Attention,
    DotAttention,
    GeneralAttention,
    LocationAttention,
    attend_by_location,
    attend_with_coverage,
    attend_without_history,
)

Named = Mapping[str, Any]  # tensors by name; one that is absent is None
Constants = TypeVar("Constants", bound=Hashable)
NamedStep = Callable[[Constants, Named], tuple[Tensor, ...]]  # of its constants and its tensors
_KNOWN_ATTENTION = (DotAttention, GeneralAttention, AdditiveAttention, LocationAttention)


class Replayable(nn.Module):
    """Modules with the option `cuda_graph` derive from this."""

    cuda_graph = False  # as in a pickle from before the option

    def _set_cuda_graph(self, cuda_graph: bool) -> None:
        self.cuda_graph = cuda_graph
        if cuda_graph:
            _ = self.replayer  # now, so that `DataParallel`'s replicas share it

    @functools.cached_property
    def replayer(self) -> Replayer:
        """Return the `Replayer` that owns the step's graphs."""
        return Replayer(f"{type(self).__name__}'s step")

    def _replays(self, like: Tensor) -> bool:
        return self.cuda_graph and not gate.is_traced() and can_replay(like)

    def _can_fold(self, kinds: Mapping[str, type[nn.Module]]) -> bool:
        """True if a graph may stand in for calls of these layers, given by their paths. Warns once if not."""
        for path, kind in kinds.items():
            layer = self.get_submodule(path)
            if not _is_plain(layer, kind):
                self.replayer.log.warn(f"its {path} has hooks or a forward of its own")
                return False
            layers.check_whole(layer, path)
        return True


def _is_plain(layer: nn.Module, kind: type[nn.Module]) -> bool:
    if kind is Attention:
        return type(layer) in _KNOWN_ATTENTION and "forward" not in vars(layer) and not compat.has_hooks(layer)
    return layers.is_plain(layer, kind) and getattr(layer, "padding_mode", "zeros") == "zeros"


class NamedLoop(Generic[Constants]):
    """A `NamedLoop` replays one loop of a step whose tensors go by name. Which are absent may change at each step."""

    def __init__(self, replayer: Replayer, step: NamedStep[Constants], constants: Constants, shared: Named) -> None:
        self.constants = constants
        self._replayer = replayer
        self._step = step
        self._absent = tuple([name for name, tensor in shared.items() if tensor is None])
        self._shared = {name: tensor for name, tensor in shared.items() if tensor is not None}
        self._stamp = gate.Stamp(self._shared.values()) if all(map(gate.is_ordinary, self._shared.values())) else None
        self._loops: dict[tuple[str, ...], ReplayLoop] = {}

    def is_unedited(self) -> bool:
        """True if the shared tensors are as they were when the loop began."""
        return self._stamp is not None and self._stamp.holds()

    def __call__(self, **varying: Tensor | None) -> tuple[Tensor, ...] | None:
        """Replay one step, or return None if it has no graph: the caller's own loop then defers gradients."""
        present = {name: tensor for name, tensor in varying.items() if tensor is not None}
        names = tuple(present)
        loop = self._loops.get(names)
        if loop is None:
            absent = *self._absent, *[name for name in varying if name not in present]
            trace = self._step, self.constants, (*self._shared, *names), absent
            each = functools.partial(_call_with_names, *trace)
            loop = self._loops[names] = self._replayer.start(each, list(self._shared.values()), trace)
        return loop(*present.values()) if loop.may_replay(present[names[0]]) else None


def _call_with_names(
    step: NamedStep[Constants], constants: Constants, names: Sequence[str], absent: Sequence[str], *tensors: Tensor
) -> tuple[Tensor, ...]:
    return step(constants, dict.fromkeys(absent) | dict(zip(names, tensors, strict=True)))


def named_memory(memory: AttentionMemory) -> tuple[AttentionSettings, Named]:
    settings, source = take_apart(memory)
    return settings, source._asdict()


def _memory(settings: AttentionSettings, given: Named) -> AttentionMemory:
    return put_together(settings, Source(*[given[name] for name in Source._fields]))


# `AttentionEncoderDecoder`.


def textbook_step(settings: AttentionSettings, given: Named) -> tuple[Tensor, ...]:
    """Return the new state after one step of `AttentionEncoderDecoder`."""
    context, _ = _memory(settings, given).attend(given["state"], need_weights=False)
    weights = Weights(*[given[name] for name in Weights._fields])
    return CellLoop(weights, GRU, settings.backend).step((given["state"],), context)


# `AttentionDecoder`.


class DecoderConstants(NamedTuple):
    backend: str
    dropout: float
    attention: AttentionSettings | None
    convolution: tuple[tuple[str, object], ...]  # its options, for location attention


def attention_layers(attention: Attention | None) -> dict[str, type[nn.Module]]:
    """Return the layers that a step of the decoder's attention calls, by path."""
    kinds: dict[str, type[nn.Module]] = {} if attention is None else {"attention": Attention}
    if isinstance(attention, (AdditiveAttention, LocationAttention)):
        kinds["attention.query"] = nn.Linear
    if isinstance(attention, LocationAttention):
        kinds["attention.convolution"] = nn.Conv1d
    return kinds


def named_parameters(name: str, layer: nn.Module | None) -> Named:
    """Return a layer's weight and bias by name. Both are None if the layer is."""
    return {f"{name}_{part}": None if layer is None else getattr(layer, part) for part in ("weight", "bias")}


def convolution_options(convolution: nn.Conv1d | None) -> tuple[tuple[str, object], ...]:
    names = () if convolution is None else ("stride", "padding", "dilation", "groups")
    return tuple([(name, getattr(convolution, name)) for name in names])


def cell_step(constants: DecoderConstants, given: Named) -> tuple[Tensor, ...]:
    """Return the new hidden state after one step of the decoder's cell."""
    hidden = given["hidden"]
    feed_weight = None if given["feed"] is None else given["weight_ih"][:, -hidden.shape[-1] :]
    cell = CellLoop(Weights(given["weight_hh"], given["bias_hh"], feed_weight, None), GRU, constants.backend)
    return cell.step((hidden,), given["feed"], given["projected"])


def decoder_step(constants: DecoderConstants, given: Named) -> tuple[Tensor, ...]:
    """Run one decoder step. Return the hidden state and the output, then any attention weights and history."""
    (hidden,) = cell_step(constants, given)
    attended: Sequence[Tensor | None] = ()
    if constants.attention is None:
        context = summary_for(hidden, given["summary"])
    else:
        context, *attended = _attend(constants, _memory(constants.attention, given), hidden, given)
    output = _linear(constants, given, "combine", torch.cat((context, hidden), -1)).tanh()
    return hidden, functional.dropout(output, constants.dropout), *[part for part in attended if part is not None]


def summary_for(hidden: Tensor, summary: Tensor) -> Tensor:
    """Return the context of a decoder with no attention, repeated for each of its beams."""
    return (summary if hidden.dim() == 2 else summary.unsqueeze(1).expand_as(hidden)).to(hidden.dtype)


def _attend(constants: DecoderConstants, memory: AttentionMemory, hidden: Tensor, given: Named) -> Attended:
    query = hidden if given["query_weight"] is None else _linear(constants, given, "query", hidden)
    if given["feature_weight"] is None:
        return attend_without_history(query, memory)
    if given["convolution_weight"] is None:
        return attend_with_coverage(query, memory, given["history"])
    parameters = {"weight": given["convolution_weight"], "bias": given["convolution_bias"]}
    convolve = functools.partial(functional.conv1d, **parameters, **dict(constants.convolution))
    return attend_by_location(query, memory, given["history"], convolve)


def _linear(constants: DecoderConstants, given: Named, name: str, inputs: Tensor) -> Tensor:
    return LinearLoop((given[f"{name}_weight"], given[f"{name}_bias"]), constants.backend).step(inputs)
