"""The PyTorch back end beside transformers, in one dtype: on a CUDA GPU if there is one."""

import statistics
from typing import Any

from benchmarks import provenance
from benchmarks.driver import Bench
from benchmarks.engines import Contender
from benchmarks.install import log
from benchmarks.markdown import table
from benchmarks.workloads import WORKLOADS

# What transformers' time over Umbel's must reach.
TARGETS = {
    "cpu": {"single": 1, "batch": 1, "branch": 4},
    "cuda": {"single": 3, "branch": 10, "beam": 10},
}


def measure(bench: Bench) -> dict[str, Any]:
    import torch

    from umbel.backends.pytorch import devices

    kind = "cuda" if torch.cuda.is_available() else "cpu"
    device = devices.find_device(kind)
    # Without instructions for bfloat16, transformers is at its best in float32.
    fast = devices.has_bfloat16(device) and not devices.multiplies_slowly(torch.bfloat16, device)
    dtype = (bench.flags.dtypes or ["bfloat16" if fast else "float32"])[0]
    ours = Contender("umbel_torch", dtype, kind)
    contenders = {"umbel": ours, "transformers": Contender("transformers", dtype, kind)}
    seconds = {}
    for name in bench.flags.workloads or TARGETS[kind]:
        log(name)
        workload, times = WORKLOADS[name], {engine: [] for engine in contenders}
        # So that each graph that the timed run needs has been captured.
        rehearsal = workload if kind == "cuda" else workload.shortened()
        for _ in range(bench.flags.runs or (3 if kind == "cuda" else 1)):
            warm_up, prompts = bench.prompts(rehearsal), bench.prompts(workload)
            for engine, contender in contenders.items():
                worker = bench.worker(contender, workload.model)
                worker.time(rehearsal, warm_up)
                times[engine].append(round(worker.time(workload, prompts), 4))
                log(f"  {contender}: {times[engine][-1]:.3f} s")
        seconds[name] = {engine: statistics.median(each) for engine, each in times.items()}
    data = {"kind": kind, "device": devices.describe(device), "dtype": dtype, "seconds": seconds}
    return data | {"machine": provenance.machine(bench.flags.threads)}


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    rows = [
        [
            name,
            f"{times['umbel']:.2f} s",
            f"{times['transformers']:.2f} s",
            f"**{times['transformers'] / times['umbel']:.2f}**",
            TARGETS[data["kind"]].get(name, ""),
        ]
        for name, times in data["seconds"].items()
    ]
    first = f"On {data['device']}, in {data['dtype']}"
    figures = table([first, "Umbel", "transformers", "Speed-up", "Target"], rows)
    return {"pytorch": f"{figures}\n\n{provenance.describe(data['machine'])}"}
