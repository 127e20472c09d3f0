"""The swaps for the libraries' attention modules share this code."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..nn.layers import has_forward_of, is_torchs_own
from ..ops import compat, gate
from ..ops.attention.memory import AttentionMemory
from ..ops.modes import CAST_BY_AUTOCAST, autocast_dtype, cast, device_type_of
from . import pays, releases
from .base import ClassSwap
from .memories import Score, can_keep_a_memory, kept_memory, make_memory

_FUNCTIONS = ((torch, "tanh"), (torch, "bmm"), (torch, "where"), (functional, "softmax"))  # that a kernel stands for


class AttentionSwap(ClassSwap):
    description = "fused attention, and one gradient of the encoder's outputs per loop"
    digests: ClassVar[dict[str, str]]  # of each method that our path stands for, as released
    folded: ClassVar[dict[str, type[nn.Module]]] = {}  # the layers that a kernel replaces, by their names
    step: ClassVar[tuple[str, str]]  # the full name of the decoder's class, and the method that is one step

    def knows(self, forward: object) -> bool:
        return releases.digest(forward) == self.digests["forward"]

    @classmethod
    def unknown_code(cls, module: nn.Module) -> str | None:
        for name, digest in cls.digests.items():
            is_on_the_instance = name != "forward" and name in vars(module)
            if is_on_the_instance or releases.digest(getattr(type(module), name, None)) != digest:
                return f"its {name} is not that of a release that accelerate knows; name it with attention="
        return None

    @classmethod
    def setting_obstacle(cls, module: Any) -> str | None:
        if compat.has_global_hooks():
            return "a global hook would miss the layers that a kernel replaces"
        for owner, name in _FUNCTIONS:
            if not is_torchs_own(getattr(owner, name), name):
                return f"{owner.__name__}.{name} is patched"
        for name, kind in cls.folded.items():
            layer = module
            for part in name.split("."):
                layer = getattr(layer, part, None)
            if not has_forward_of(layer, kind) or nn.utils.parametrize.is_parametrized(layer):
                return f"its layer {name}, a {type(layer).__name__}, is not plain, so a kernel cannot replace it"
            if compat.has_hooks(layer):
                return f"its layer {name} has a hook, which a kernel could not run"
            if compat.is_managed_by_fsdp(layer):
                return f"FSDP manages its layer {name}"
        return None

    def obstacle_to_attending(
        self, module: nn.Module, keys: Tensor, values: Tensor, mask: Tensor | None, query: Tensor | None
    ) -> str | None:
        """Say why the library's own code should run, if it should: it is quicker, or it would broadcast or promote."""
        if not pays.may_take_attention(self.backend, keys):
            return pays.TOO_SMALL
        obstacle = self.passing_obstacle(module)
        if obstacle is not None:
            return obstacle
        odd = "its tensors are not plain ones, or would be broadcast or promoted"
        if type(keys) is not Tensor or type(values) is not Tensor or keys.dim() != 3 or values.dim() != 3:
            return odd
        if not pays.attention(self.backend, keys, values, bool(self.folded), can_keep_a_memory(keys, values)):
            return pays.why_not(keys)
        if mask is None or query is None or not gate.admits(keys.device, keys, values, mask, query):
            return odd
        batch, source_length, _ = keys.shape
        if query.shape[:1] != (batch,) or mask.shape != (*query.shape[:-1], source_length):
            return odd
        obstacle = self.setting_obstacle(module)
        if obstacle is not None:
            return obstacle
        layers = [module.get_submodule(name) for name, kind in self.folded.items() if kind is nn.Linear]
        return None if _fit(layers, keys, values, query) else odd

    def attend(
        self,
        module: nn.Module,
        keys: Tensor,
        values: Tensor,
        keep_mask: Tensor,
        query: Tensor,
        energy: nn.Linear | None = None,
        location: nn.Linear | None = None,
        features: Tensor | None = None,
        scale: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """Return (context, weights). The mask must be a tensor of our own, since the caller may edit theirs unseen."""
        self.note_taken()
        autocast = autocast_dtype(device_type_of(keys))
        score = Score()
        if energy is not None:
            score = Score(energy.weight, energy.bias, None if location is None else location.weight)
        if can_keep_a_memory(keys, values):
            memory = kept_memory(module, keys, values, score, scale, self.backend)
        else:
            memory = make_memory(keys, values, *score, scale=scale, backend=self.backend)
        if location is not None and location.bias is not None:
            query = query + location.bias
        elif torch.is_grad_enabled() and (energy is not None or autocast is not None or not keys.requires_grad):
            query = query.clone()  # torch's ops would not save it, so the caller may edit it
        if features is not None and features.shape[:2] != keys.shape[:2]:
            features = features.expand(*keys.shape[:2], -1)
        # Under autocast, torch's softmax widens on a GPU and not on a CPU.
        dtype = keys.dtype if autocast is None else autocast if keys.is_cpu else torch.float32
        if torch.is_grad_enabled():
            return _attend_by_halves(memory, query, keep_mask, features, dtype)
        context, weights = memory.attend(query, keep_mask=keep_mask, features=features)
        return context, cast(weights, dtype)


def _attend_by_halves(
    memory: AttentionMemory, query: Tensor, keep_mask: Tensor, features: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Attend by the scores and then their weighted sum, so that the returned weights get their whole gradient."""
    scores = memory.scores(query, keep_mask=keep_mask, features=features)
    weights = cast(torch.where(keep_mask, scores.softmax(-1), 0.0), dtype)  # zeros, not NaN, if nothing is kept
    return memory._sum_of_kept(weights, keep_mask), weights


def _fit(layers: Sequence[Any], keys: Tensor, *others: Tensor) -> bool:
    """True if the folded layers (the energy layer first) and the tensors agree, as they are or under autocast."""
    if not all(gate.admits(keys.device, layer.weight, layer.bias) for layer in layers):
        return False
    if layers and layers[0].weight.shape != (1, keys.shape[2]):
        return False
    dtypes = {tensor.dtype for tensor in (keys, *others, *[layer.weight for layer in layers])}
    if len(dtypes) == 1:
        return keys.is_floating_point()
    return dtypes <= CAST_BY_AUTOCAST and autocast_dtype(keys.device.type) is not None
