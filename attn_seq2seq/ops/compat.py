"""Look up the private names of torch that the package uses, each once.

If one that we need is missing, `lacks_a_name` says so with one warning, and all work goes to plain PyTorch ops. Its
substitute then only has to keep the import and that route working. One that only saves time costs just that time.
"""

import functools
import itertools
import operator
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., object])
Node = TypeVar("Node", bound=type[torch.autograd.Function])
MISSING: list[str] = []


def _look_up(name: str) -> object:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return None


def _find(name: str, substitute: object = None) -> Any:
    """Look up a name that we need. If torch lacks it, add it to `MISSING` and return the substitute."""
    found = _look_up(name)
    if found is None:
        MISSING.append(name.replace(":", "."))
    return substitute if found is None else found


def _find_shortcut(name: str, substitute: object = None) -> Any:
    """Look up a name that only saves time. If torch lacks it, warn and return the substitute."""
    found = _look_up(name)
    if found is None:
        message = f"attn_seq2seq's steps cost a little more: torch {torch.__version__} has no {name.replace(':', '.')}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return substitute if found is None else found


def constant_in_a_graph(function: Function) -> Function:
    """Do as `torch.compiler.assume_constant_result` does, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_in_a_graph
def lacks_a_name() -> bool:
    if MISSING:
        _warn_of(MISSING[0])
    return bool(MISSING)


@functools.cache
def _warn_of(name: str) -> None:
    message = f"attn_seq2seq is running plain PyTorch, at its speed: torch {torch.__version__} has no {name}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


# Autograd.

backward_pass_number: Callable[[], int] = _find("torch:_C._current_graph_task_id", lambda: -1)  # -1 outside any
after_this_backward_pass = _find("torch:autograd.Variable._execution_engine.queue_callback")
softmax_backward = _find("torch:_softmax_backward_data")
unsafe_view: Callable[[Tensor, Sequence[int]], Tensor] = _find("torch:ops.aten._unsafe_view.default", Tensor.view)
_has_versions = _find("torch:Tensor._version") is not None
version_of: Callable[[Tensor], int] = operator.attrgetter("_version") if _has_versions else lambda tensor: 0
base_of: Callable[[Tensor], Tensor | None] = _find("torch:Tensor._base.__get__", lambda tensor: None)
use_count: Callable[[Tensor], int] = _find("torch:Tensor._use_count")
_saved_tensor_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks", lambda _: None)


_tensor_hooks = _find("torch:Tensor._backward_hooks.__get__", lambda tensor: None)


def is_gradient_watched(tensor: Tensor) -> bool:
    return tensor.retains_grad or bool(_tensor_hooks(tensor))


def has_saved_tensor_hooks() -> bool:
    """True under saved-tensor hooks, as in a checkpointed step both times that it runs."""
    return _saved_tensor_hooks(False) is not None


_FunctionBase = _find_shortcut("torch:_C._FunctionBase")
_has_backward_classes = _find_shortcut("torch:autograd.Function._backward_cls") is not None


def without_wrappers(node: Node) -> Node:
    """Skip torch's Python around a Function, to save host time. The Function must never run under a transform."""
    if _FunctionBase is not None and _has_backward_classes:
        function: Any = node
        function.apply = vars(_FunctionBase)["apply"]
        function._backward_cls.apply = function.backward
    return node


# Transforms and modes.

transforms_are_active: Callable[[], bool] = _find("torch:_C._are_functorch_transforms_active", lambda: False)
any_autocast_is_on: Callable[[], bool] = _find_shortcut("torch:_C._is_any_autocast_enabled", lambda: True)
count_dispatch_modes: Callable[[], int] = _find("torch:_C._len_torch_dispatch_stack", lambda: 0)
count_function_modes: Callable[[], int] = _find("torch:_C._len_torch_function_stack", lambda: 0)
function_mode_at: Callable[[int], object] = _find("torch:_C._get_function_stack_at")
DefaultDeviceMode = _find("torch.utils._device:DeviceContext")
_is_jit_tracing = _find("torch:_C._is_tracing")
_dispatch_mode = _find("torch:_C._get_dispatch_mode")
_FAKE = _find("torch:_C._TorchDispatchModeKey.FAKE")
_PROXY = _find("torch:_C._TorchDispatchModeKey.PROXY")
_forward_ad: Any = forward_ad if _find("torch.autograd.forward_ad:_current_level") is not None else None


def in_forward_ad() -> bool:
    return _forward_ad is not None and _forward_ad._current_level >= 0


