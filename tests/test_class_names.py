"""One name means one thing, across both packages."""

import ast
from collections import Counter

from machine import ROOT


def test_no_two_classes_share_a_name():
    files = [path for package in ("attn_seq2seq", "kernels") for path in (ROOT / package).rglob("*.py")]
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert names["AttentionMemory"] == 1
    assert [name for name, count in names.items() if count > 1] == []
