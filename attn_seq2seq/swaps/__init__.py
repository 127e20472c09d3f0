"""`accelerate` puts faster code in place of the methods of a user's modules, and `restore` takes it out."""

import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from ..ops import backends
from . import install, joeynmt, layers, naming, rewrite, speechbrain, torchaudio
from .base import ClassSwap, Swap, full_name
from .stored import load_module as _new  # noqa: F401  # pickles of release 0.2 name it

__all__: list[str] = []

Model = nn.Module | Sequence[nn.Module]
LAYERS = {swap.replaces: swap for swap in layers.SWAPS}
ATTENTION = {swap.replaces: swap for library in (joeynmt, speechbrain, torchaudio) for swap in library.SWAPS}


def accelerate(
    model: Model,
    *,
    backend: str = "auto",
    layers: bool = True,
    attention: bool | str | Iterable[str] = True,
    cuda_graph: bool = False,
) -> dict[str, str]:
    """Make the recurrent loops of `model` faster, in place. Its classes, results and `state_dict` stay as they are.

    Args:
        model: A whole network, just its decoder, or a list or tuple of modules. Names then start with the index.
        backend: "auto" takes over each call only where that is faster. "eager", "triton" and "numba" always do.
        layers: Whether torch's own linear layers, embeddings, GRUs and LSTMs are sped up.
        attention: True for the attention of the known libraries, or False for none. A name adds that module or method,
            whatever its class, as in "decoder.attention" or "decoder.decode". So does a list. "" names the model.
        cuda_graph: On CUDA, replay each call of what is named from CUDA graphs. A known library's step needs no name.

    Returns:
        What was done to each submodule or method, by its name. A second call gives only what is new.
    """
    whole = as_one_module(model)
    roots = [whole] if whole is model else list(whole.children())
    if any(isinstance(root, torch.jit.ScriptModule) for root in roots):
        raise TypeError("model is TorchScript, whose code is fixed; accelerate the model that it was made from")
    backends.check_name(backend)
    for option, value in (("layers", layers), ("cuda_graph", cuda_graph)):
        if not isinstance(value, bool):
            raise TypeError(f"{option} must be True or False, got {value!r}")
    named = {} if isinstance(attention, bool) else naming.methods_named(whole, attention, _is_known_attention)
    steps = {
        name: (module, rewrite.NamedStep(backend, own, layers, cuda_graph)) for name, (module, own) in named.items()
    }
    if cuda_graph:
        steps |= _steps_to_replay(whole, named, backend, layers, has_libraries=attention is not False)
    known = (LAYERS if layers else {}) | ({} if attention is False else ATTENTION)
    planned: dict[str, tuple[nn.Module, Swap]] = {}
    for name, module in whole.named_modules():
        swap = known.get(full_name(type(module)))
        if swap and _suits(swap, module) and not install.swap_of(module) and (module, "forward") not in named.values():
            planned[name] = module, swap(backend)
    planned |= {name: (module, step) for name, (module, step) in steps.items() if step.adds_to(module)}
    if isinstance(attention, bool) and not planned and not any(map(install.swap_of, whole.modules())):
        warnings.warn(
            f"accelerate found nothing to speed up in {type(model).__name__}. It knows plain nn.Linear, Embedding, GRU "
            "and LSTM layers, and the attention of a few libraries; name any other attention with attention=",
            stacklevel=2,
        )
    # Nothing is changed until here, where nothing can fail.
    for module, chosen in planned.values():
        install.install(module, chosen)
    for root in roots if steps else ():
        if install.swap_of(root) is None and rewrite.obstacle(root) is None:
            install.install(root, rewrite.LoopBoundary())
    return {name: chosen.description for name, (_, chosen) in planned.items()}


def _steps_to_replay(
    model: nn.Module, named: dict[str, naming.Method], backend: str, layers: bool, has_libraries: bool
) -> dict[str, tuple[nn.Module, rewrite.NamedStep]]:
    """Return the steps that `cuda_graph` adds to those just named: any named before, and the known libraries'."""
    steps = {}
    libraries = dict(swap.step for swap in ATTENTION.values()) if has_libraries else {}
    for path, module in model.named_modules():
        own = [libraries[name] for name in map(full_name, type(module).__mro__) if name in libraries]
        found = {name: rewrite.NamedStep(backend, name, layers, True, is_a_librarys=True) for name in own}
        found |= {
            swap.name: swap.with_graphs() for swap in install.installed(module) if type(swap) is rewrite.NamedStep
        }
        for name, step in found.items():
            if (module, name) not in named.values() and hasattr(module, name) and not rewrite.obstacle(module, name):
                steps[path if name == "forward" else naming.full_path(path, name)] = module, step
    if not steps and not named:
        raise ValueError(
            "cuda_graph=True needs a step to replay, and the model has none of a known library; name yours, as in "
            'attention="decoder.step"'
        )
    return steps


def restore(model: Model) -> None:
    """Undo `accelerate`: every module gets back its exact attributes."""
    for module in as_one_module(model).modules():
        install.remove(module)


def as_one_module(model: object) -> nn.Module:
    """Return the model itself, or a container of its modules, whose names for them start with their index."""
    if isinstance(model, nn.Module):
        return model
    if not isinstance(model, (list, tuple)):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}; a list or tuple of them will do too")
    for index, part in enumerate(model):
        if not isinstance(part, nn.Module):
            raise TypeError(f"model[{index}] must be an nn.Module, got {type(part).__name__}")
    return nn.ModuleList(model)


def swap_for(module: nn.Module) -> type[ClassSwap] | None:
    """Return the swap for the module's class, or for the nearest of its bases."""
    names = map(full_name, type(module).__mro__)
    return next(filter(None, (LAYERS.get(name) or ATTENTION.get(name) for name in names)), None)


def why_left_alone(module: nn.Module) -> str | None:
    """Say why a module of a class that `accelerate` knows, or of a subclass of one, gains nothing as it is now."""
    swap = swap_for(module)
    return None if swap is None else install.obstacle(module) or swap.obstacle(module) or swap.setting_obstacle(module)


def _suits(swap: type[ClassSwap], module: nn.Module) -> bool:
    return install.obstacle(module) is None and swap.obstacle(module) is None


def _is_known_attention(module: nn.Module) -> bool:
    swap = ATTENTION.get(full_name(type(module)))
    return swap is not None and _suits(swap, module)
