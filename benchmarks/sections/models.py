"""Experts, a large encoder-decoder and recurrent layers, each against the engine that suits it."""

from itertools import groupby
from typing import Any, NamedTuple

from benchmarks import lineup, provenance
from benchmarks.driver import Bench
from benchmarks.engines import TITLES, Contender
from benchmarks.install import log
from benchmarks.markdown import figure, table
from benchmarks.race import Race
from benchmarks.workloads import BART, GRANITE, RANDOM_QWEN, WORKLOADS, Workload


class _Row(NamedTuple):
    workload: Workload
    dtype: str
    peer: str
    target: float  # what the peer's time over Umbel's must reach

    def contenders(self, engines: list[str]) -> list[Contender]:
        entered = [engine for engine in ("umbel", self.peer) if engine in engines]
        return lineup.contenders(self.workload, self.dtype, entered)


_ROWS = (
    _Row(Workload((32,), 64, model=GRANITE), "bfloat16", "llama.cpp", 1.2),
    _Row(WORKLOADS["prefill"]._replace(model=GRANITE), "bfloat16", "llama.cpp", 2),
    _Row(WORKLOADS["seq2seq"]._replace(model=BART), "float32", "ctranslate2", 1.5),
    _Row(Workload((32,), 32, model=RANDOM_QWEN), "bfloat16", "transformers", 3),
)


def entrants() -> list[tuple[Contender, str]]:
    """Each contender that a whole run needs, with its model."""
    return [(each, row.workload.model) for row in _ROWS for each in row.contenders(list(TITLES))]


def measure(bench: Bench) -> dict[str, Any]:
    engines, races = bench.flags.engines or list(TITLES), {}
    for _, rows in groupby(_ROWS, key=lambda row: row.workload.model):
        for row in rows:
            log(work := row.workload.describe())
            race = Race.run(bench, row.workload, row.contenders(engines), bench.flags.runs or 3)
            races[work] = {"dtype": row.dtype, "peer": row.peer, "target": row.target}
            races[work]["race"] = race.dump()
        bench.close()  # all of them at once would not fit a laptop's memory
    return {"machine": provenance.machine(bench.flags.threads), "races": races}


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    rows = []
    for work, row in data["races"].items():
        race = Race.parse(row["race"])
        peer = f"{TITLES[row['peer']]}, {race.cell(row['peer'])}"
        ratio = figure(race.ratio, "**{:.2f}**", "n/a")
        rows.append([work, row["dtype"], race.cell("umbel"), peer, ratio, row["target"]])
    races = table(["Work", "Weights", "Umbel", "Peer", "Peer over Umbel", "Target"], rows)
    return {"models": f"{races}\n\n{provenance.describe(data['machine'])}"}
