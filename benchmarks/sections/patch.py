"""`model.generate` before and after `umbel.patch`, on the CPU and in one dtype."""

import statistics
from typing import Any

from benchmarks.driver import Bench
from benchmarks.engines import Contender
from benchmarks.install import log
from benchmarks.markdown import table
from benchmarks.workloads import WORKLOADS

# What the time before over the time after must reach.
TARGETS = {"single": 2.5, "beam": 5, "branch": 8}
_ENGINES = {"unpatched": "transformers", "patched": "umbel_patch"}


def measure(bench: Bench) -> dict[str, Any]:
    import torch

    from umbel.backends.pytorch import devices

    # The model's own dtype, unless the CPU lacks instructions for it and transformers would crawl.
    is_slow = devices.multiplies_slowly(torch.bfloat16, torch.device("cpu"))
    dtype = (bench.flags.dtypes or ["float32" if is_slow else "bfloat16"])[0]
    seconds = {}
    for name in bench.flags.workloads or TARGETS:
        log(name)
        workload, times = WORKLOADS[name], {side: [] for side in _ENGINES}
        for _ in range(bench.flags.runs or (3 if name == "single" else 1)):
            warm_up, prompts = bench.prompts(workload.shortened()), bench.prompts(workload)
            for side, engine in _ENGINES.items():
                worker = bench.worker(Contender(engine, dtype), workload.model)
                worker.time(workload.shortened(), warm_up)
                times[side].append(round(worker.time(workload, prompts), 4))
                log(f"  {side}: {times[side][-1]:.3f} s")
        seconds[name] = {side: statistics.median(each) for side, each in times.items()}
    return {"dtype": dtype, "seconds": seconds}


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    rows = [
        [
            WORKLOADS[name].title,
            *(f"{times[side]:.2f} s" for side in _ENGINES),
            f"**{times['unpatched'] / times['patched']:.2f}**",
            TARGETS.get(name, ""),
        ]
        for name, times in data["seconds"].items()
    ]
    header = [f"In {data['dtype']}", "Unpatched", "Patched", "Speed-up", "Target"]
    return {"patch": table(header, rows)}
