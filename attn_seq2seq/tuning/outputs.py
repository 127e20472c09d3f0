"""Find the tensors in what a run or a module returns, and name them for the report."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy
import torch
from torch import Tensor

_NUMERIC_KINDS = "biufc"  # NumPy's letters for booleans, integers, and real and complex floats


def tensors_of_run(returned: object) -> dict[str, Tensor]:
    tensors = dict(named_tensors("output", returned))
    if not tensors:
        raise TypeError(
            f"run returned no tensor, but {type(returned).__name__}; return the loss or the model's outputs, "
            "as a tensor or a NumPy array, or as tuples, lists and dicts that hold some"
        )
    return tensors


def named_tensors(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """Yield (name, tensor) for each tensor within the value, and for a copy of each NumPy array of numbers."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind in _NUMERIC_KINDS:
        yield name, torch.from_numpy(numpy.array(value, value.dtype.newbyteorder("="), order="C"))
    elif isinstance(value, numpy.ndarray) and value.dtype == object:  # such as sequences of several lengths
        yield from named_tensors(name, value.tolist())
    elif isinstance(value, (Mapping, tuple, list)):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_tensors(f"{name}[{key!r}]", part)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from named_tensors(f"{name}.{field.name}", getattr(value, field.name, None))