def any_mode_is_on() -> bool:
    """True if any tracer, transform or mode may be on. Every step asks, so the checks are written out here."""
    return bool(
        torch.compiler.is_compiling()
        or MISSING
        or transforms_are_active()
        or _forward_ad._current_level >= 0
        or _is_jit_tracing()
        or count_dispatch_modes()
        or count_function_modes()
    )


def tracer_readers() -> list[Callable[[], object]]:
    """Return functions that give the level of forward-mode AD, and the saved-tensor hooks. No watch sees those."""
    return [functools.partial(getattr, _forward_ad, "_current_level"), functools.partial(_saved_tensor_hooks, False)]


def has_fake_or_proxy_mode() -> bool:
    return _dispatch_mode(_FAKE) is not None or _dispatch_mode(_PROXY) is not None


def is_exporting() -> bool:
    """True under torch.export alone. On torch 2.11 the public query is also true under torch.compile."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


_tracing_context = _find("torch._guards:TracingContext.try_get", lambda: None)


def is_compiling_autograd() -> bool:
    """True while compiling, even in an operator's autograd formulas, where torch 2.11's public query is false."""
    return torch.compiler.is_compiling() or (count_dispatch_modes() > 0 and _tracing_context() is not None)


_graph_numbers = itertools.count()


@constant_in_a_graph
def graph_being_traced() -> int:
    """Return the number of the graph or subgraph, such as a checkpoint's, being traced. Dynamo runs this as it goes."""
    number = next(_graph_numbers)
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        tracer = InstructionTranslator.current_tx().output.current_tracer
    except (AttributeError, ImportError):  # no two calls then share a graph, so nothing is deferred in one
        _warn_of("torch._dynamo.symbolic_convert.InstructionTranslator.current_tx")
        return number
    return vars(tracer).setdefault("attn_seq2seq_number", number)  # type: ignore[no-any-return]


_EVAL_FRAME = "torch:_C._dynamo.eval_frame"
dynamo_callback: Callable[[], object] = _find(f"{_EVAL_FRAME}.get_eval_frame_callback", lambda: None)
_set_strategy = _find(f"{_EVAL_FRAME}.set_code_exec_strategy")
_Strategy = _find(f"{_EVAL_FRAME}._FrameExecStrategy")
_Action = _find(f"{_EVAL_FRAME}._FrameAction")


def dynamo_is_disabled() -> bool:
    """True if the user has turned Dynamo off. Asking does not import Dynamo."""
    is_off = getattr(sys.modules.get("torch._dynamo.config"), "disable", os.environ.get("TORCH_COMPILE_DISABLE") == "1")
    return is_off or os.environ.get("TORCHDYNAMO_DISABLE") == "1"


def has_a_compiler_stance() -> bool:
    """True if `torch.compiler.set_stance` is in force. Asking does not import Dynamo."""
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return stance is not None and (stance.stance != "default" or stance.backend is not None)


def stance_reader() -> Callable[[], object]:
    """Return a function that gives the compiler's stance. Dynamo must have been imported."""
    return functools.partial(getattr, sys.modules["torch._dynamo.eval_frame"], "_stance", None)


def never_compiled_alone(function: Function) -> Function:
    """Let `torch.compile` trace through the function but start no graph at it, so that it has no recompile limit."""
    if not MISSING:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.DEFAULT))
    return function


# CUDA. A build without it has no raw stream, and the public query is only slower.

current_stream: Callable[[int], object] = getattr(torch._C, "_cuda_getCurrentRawStream", torch.cuda.current_stream)


# Allocation. Inductor's allocators skip the dispatcher, which is a sixth of a step's host time.

_DIRECT_ALLOCATORS = {"cpu": _find_shortcut("torch:_C._dynamo.guards._empty_strided_cpu")}
_DIRECT_ALLOCATORS["cuda"] = _find_shortcut("torch:_C._dynamo.guards._empty_strided_cuda")


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """Return a function that allocates a tensor from (shape, strides, dtype).

    It uses `torch.empty_strided` under a dispatch mode or deterministic algorithms, and among several GPUs.
    """
    device_type = device.type
    direct = _DIRECT_ALLOCATORS.get(device_type)
    may_be_elsewhere = device_type == "cuda" and torch.cuda.device_count() > 1
    if direct is None or may_be_elsewhere or count_dispatch_modes() or torch.are_deterministic_algorithms_enabled():
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return direct  # type: ignore[no-any-return]


