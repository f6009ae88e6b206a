"""The figures as Markdown, and whether they meet the targets."""

import statistics
from typing import Any, NamedTuple

from benchmarks.gpu_check.shapes import SHAPES
from benchmarks.markdown import figure, table
from benchmarks.work import least_work
from benchmarks.workloads import Workload

UMBEL, EAGER, COMPILED = "Umbel", "transformers", "transformers, compiled"
NOT_RUN = "not run"
_SHARES = {"8B": 0.70, "1B": 0.45}  # of the card's bandwidth, on one stream
_RATIOS = {"single": 5, "branch": 8, "beam": 8}  # over eager transformers, on the 1B

# figures["runs"][shape][engine][name] is a result, or the words for why there is none.
Figures = dict[str, Any]


class Target(NamedTuple):
    name: str
    wanted: str
    found: str
    verdict: str  # "met", "missed" or "not measured"


def targets(figures: Figures) -> list[Target]:
    def target(name: str, wanted: float, found: float | None, template: str) -> Target:
        if found is None:
            return Target(name, template.format(wanted), "", "not measured")
        verdict = "met" if found >= wanted else "missed"
        return Target(name, template.format(wanted), template.format(found), verdict)

    rows = [
        target(f"{shape}, single: share of bandwidth", least, _share(figures, shape), "{:.1%}")
        for shape, least in _SHARES.items()
    ]
    for name, least in _RATIOS.items():
        ratio = _ratio(figures, "1B", name, EAGER)
        rows.append(target(f"1B, {name}: times {EAGER}", least, ratio, "{:.2f}"))
    for shape, engines in figures["runs"].items():
        name, seeded = f"{shape}: distinct results for a seed", engines[UMBEL]["seeded"]
        if isinstance(seeded, str):
            rows.append(Target(name, "1", "", "not measured"))
        else:
            found = f"{seeded['results']} in {seeded['runs']} runs; texts: {seeded['texts']}"
            rows.append(Target(name, "1", found, "met" if seeded["results"] == 1 else "missed"))
    return rows


def gaps(figures: Figures) -> list[str]:
    """What failed, or had no time."""
    return [
        f"{shape}, {engine}, {name}: {result}"
        for shape, engines in figures["runs"].items()
        for engine, results in engines.items()
        for name, result in results.items()
        if isinstance(result, str)
    ]


def render(figures: Figures) -> str:
    card, runs = figures["card"], figures["runs"]
    versions = ", ".join(f"{name} {version}" for name, version in sorted(card["versions"].items()))
    parts = [
        f"# Umbel {figures['commit']} on {card['name']}",
        f"{card['bandwidth'] / 1e9:,.0f} GB/s measured. Random weights in {figures['dtype']}. "
        f"{versions}. Written after {figures['seconds']} s.",
        f"Tests: {figures['tests']['summary']}.",
    ]
    if figures["device"] == "cuda":
        parts.append(table(["Target", "Wanted", "Found", ""], targets(figures)))
    else:
        parts.append("This is a rehearsal, whose figures mean nothing.")
    times = [
        [
            shape,
            name,
            *(
                _shown(_seconds(figures, shape, e, name), "{:.3f} s")
                for e in (UMBEL, EAGER, COMPILED)
            ),
            *(_shown(_ratio(figures, shape, name, e), "{:.2f}") for e in (EAGER, COMPILED)),
        ]
        for shape in runs
        for name in figures["workloads"]
    ]
    parts.append(
        table(["Shape", "Work", UMBEL, EAGER, COMPILED, "Times eager", "Times compiled"], times)
    )
    parts.append("Medians. In beam search, transformers has its static cache but never compiles.")
    facts = [
        [shape, _shown(_share(figures, shape), "{:.1%}"), _said(engines[UMBEL]["info"])]
        for shape, engines in runs.items()
    ]
    parts.append(table(["Shape", "Share of bandwidth, single", "`lm.info`"], facts))
    if missing := gaps(figures):
        parts.append("Not measured:\n\n" + "\n".join(f"- {gap}" for gap in missing))
    return "\n\n".join(parts) + "\n"


def _seconds(figures: Figures, shape: str, engine: str, name: str) -> float | None:
    result = figures["runs"].get(shape, {}).get(engine, {}).get(name, NOT_RUN)
    return None if isinstance(result, str) else statistics.median(result)


def _ratio(figures: Figures, shape: str, name: str, peer: str) -> float | None:
    ours, theirs = (_seconds(figures, shape, engine, name) for engine in (UMBEL, peer))
    return ours and theirs and theirs / ours


def _share(figures: Figures, shape: str) -> float | None:
    seconds, single = _seconds(figures, shape, UMBEL, "single"), figures["workloads"]["single"]
    work = least_work(Workload(**single), SHAPES[shape].config, weight_bytes=2)
    return seconds and sum(step.bytes for step in work) / seconds / figures["card"]["bandwidth"]


def _shown(value: float | None, template: str) -> str:
    return figure(value, template, missing="-")


def _said(info: dict[str, Any] | str) -> str:
    return "-" if isinstance(info, str) else ", ".join(f"{k}={v}" for k, v in info.items())
