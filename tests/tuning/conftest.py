import pytest
from tunable import Clock

from attn_seq2seq.ops import backends
from attn_seq2seq.swaps.rewrite import tracer
from attn_seq2seq.tuning import measure, race


@pytest.fixture
def clock(monkeypatch):
    made = Clock()
    monkeypatch.setattr(measure, "clock", made)
    return made


@pytest.fixture
def few_rounds(monkeypatch):
    monkeypatch.setattr(race, "_MOST_ROUNDS", race.FEWEST_ROUNDS)


@pytest.fixture
def one_round(monkeypatch):
    monkeypatch.setattr(race, "_MOST_ROUNDS", 1)


@pytest.fixture
def traces(monkeypatch):
    """The function of each trace that Dynamo is asked for."""
    functions = []
    add = tracer.Traces.add

    def counted(self, function, *arguments):
        functions.append(function)
        return add(self, function, *arguments)

    monkeypatch.setattr(tracer.Traces, "add", counted)
    return functions


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch, request):
    """The named backend is then "eager" on any machine, and nothing compiles."""
    if not request.node.get_closest_marker("numba"):
        monkeypatch.setattr(backends, "has_numba", lambda: False)
        monkeypatch.setattr(backends, "obstacle", lambda device: "a test")