# Comparison. Dynamo's guard reads in one call what takes Python seven, which is a tenth of a step's host time.

_TensorGuards = _find_shortcut("torch:_C._dynamo.guards.TensorGuards")


def guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a function that says whether other tensors are like these.

    It compares class, dispatch keys, device, dtype, shape, strides and `requires_grad`. It also says no to a tensor
    that is given twice, and once autocast, `inference_mode`, a dispatch mode, a transform or a tracer is switched. It
    must get as many tensors, and no nested one: that would abort the process.
    """
    if _TensorGuards is None:
        return lambda *_: False
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


# Modules.

_HOOKS = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_backward_hooks")
_HOOKS_NOT_FOUND = [name for name in (*_HOOKS, "_backward_pre_hooks") if not hasattr(nn.Module(), name)]
MISSING += [f"torch.nn.Module.{name}" for name in _HOOKS_NOT_FOUND]
_GLOBAL_HOOKS = [
    _find(f"torch.nn.modules.module:_global_{kind}_hooks", {})
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]
REPLICATE = "_replicate_for_data_parallel"  # the method by which `DataParallel` copies a module
_find(f"torch:nn.Module.{REPLICATE}")
linear: Callable[..., Tensor] = _find("torch:_C._nn.linear", nn.functional.linear)  # which a patch does not replace
RECURRENT_FUNCTIONS = _find("torch.nn.modules.rnn:_VF")  # what torch's recurrent layers call, such as `gru_cell`
_update_flat_weights = _find("torch:nn.RNNBase._update_flat_weights")


def flat_weights(layers: nn.RNNBase) -> Sequence[Any]:
    """Return the weights that `nn.GRU` or `nn.LSTM` would use now, in its order. They need not be its attributes."""
    names = layers._flat_weights_names
    are_parameters = all(map(operator.is_, layers._flat_weights, map(layers._parameters.get, names)))
    if not (are_parameters and vars(layers).keys().isdisjoint(names)):  # torch's own check takes ten times as long
        _update_flat_weights(layers)
    return layers._flat_weights


has_global_hooks: Callable[[], bool] = functools.partial(any, _GLOBAL_HOOKS)


def has_hooks(layer: nn.Module) -> bool:
    """True if a call of the layer would run a hook, or if there is no telling."""
    return bool(_HOOKS_NOT_FOUND or layer._forward_pre_hooks) or has_hooks_after_forward(layer) or has_global_hooks()


def has_hooks_after_forward(layer: nn.Module) -> bool:
    return not _HOOKS_NOT_FOUND and bool(layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def run_pre_hooks(layer: nn.Module, no_rows: Callable[[], Tensor]) -> bool:
    """Run the layer's forward pre-hooks on an input with no rows. True if any of them returned another input."""
    if _HOOKS_NOT_FOUND:
        layer(no_rows())
        return False
    results = [
        hook(layer, (no_rows(),), {}) if key in layer._forward_pre_hooks_with_kwargs else hook(layer, (no_rows(),))
        for key, hook in list(layer._forward_pre_hooks.items())
    ]
    return any(result is not None for result in results)


def attribute_of(module: nn.Module, name: str) -> Any:
    """Return the module's attribute, or None. Unlike `getattr`, this finds a parameter without a failed lookup."""
    attributes = module.__dict__
    parameters = attributes["_parameters"]
    return parameters[name] if name in parameters and name not in attributes else getattr(module, name, None)


def weight_and_bias(layer: nn.Module) -> tuple[Any, Any]:
    """Return the layer's weight and bias in one call, which matters to a small layer."""
    attributes = layer.__dict__
    parameters = attributes["_parameters"]
    if "weight" in attributes or "bias" in attributes or "weight" not in parameters or "bias" not in parameters:
        return layer.weight, layer.bias
    return parameters["weight"], parameters["bias"]


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


# Nested containers.


def _map_only(kind: type, function: Callable[[object], object], tree: Any) -> Any:
    if isinstance(tree, dict):
        return type(tree)({key: _map_only(kind, function, value) for key, value in tree.items()})
    if isinstance(tree, (tuple, list)):
        parts = [_map_only(kind, function, part) for part in tree]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    return function(tree) if isinstance(tree, kind) else tree


_tree_map_only = _find("torch.utils._pytree:tree_map_only", _map_only)


def map_tensors(function: Callable[[Tensor], object], tree: object) -> Any:
    return _tree_map_only(Tensor, function, tree)


def tensors_in(tree: object) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor  # a container may check its parts

    map_tensors(note, tree)
    return found
