"""What guessing ahead gains where a text quotes its prompt, and costs where it does not."""

from typing import Any

from benchmarks import probes
from benchmarks.driver import Bench, Worker
from benchmarks.engines import Contender
from benchmarks.install import log
from benchmarks.markdown import table
from benchmarks.workloads import SMALL, TEMPERATURE, TOP_K, TOP_P

_PASSAGE = (
    "The ferry leaves the north pier at a quarter past six, and reaches the island about fifty "
    "minutes later. Passengers with bicycles should board first and leave them on the lower deck. "
    "In winter the harbour office opens only on weekdays, so tickets are sold on board by the "
    "mate, who takes cash but no cards. When fog closes the channel, a notice is posted beside "
    "the lighthouse and the evening crossing waits until morning. Dogs travel free, provided "
    "that they stay on a lead and keep off the seats."
)
_QUOTING = [f"Correct any spelling mistakes in this text, and change nothing else.\n\n{_PASSAGE}"]
# Questions, and short answers: left to run on, a small model starts to quote itself.
_FRESH = ["Why is the sea salty?", "Tell me a story about a fox who finds a key."]

_GREEDY: dict[str, Any] = {"max_tokens": 128}
_SAMPLED = _GREEDY | {"top_k": TOP_K, "top_p": TOP_P, "temperature": TEMPERATURE, "seed": 0}
_TASKS = {
    "Quoting the prompt, greedy": (_QUOTING, _GREEDY, "at least 2"),
    "Quoting the prompt, sampled": (_QUOTING, _SAMPLED, ""),
    "Fresh text, greedy": (_FRESH, _GREEDY | {"max_tokens": 96}, "at least 0.97"),
    "Fresh text, sampled": (_FRESH, _SAMPLED | {"max_tokens": 96}, "at least 0.97"),
}


def measure(bench: Bench) -> list[dict[str, Any]]:
    rows = []
    for dtype in bench.flags.dtypes or ["bfloat16"]:
        for task, (questions, options, _) in _TASKS.items():
            log(f"{task}, {dtype}")
            with bench.start(Contender("umbel", dtype), SMALL) as worker:  # with nothing cached
                worker.call(probes.generate, _chat("Hello"), options | {"max_tokens": 4})
                trials = [
                    _trial(worker, _chat(q), options, bench.flags.runs or 9) for q in questions
                ]
            totals = {key: sum(trial[key] for trial in trials) for key in trials[0]}
            rows.append({"task": task, "dtype": dtype, **totals})
    return rows


def _chat(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def _trial(worker: Worker, prompt: Any, options: dict[str, Any], runs: int) -> dict[str, float]:
    """The best of the runs, since the work is the same and a few percent are at stake."""
    # Later calls find the prompt in the cache, so the time to read it is added to both sides.
    reading, _ = worker.call(probes.generate, prompt, options | {"max_tokens": 1})
    seconds: dict[str, list[float]] = {"off": [], "on": []}
    outputs = []
    for _ in range(runs):
        for side, speculate in ("off", 0), ("on", "auto"):
            took, (output,) = worker.call(
                probes.generate, prompt, options | {"speculate": speculate}
            )
            seconds[side].append(reading + took)
            outputs.append(output)
    return {
        "tokens": len(outputs[0]),
        "differences": sum(output != outputs[0] for output in outputs),
        **{side: min(each) for side, each in seconds.items()},
    }


def render(rows: list[dict[str, Any]], _: dict[str, Any]) -> dict[str, str]:
    header = ["Task", "Weights", "Tokens", "`speculate=0`", "Default", "Speed-up", "Target"]
    cells = [
        [
            *(row[key] for key in ("task", "dtype", "tokens")),
            *(f"{row[side]:.2f} s" for side in ("off", "on")),
            f"**{row['off'] / row['on']:.2f}**",
            _TASKS[row["task"]][2],
            "**different**" if row["differences"] else "identical",
        ]
        for row in rows
    ]
    return {"speculation": table([*header, "Tokens and log-probabilities"], cells)}
