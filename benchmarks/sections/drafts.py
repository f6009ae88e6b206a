"""What a draft model gains on prose and on code, and costs where it is of no use."""

from typing import Any

from benchmarks import install, probes, provenance
from benchmarks.driver import Bench
from benchmarks.engines import Contender
from benchmarks.install import log
from benchmarks.markdown import table
from benchmarks.workloads import SMALL, USEFUL

_PROSE = ["Why is the sea salty?", "Tell me a story about a fox who finds a key."]
_CODE = ["Write a Python function that merges two sorted lists.", "Write binary search in C."]
_TASKS: dict[str, tuple[list[str], dict[str, Any], float]] = {
    "Fresh prose, greedy": (_PROSE, {}, 1.5),
    "Fresh prose, temperature 0.7": (_PROSE, {"temperature": 0.7}, 1.5),
    "Code, greedy": (_CODE, {}, 2.5),
    # Only the large model applies this filter, so the draft is nearly always wrong.
    "A draft that is no use": (_PROSE[:1], {"temperature": 2.0, "typical_p": 0.2}, 0.97),
}
_TOKENS = 64


def measure(bench: Bench) -> dict[str, Any]:
    rows = []
    with bench.start(Contender("umbel", "bfloat16"), USEFUL) as worker:
        worker.call(probes.load_again, {"draft": str(install.checkpoint(SMALL))})
        for task, (questions, options, _) in _TASKS.items():
            log(task)
            row: dict[str, Any] = {"task": task, "off": 0.0, "on": 0.0, "identical": True}
            for question in questions:
                prompt = [{"role": "user", "content": question}]
                given = options | {"max_tokens": _TOKENS, "seed": 0}
                # Both sides then find the prompt in the cache, and neither finds the answer.
                worker.call(probes.generate, prompt, given | {"max_tokens": 1})
                on, guessed = worker.call(probes.generate, prompt, given)
                off, plain = worker.call(probes.generate, prompt, given | {"speculate": 0})
                row |= {"off": row["off"] + off, "on": row["on"] + on}
                row["identical"] &= guessed == plain
            rows.append(row)
    return {"machine": provenance.machine(bench.flags.threads), "rows": rows}


def render(data: dict[str, Any], _: dict[str, Any]) -> dict[str, str]:
    header = ["Task", "`speculate=0`", "With the draft", "Speed-up", "Target"]
    cells = [
        [
            row["task"],
            *(f"{row[side]:.2f} s" for side in ("off", "on")),
            f"**{row['off'] / row['on']:.2f}**",
            f"at least {_TASKS[row['task']][2]}",
            "identical" if row["identical"] else "**different**",
        ]
        for row in data["rows"]
    ]
    results = table([*header, "Tokens and log-probabilities"], cells)
    return {"drafts": f"{results}\n\n{provenance.describe(data['machine'])}"}
