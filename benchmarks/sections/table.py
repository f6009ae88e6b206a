"""The standard workloads, against every peer at the same weight width."""

from itertools import groupby
from typing import Any

from benchmarks import lineup, probes
from benchmarks.driver import Bench
from benchmarks.engines import TITLES, Contender
from benchmarks.install import log
from benchmarks.markdown import figure, table
from benchmarks.race import Race
from benchmarks.sections.limits import peak
from benchmarks.work import Work, least_work
from benchmarks.workloads import WORKLOADS

# What the fastest peer's time over Umbel's must reach.
TARGETS = {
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
    for dtype, group in groupby(pairs, key=lambda pair: pair[1]):
        rows += [_row(bench, name, dtype) for name, _ in group]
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
    row = {"workload": name, "dtype": dtype, "engines": engines, "race": race.dump()}
    if ours := race.fastest("umbel"):
        info = bench.worker(ours.contender, workload.model).call(probes.info)
        totals = map(sum, zip(*least_work(workload, info), strict=True))
        row["rates"] = Work(*(amount / ours.median for amount in totals))._asdict()
    return row


def render(rows: list[dict[str, Any]], everything: dict[str, Any]) -> dict[str, str]:
    engines = [engine for engine in TITLES if any(engine in row["engines"] for row in rows)]
    full, headline = [], []
    for row in rows:
        race, key = Race.parse(row["race"]), (row["workload"], row["dtype"])
        ratio, target = figure(race.ratio, "**{:.2f}**", "n/a"), TARGETS.get(key, "")
        shares = _shares(row, everything.get("limits"))
        full.append([*key, *map(race.cell, engines), ratio, target, *shares])
        peer = race.fastest_peer
        rival = f"{TITLES[peer.contender.engine]}, {peer.median:.2f} s" if peer else "n/a"
        headline.append([WORKLOADS[key[0]].title, key[1], race.cell("umbel"), rival, ratio])
    verdict = ["Fastest peer over Umbel", "Target", "Share of bandwidth", "Share of arithmetic"]
    detailed = table(["Workload", "Weights", *(TITLES[e] for e in engines), *verdict], full)
    if len(engines) == 1:  # a quick look, with nothing to compare
        return {"table": detailed}
    described = {row["workload"]: WORKLOADS[row["workload"]].describe() for row in rows}
    return {
        "workloads": table(["Workload", "Work"], described.items()),
        "headline": table(["Work", "Weights", "Umbel", "Fastest peer", "Speed-up"], headline),
        "table": detailed,
    }


def _shares(row: dict[str, Any], limits: dict[str, float] | None) -> list[str]:
    if not limits or "rates" not in row:
        return ["n/a"] * 2
    return [
        f"{row['rates']['bytes'] / limits['bandwidth']:.0%}",
        f"{row['rates']['operations'] / peak(limits, row['dtype']):.0%}",
    ]
