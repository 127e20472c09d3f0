"""Find what one node of Dynamo's graph does: whether it is pure, what it edits, and which modes it changes."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import Argument
from torch.nn import functional

from . import compat
from .refusals import users_line
from .spellings import SPELLINGS, functions_named

_CASTS = functions_named("to", "type_as", "float", "double", "half", "bfloat16", "bool", "long", "contiguous")
# These give the same result whenever they are called, and do nothing else. Only these are skipped or done once.
PURE = {*SPELLINGS, *_CASTS, compat.weight_norm, torch.empty, *functions_named("clone", "detach", "masked_fill")}
PURE |= {*functions_named("sub", "div", "truediv", "neg", "pow", "sqrt", "exp", "sigmoid", "norm", "mean", "softmax")}
PURE |= {*functions_named("invert", "eq", "ne", "lt", "le", "gt", "ge", "layer_norm", "normalize")}
RESHAPES = functions_named("view", "reshape", "unflatten", "expand", "repeat")
KEEP_STATISTICS = functions_named("batch_norm", "instance_norm")
MODE_STACK: Any = object()  # among a node's arguments, it stands for the `ExitStack` of one call

_ARITHMETIC = functions_named("add", "sub", "mul", "div", "truediv")
_MAY_GIVE_THEIR_INPUT = {*_CASTS, *functions_named("flatten", "type", "cpu", "cuda")}
_OUT_OF_PLACE: dict[object, Callable[..., Tensor]] = {
    function: getattr(torch, name)
    for name in ("add", "mul", "tanh", "relu")
    for function in functions_named(f"{name}_", f"i{name}", f"__i{name}__")
}
_EDITS_IN_PLACE = re.compile(r"(?!(and|or)_$)\w*[a-z0-9]_|(__)?setitem(__)?")
_EDITS_A_SHAPE = re.compile(r"(unsqueeze|squeeze|t|transpose|swap\w+|resize\w*|set|as_strided|detach|requires_grad)_")
_HOST_NUMBER = (), torch.float64, True, False
_FRAME = re.compile(r'File "(.+)", line (\d+)')


def function_of(node: Node) -> object:
    return getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def line_of(node: Node) -> str:
    """Return the user's file and line as " (file:line)", or "" if the node has none."""
    return users_line(_FRAME.findall(node.meta.get("stack_trace") or ""))


def fake_of(node: Node) -> Any:
    """Return the value that the node had as it was traced."""
    return node.meta.get("example_value")


def tensor_inputs(node: Node) -> list[Node]:
    return [given for given in node.all_input_nodes if isinstance(fake_of(given), Tensor)]


def reads_of(node: Node) -> list[tuple[Node, object, object]]:
    """Return a key for each tensor that the node reads. Nodes that share one are a loop's line reading it again."""
    return [(given, node.target, node.meta.get("stack_trace")) for given in tensor_inputs(node)]


def gives_its_input(node: Node) -> bool:
    """True if the call only returns its first argument, as dropout does in evaluation."""
    if not (node.args and isinstance(node.args[0], Node)):
        return False
    if "dropout" in name_of(node) and _follows_torchs_names(node):
        return _argument(node, 1, "p") == 0 or not _argument(node, 2, "training", node.kwargs.get("train", True))
    return function_of(node) in _MAY_GIVE_THEIR_INPUT and fake_of(node) is fake_of(node.args[0])


def is_a_host_number(node: Node) -> bool:
    """True if the node is a NumPy scalar that Dynamo has made a tensor, and that is only used as a number.

    A CUDA graph cannot read a tensor on the host.
    """
    fake = fake_of(node)
    if not isinstance(fake, Tensor) or (fake.shape, fake.dtype, fake.is_cpu, fake.requires_grad) != _HOST_NUMBER:
        return False
    if node.op != "placeholder" and (node.all_input_nodes or _follows_torchs_names(node)):
        return False
    return all(function_of(user) in _ARITHMETIC and _scales_a_tensor(user) for user in node.users)


def _scales_a_tensor(node: Node) -> bool:
    first = node.args[0]
    return (
        isinstance(first, Node)
        and isinstance(fake := fake_of(first), Tensor)
        and fake.dim() > 0
        and fake.is_floating_point()
    )


