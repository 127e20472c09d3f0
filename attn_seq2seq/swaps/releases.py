"""Tell a library's released code from a fork or a patch of it."""

import ast
import functools
import hashlib
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType


def digest(function: object) -> str | None:
    """Return a digest of the function's text, without its docstring, comments or layout, or None if it has no text."""
    return _digest(function.__code__) if isinstance(function, FunctionType) else None


@functools.lru_cache(maxsize=256)
def _digest(code: CodeType) -> str | None:
    """Digest the code's source, since bytecode differs with Python's version. The source must compile to this code."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        if code not in _code_within(compile(tree, code.co_filename, "exec", dont_inherit=True)):
            return None
    except SyntaxError:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and (node.name, node.lineno) == (code.co_name, code.co_firstlineno):
            node.body = node.body[ast.get_docstring(node) is not None :]
            return hashlib.sha256(repr(_outline(node)).encode()).hexdigest()[:12]
    return None


def _outline(node: object) -> object:
    """Describe a syntax tree as `ast.dump` does, without the empty fields that each version of Python adds."""
    if isinstance(node, ast.AST):
        return type(node).__name__, {
            name: _outline(part) for name, part in ast.iter_fields(node) if part not in (None, [])
        }
    return list(map(_outline, node)) if isinstance(node, list) else node


def _code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_within(constant)
