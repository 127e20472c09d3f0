import pytest
from torch import distributed

from machine import HAS_GPU


@pytest.fixture
def one_process(tmp_path):
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("nccl" if HAS_GPU else "gloo", store=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()
