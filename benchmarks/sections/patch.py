"""`model.generate` before and after `umbel.patch`, on the CPU."""

import statistics
from typing import Any

from benchmarks.driver import Bench
from benchmarks.engines import Contender
from benchmarks.install import log
from benchmarks.markdown import table
from benchmarks.workloads import WORKLOADS, Workload

# What the time before over the time after must reach.
TARGETS = {"single": 2.5, "beam": 5, "branch": 8}
_OWN = "bfloat16"  # the checkpoint's dtype


def measure(bench: Bench) -> dict[str, Any]:
    data = {}
    for name in bench.flags.workloads or TARGETS:
        log(name)
        workload, chosen = WORKLOADS[name], (bench.flags.dtypes or [])[:1]
        ours = Contender("umbel_patch", *chosen or [_OWN])
        theirs = [Contender("transformers", dtype) for dtype in chosen or _best_dtypes(workload)]
        times: dict[Contender, list[float]] = {each: [] for each in (ours, *theirs)}
        for _ in range(bench.flags.runs or 1):
            warm_up, prompts = bench.prompts(workload.shortened()), bench.prompts(workload)
            for contender, seconds in times.items():
                worker = bench.worker(contender, workload.model)
                worker.time(workload.shortened(), warm_up)
                seconds.append(round(worker.time(workload, prompts), 4))
                log(f"  {contender}: {seconds[-1]:.3f} s")
        results = [(statistics.median(seconds), each.dtype) for each, seconds in times.items()]
        data[name] = {"unpatched": min(results[1:]), "patched": results[0]}
    return data


def _best_dtypes(workload: Workload) -> list[str]:
    """Without instructions for bfloat16, transformers can gain from it only on one row."""
    import torch

    from umbel.backends.pytorch import devices

    if not devices.multiplies_slowly(torch.bfloat16, torch.device("cpu")):
        return [_OWN]
    return ["float32", _OWN] if workload.rows == 1 else ["float32"]


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    rows = [
        [
            WORKLOADS[name].title,
            *("{:.2f} s ({})".format(*sides[side]) for side in ("unpatched", "patched")),
            f"**{sides['unpatched'][0] / sides['patched'][0]:.2f}**",
            TARGETS.get(name, ""),
        ]
        for name, sides in data.items()
    ]
    return {"patch": table(["Work", "Unpatched", "Patched", "Speed-up", "Target"], rows)}
