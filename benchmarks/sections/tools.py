"""What tools add to a step, while a reply is free text and while it is a call."""

import statistics
from typing import Any

from benchmarks import probes, provenance
from benchmarks.driver import Bench
from benchmarks.engines import Contender
from benchmarks.markdown import table
from benchmarks.worker import EngineError
from benchmarks.workloads import GRANITE, SMALL, Workload

_UMBEL = Contender("umbel", "bfloat16")
_TOKENS = 96
_ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["name", "count"],
    "additionalProperties": False,
}
_ITEMS = {"type": "array", "items": _ITEM, "minItems": 20}  # too long to end in time
_TOOLS = [
    {
        "name": f"{verb}_items",
        "description": f"{verb.title()} items in the warehouse.",
        "parameters": {"type": "object", "properties": {"items": _ITEMS}, "required": ["items"]},
    }
    for verb in ("add", "remove", "order", "reserve", "release", "count", "move", "price")
]
# What is asked, and the tool_choice.
_REPLIES = {
    "text": ("Write a long story about a warehouse. Use no tools.", "auto"),
    "a call": ("Order twenty kinds of fruit.", "required"),
}


def measure(bench: Bench) -> dict[str, Any]:
    rows = [
        _cost(bench, model, reply, samples)
        for model in (SMALL, GRANITE)
        for reply in _REPLIES
        for samples in (1, 16)
    ]
    return {"machine": provenance.machine(bench.flags.threads), "rows": rows}


def _cost(bench: Bench, model: str, reply: str, samples: int) -> dict[str, Any]:
    """Median seconds a step, without and with the tools."""
    worker, (request, choice) = bench.worker(_UMBEL, model), _REPLIES[reply]
    messages = [{"role": "user", "content": request}]
    ids = worker.call(probes.encode, messages, {"tools": _TOOLS})

    def step(prompt: Any, **options: Any) -> float:
        options |= {"n": samples, "max_tokens": _TOKENS, "top_k": 40, "speculate": 0}
        seconds, completions = worker.call(probes.generate, prompt, options)
        if any(len(tokens) != _TOKENS for tokens in completions):
            raise EngineError("a completion ended early, so the work differs")
        return seconds / _TOKENS

    tools = {"tools": _TOOLS, "tool_choice": choice, "min_tokens": _TOKENS}
    step(messages, seed=0, **tools)  # caches the prompt, and builds the vocabulary's tables
    pairs = [
        (step(ids, seed=seed, ignore_eos=True), step(messages, seed=seed, **tools))
        for seed in range(bench.flags.runs or 3)
    ]
    plain, bound = map(statistics.median, zip(*pairs, strict=True))
    return {"model": model, "reply": reply, "samples": samples, "plain": plain, "tools": bound}


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    rows = [
        [
            Workload((), 0, model=row["model"]).model_name,
            row["reply"],
            row["samples"],
            *(f"{row[key] * 1e3:.1f} ms" for key in ("plain", "tools")),
            f"**{row['tools'] / row['plain'] - 1:.0%}**",
            "under 10%",
        ]
        for row in data["rows"]
    ]
    header = ["Model", "The reply is", "Samples", "A step", "With tools", "Added", "Target"]
    return {"tools": f"{table(header, rows)}\n\n{provenance.describe(data['machine'])}"}
