"""The main table as an SVG: for each workload, Umbel's time beside the fastest peer's."""

from html import escape
from typing import Any

from benchmarks.engines import TITLES
from benchmarks.race import Outcome, Race
from benchmarks.workloads import WORKLOADS

_WIDTH, _MARGIN, _TOP, _ROW, _BOTTOM = 820, 28, 88, 48, 44
_BAR_LEFT, _BAR_WIDTH, _BAR_HEIGHT = 246, 310, 14

# The card has a background of its own, since a page's theme need not be the system's.
_STYLE = """
text { font: 12px -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #59636e }
.card { fill: #fff; stroke: #d1d9e0 } line { stroke: #e8ecf0 }
.title { font-size: 19px; font-weight: 600 } .name { font-size: 14px }
.title, .name { fill: #1f2328 }
.ours { fill: #12805c; font-weight: 600 } .theirs { fill: #b4bdc7 }
.ratio { font-size: 19px; font-weight: 600; text-anchor: end } .right { text-anchor: end }
@media (prefers-color-scheme: dark) {
  text { fill: #9ba3ad } .title, .name { fill: #f0f6fc }
  .card { fill: #0d1117; stroke: #3d444d } line { stroke: #21262d }
  .ours { fill: #3fcf9b } .theirs { fill: #545d68 }
}
"""
_TITLE = "Umbel beside the fastest other engine"
_SUBTITLE = "Time at the same weight width: shorter is faster. Each row has its own scale."


def draw(rows: list[dict[str, Any]], machine: dict[str, Any]) -> str:
    height = _TOP + _ROW * len(rows) + _BOTTOM
    where = f"{machine['cpu']}, {machine['threads']} threads. Speculation off."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img">',
        f"<title>{_TITLE}</title>",
        f"<style>{_STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{_WIDTH - 1}" height="{height - 1}" rx="10"/>',
        _text(_MARGIN, 42, _TITLE, "title"),
        _text(_MARGIN, 66, _SUBTITLE),
        _text(_WIDTH - _MARGIN, 66, "Speed-up", "right"),
    ]
    for index, row in enumerate(rows):
        parts += _row(row, _TOP + _ROW * index)
    bottom = height - _BOTTOM
    return "\n".join([*parts, _rule(bottom), _text(_MARGIN, bottom + 26, where), "</svg>\n"])


def _row(row: dict[str, Any], top: int) -> list[str]:
    workload, race = WORKLOADS[row["workload"]], Race.parse(row["race"])
    parts = [
        _rule(top),
        _text(_MARGIN, top + 21, workload.title, "name"),
        _text(_MARGIN, top + 37, f"{workload.model_name}, {row['dtype']}"),
    ]
    ours, theirs = race.fastest("umbel"), race.fastest_peer
    if not (ours and theirs):
        return [*parts, _text(_BAR_LEFT, top + 29, f"{'No peer' if ours else 'Umbel not'} timed")]
    scale, ratio = _BAR_WIDTH / max(ours.median, theirs.median), theirs.median / ours.median
    return [
        *parts,
        *_bar(ours, top + 9, scale, "ours", "ours"),
        *_bar(theirs, top + 25, scale, "theirs", ""),
        _text(
            _WIDTH - _MARGIN,
            top + 31,
            f"{ratio:.2f}\N{MULTIPLICATION SIGN}",
            "ratio ours" if ratio >= 1 else "ratio",
        ),
    ]


def _bar(outcome: Outcome, top: int, scale: float, style: str, label_style: str) -> list[str]:
    width = outcome.median * scale
    label = f"{TITLES[outcome.contender.engine]}, {outcome.median:.2f} s"
    return [
        f'<rect class="{style}" x="{_BAR_LEFT}" y="{top}" width="{width:.1f}" '
        f'height="{_BAR_HEIGHT}" rx="3"/>',
        _text(_BAR_LEFT + width + 8, top + 11, label, label_style),
    ]


def _rule(y: int) -> str:
    return f'<line x1="{_MARGIN}" x2="{_WIDTH - _MARGIN}" y1="{y + 0.5}" y2="{y + 0.5}"/>'


def _text(x: float, y: float, content: str, style: str = "") -> str:
    attribute = f' class="{style}"' if style else ""
    return f'<text x="{x:.0f}" y="{y:.0f}"{attribute}>{escape(content)}</text>'