def edited_by(node: Node) -> list[Node]:
    """Return the inputs that the call may write to. If it returns one of them, that comes first."""
    tensors = sorted(tensor_inputs(node), key=lambda given: fake_of(given) is not fake_of(node))
    name = name_of(node)
    if compat.is_an_operator(node.target):
        return tensors if compat.declares_an_edit(node.target) else []
    if node.target in KEEP_STATISTICS:
        statistics = [given for given in tensors[1:] if not isinstance(fake_of(given), nn.Parameter)]
        return statistics if _argument(node, 5, "training", True) else []
    has_a_norm = name.startswith("embedding") and _argument(node, 3, "max_norm") is not None
    if has_a_norm or "out" in node.kwargs or not _follows_torchs_names(node):
        return tensors
    if _EDITS_IN_PLACE.fullmatch(name):
        return tensors if "foreach" in name else tensors[:1]
    return [given for given in tensors if fake_of(given) is fake_of(node)]


def edits_a_shape(node: Node) -> bool:
    return _EDITS_A_SHAPE.fullmatch(name_of(node)) is not None


def make_out_of_place(node: Node, target: Node) -> bool:
    """Turn an edit of a new tensor that nothing else shares into a call that the matcher can read, if there is one."""
    function = torch.relu if node.target is functional.relu else _OUT_OF_PLACE.get(function_of(node))
    dtypes = {fake_of(given).dtype for given in tensor_inputs(node)}
    if function is None or node.args[0] is not target or len(dtypes) > 1:
        return False
    node.op, node.target = "call_function", function
    if function is torch.relu:
        node.args, node.kwargs = (target,), {}
    target.replace_all_uses_with(node, lambda user: user > node)
    return True


def respell(node: Node, shape: tuple[Argument, ...]) -> None:
    """Turn `x.T` into a call that the matcher knows, and `x.view_as(y)` into one that does not read `y`."""
    name = node.args[1] if node.target is getattr else name_of(node)
    if name in ("T", "numpy_T", "mT"):
        axes = tuple(range(len(shape)))
        order = axes[:-2] + axes[:-3:-1] if name == "mT" else axes[::-1]
        node.op, node.target, node.args = "call_method", "permute", (node.args[0], order)
    elif node.op == "call_method" and name in ("view_as", "reshape_as", "expand_as"):
        node.target, node.args, node.kwargs = name_of(node).removesuffix("_as"), (node.args[0], shape), {}


def check(condition: Tensor, message: str) -> None:
    """Run the user's `assert`. On a GPU that stays on the device, where it needs no sync."""
    if not condition.is_cpu:
        compat.assert_on_the_device(condition, message)
    elif not condition:
        raise AssertionError() if message == compat.NO_MESSAGE else AssertionError(message)


class ModeChanges:
    """Follows a step's own `no_grad` and autocast, and has an `ExitStack` undo them if the step raises."""

    def __init__(self) -> None:
        self._grad = self._callers_grad = torch.is_grad_enabled()
        self._autocasts = 0
        self.has_any = False

    @property
    def are_undone(self) -> bool:
        """True if the modes are the caller's at this point of the graph."""
        return self._grad == self._callers_grad and not self._autocasts

    def follow(self, node: Node) -> bool:
        """Track the node and make it undoable if it changes a mode. Return whether it does."""
        if node.target is compat.set_grad_enabled:
            self._grad = bool(node.args[0])
            node.target, node.args = _set_grad_enabled, (MODE_STACK, *node.args)
        elif node.target is compat.enter_autocast:
            self._autocasts += 1
            node.target, node.args = _enter_autocast, (MODE_STACK, *node.args)
        elif node.target is compat.exit_autocast:
            self._autocasts -= 1
            node.target = contextlib.ExitStack.close
        else:
            return False
        self.has_any = True
        return True


def _set_grad_enabled(modes: contextlib.ExitStack, is_enabled: bool) -> None:
    modes.enter_context(torch.set_grad_enabled(is_enabled))


def _enter_autocast(modes: contextlib.ExitStack, *settings: object) -> contextlib.ExitStack:
    own = modes.enter_context(contextlib.ExitStack())
    own.callback(compat.exit_autocast, compat.enter_autocast(*settings))
    return own


def _argument(node: Node, at: int, name: str, default: object = None) -> object:
    return node.args[at] if at < len(node.args) else node.kwargs.get(name, default)


def _follows_torchs_names(node: Node) -> bool:
    """True if the call's name and arguments show what it edits."""
    module = getattr(node.target, "__module__", None) or ""
    is_known = module.partition(".")[0] in ("torch", "_operator", "builtins", "math")
    return node.op == "call_method" or (is_known and not module.startswith(compat.PYTHON_WRAPPERS))
