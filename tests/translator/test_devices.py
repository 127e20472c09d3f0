"""What training does to the machine that it runs on."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from toy_corpus import PAIRS, SMALL, SMALL_OPTIONS, write

from attn_seq2seq.translator import Settings, Translator, devices, train
from attn_seq2seq.translator.model import Network
from attn_seq2seq.translator.trainer import Trainer
from machine import DEVICE, ROOT, child_environment

HERE = SMALL | {"device": DEVICE, "steps": 2, "progress": False}


def test_training_is_seeded_and_leaves_the_callers_random_numbers(tmp_path, monkeypatch):
    def states():
        return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]

    found = []
    for name in "ab":
        torch.rand(3, device=DEVICE)
        before = states()
        with mock.patch.object(torch.cuda, "manual_seed_all", side_effect=AssertionError):
            found.append(train(PAIRS, tmp_path / name, dropout=0.5, **HERE)._network.state_dict())
        torch.testing.assert_close(states(), before)
    torch.testing.assert_close(*found)


def test_bf16_training_keeps_the_encoder_out_of_autocast():
    settings, seen = Settings(precision="bf16", hidden_size=16), {}
    network = Network(settings, 9, 9, "auto").to(DEVICE)

    def note(name):
        return lambda *_: seen.update({name: torch.is_autocast_enabled(DEVICE.type)})

    network.encoder.register_forward_hook(note("encoder"))
    network.decoder.combine.register_forward_hook(note("decoder"))
    assert Trainer(network, settings).step(0, [([4, 3], [5, 3])]).isfinite()
    assert seen == {"encoder": False, "decoder": True}


@pytest.mark.parametrize(("gpus", "index", "backend"), [(1, 0, "gloo"), (2, 1, "nccl")])
def test_processes_share_gpus_when_there_are_too_few(monkeypatch, gpus, index, backend):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    monkeypatch.setattr(devices, "distributed", mock.Mock(is_initialized=lambda: False))
    with devices.join_processes(torch.device("cuda", 0)) as (device, _):
        assert device == torch.device("cuda", index)
    devices.distributed.init_process_group.assert_called_once_with(backend)


@pytest.mark.gpu
def test_two_processes_on_one_gpu(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "attn_seq2seq", "train"]
    options = ["--out", tmp_path / "two", "--steps", "2", "--dropout", "0", *SMALL_OPTIONS, "--device", "cuda"]
    environment = child_environment()
    environment["CUDA_VISIBLE_DEVICES"] = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    subprocess.run([*launcher, write(tmp_path / "pairs.tsv"), *options], env=environment, cwd=ROOT, check=True)
    one, two = train(PAIRS, tmp_path / "one", dropout=0.0, **HERE), Translator.load(tmp_path / "two")
    torch.testing.assert_close(two._network.state_dict(), one._network.state_dict(), atol=1e-3, rtol=0)
