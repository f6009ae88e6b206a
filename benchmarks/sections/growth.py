"""A larger model, a long prompt and ever more samples, in 16 bits against the two fastest peers."""

from typing import Any

from benchmarks import lineup
from benchmarks.driver import Bench
from benchmarks.engines import TITLES, Contender
from benchmarks.install import log
from benchmarks.markdown import figure, table
from benchmarks.race import Race
from benchmarks.workloads import LARGE, WORKLOADS, Workload

_ENGINES = ["umbel", "llama.cpp", "openvino"]
_SHAPES = {
    "single, 360M model": WORKLOADS["single"]._replace(model=LARGE),
    "branch, 360M model": WORKLOADS["branch"]._replace(model=LARGE),
    "4,096-token prompt, 16 tokens": Workload((4096,), 16),
    **{
        f"128-token prompt, n = {n}, 16 tokens": Workload((128,), 16, samples=n)
        for n in (1, 4, 16, 64, 256)
    },
}


def entrants() -> list[tuple[Contender, str]]:
    """Each contender that a whole run needs, with its model."""
    return [
        (contender, workload.model)
        for workload in _SHAPES.values()
        for contender in lineup.contenders(workload, "bfloat16", _ENGINES)
    ]


def measure(bench: Bench) -> dict[str, Any]:
    engines = [engine for engine in _ENGINES if engine in (bench.flags.engines or _ENGINES)]
    races = {}
    for name, workload in _SHAPES.items():
        log(name)
        contenders = lineup.contenders(workload, "bfloat16", engines)
        # One run of a second or less would be mostly noise.
        brief = workload.model != LARGE and workload.rows <= 16 and workload.prompt_lengths[0] < 512
        runs = bench.flags.runs or (3 if brief else 1)
        races[name] = Race.run(bench, workload, contenders, runs).dump()
    return races


def render(races: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    rows = [
        [name, *map(race.cell, _ENGINES), figure(race.ratio, "**{:.2f}**", "n/a")]
        for name, race in zip(races, map(Race.parse, races.values()), strict=True)
    ]
    header = ["Work", *(TITLES[engine] for engine in _ENGINES), "Fastest peer over Umbel"]
    return {"growth": table(header, rows)}
