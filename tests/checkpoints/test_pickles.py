"""A checkpoint is data: it never runs code, and what is not needed is not read."""

import argparse
import collections
import datetime
import os
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import umbel
from tests.support import tiny
from tests.support.refusals import refusal
from tests.support.shell import run
from tests.support.trained import Plain, write_run

MODEL = Plain(tiny.VOCAB + 1)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def add_to_checkpoint(folder, saving=None, **extras):
    path = folder / "latest.pt"
    torch.save(torch.load(path) | extras, path, **saving or {})


@pytest.mark.parametrize("zipped", [True, False])
def test_what_training_scripts_save_is_admitted(tmp_path, zipped):
    add_to_checkpoint(
        write_run(tmp_path, MODEL),
        {"_use_new_zipfile_serialization": zipped},
        args=argparse.Namespace(out=Path("runs/tiny"), lr=np.float32(0.1)),
        best=np.float64(1.5),
        step=np.int64(3),
        generators=(np.random.get_state(), random.getstate(), torch.get_rng_state()),
        history=collections.defaultdict(list, loss=[1.0]),
        when=(datetime.date(2020, 1, 1), datetime.datetime.now(datetime.UTC)),
        recent=(collections.deque([1.0, 2.0], 5), range(3), frozenset({1}), b""),
        version=torch.__version__,
    )
    before = set(torch.serialization.get_safe_globals())
    MODEL.assert_same(umbel.load(tmp_path))
    assert set(torch.serialization.get_safe_globals()) == before


@pytest.mark.parametrize("file", ["latest.pt", "vocab.pkl", "merges.pkl"])
def test_code_is_refused_by_name_and_does_not_run(tmp_path, file):
    payload = MakesAFolder(tmp_path / "ran")
    write_run(tmp_path, MODEL)
    if file == "latest.pt":
        add_to_checkpoint(tmp_path, extra=payload)
    else:
        (tmp_path / file).write_bytes(pickle.dumps({0: payload}))
    assert "mkdir" in refusal(tmp_path)
    assert not payload.path.exists()


def test_a_whole_module(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "model.pt")
    assert "state_dict()" in refusal(tmp_path)


@pytest.mark.parametrize("file", ["latest.pt", "vocab.pkl"])
@pytest.mark.parametrize("size", [0, 3, 500, -9])
def test_a_cut_off_file(tmp_path, file, size):
    path = write_run(tmp_path, MODEL) / file
    path.write_bytes(path.read_bytes()[:size])
    assert file in refusal(tmp_path)


def test_without_pytorch(tmp_path, monkeypatch):
    write_run(tmp_path, MODEL)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "install 'torch>=2.6,<3'" in refusal(tmp_path)


def added_peak(source, *imports):
    """Resident bytes that loading adds, in a fresh process."""
    program = f"""
import {", ".join(["umbel.api.loading", *imports])}
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
before = peak()
umbel.load({str(source)!r})
print(peak() - before)"""
    return int(run([sys.executable, "-c", program])[0])


linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux
def test_the_optimizers_state_is_never_read(tmp_path):
    add_to_checkpoint(write_run(tmp_path, MODEL), optimizer={"state": torch.ones(50_000_000)})
    assert added_peak(tmp_path, "torch") < 50e6


@linux
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_loading_safetensors_takes_little_more_than_the_weights(tmp_path, dtype):
    path = tiny.write_llama(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    for name, tensor in tensors.items():
        tensors[name] = np.ones([{42: 2048, 75: 8192}.get(n, n) for n in tensor.shape], dtype)
    save_file(tensors, path)
    tiny.edit_json(tmp_path / "config.json", hidden_size=2048, intermediate_size=8192)
    assert added_peak(tmp_path) < 1.3 * path.stat().st_size
