"""Count what an accelerated model runs, and print that for `explain`."""

import collections
import dataclasses
from collections.abc import Collection

import torch
from torch import nn

from ..ops import backends
from ..swaps import install, why_left_alone
from ..swaps.base import Swap
from . import tallies
from .precision import precision_of
from .report import describe_conditions, wrap
from .runner import Runner
from .tallies import RunTallies, StepTally, Tally

_TIED = " and "  # between the names of layers that share a weight
_NEVER_CALLED = "not called"
_NEVER_REACHED = "not called, unless within a traced step or under torch.compile"
_REPLAYED = "within a replayed step, where calls cannot be counted"
_ABSORBED = "absorbed by fused attention or a traced step"


@dataclasses.dataclass(repr=False)
class Explanation:
    """`explain` returns this, which prints as text. It holds no tensor and no module."""

    conditions: str
    steps: dict[str, StepTally]  # by the name that `attention=` takes
    modules: dict[str, Tally]  # by the name of the layer, or of the library's attention
    backends: dict[str, str]  # by either name
    not_put_back: dict[str, str]  # the reason, by the attribute's path

    def __repr__(self) -> str:
        sections = [[self.conditions], *map(self._step_lines, self.steps), self._module_lines()]
        if not self.steps and not self.modules:
            sections.append(["Nothing in the model is accelerated. Call accelerate or autotune first."])
        sections.append([f"Not put back: {path}: {reason}" for path, reason in self.not_put_back.items()])
        return "\n\n".join("\n".join(map(wrap, section)) for section in sections if section)

    def _step_lines(self, name: str) -> list[str]:
        step = self.steps[name]
        if not step.traced.calls:
            return [f"{_label(name)}: {_NEVER_REACHED}"]
        lines = [f"{_label(name)}: {_describe(step.traced, 'traced', self.backends[name])}"]
        if step.traced.taken:
            lines += [f"  {part}: {_describe(tally, 'fused')}" for part, tally in step.parts.items()]
            lines.append(f"  CUDA graphs: {_describe(step.replayed, 'replayed')}")
        return lines

    def _module_lines(self) -> list[str]:
        names = collections.defaultdict(list)
        for name, tally in self.modules.items():
            names[_describe(tally, "taken over", self.backends[name])].append(_label(name))
        return [f"{', '.join(alike)}: {text}" for text, alike in names.items()]


def explain_run(runner: Runner) -> Explanation:
    """Count one run of the model as the caller gave it, once that has traced and captured all that it will."""
    runner.inspect()
    runner.warm_up(runner.put_back)
    runner.put_back()
    with tallies.counting(runner.model) as counted:
        has_gradients = bool(runner.run_once().gradients)
    device = runner.devices[0]
    chosen = {
        tallies.name_of(path, swap): _backend_of(swap, module, device)
        for path, module in runner.model.named_modules()
        for swap in install.installed(module)
        if swap.description
    }
    modules = _modules_to_list(runner, counted, chosen) if chosen else {}
    within_steps = " or ".join(sorted({chosen[name] for name in counted.steps}))
    return Explanation(
        conditions=describe_conditions(device, precision_of(runner.model, device, runner.watch.dtypes), has_gradients),
        steps=counted.steps,
        modules=modules,
        backends={name: chosen.get(name.partition(_TIED)[0], within_steps) for name in (*counted.steps, *modules)},
        not_put_back=dict(runner.not_put_back),
    )


def _modules_to_list(runner: Runner, counted: RunTallies, swapped: Collection[str]) -> dict[str, Tally]:
    """Return the tallies, with the untouched model's calls that reached no swap added. Tied layers share an entry."""
    tied = collections.defaultdict(list)
    for name, tally in counted.modules.items():
        if name not in counted.steps:
            tied[id(tally)].append(name)
    listed = {}
    for names in tied.values():
        tally = counted.modules[names[0]]
        unheard = sum(runner.watch.calls[name] for name in names) - tally.calls
        is_swapped = any(name in swapped for name in names)
        reason = _why_unheard(runner, counted, names[0], is_swapped)
        if unheard > 0 and reason is not None:
            tally.reasons[reason] += unheard
        if is_swapped or tally.calls:
            listed[_TIED.join(names)] = tally
    return listed


def _why_unheard(runner: Runner, counted: RunTallies, name: str, is_swapped: bool) -> str | None:
    """Say why some calls of this module reached no swap. Return None if `accelerate` was told to leave it alone."""
    module = runner.model.get_submodule(name)
    if not is_swapped:
        return why_left_alone(module)
    if name in runner.watch.out_of_reach:
        return runner.watch.out_of_reach[name]
    for path, owner in runner.model.named_modules():
        steps = [counted.steps.get(tallies.name_of(path, swap)) for swap in install.installed(owner)]
        if any(step and step.replayed.taken for step in steps) and module in owner.modules():
            return _REPLAYED
    return _ABSORBED


def _backend_of(swap: Swap, module: nn.Module, device: torch.device) -> str:
    if backends.is_named(swap.backend):
        return backends.resolve(swap.backend)
    like = next(module.parameters(), torch.empty(0, device=device))
    return backends.library_of(backends.choose("auto", like.device, like.dtype))


def _describe(tally: Tally, verb: str, backend: str | None = None) -> str:
    if not tally.calls:
        return _NEVER_CALLED
    if tally.reasons.keys() in ({_REPLAYED}, {_ABSORBED}) and not tally.taken:
        return str(tally.main_reason)
    if len(tally.reasons) == 1 and not tally.taken:
        return f"not {verb}: {tally.main_reason}"
    done = f"{verb} in {tally.taken} of {_calls(tally.calls)}" + (f", on {backend}" if backend and tally.taken else "")
    return "; ".join([done, *(f"in {count}, {reason}" for reason, count in tally.reasons.most_common())])


def _calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count} calls"


def _label(name: str) -> str:
    return name or "the model itself"
