import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import umbel
from umbel import host
from umbel.backends.native import _kernels


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


V1, V2 = {"proc/self/cgroup": "3:cpu,cpuacct:/docker/a"}, {"proc/self/cgroup": "0::/pod/job"}
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        (V2 | {"sys/fs/cgroup/pod/job/cpu.max": "max 100000"}, 8),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 3),
        (
            V1
            | {
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        ({SIBLINGS.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}, 4),
    ],
)
def test_threads_follow_affinity_cores_and_quota(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    assert host.default_threads(machine(tmp_path, files)) == threads


@pytest.mark.parametrize("listed", ["cpuacct,cpu", "cpu,cpuacct", "cpu"])
@pytest.mark.parametrize("mount", ["cpuacct,cpu", "cpu,cpuacct", "cpu"])
def test_the_quota_is_found_however_its_mount_is_named(tmp_path, monkeypatch, listed, mount):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    files = {
        "proc/self/cgroup": f"4:cpuset:/other\n3:{listed}:/job\n0::/",
        f"sys/fs/cgroup/{mount}/job/cpu.cfs_quota_us": "200000",
        f"sys/fs/cgroup/{mount}/job/cpu.cfs_period_us": "100000",
    }
    assert host.default_threads(machine(tmp_path, files)) == 2


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ([("Performance", 8), ("Efficiency", 2)], 8),
        ([("Super", 4), ("Efficiency", 6)], 4),
        ([("Super", 4), ("Performance", 6)], 10),
        ([(None, 8), (None, 2)], 8),
        ([], 10),
    ],
)
def test_a_macs_efficiency_cores_are_left_out(monkeypatch, levels, threads):
    lines = ["hw.ncpu: 20", "hw.physicalcpu: 10", "hw.physicalcpu_max: 12", "hw.logicalcpu: 20"]
    for level, (name, cores) in enumerate(levels):
        lines += [f"hw.perflevel{level}.physicalcpu{end}: {cores}" for end in ("", "_max")]
        lines += [f"hw.perflevel{level}.name: {name}"] * bool(name)
    monkeypatch.setattr(subprocess, "getoutput", {"/usr/sbin/sysctl hw": "\n".join(lines)}.get)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert host.default_threads() == threads


def test_memory_follows_the_cgroup(tmp_path):
    assert (
        host.memory_bytes(machine(tmp_path, V2 | {"sys/fs/cgroup/pod/memory.max": "9999"})) == 9999
    )


@pytest.mark.parametrize(
    ("files", "swap"),
    [
        ({}, 8192),
        (V2 | {"sys/fs/cgroup/pod/memory.swap.max": "max"}, 8192),
        (V2 | {"sys/fs/cgroup/pod/memory.swap.max": "0"}, 0),
        (
            {
                "proc/self/cgroup": "3:memory:/docker/a",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
                "sys/fs/cgroup/memory/memory.memsw.limit_in_bytes": "7000",
            },
            2000,
        ),
    ],
)
def test_swap_follows_the_cgroup(tmp_path, monkeypatch, files, swap):
    monkeypatch.setattr(sys, "platform", "linux")
    total = {"proc/meminfo": "MemTotal:  99 kB\nSwapTotal:      8 kB\nSwapFree:  1 kB"}
    assert host.swap_bytes(machine(tmp_path, files | total)) == swap


def test_the_instruction_set_can_be_forced(isa, llama_folder, monkeypatch):
    monkeypatch.setenv("UMBEL_ISA", isa)
    assert umbel.load(llama_folder).info.instruction_set == isa
    monkeypatch.setenv("UMBEL_ISA", "mmx")
    with pytest.raises(umbel.OptionError, match=r"UMBEL_ISA=mmx.*portable"):
        umbel.load(llama_folder)


def test_an_idle_model_uses_no_cpu(llama_folder):
    with umbel.load(llama_folder, threads=3) as lm:
        lm.generate("Once", max_tokens=4)
        time.sleep(0.3)
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.1  # spinning would take all of it


@pytest.mark.skipif(
    sys.platform != "linux" or "avx512bf16" not in _kernels.instruction_sets(),
    reason="needs Linux and a bfloat16 dot product",
)
def test_intels_bfloat16_dot_product_is_not_preferred():
    best = next(isa for isa in _kernels.instruction_sets() if isa != "amx")
    is_intel = "GenuineIntel" in Path("/proc/cpuinfo").read_text()
    assert best == ("avx512vnni" if is_intel else "avx512bf16")
