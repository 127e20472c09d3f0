"""Import the private names of torch that replay uses. If one is missing, `MISSING` names it and nothing is replayed."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

MISSING: list[str] = []


def _find(module: str, name: str, substitute: object = None) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (AttributeError, ImportError):
        MISSING.append(f"{module}.{name}")
        return substitute


if TYPE_CHECKING:
    from torch._ops import OpOverload as Operator
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    Operator = _find("torch._ops", "OpOverload", object)
    TorchDispatchMode = _find("torch.utils._python_dispatch", "TorchDispatchMode", object)

__all__ = ["Operator"]

# Names of operators.
CUDNN_RNN = "_cudnn_rnn"
TO_COPY = "_to_copy"
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")

add_to_each: Callable[[list[Tensor], list[Tensor]], None] = _find("torch", "_foreach_add_")
zero_each: Callable[[list[Tensor]], None] = _find("torch", "_foreach_zero_")
# A build without CUDA has none.
clear_cublas_workspaces: Callable[[], None] = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
if torch.version.cuda is not None:
    _find("torch._C", "_cuda_clearCublasWorkspaces")


class DispatchMode(TorchDispatchMode):
    """This dispatch mode does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def named_arguments(
    operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
) -> Iterator[tuple[str, object, bool]]:
    """Yield (name, value, whether the operator declares that it writes to it) for each argument of a call."""
    for at, declared in enumerate(operator._schema.arguments):
        value = args[at] if at < len(args) else kwargs.get(declared.name)
        yield declared.name, value, declared.alias_info is not None and declared.alias_info.is_write
