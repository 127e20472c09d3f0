"""Find what `accelerate` could speed up in a watched run, and list the settings to try, the likeliest first."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from ..replay import can_replay
from ..swaps import ATTENTION, accelerate, naming, why_left_alone
from ..swaps.base import full_name
from . import discovery
from .discovery import Names
from .runner import Arguments, Runner


class Candidates(NamedTuple):
    has_layers: bool
    has_known_attention: bool
    to_fuse: list[Names]  # each is a value for `attention=`
    to_replay: list[Names]  # likewise. An empty one stands for the steps of the known libraries
    loop_holders: set[str]  # the methods whose attention is inline in a loop
    passed_over: dict[str, str]  # the reason, by the name of the module or method

    def notes(self, applied: Arguments | None) -> list[str]:
        if self.has_layers and not (self.has_known_attention or self.to_fuse):
            return [
                "No attention was found to fuse. It must lie in a module or a method of the model, and read the same "
                "keys at two or more steps."
            ]
        named = (applied or {}).get("attention")
        if self.loop_holders.intersection(named if isinstance(named, list) else [named]):
            return [
                "The name holds a whole loop, so the gain needs that loop's length to stay the same. If it changes, "
                "move the loop's body into a method, and tune again."
            ]
        return []


def find(runner: Runner) -> Candidates:
    calls = runner.watch.calls
    runner.apply(None)
    called = {name: module for name, module in runner.model.named_modules() if name in calls}
    # A layer that is called once, as an encoder's is, would gain nothing whatever the user did.
    left_alone = {name: reason for name in called if calls[name] > 1 and (reason := why_left_alone(called[name]))}
    layers = accelerate(runner.model, attention=False).keys() & called
    known = accelerate(runner.model, layers=False).keys() & called
    found = discovery.discover(runner, known)
    # With no loop there is nothing to defer. A recurrent layer also gains on a single step.
    has_layers = any(calls[name] > 1 or isinstance(called[name], (nn.RNNBase, nn.RNNCellBase)) for name in layers)
    return Candidates(
        has_layers=has_layers,
        has_known_attention=bool(known),
        to_fuse=found.fused,
        to_replay=_steps_to_replay(runner, found.traced),
        loop_holders=runner.watch.steady_reads.loop_holders,
        passed_over=found.passed_over | {name: why for name, why in left_alone.items() if name not in found.taken_over},
    )


def settings(candidates: Candidates, backends: Sequence[str]) -> list[Arguments]:
    """List the settings in the order to try them, each with only the keywords that differ from the defaults."""
    # Within a graph "auto" takes over every call, so a named backend would add nothing.
    replayed = [_on(backends[0], _naming(names) | {"cuda_graph": True}) for names in candidates.to_replay]
    both = list(map(_naming, candidates.to_fuse))
    if candidates.has_known_attention:
        both.append({})
    attention_alone = [{"layers": False} | setting for setting in both]
    layers_alone: list[Arguments] = [{"attention": False} if candidates.has_known_attention else {}]
    groups = [both, attention_alone, layers_alone] if candidates.has_layers else [attention_alone]
    return replayed + [_on(backend, setting) for group in groups for backend in backends for setting in group]


def _steps_to_replay(runner: Runner, traced: list[Names]) -> list[Names]:
    if not can_replay(torch.empty(0, device=runner.devices[0])):
        return []
    methods = runner.watch.steady_reads.methods
    of_libraries = {name for name, method in methods.items() if _is_a_librarys_step(method)}
    of_the_users = [names for names in traced if not of_libraries.issuperset(names)]
    return [[], *of_the_users] if of_libraries else of_the_users


def _is_a_librarys_step(method: naming.Method) -> bool:
    steps = {swap.step for swap in ATTENTION.values()}
    return any((full_name(kind), method.name) in steps for kind in type(method.module).__mro__)


def _naming(names: Names) -> Arguments:
    return {"attention": names[0] if len(names) == 1 else names} if names else {}


def _on(backend: str, setting: Arguments) -> Arguments:
    return setting if backend == "auto" else {"backend": backend} | setting
