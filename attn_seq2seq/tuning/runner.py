"""Call the user's function under one setting, always from the same state, and leave no trace."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..ops import backends
from ..swaps import Model, as_one_module
from ..swaps.base import Swap
from . import gradients, measure, recording, tallies
from .outputs import tensors_of_run
from .recording import CallSite
from .saved_tensors import SavedGrad
from .snapshot import Snapshot, devices_of
from .switching import Arguments, Switcher, installed_swaps, replayers_of
from .watch import Watch

__all__ = ["Arguments", "Results", "Runner", "describe_error", "leaving_no_trace"]

MOST_WARM_UP_RUNS = 6  # a setting that is just slow gets all of these. No measurement is recorded
# A run this much slower than the untouched one has compiled. Dynamo took 0.2 s for a tiny step on an AMD EPYC.
_COMPILING_FACTOR = 1.5
_COMPILING_SECONDS = 0.05


class Results(NamedTuple):
    """`Results` holds CPU copies of one run's tensors, by the names that the report gives them."""

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    steps: dict[str, Tensor]  # samples of what each call at a `CallSite` returned


class CompletedRun(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: list[tuple[Tensor, Tensor]]  # (leaf, gradient)
    seconds: float


class Runner:
    """Calls `run` from the state in which the caller gave the model. Where `arguments` is None, it runs untouched."""

    def __init__(self, model: Model, run: Callable[[], object]) -> None:
        self.model = as_one_module(model)
        self.is_a_list = self.model is not model
        self.devices = devices_of(self.model)
        self.watch = Watch(self.model)
        self.switcher = Switcher(model)
        self._run = run
        try:
            self.switcher.set_aside()  # swaps are the switcher's to put back
            self._snapshot = Snapshot(self.model)
        finally:
            self.switcher.switch_to_as_given()
        self._output_gradients = gradients.OutputGradients()
        self._retain_graph = False
        self._retained_grads: list[SavedGrad] = []

    @property
    def not_put_back(self) -> dict[str, str]:
        """Map the path of each attribute that runs may have changed for good to the reason."""
        return self._snapshot.not_put_back

    def put_back(self) -> None:
        """Make the model as the caller gave it, with the caller's own swaps if it was accelerated."""
        self._put_back_state()
        self.switcher.switch_to_as_given()

    def apply(self, arguments: Arguments | None) -> None:
        """Put the state back, and install this setting in place of the caller's."""
        self._put_back_state()
        self.switcher.switch_to(arguments)

    def keep(self, arguments: Arguments | None) -> None:
        """Apply the setting for good, with all that it has compiled, and close every other."""
        self.switcher.close_all(but=arguments)
        self.switcher.close_as_given()
        self.apply(arguments)

    def inspect(self) -> None:
        """Run the untouched model twice, to refuse a `run` that would do harm, and to learn what it calls.

        Call this before anything else that runs.
        """
        self.apply(None)
        with self.watch.watching():
            returned = self._run()
        gradients.mark_graph(list(tensors_of_run(returned).values()))
        del returned
        # An input may come from an encoder that ran beforehand, whose graph must survive our backward passes.
        self.apply(None)
        outer_nodes = gradients.take_marked_nodes(list(self.call().values()))
        self._retain_graph = bool(outer_nodes)
        self._retained_grads = gradients.save_retained_grads(outer_nodes)

    def warm_up(self, prepare: Callable[[], object], usual_seconds: float = math.inf) -> None:
        """Call `prepare` and run, until a run takes the last one's routes and neither compiles nor captures."""
        last_routes = None
        for _ in range(MOST_WARM_UP_RUNS):
            prepare()
            built = self._what_is_built()
            with tallies.counting(self.model) as routes:
                has_compiled = self.run_once().seconds > _COMPILING_FACTOR * usual_seconds + _COMPILING_SECONDS
            if routes == last_routes and not has_compiled and self._what_is_built() == built:
                return
            last_routes = routes

    def call(self) -> dict[str, Tensor]:
        """Run the model as it is now, with no backward pass, and return its outputs."""
        return tensors_of_run(self._run())

    def seconds(self, arguments: Arguments | None) -> float:
        self.apply(arguments)
        return self.run_once().seconds

    def seconds_and_peak_bytes(self, arguments: Arguments | None) -> tuple[float, int | None]:
        """Return one run's time and peak memory. The time is rough, since measuring memory may slow the run."""
        self.apply(arguments)
        times = []
        peak = measure.peak_bytes(lambda: times.append(self.run_once().seconds), self.devices[0])
        held_by_graphs = sum(replayer.nbytes for replayer in replayers_of(self.model))  # since before this run
        return times[0], None if peak is None else peak + held_by_graphs

    def call_sites(self, arguments: Arguments | None) -> tuple[CallSite, ...]:
        """Return the sites where this setting's results can be recorded without changing its route."""
        self.apply(arguments)
        hidden = self.watch.out_of_reach  # under a checkpoint or a compiler, which would see the recording's ops
        sites = recording.call_sites(self.model, self.watch.calls)
        return tuple(site for site in sites if site.module not in hidden)

    def results(self, sites: Iterable[CallSite]) -> tuple[Results, set[CallSite]]:
        """Run the model as it is now. Return its results, and those of the sites that were called within a step."""
        recorder = recording.StepRecorder(self.model, sites)
        done = self.run_once(recorder.recording())
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        found: dict[str, Tensor] = {}
        for leaf, gradient in done.gradients:
            # An input may be made anew by each run, so inputs go by their shapes, and those of one shape are summed.
            name = "the gradient of " + names.get(id(leaf), f"an input of shape {tuple(leaf.shape)}")
            found[name] = found[name] + _copy(gradient) if name in found else _copy(gradient)
        outputs = {name: _copy(output) for name, output in done.outputs.items()}
        return Results(outputs, found, recorder.results()), recorder.called_within_steps

    def run_once(self, around_forward: contextlib.AbstractContextManager[None] | None = None) -> CompletedRun:
        """Run the model as it is now, forward and, if an output needs a gradient, backward."""
        stopwatch = measure.Stopwatch(self.devices)
        with around_forward or contextlib.nullcontext(), stopwatch.running():
            returned = self._run()
        outputs = tensors_of_run(returned)
        backward = gradients.BackwardPass(self.model, list(outputs.values()), self._output_gradients)
        with stopwatch.running():
            found = backward.run(self._retain_graph)
        pairs = [(leaf, grad) for leaf, grad in zip(backward.leaves, found, strict=True) if grad is not None]
        return CompletedRun(outputs, pairs, stopwatch.seconds)

    def _what_is_built(self) -> tuple[list[Swap], int]:
        return installed_swaps(self.model), sum(replayer.captures for replayer in replayers_of(self.model))

    def _put_back_state(self) -> None:
        self.switcher.set_aside()
        self.watch.put_back_grads()
        for grad in self._retained_grads:
            grad.put_back()
        self._snapshot.put_back()
        torch.clear_autocast_cache()  # under the caller's autocast, one run's casts would serve the next


@contextlib.contextmanager
def leaving_no_trace(model: Model, run: Callable[[], object]) -> Iterator[Runner]:
    """Check the arguments and give a runner. However the block ends, the model is then as the caller gave it."""
    _check_arguments(model, run)
    runner = Runner(model, run)
    try:
        yield runner
    except BaseException:
        runner.switcher.close_all()
        raise
    finally:
        runner.put_back()


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _check_arguments(model: Model, run: object) -> None:
    whole = as_one_module(model)
    roots = [whole] if whole is model else list(whole.children())
    if any(isinstance(root, torch.jit.ScriptModule) for root in roots):
        raise TypeError("model is TorchScript, whose code is fixed; use the model that it was made from")
    if not callable(run) or isinstance(run, nn.Module):
        raise TypeError(f"run must be a function such as lambda: model(batch), got {type(run).__name__}")
    for name, tensor in (*whole.named_parameters(), *whole.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{name} has no values yet; load the model, and call it once if it is lazy, first")
    backends.resolve("auto")  # which checks the environment variable


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", copy=True)
