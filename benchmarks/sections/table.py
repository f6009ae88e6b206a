"""The standard workloads, against every peer at the same weight width."""

from itertools import groupby
from typing import Any

from benchmarks import lineup
from benchmarks.driver import Bench
from benchmarks.engines import GGUF, TITLES, Contender
from benchmarks.install import log
from benchmarks.markdown import figure, table
from benchmarks.race import Race
from benchmarks.workloads import WORKLOADS

# What the fastest peer's time over Umbel's must reach.
SMALL_TARGETS = {
    ("single", "bfloat16"): 1.25,
    ("prefill", "bfloat16"): 1.0,
    ("branch", "bfloat16"): 2.0,
    ("beam", "bfloat16"): 5.0,
    ("batch", "bfloat16"): 1.5,
    ("single", "int8"): 1.8,
    ("branch", "int8"): 2.0,
    ("single", "int4"): 1.6,
    ("seq2seq", "float32"): 1.5,
    ("seq2seq", "int8"): 1.2,
}
TARGETS = {
    ("single-1.7b", GGUF): 1.25,
    ("prefill-1.7b", GGUF): 2.3,
    ("branch-1.7b", GGUF): 2.5,
    ("single-1.7b", "bfloat16"): "",
    ("branch-1.7b", "bfloat16"): "",
    ("single-granite", GGUF): 1.25,
    ("prefill-granite", GGUF): 3.5,
    ("branch-granite", GGUF): 2.5,
} | SMALL_TARGETS
_HEADLINE = {
    GGUF: {"single-1.7b", "prefill-1.7b", "branch-1.7b", "single-granite", "prefill-granite"},
    "bfloat16": {"single-1.7b", "branch-1.7b", "beam", "batch"},
}


def entrants() -> list[tuple[Contender, str]]:
    """Each contender that a whole run needs, with its model."""
    return [
        (contender, WORKLOADS[name].model)
        for name, dtype in TARGETS
        for contender in lineup.contenders(WORKLOADS[name], dtype, list(TITLES))
    ]


def measure(bench: Bench) -> list[dict[str, Any]]:
    names, dtypes = bench.flags.workloads or WORKLOADS, bench.flags.dtypes or lineup.DTYPES
    if bench.flags.workloads and bench.flags.dtypes:  # then pairs without a target too
        pairs = [(name, dtype) for dtype in dtypes for name in names]
    else:
        pairs = [(name, dtype) for name, dtype in TARGETS if name in names and dtype in dtypes]
    rows = []
    for _, group in groupby(pairs, key=lambda pair: (WORKLOADS[pair[0]].model, pair[1])):
        rows += [_row(bench, *pair) for pair in group]
        bench.close()  # all of them at once would not fit a laptop's memory
    return rows


def _row(bench: Bench, name: str, dtype: str) -> dict[str, Any]:
    log(f"{name}, {dtype}")
    workload, engines = WORKLOADS[name], bench.flags.engines or list(TITLES)
    for engine in engines:
        if reason := lineup.obstacle(engine, workload, dtype):
            log(f"  {engine} is left out: {reason}")
    race = Race.run(
        bench, workload, lineup.contenders(workload, dtype, engines), bench.flags.runs or 3
    )
    return {"workload": name, "dtype": dtype, "engines": engines, "race": race.dump()}


def render(rows: list[dict[str, Any]], _: dict[str, Any]) -> dict[str, str]:
    engines = [engine for engine in TITLES if any(engine in row["engines"] for row in rows)]
    full = []
    for row in rows:
        race, key = Race.parse(row["race"]), (row["workload"], row["dtype"])
        ratio, target = figure(race.ratio, "**{:.2f}**", "n/a"), TARGETS.get(key, "")
        full.append([*key, *map(race.cell, engines), ratio, target])
    verdict = ["Fastest peer over Umbel", "Target"]
    detailed = table(["Workload", "Weights", *(TITLES[e] for e in engines), *verdict], full)
    if len(engines) == 1:  # a quick look, with nothing to compare
        return {"table": detailed}
    described = {row["workload"]: WORKLOADS[row["workload"]].describe() for row in rows}
    return {"workloads": table(["Workload", "Work"], described.items()), "table": detailed}


def headline(rows: list[dict[str, Any]]) -> str:
    cells = []
    for row in rows:
        workload, race = WORKLOADS[row["workload"]], Race.parse(row["race"])
        if row["workload"] in _HEADLINE.get(row["dtype"], ()) and (peer := race.fastest_peer):
            rival = f"{TITLES[peer.contender.engine]}, {peer.median:.2f} s"
            times = race.cell("umbel"), rival, figure(race.ratio, "**{:.2f}**", "n/a")
            cells.append([f"{workload.model_name}, {row['dtype']}", workload.title, *times])
    return table(["Model", "Work", "Umbel", "Fastest peer", "Speed-up"], cells)
