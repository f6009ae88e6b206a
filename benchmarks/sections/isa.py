"""Umbel alone in bfloat16, under each instruction set that the CPU has."""

from typing import Any

from benchmarks import probes
from benchmarks.driver import Bench
from benchmarks.engines import Contender
from benchmarks.install import log
from benchmarks.markdown import table
from benchmarks.race import Race
from benchmarks.workloads import SMALL, WORKLOADS


def measure(bench: Bench) -> dict[str, Any]:
    with bench.start(Contender("umbel", "bfloat16"), SMALL) as worker:
        contenders = [
            Contender("umbel", "bfloat16", s) for s in worker.call(probes.instruction_sets)
        ]
    races = {}
    for name in bench.flags.workloads or ("single", "prefill"):
        log(name)
        races[name] = Race.run(bench, WORKLOADS[name], contenders, bench.flags.runs or 3).dump()
    return races


def render(races: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    by_set = zip(*(Race.parse(race).outcomes for race in races.values()), strict=True)
    rows = [
        [outcomes[0].contender.variant, *(Race([each]).cell("umbel") for each in outcomes)]
        for outcomes in by_set
    ]
    return {"isa": table(["`UMBEL_ISA`", *races], rows)}
