"""Wrap the private names of Dynamo that the tracer uses. Importing them takes seconds, so it waits for a trace."""

import contextlib
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, _dynamo, fx
from torch._decomp import decompositions
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.distributions import Distribution
from torch.fx.experimental import _config as shape_settings

Guards = GuardManagerWrapper
set_grad_enabled = torch._C._set_grad_enabled
enter_autocast: Callable[..., object] = torch.amp.autocast_mode._enter_autocast
exit_autocast = torch.amp.autocast_mode._exit_autocast
assert_on_the_device = torch._assert_async
log_usage = torch._C._log_api_usage_once
data_of = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
weight_norm = torch._weight_norm
NO_MESSAGE = "assertion error"  # what Dynamo gives an `assert` that has none
PYTHON_WRAPPERS = ("torch._dynamo", "torch._numpy")  # modules whose functions do not declare what they edit

_cache_entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list
_UTILS = "__import_torch_dot__dynamo_dot_utils"
# Dynamo's own versions switch it off and on again, for each size that a graph takes.
_READERS = {
    "call_size": lambda tensor, axis: tensor.shape[axis],  # with an argument, `size` and `stride` take twice as long
    "call_stride": lambda tensor, axis: tensor.stride()[axis],
    "call_storage_offset": Tensor.storage_offset,
}
_plain_utils = SimpleNamespace(**{**vars(_dynamo.utils), **_READERS})
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later is ignored
    "allow_rnn": True,
    "allow_unspec_int_on_nn_module": True,  # or `self.t += 1` needs a trace for each value
    "specialize_float": True,  # or each float becomes a tensor on the host
    "optimize_ddp": False,  # or DistributedDataParallel cuts the graph
    "invalidate_compile_context_weakrefs": True,  # or `swap_tensors` refuses the parameters
    "skip_tensor_guards_with_matching_dict_tags": False,  # or a parameter's new `.data` may have another shape unseen
    "use_recursive_dict_tags_for_guards": False,
    "use_lamba_guard_for_object_aliasing": False,  # or a watch must run those guards as they are
    "record_runtime_overhead": False,
    "suppress_errors": False,
    "recompile_limit": 1 << 30,  # each step has a cap of its own
    "accumulated_recompile_limit": 1 << 30,
    "error_on_recompile": False,
}


