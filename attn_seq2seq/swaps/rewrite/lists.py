"""Handle lists on a module that a step only appends to, such as a history of its weights.

A trace holds for one length of a list. So such a step is given an empty one, whose items then join the user's.
"""

import contextlib
import dis
import itertools
import threading
from collections.abc import Iterator, Sequence
from types import CodeType

from torch import nn

from .refusals import users_code

ListsByName = list[tuple[str, list[object]]]


class AppendedLists:
    def __init__(self) -> None:
        self.names: set[str] = set()  # of the attributes
        self._read: set[str] = set()  # names that some trace uses in another way
        self._lock = threading.RLock()

    def learn(self, code: Sequence[CodeType], objects: Sequence[object], set_aside: ListsByName) -> bool:
        """Note what a trace has used. Return True if the lists to set aside have changed, which voids that trace."""
        appended = set()
        for one, following in itertools.chain(
            *[itertools.pairwise(dis.get_instructions(own)) for own in users_code(code)]
        ):
            is_an_append = following.opname.startswith("LOAD") and following.argval in ("append", "extend")
            if one.opname == "LOAD_ATTR" and is_an_append:
                appended.add(one.argval)
            elif one.opname.endswith(("_ATTR", "_CONST")) and isinstance(one.argval, str):
                self._read.add(one.argval)
        touched = set(map(id, objects))
        self._read.update(name for name, own in set_aside if id(own) in touched)  # it was reached by another name
        modules = [each for each in objects if isinstance(each, nn.Module)]
        lists = {name for module in modules for name in appended if type(vars(module).get(name)) is list}
        before, self.names = self.names, (self.names | lists) - self._read
        return self.names != before

    @contextlib.contextmanager
    def set_aside(self, module: nn.Module) -> Iterator[ListsByName]:
        """Put empty lists in place of the user's, and yield the user's."""
        with self._lock:
            places = itertools.product(map(vars, module.modules()), self.names)
            lists = [(held, name, held[name]) for held, name in places if type(held.get(name)) is list]
            for held, name, _ in lists:
                held[name] = []
            try:
                yield [(name, own) for _, name, own in lists]
            finally:
                for held, name, own in lists:
                    own.extend(held[name])
                    held[name] = own
