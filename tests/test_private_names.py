"""Torch's private names are all in one file, and any of them may go."""

import ast
import json
import os
import subprocess
import sys

import pytest
import torch

from attn_seq2seq.ops import compat
from machine import ROOT, child_environment

SOURCES = [*ROOT.glob("attn_seq2seq/**/*.py"), *ROOT.glob("kernels/**/*.py")]
OTHER_LIBRARIES = {
    *("_asdict", "_fields", "_make", "_replace"),  # a NamedTuple's, and public
    "_check_input_shapes_forward",  # JoeyNMT's, which its released `forward` calls too
    "_get_alignment_energies",  # torchaudio's, which a swap compares with the released one
    "_data",  # Python's, in `os.environ`; without it the lookup is only slower
    "_library",  # Numba's
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name.isidentifier() and name != "_"


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def used_in(tree):
    """As an attribute, in an import, or as a string for `getattr` and the like."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for name in [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]:
                yield from name.split(".")
        elif isinstance(node, (ast.Call, ast.Compare, ast.Subscript)) and not _is_about_text(node):
            yield from (child.value for child in ast.iter_child_nodes(node) if _is_text(child))


def _is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_about_text(node):
    return isinstance(node, ast.Call) and hasattr(str, getattr(node.func, "attr", ""))


def test_no_other_file_uses_a_private_name():
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in SOURCES}
    trees = {path: tree for path, tree in trees.items() if path.name != "compat.py"}
    defined = {path: set(defined_in(tree)) for path, tree in trees.items()}
    torchs = {*dir(torch), *dir(torch.Tensor), *dir(torch.nn.Module())}
    allowed = set().union(*defined.values()) - torchs | OTHER_LIBRARIES
    used = [(path, name) for path, tree in trees.items() for name in used_in(tree) if is_private(name)]
    assert [(path.name, name) for path, name in used if name not in allowed | defined[path]] == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_each_name_may_be_gone():
    command = [sys.executable, ROOT / "tests/without_private_names.py"]
    found = json.loads(subprocess.check_output(command, env=child_environment()))
    whole = found.pop("")
    assert whole["warnings"] == [] and "torch:_C._current_graph_task_id" in found
    for name, outcome in found.items():
        torch.testing.assert_close(outcome["numbers"], whole["numbers"], atol=1e-5, rtol=1e-5, msg=name)
        assert [name.replace(":", ".") in warning for warning in outcome["warnings"]] == [True], name
    only_save_time = {name for name, outcome in found.items() if outcome["is_on_our_path"]}
    assert {"torch:_C._dynamo.guards._empty_strided_cuda", "torch:_C._FunctionBase"} <= only_save_time
    assert "torch:_C._current_graph_task_id" not in only_save_time


def test_without_dynamos_tracer_no_two_calls_share_a_graph(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._dynamo.symbolic_convert", None)
    compat._warn_of.cache_clear()
    with pytest.warns(RuntimeWarning, match="current_tx") as caught:
        assert compat.graph_being_traced() != compat.graph_being_traced()
    assert len(caught) == 1
