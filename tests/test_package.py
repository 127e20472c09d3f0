"""The distribution, the commands that need no extra, and the README's example."""

import math
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

import attn_seq2seq
from attn_seq2seq import check, cli, demo
from attn_seq2seq.cli import main
from attn_seq2seq.ops.attention import eager_additive
from attn_seq2seq.swaps.rewrite import is_named
from machine import DEVICE, HAS_GPU, HAS_NUMBA, ROOT, child_environment, running_kernels


def test_the_demo_translates_a_sentence_that_it_was_not_trained_on(monkeypatch, capsys):
    monkeypatch.setattr(demo, "TRANSLATION_SHAPE", (4, 5, 16, 3))
    monkeypatch.setattr(demo, "CAPTIONING_SHAPE", (2, 5, 16, 8, 3))
    monkeypatch.setattr(cli, "_DEMO_TUNING_SECONDS", math.inf)
    assert main(["demo"]) == 0
    shown = capsys.readouterr().out
    assert "Tom chases Jerry -> 汤姆追逐杰瑞" in shown and demo.SENTENCE not in demo.CORPUS
    assert (
        f"Backend: {'triton' if HAS_GPU else 'numba' if HAS_NUMBA else 'eager'}" in shown and "eager PyTorch" in shown
    )
    assert re.search(r'\n[* ] attention="attention" +[\d.]+ ms', shown) and "Rejected" not in shown


def test_check_passes(capsys):
    assert main(["check"]) == 0
    shown = capsys.readouterr().out
    assert ("need a GPU" in shown) != HAS_GPU and "location" in shown and "MISMATCH" not in shown
    assert list(dict.fromkeys(re.findall(r"  (b?float\d+) ", shown))) == ["bfloat16", "float32", "float16"]


def test_the_version_is_shown(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"attn-seq2seq {attn_seq2seq.__version__}\n"


def test_check_names_what_a_bug_report_needs(monkeypatch, capsys):
    monkeypatch.setattr(check, "DTYPES", [])
    main(["check"])
    shown = capsys.readouterr().out
    assert f"attn-seq2seq {attn_seq2seq.__version__}" in shown
    assert f"Processor: {torch.cpu.get_capabilities()['cpu_name']}" in shown
    assert re.search(rf"torch {re.escape(torch.__version__)}, Triton .+, Numba .+", shown)


def test_check_fails_on_a_wrong_gradient(monkeypatch, capsys):
    right, run = eager_additive.HiddenLayer.step_gradients, check.run

    def wrong(*arguments):
        grad_query, grad_features = right(*arguments)
        return grad_query * 1.01, grad_features

    monkeypatch.setattr(eager_additive.HiddenLayer, "step_gradients", wrong)
    monkeypatch.setattr(check, "DTYPES", [torch.float32])
    monkeypatch.setattr(check, "run", lambda device, _: run(device, "eager"))
    assert main(["check"]) == 1
    assert re.search(r"additive +float32 +grad query .* MISMATCH", capsys.readouterr().out)


@pytest.mark.kernels
def test_check_runs_on_the_kernels(monkeypatch):
    monkeypatch.setattr(check, "DTYPES", [torch.bfloat16])
    monkeypatch.setattr(check, "_CASES", {"small": check._Case("tanh", 2, 1, 9, 16, 8, 3)})
    with running_kernels():
        findings = [found for case in check.run(DEVICE, "triton") for found in case]
    assert len(findings) == 22 and all(found.passed for found in findings)


def test_a_wheel_runs_outside_the_checkout(tmp_path):
    ignore = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "benchmark-results")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignore)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob(f"attn_seq2seq-{attn_seq2seq.__version__}-*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = {name for name in wheel.namelist() if name.endswith(".py")}
    roots = {"attn_seq2seq": ROOT, "attn_seq2seq_kernels": ROOT / "kernels"}
    assert packed == {
        path.relative_to(root).as_posix() for name, root in roots.items() for path in (root / name).rglob("*.py")
    }
    # As on a machine with neither Triton nor any extra.
    code = "import sys; sys.modules.update(triton=None, numba=None, sacrebleu=None, tqdm=None); import torch; "
    code += "from attn_seq2seq import attend, cli; "
    code += "print(cli.__file__, attend(torch.ones(1, 2), torch.ones(1, 4, 2))[1]); sys.exit(cli.main(['train']))"
    environment = child_environment() | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert str(tmp_path / "site") in done.stdout and "0.2500" in done.stdout
    assert done.returncode == 1 and "pip install '.[translator]'" in done.stderr


def readme_examples():
    return re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)


def test_the_readmes_autotune_line_prints_a_report(capsys):
    exec(readme_examples()[0], {"model": torch.nn.Linear(8, 8), "batch": torch.randn(2, 8)})
    assert "untouched" in capsys.readouterr().out


def test_the_readmes_named_form_changes_the_demos_model():
    model = demo.PlainCaptioner(5, 8, 8)
    exec(readme_examples()[1], {"model": model})
    assert is_named(model.attention) and type(model.attention) is demo.TutorialAttention


def test_a_star_import_leaves_the_users_nn():
    names = {}
    exec("from torch import nn; from attn_seq2seq import *", names)
    assert names["nn"] is torch.nn and "accelerate" in names and attn_seq2seq.nn.GRUStep


def test_the_readmes_before_and_after_agree():
    *_, before, after = readme_examples()
    given = {
        "torch": torch,
        "encoded": torch.randn(2, 5, 8),
        "state": torch.randn(2, 8),
        "lengths": torch.tensor([5, 2]),
    }
    given |= {"cell": torch.nn.GRUCell(8, 8), "steps": 3}
    first, second = dict(given), dict(given)
    exec(before, first)
    exec(after, second)
    torch.testing.assert_close(second["state"], first["state"])


def test_the_api_page_names_everything_public():
    from attn_seq2seq import translator

    pages = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", "translator.md"))
    modules = (attn_seq2seq, attn_seq2seq.nn, attn_seq2seq.search, translator)
    assert [name for module in modules for name in module.__all__ if not re.search(rf"\b{name}\b", pages)] == []
