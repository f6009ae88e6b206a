"""Real processes on gloo, and the shards that they hold."""

import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import umbel
from tests.checkpoints.test_families import CONFIGS
from tests.support import seq2seq_models
from tests.support.agreement import assert_agree
from tests.support.batches import Span, batch_of
from tests.support.hub_models import IDS, save
from umbel.backends.pytorch import launch, layout
from umbel.backends.pytorch.network import Network
from umbel.checkpoints.checkpoint import open_checkpoint
from umbel.options import LoadOptions
from umbel.tp_worker import shard

SPLIT = {"tensor_parallel": 2, "device": "cpu", "threads": 1}
SPLITTABLE = ["qwen3, biases", "gemma3", "gpt2, untied", "gpt_neox", "t5"]
SPLITTABLE += ["gemma2", "gemma4", "gemma4, experts", "granitemoe", "mixtral", "gpt_oss"]
NO_HANG = 60  # seconds, against the half hour that gloo would wait


def followers(lm):
    return lm._thread.engine.runner._team._processes


@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("name", SPLITTABLE)
def test_shards_add_up_to_the_model(tmp_path, name, ranks):
    save(CONFIGS[name], tmp_path)
    assert_shards_add_up(tmp_path, ranks)


@pytest.mark.parametrize("family", ["bart", "marian", "mt5"])
def test_shards_of_other_encoder_decoders(tmp_path, family):
    seq2seq_models.save(getattr(seq2seq_models, family)(), tmp_path)
    assert_shards_add_up(tmp_path, 2)


def assert_shards_add_up(tmp_path, ranks):
    checkpoint = open_checkpoint(str(tmp_path), LoadOptions())
    model, ranks = (
        checkpoint.architecture,
        min(ranks, checkpoint.architecture.decoder.layers[0].mixer.heads),
    )
    source = Span(tuple(IDS[:9]), 0, (2,)) if model.encoder else None
    batch = batch_of([Span(tuple(IDS[:20]), 0, (0, 1), source)], [5, 19])
    parts, barrier = [None] * ranks, threading.Barrier(ranks, timeout=NO_HANG)

    def total(rank, x):
        parts[rank] = x
        barrier.wait()
        result = sum(parts)
        barrier.wait()
        return result

    def logits(model, weights, **options):
        network = Network(model, weights, "float32", torch.device("cpu"), **options)
        network.allocate(3)
        return network.run(layout.plan(batch))

    def run_rank(rank):
        own = shard(model, checkpoint.weights, rank, ranks)
        return logits(*own, all_reduce=partial(total, rank))

    with ThreadPoolExecutor(ranks) as pool:
        ours, *_ = pool.map(run_rank, range(ranks))
    torch.testing.assert_close(ours, logits(model, checkpoint.weights), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "words"), [("olmo2", "norm across"), ("qwen3_5", "recurrent"), ("lfm2", "recurrent")]
)
def test_what_cannot_be_split_is_named(tmp_path, name, words):
    save(CONFIGS[name], tmp_path)
    with pytest.raises(umbel.OptionError, match=f"tensor_parallel=2: .*{words}"):
        umbel.load(tmp_path, **SPLIT)


def test_a_rank_reads_only_its_shard(tmp_path, monkeypatch):
    save(CONFIGS["mistral"], tmp_path)
    checkpoint, counts = open_checkpoint(str(tmp_path), LoadOptions()), []
    monkeypatch.setattr(
        os, "preadv", lambda *a, read=os.preadv: counts.append(read(*a)) or counts[-1]
    )
    model, weights = shard(checkpoint.architecture, checkpoint.weights, 1, 2)
    Network(model, weights, "float32", torch.device("cpu"))
    attention, feed_forward, norms = 2 * (3 + 1) * 6 * 36, 3 * 26 * 36, 2 * 36
    assert sum(counts) == 4 * (3 * (attention + feed_forward + norms) + 351 * 36 + 36)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/gpt-neo-125m"])
def test_two_processes_give_the_tokens_of_one(name):
    prompts = ["The capital of France is", "Once upon a time, in a garden of wild carrots,"]
    with umbel.load(name, dtype="float32", **SPLIT) as lm, umbel.load(name, dtype="float32") as one:
        assert lm.info.weight_bytes < 0.7 * one.info.weight_bytes
        assert_agree(lm, one, prompts, ["greedy", "samples", "beams"], max_tokens=6)
        (follower,) = followers(lm)
    assert follower.returncode == 0


def listening(pid):
    """The addresses, in the kernel's hexadecimal."""
    links = (str(fd.readlink()) for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.is_symlink())
    inodes = set(re.findall(r"socket:\[(\d+)", " ".join(links)))
    tables = (path for path in Path(f"/proc/{pid}/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table.read_text().splitlines()[1:])
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes}


def test_ranks_listen_on_loopback_and_one_that_dies_ends_the_others(tmp_path):
    save(CONFIGS["t5"], tmp_path)
    with umbel.load(tmp_path, **SPLIT | {"tensor_parallel": 3}) as lm:
        assert_agree(
            lm, umbel.load(tmp_path), [IDS, IDS[:5]], ["beams", "speculation"], max_tokens=8
        )
        with pytest.raises(umbel.OptionError, match="tensor_parallel=3 does not split adapters"):
            lm.load_adapter(tmp_path, "a")
        survivor, victim = followers(lm)
        if sys.platform == "linux":
            for pid in os.getpid(), survivor.pid, victim.pid:
                assert listening(pid) == {"0100007F"}

        def kill(_, logits):
            victim.kill()
            return logits

        for options in {"processors": kill, "ignore_eos": True}, {}:
            with pytest.raises(umbel.UmbelError, match="Rank 2 of tensor_parallel=3 died"):
                lm.generate(IDS, **options)
        assert survivor.wait(NO_HANG) != 0


def test_a_rank_that_cannot_start(llama_folder, monkeypatch):
    monkeypatch.setattr(launch.sys, "executable", "false")
    with pytest.raises(umbel.UmbelError, match=r"Rank 1 .* died as it started"):
        umbel.load(llama_folder, **SPLIT)


PROGRAM = """
import os, sys, umbel
lm = umbel.load(sys.argv[1], tensor_parallel=2, device="cpu")
print(lm.generate([5, 6, 7], max_tokens=8).completions[0].tokens, flush=True)
if sys.argv[2] == "dies":
    os._exit(9)
"""


@pytest.mark.parametrize("rank_0", ["ends", "dies"])
def test_ranks_that_are_started_as_torchrun_starts_them(llama_folder, shared_model, rank_0):
    """torchrun itself would listen on every interface, so its store is stood in for."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False
    )
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    shared |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    shared["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    command = [sys.executable, "-c", PROGRAM, llama_folder, rank_0]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": r}, **pipes) for r in "01"
    ]
    try:
        (out, _), (other_out, other_err) = (rank.communicate(timeout=4 * NO_HANG) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert out == f"{shared_model.generate([5, 6, 7], max_tokens=8).completions[0].tokens}\n"
    assert other_out == ""
    assert [rank.returncode for rank in ranks] == ([0, 0] if rank_0 == "ends" else [9, 1])
    assert ("Rank 0 of tensor_parallel=2 died" in other_err) == (rank_0 == "dies")


def test_a_world_of_another_size(llama_folder, monkeypatch):
    variables = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}
    monkeypatch.setattr(os, "environ", os.environ | variables | {"LOCAL_RANK": "0"})
    with pytest.raises(umbel.OptionError, match="tensor_parallel=2, but torchrun started 3"):
        umbel.load(llama_folder, **SPLIT)