def _fused_gru_cell(from_input: Tensor, from_state: Tensor, state: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """Supply the fake kernel without which torch 2.11 cannot trace a `GRUCell` on CUDA for a batch that varies."""
    return state.new_empty(state.shape), state.new_empty(state.shape[0], 5 * state.shape[1])


if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_thnn_fused_gru_cell", "Meta"):
    torch.library.register_fake("aten::_thnn_fused_gru_cell", _fused_gru_cell)


@contextlib.contextmanager
def tracing_settings() -> Iterator[None]:
    validates = Distribution._validate_args  # which the first `torch.compile` turns off for the whole process
    try:
        with _dynamo.config.patch(_SETTINGS), shape_settings.patch(use_duck_shape=False), _right_lstm_states():  # type: ignore[attr-defined]
            yield
    finally:
        Distribution._validate_args = validates


@contextlib.contextmanager
def _right_lstm_states() -> Iterator[None]:
    """Remove the extra axis that torch 2.11 gives to the state of a traced `nn.LSTM`."""
    own: Callable[..., tuple[Tensor, tuple[Tensor, ...]]] = decompositions.one_layer_lstm

    def one_layer_lstm(*args: object, **kwargs: object) -> object:
        output, state = own(*args, **kwargs)
        return output, tuple(part.squeeze(0) if part.dim() == 3 else part for part in state)

    decompositions.one_layer_lstm = one_layer_lstm
    try:
        yield
    finally:
        decompositions.one_layer_lstm = own


def compile_whole(entry: Callable[..., object], backend: Callable[..., object]) -> Callable[..., object]:
    options = {"guard_filter_fn": _guards_that_can_hold} if torch.is_inference_mode_enabled() else None
    return _dynamo.optimize(backend, nopython=True, dynamic=True, **(options or {}))(entry)


def _guards_that_can_hold(guards: Iterable[Any]) -> list[bool]:
    """Keep all guards but those on NumPy scalars, which under `inference_mode` fail even on the traced call."""
    return [
        not (own.guard_type == "TENSOR_MATCH" and "from_numpy" in own.name and not own.value.ndim) for own in guards
    ]


def cached_for(entry: FunctionType) -> dict[Any, CodeType]:
    """Map the guards of each trace that Dynamo still has for this function to the trace's bytecode."""
    return {cached.guard_manager: cached.code for cached in _cache_entries(entry.__code__) if cached.code}


def globals_for(entry: FunctionType) -> dict[str, object]:
    """Return the globals with which a trace's bytecode runs outside Dynamo."""
    return {**entry.__globals__, _UTILS: _plain_utils}


def graph_name_in(bytecode: CodeType) -> str:
    (name,) = [name for name in bytecode.co_names if name.startswith("__compiled_fn")]
    return name


def draws_before_the_graph(bytecode: CodeType) -> bool:
    """True if the step calls Python's `random`, which the bytecode does first of all."""
    return any(name.startswith("__gen_rand_values") for name in bytecode.co_names)


def unmark(tensors: Iterable[Tensor]) -> None:
    """Remove the attribute that Dynamo leaves on parameters and buffers, which would go into pickles."""
    for tensor in tensors:
        vars(tensor).pop("_dynamo_static_input_type", None)


def global_settings() -> str:
    """Describe the settings of this thread and process for which a trace holds, such as grad mode and TF32."""
    return f"{torch._C._dynamo.guards.GlobalStateGuard().__getstate__()} {torch.get_default_device()}"


def graph_being_traced() -> fx.Graph:
    return InstructionTranslator.current_tx().output.graph


def traced_code() -> list[CodeType]:
    return list(TracingContext.get_traced_code() or ())


def traced_objects() -> list[object]:
    """Return the Python objects that the code being traced has touched."""
    return list(InstructionTranslator.current_tx().output.side_effects.keepalive)


def failure_in(error: BaseException) -> tuple[str, list[traceback.FrameSummary]]:
    """Return the first line of Dynamo's message, and the frames of the code that it was tracing."""
    inner = getattr(error, "inner_exception", error)
    return (str(inner).strip() or type(inner).__name__).splitlines()[0], getattr(error, "real_stack", None) or []


def is_an_operator(function: object) -> bool:
    return isinstance(function, (OpOverload, OpOverloadPacket))


def is_a_higher_order_operator(function: object) -> bool:
    return isinstance(function, HigherOrderOperator)


def draws_from_numpy(function: object) -> bool:
    """True if Dynamo has put this function in place of one of NumPy's random functions."""
    return getattr(getattr(function, "f", function), "__module__", None) == "torch._numpy.random"


def last_failed_guard(code: CodeType) -> str:
    failures = _dynamo.utils.guard_failures.get(code)
    reason = getattr(failures[-1], "reason", failures[-1]) if failures else ": a guard"
    return reason.splitlines()[0].partition("#")[0].partition(": ")[2].strip()


def declares_an_edit(operator: Any) -> bool:
    overloads = [getattr(operator, name) for name in operator.overloads()] if hasattr(operator, "overloads") else []
    return any(each._schema.is_mutable for each in overloads or [operator])


def storage_of(fake: Tensor) -> int:
    return int(fake.untyped_storage()._cdata)


def expression_of(size: object) -> Any:
    """Return SymPy's expression for a symbolic number. Any other value is returned as it is."""
    return size.node.expr if isinstance(size, (torch.SymInt, torch.SymBool, torch.SymFloat)) else size
