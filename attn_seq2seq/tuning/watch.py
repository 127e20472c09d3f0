"""Watch the first run for the modules that it calls, their dtypes, and anything that it must not do."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from ..ops import compat
from ..ops.modes import autocast_dtype
from .outputs import named_tensors
from .saved_tensors import SavedGrad
from .steady_reads import SteadyReads

_GRAD: Any = Tensor.grad
_GRAD_ACCESS = (_GRAD.__get__, _GRAD.__set__)
_CALLS_BACKWARD = "run calls backward; return the loss instead, and its backward pass will be run for you"
_STEPS_AN_OPTIMISER = "run steps an optimiser; leave that out, and return the loss or the model's outputs"
_CALLS_NO_MODULE = (
    "run calls none of the model's modules; give the very model that run uses, with a run such as lambda: model(batch)"
)


class Watch(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.calls: collections.Counter[str] = collections.Counter()  # by the module's name
        self.dtypes: set[torch.dtype] = set()  # of the modules' results, and autocast's
        self.out_of_reach: dict[str, str] = {}  # why a module would run its own code even if it were named
        self.steady_reads = SteadyReads(model)
        self._names = {id(module): name for name, module in model.named_modules()}
        self._grads: dict[int, SavedGrad] = {}
        self._thread = threading.get_ident()
        self._refusal: ValueError | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the calls within the block. The hooks are global, so that the model's own stay as they are."""
        with (
            contextlib.closing(self.steady_reads),
            register_module_forward_hook(self._count),
            register_optimizer_step_pre_hook(self._stop_optimiser),
            self,
        ):
            yield
        if self._refusal is not None:  # run has caught it
            raise self._refusal
        if not self.calls:
            raise ValueError(_CALLS_NO_MODULE)

    def put_back_grads(self) -> None:
        """Restore each `.grad` that `run` touched, as `zero_grad` does. It may belong to an input, or another model."""
        for grad in self._grads.values():
            grad.put_back()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in (Tensor.backward, torch.autograd.backward):
            self._refuse(_CALLS_BACKWARD)
        if func in _GRAD_ACCESS and args[0].is_leaf and id(args[0]) not in self._grads:
            self._grads[id(args[0])] = SavedGrad(args[0])
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self.steady_reads.note(func, (args, kwargs), result)
        return result

    def _count(self, module: nn.Module, _inputs: object, outputs: object) -> None:
        name = self._names.get(id(module))
        if name is None:
            return
        self.calls[name] += 1
        if torch.compiler.is_compiling():
            self.out_of_reach[name] = "it runs under torch.compile; use the model before it is compiled"
        elif compat.has_saved_tensor_hooks():
            self.out_of_reach[name] = "it is checkpointed, or runs under other hooks on saved tensors"
        for _, tensor in named_tensors(name, outputs):
            if tensor.is_floating_point():
                self.dtypes.add(tensor.dtype)
                self.dtypes.add(autocast_dtype(tensor.device.type) or tensor.dtype)

    def _stop_optimiser(self, *_: object) -> None:
        if threading.get_ident() == self._thread:
            self._refuse(_STEPS_AN_OPTIMISER)

    def _refuse(self, message: str) -> NoReturn:
        self._refusal = ValueError(message)
        raise self._refusal
