"""Finding the modules of the user's own classes that hold attention, by naming each in turn."""

from collections.abc import Collection, Iterator

from torch import nn

from ..swaps import LAYERS, rewrite, swap_for
from .runner import Runner, describe_error

Names = list[str]


def discover(runner: Runner, known: Collection[str]) -> tuple[list[Names], dict[str, str]]:
    """Values for `attention=`, and why no attention is fused in the other modules that are called at every step."""
    names = []
    refused = {}
    for name, module in runner.model.named_modules():
        if runner.watch.calls[name] < 2 or name in known or _is_a_layer(module):
            continue
        obstacle = runner.watch.out_of_reach.get(name) or rewrite.obstacle(module)
        if obstacle is None:
            names.append(name)
        else:
            refused[name] = obstacle
    found, reasons = _probe(runner, names)
    fused = [*known, *(found.keys() - reasons.keys())]
    passed_over = {
        name: reason
        for name, reason in (refused | reasons).items()
        if not any(_is_inside(other, name) or _is_inside(name, other) for other in fused)
    }
    return _namings(found), passed_over


def _is_a_layer(module: nn.Module) -> bool:
    """Whether it is one of torch's own, or a subclass of one that `accelerate` knows."""
    is_torchs = type(module).__module__.startswith("torch.") and not isinstance(module, nn.Sequential)
    return is_torchs or swap_for(module) in LAYERS.values()


def _probe(runner: Runner, names: Names) -> tuple[dict[str, frozenset[str]], dict[str, str]]:
    """What was found in each module, and why any has no attention. The eager backend is never weighed or compiled."""
    found = {}
    reasons: dict[str, str] = {}
    for level in _levels(names):
        try:
            runner.forward({"backend": "eager", "layers": False, "attention": level})
        except Exception as error:
            reasons |= dict.fromkeys(level, f"naming it raised {describe_error(error)}")
            continue
        for name in level:
            module = runner.model.get_submodule(name)
            parts = rewrite.found_in(module)
            reason = rewrite.why_not(module)
            if parts:
                found[name] = parts
            if reason is not None:
                reasons[name] = f"only its key projection can be hoisted: {reason}" if parts else reason
    return found, reasons


def _levels(names: Names) -> Iterator[Names]:
    """From the inside out. Nested modules cannot be named in one run, since the outer would win."""
    while names:
        level = _innermost(names)
        yield level
        names = [name for name in names if name not in level]


def _namings(found: dict[str, frozenset[str]]) -> list[Names]:
    """First the modules that hold the most, such as a step with the weighted sum; then the attention alone."""
    adding = []
    for name, parts in found.items():
        within = [found[inner] for inner in found if _is_inside(inner, name)]
        if parts.difference(*within):
            adding.append(name)
    if not adding:
        return []
    outermost = [name for name in adding if not any(_is_inside(name, outer) for outer in adding)]
    innermost = _innermost(adding)
    return [innermost] if outermost == innermost else [outermost, innermost]


def _innermost(names: Names) -> Names:
    return [name for name in names if not any(_is_inside(inner, name) for inner in names)]


def _is_inside(inner: str, outer: str) -> bool:
    return inner != outer and (outer == "" or inner.startswith(outer + "."))
