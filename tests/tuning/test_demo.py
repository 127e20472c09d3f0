"""The demo says what it waits for, and its report gives no advice that needs an option."""

import pytest

from attn_seq2seq import autotune, demo
from attn_seq2seq.ops import backends
from machine import DEVICE


class CompilingStartsError(Exception):
    pass


@pytest.mark.parametrize("work", [demo.train, demo.time_loops])
def test_it_says_that_it_compiles_before_it_loads_a_kernel(monkeypatch, capsys, work):
    def load(*_):
        raise CompilingStartsError

    monkeypatch.setattr(demo, "TRANSLATION_SHAPE", (4, 5, 16, 3))
    monkeypatch.setattr(backends, "choose", lambda *_, **__: "numba")
    monkeypatch.setattr(backends, "load", load)
    with pytest.raises(CompilingStartsError):
        work(DEVICE)
    assert "compiling the kernels" in capsys.readouterr().err


def test_it_says_nothing_of_compiling_on_the_eager_backend(capsys):
    demo.train(DEVICE, steps=1)
    assert not capsys.readouterr().err


def test_a_report_that_ran_out_of_time_names_no_option(monkeypatch):
    monkeypatch.setattr(demo, "CAPTIONING_SHAPE", (2, 5, 16, 8, 3))
    shown = str(autotune(*demo.tuning_example(DEVICE), seconds=0, progress=False))
    assert "Left out for lack of time" in shown and "seconds=" not in shown
