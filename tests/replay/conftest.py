import warnings

import pytest

import rig


@pytest.fixture
def graphs():
    """Real graphs on a GPU, and the stand-in elsewhere. A step that is refused fails the test, unless it expects to."""
    with rig.graphs() as counts, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without a CUDA graph")
        yield counts
