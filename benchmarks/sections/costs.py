"""What a wide beam costs in memory, and a schema in time."""

import statistics
from typing import Any

from benchmarks import probes
from benchmarks.driver import Bench
from benchmarks.engines import Contender
from benchmarks.markdown import table
from benchmarks.worker import EngineError, peak_memory
from benchmarks.workloads import SMALL, Workload

_UMBEL = Contender("umbel", "bfloat16")
_TOKENS = 96
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "hobbies"],
    "additionalProperties": False,
}
_SCHEMA = {"type": "array", "items": _PERSON, "minItems": 20}  # too long to end in time


def measure(bench: Bench) -> dict[str, Any]:
    return {
        "beams": [_beam_memory(bench, *shape) for shape in ((128, 16), (128, 256), (2048, 256))],
        "schemas": [_schema_cost(bench, samples) for samples in (1, 16)],
    }


def _beam_memory(bench: Bench, length: int, width: int) -> dict[str, float]:
    """Peak bytes above the loaded model's, and what a copy of the cache for each beam takes."""
    workload = Workload((length,), 16, width=width)
    with bench.start(_UMBEL, SMALL) as worker:  # a peak never comes down
        info, before = worker.call(probes.info), worker.call(peak_memory)
        worker.time(workload, bench.prompts(workload))
        used = worker.call(peak_memory) - before
    unshared = width * (length + workload.new_tokens) * info["cache_bytes"] / info["cache_tokens"]
    return {"prompt": length, "width": width, "used": used, "unshared": unshared}


def _schema_cost(bench: Bench, samples: int) -> dict[str, float]:
    """Median seconds a step, without and with the schema, its compilation included."""

    def step(**options: Any) -> float:
        options |= {"n": samples, "max_tokens": _TOKENS, "top_k": 40, "speculate": 0}
        worker = bench.worker(_UMBEL, SMALL)
        seconds, completions = worker.call(probes.generate, "People, as JSON:", options)
        if any(len(tokens) != _TOKENS for tokens in completions):
            raise EngineError("a completion ended early, so the work differs")
        return seconds / _TOKENS

    step(json_schema=_SCHEMA, seed=0)  # the vocabulary's tables are built once for a model
    pairs = [
        (step(ignore_eos=True, seed=seed), step(json_schema=_SCHEMA, seed=seed))
        for seed in range(bench.flags.runs or 3)
    ]
    free, bound = map(statistics.median, zip(*pairs, strict=True))
    return {"samples": samples, "free": free, "bound": bound}


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    beams = [
        [row["prompt"], row["width"], *(f"{row[k] / 1e6:,.0f} MB" for k in ("used", "unshared"))]
        for row in data["beams"]
    ]
    schemas = [
        [
            row["samples"],
            *(f"{row[key] * 1e3:.1f} ms" for key in ("free", "bound")),
            f"{row['bound'] / row['free'] - 1:.0%}",
        ]
        for row in data["schemas"]
    ]
    memory = ["Prompt", "Width", "Peak above the model", "A cache for each beam would be"]
    return {
        "beam-memory": table(memory, beams),
        "schema": table(["Samples", "A step", "With a schema", "Added"], schemas),
    }
