"""How near each workload comes to what the machine can do, and where its time goes."""

import json
from typing import Any

from benchmarks import install, probes, provenance
from benchmarks.driver import Bench
from benchmarks.engines import Contender
from benchmarks.install import log
from benchmarks.markdown import table
from benchmarks.sections import limits
from benchmarks.work import least_seconds, least_work
from benchmarks.workloads import SMALL, USEFUL, WORKLOADS, Workload

_TARGETS = {"single": 0.8, "prefill": 0.8, "batch": 0.8, "branch": 0.75, "beam": 0.75}
_QUANTISED_TARGET = 0.65
_MODELS = (SMALL, "bfloat16"), (USEFUL, "bfloat16"), (USEFUL, "int8"), (USEFUL, "int4")
_PARTS = {
    "Products": ("linear",),
    "Attention": ("attention",),
    "Choosing": ("sample",),
    "Python": ("python",),
}


def measure(bench: Bench) -> dict[str, Any]:
    rows, before = [], limits.measure(bench)
    for model, dtype in _MODELS:
        if dtype not in (bench.flags.dtypes or [dtype]):
            continue
        config = json.loads((install.checkpoint(model) / "config.json").read_bytes())
        with bench.start(Contender("umbel", dtype), model) as worker:
            info = worker.call(probes.info)
            for name in (name for name in _TARGETS if name in (bench.flags.workloads or _TARGETS)):
                log(f"{name}, {model}, {dtype}")
                workload = _workload(name, model)
                worker.time(workload.shortened(), bench.prompts(workload.shortened()))
                profiles = [
                    worker.call(probes.profile, workload, bench.prompts(workload))
                    for _ in range(bench.flags.runs or (3 if model == SMALL else 1))
                ]
                after = limits.measure(bench)
                best = {unit: max(before[unit], after[unit]) for unit in after}
                work = least_work(workload, config, info["weight_bytes"] / info["parameters"])
                peak = limits.peak(best, dtype)
                limit, before = least_seconds(work, peak, best["bandwidth"]), after
                profile = min(profiles, key=lambda each: sum(each.values()))
                rows.append(
                    {"workload": name, "model": model, "dtype": dtype}
                    | {"limit": limit, "profile": profile}
                )
    return {"machine": provenance.machine(bench.flags.threads), "rows": rows}


def _workload(name: str, model: str) -> Workload:
    """The larger model has a quarter of the tokens, or it would take most of the benchmark."""
    workload = WORKLOADS[name]._replace(model=model)
    if model == SMALL:
        return workload
    lengths = tuple(length // 4 for length in workload.prompt_lengths)
    return workload._replace(prompt_lengths=lengths, new_tokens=max(workload.new_tokens // 4, 1))


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    rows = []
    for row in data["rows"]:
        name, profile, seconds = row["workload"], row["profile"], sum(row["profile"].values())
        target = _TARGETS[name] if row["dtype"] == "bfloat16" else _QUANTISED_TARGET
        parts = [sum(profile.get(each, 0) for each in part) / seconds for part in _PARTS.values()]
        rows.append(
            [
                *(_workload(name, row["model"]).model_name, row["dtype"], name),
                *(f"{seconds:.2f} s", f"**{row['limit'] / seconds:.0%}**"),
                *(f"{share:.0%}" for share in (target, *parts, 1 - sum(parts))),
            ]
        )
    header = ["Model", "Weights", "Workload", "Time", "Share of the limit", "Target"]
    shares = table([*header, *_PARTS, "The rest"], rows)
    return {"shares": f"{shares}\n\n{provenance.describe(data['machine'])}"}
