"""All that there is to run on a GPU, in under 9 minutes: `python -m benchmarks.gpu`. It installs nothing."""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parent.parent
_SECONDS_TO_STOP = 5  # between asking a stage to stop and killing it
_SECONDS_TO_FINISH_A_ROW = 20


class Stage(NamedTuple):
    name: str
    arguments: list[str]  # to Python
    share: float  # of the whole time; a stage also gets what the earlier ones left unused
    needs_gpu: bool = True
    is_benchmark: bool = False
    shows_log: bool = False  # in the summary


def stages() -> list[Stage]:
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
    workers = ["-n", "auto", "--maxprocesses", "16", "--dist", "worksteal"] if importlib.util.find_spec("xdist") else []
    rows = [*pytest, "benchmarks", "-m"]
    return [
        Stage("check", ["-m", "attn_seq2seq", "check"], 0.15, needs_gpu=False),
        Stage("headline", [*rows, "headline"], 0.3, is_benchmark=True),
        Stage("tests", [*pytest, *workers, "-m", "(gpu or kernels or accelerate) and not rig and not slow"], 0.22),
        Stage("autotune", ["-m", "benchmarks.tuning", "--seconds=10"], 0.13, shows_log=True),
        Stage("sweep", [*rows, "sweep"], 0.1, is_benchmark=True),
        Stage("more", [*rows, "not headline and not sweep and not layers"], 0.1, is_benchmark=True),
    ]


def _run(stage: Stage, folder: Path, seconds: float) -> str:
    """Each stage is a process of its own, so that a crash or a hang costs only that stage."""
    arguments = stage.arguments
    if stage.is_benchmark:
        minutes = max(seconds - _SECONDS_TO_FINISH_A_ROW, 1) / 60
        arguments = [*arguments, f"--report={folder / stage.name}", f"--minutes={minutes:.2f}"]
    paths = [str(_ROOT), str(_ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    with open(folder / f"{stage.name}.log", "wb") as log:
        child = subprocess.Popen(
            [sys.executable, *arguments], cwd=_ROOT, env=environment, stdout=log, stderr=log, process_group=0
        )
    try:
        return "passed" if child.wait(seconds) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        return "STOPPED at its time limit"
    finally:
        _stop(child)


def _stop(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        child.send_signal(signal.SIGINT)  # pytest then reports what it has
        try:
            child.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def _unreached(report: Path) -> list[str]:
    return json.loads(report.read_text(encoding="utf-8"))["unreached"] if report.exists() else []


def _outcome(stage: Stage, folder: Path, seconds: float) -> tuple[str, list[str]]:
    """The verdict, and the lines to show under it."""
    report = folder / stage.name / "report.json"
    report.unlink(missing_ok=True)  # an earlier run's
    if seconds <= 0:
        return "NOT RUN: no time was left", []
    verdict = _run(stage, folder, seconds)
    if stage.shows_log:
        return verdict, (folder / f"{stage.name}.log").read_text(encoding="utf-8", errors="replace").splitlines()
    unreached = _unreached(report)
    if verdict == "passed" and unreached:
        verdict = "partial"
    if unreached:
        return f"{verdict}: these rows were not reached", unreached
    return verdict, []


def run_stages(chosen: Sequence[Stage], folder: Path, seconds: float, has_gpu: bool) -> bool:
    """Whether all that ran passed."""
    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic()
    passed = True
    with open(folder / "summary.txt", "w", encoding="utf-8") as summary:
        for stage in chosen:
            began = time.monotonic()
            deadline += stage.share * seconds
            if stage.needs_gpu and not has_gpu:
                verdict, details = "skipped: there is no GPU", []
            else:
                verdict, details = _outcome(stage, folder, deadline - began)
            passed &= verdict.startswith(("passed", "partial", "skipped"))
            heading = f"{stage.name:<10}{time.monotonic() - began:4.0f} s  {verdict}"
            for stream in (summary, sys.stdout):
                print(heading, *details, sep="\n    ", file=stream, flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results/gpu"), help="(default: %(default)s)")
    parser.add_argument("--minutes", type=float, default=8.5, help="(default: %(default)s)")
    options = parser.parse_args()
    import torch

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would our stages
    passed = run_stages(stages(), options.out.resolve(), 60 * options.minutes, torch.cuda.is_available())
    print(f"Logs and reports are in {options.out}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
