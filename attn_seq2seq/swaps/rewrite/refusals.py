"""Say why a step must run its own code: the thread's state, or Python whose meaning a trace would change."""

import dis
import inspect
import itertools
import os
import random
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import CodeType, MethodDescriptorType, WrapperDescriptorType

import torch
from torch import Tensor, nn

from ...ops import compat, gate
from ...ops.modes import Reader

_NOT_THE_USERS = tuple(f"{folder}{os.sep}" for folder in (*torch.__path__, Path(__file__).parents[1]))
_CHANGED_BY_A_TRACE = ("is_compiling", "is_dynamo_compiling", "register_hook")


class RefusalError(Exception):
    """A step cannot be traced. The message says why, as a clause that starts with "it"."""


class LongLoopError(RefusalError):
    """A step holds a loop that is too long to unroll, or whose length changes."""

    def __str__(self) -> str:
        return f"{self.args[0]}; move the loop's body into a method, and name that"


def state_obstacle() -> str | None:
    """Say why no step may be traced, or run from a trace, in this thread's present state. Return None if one may."""
    if compat.any_mode_is_on() and (gate.is_traced() or gate.ops_are_counted()):
        return "it runs under a tracer, a transform, or a function or dispatch mode"
    if compat.has_saved_tensor_hooks():
        return "it is checkpointed, or runs under other hooks on saved tensors"
    if compat.has_global_hooks():
        return "a global hook must see the modules that it calls"
    if compat.has_a_compiler_stance():
        return "torch.compiler.set_stance is in force"
    return None if sys.gettrace() is None else "a debugger or a coverage tool must see its lines"


def state_readers() -> list[Reader]:
    """Return readers of all that `state_obstacle` looks at and a trace's guards do not."""
    return [*compat.tracer_readers(), compat.stance_reader(), sys.gettrace]


def check_code(code: Sequence[CodeType], objects: Sequence[object]) -> None:
    """Raise `RefusalError` if the code that was traced, or an object that it touched, would act otherwise there."""
    if any(isinstance(each, random.Random) for each in objects):
        raise RefusalError("it draws from a random.Random, or samples or shuffles with Python's random")
    if nn.TransformerEncoder.forward.__code__ in code and not torch.is_grad_enabled():
        raise RefusalError("it calls an nn.TransformerEncoder, which gives other values at padding when traced")
    for own in users_code(code):
        for one, following in itertools.pairwise(dis.get_instructions(own)):
            line = users_line([(own.co_filename, one.positions and one.positions.lineno)])
            if one.opname == "CHECK_EXC_MATCH" or (one.opname, following.opname) == ("PUSH_EXC_INFO", "POP_TOP"):
                raise RefusalError(f"it has an except clause, which a trace would skip{line}")
            if one.opname.startswith("LOAD") and one.argval in _CHANGED_BY_A_TRACE:
                raise RefusalError(f"it calls {one.argval}, which a trace would change{line}")


def is_patched(name: str) -> bool:
    """Return True if `Tensor` has a method of this name that is not torch's own."""
    method = inspect.getattr_static(Tensor, name, None)
    if inspect.isfunction(method):
        return _is_the_users(method.__code__.co_filename)
    return method is not None and not isinstance(method, (MethodDescriptorType, WrapperDescriptorType))


def users_code(code: Iterable[CodeType]) -> list[CodeType]:
    return [own for own in code if _is_the_users(own.co_filename)]


def users_line(frames: Sequence[tuple[str, object]]) -> str:
    """Return the last of these files and lines that is the user's as " (file:line)", or "" if none is."""
    return next((f" ({file}:{line})" for file, line in reversed(frames) if _is_the_users(file)), "")


def _is_the_users(file: str) -> bool:
    """False for torch's files, these swaps' and Python's own. Other libraries count as the user's."""
    is_pythons = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return not (is_pythons or file.startswith(_NOT_THE_USERS))
