"""The start, memory and error of GGUF files beside llama.cpp's, and the time to quantise."""

import statistics
from typing import Any

from benchmarks import divergence, provenance
from benchmarks.driver import Bench
from benchmarks.engines import GGUF, GGUF_IN_FLOAT32, Contender
from benchmarks.install import RELEASE
from benchmarks.markdown import figure, table
from benchmarks.worker import peak_memory
from benchmarks.workloads import GRANITE, USEFUL, Workload

_PAIR = _OURS, _THEIRS = Contender("umbel", GGUF), Contender("llama.cpp", GGUF)
_PROMPT, _FIRST_TOKEN = Workload((1024,), 1), Workload((8,), 1)
_MODELS = USEFUL, GRANITE
_WINDOWS = 4


def entrants() -> list[tuple[Contender, str]]:
    return [(_THEIRS, model) for model in _MODELS]


def measure(bench: Bench) -> dict[str, Any]:
    return {
        "machine": provenance.machine(bench.flags.threads),
        "models": {model: _measure(bench, model) for model in _MODELS},
        "int4": _int4_loads(bench),
    }


def _measure(bench: Bench, model: str) -> dict[str, Any]:
    start = bench.start_seconds(_PAIR, _FIRST_TOKEN._replace(model=model), bench.flags.runs or 7)
    memory = {each.engine: _peak(bench, each, _PROMPT._replace(model=model)) for each in _PAIR}
    reference, windows = Contender("umbel", GGUF_IN_FLOAT32), bench.flags.windows or _WINDOWS
    errors = divergence.measure(bench, model, reference, _PAIR, windows)
    bench.close()
    return {"start": start, "memory": memory, "divergence": errors}


def _peak(bench: Bench, contender: Contender, workload: Workload) -> int:
    with bench.start(contender, workload.model) as worker:  # a peak never comes down
        worker.time(workload, bench.prompts(workload))
        return worker.call(peak_memory)


def _int4_loads(bench: Bench) -> dict[str, float]:
    seconds: dict[str, list[float]] = {"umbel": [], "umbel_release": []}
    for _ in range(bench.flags.runs or 3):
        for engine, times in seconds.items():
            with bench.start(Contender(engine, "int4"), USEFUL) as worker:
                times.append(worker.load_seconds)
    return {engine: statistics.median(times) for engine, times in seconds.items()}


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    rows = [row for model, own in data["models"].items() for row in _rows(model, own)]
    header = ["Model", "Work", "Umbel", "llama.cpp", "llama.cpp over Umbel", "Target"]
    now, before = data["int4"]["umbel"], data["int4"]["umbel_release"]
    int4 = (
        f'With `dtype="int4"`, SmolLM2-1.7B loads from bfloat16 in {now:.1f} s: {now / before:.0%} '
        f"of the {before:.1f} s that `{RELEASE}` takes. The target is 25%."
    )
    return {"gguf": f"{table(header, rows)}\n\n{int4}\n\n{provenance.describe(data['machine'])}"}


def _rows(model: str, data: dict[str, Any]) -> list[list[Any]]:
    def row(
        work: str, ours: float | None, theirs: float | None, form: str, target: float
    ) -> list[Any]:
        ratio = figure(theirs / ours if ours and theirs else None, "**{:.2f}**")
        name = _PROMPT._replace(model=model).model_name
        return [name, work, figure(ours, form), figure(theirs, form), ratio, target]

    starts = (data["start"].get(each.engine) for each in _PAIR)
    peaks = (data["memory"][each.engine] / 2**20 for each in _PAIR)
    errors = (data["divergence"]["errors"][str(each)] for each in _PAIR)
    return [
        row("Process start to the first token", *starts, "{:.2f} s", 0.8),
        row("Peak memory, with a 1,024-token prompt", *peaks, "{:,.0f} MiB", 1),
        row(divergence.describe(data["divergence"]), *(e and e[0] for e in errors), "{:.4f}", 1),
    ]
