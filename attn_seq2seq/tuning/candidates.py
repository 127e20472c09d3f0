"""What `accelerate` could speed up in a watched run, and the settings to try, the likeliest first."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from ..swaps import accelerate, why_left_alone
from . import discovery
from .runner import Arguments, Runner


class Candidates(NamedTuple):
    has_layers: bool
    has_known_attention: bool
    namings: list[list[str]]  # each is a value for `attention=`
    passed_over: dict[str, str]  # the reason, by the module's name

    def notes(self) -> list[str]:
        if not self.has_layers or self.has_known_attention or self.namings:
            return []
        return ["No attention was found to fuse. It must lie in a module that run calls at two or more steps."]


def find(runner: Runner) -> Candidates:
    calls = runner.watch.calls
    runner.apply(None)
    called = {name: module for name, module in runner.model.named_modules() if name in calls}
    passed_over = {name: reason for name, module in called.items() if (reason := why_left_alone(module))}
    layers = accelerate(runner.model, attention=False).keys() & called
    known = accelerate(runner.model, layers=False).keys() & called
    namings, reasons = discovery.discover(runner, known)
    # With no loop there is nothing to defer. A recurrent layer also gains on a single step.
    has_layers = any(calls[name] > 1 or isinstance(called[name], (nn.RNNBase, nn.RNNCellBase)) for name in layers)
    return Candidates(has_layers, bool(known), namings, reasons | passed_over)


def settings(candidates: Candidates, backends: Sequence[str]) -> list[Arguments]:
    """Each has only the keywords that differ from `accelerate`'s defaults."""
    both: list[Arguments] = [{"attention": names[0] if len(names) == 1 else names} for names in candidates.namings]
    if candidates.has_known_attention:
        both.append({})
    attention_alone = [{"layers": False} | setting for setting in both]
    layers_alone: list[Arguments] = [{"attention": False} if candidates.has_known_attention else {}]
    groups = [both, attention_alone, layers_alone] if candidates.has_layers else [attention_alone]
    return [_on(backend, setting) for group in groups for backend in backends for setting in group]


def _on(backend: str, setting: Arguments) -> Arguments:
    return setting if backend == "auto" else {"backend": backend} | setting
