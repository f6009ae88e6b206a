"""Stored figures written into the documents, so that none is typed by hand."""

import re
from pathlib import Path

from benchmarks import chart
from benchmarks.install import log
from benchmarks.results import Results

_CHART = "docs/performance.svg"
_OPENING = re.compile(r"<!-- bench:(\S+) -->")
_BLOCK = re.compile(r"(<!-- bench:(\S+) -->)(?:(?!<!-- bench:).)*?(<!-- /bench:\2 -->)", re.DOTALL)


class PublishError(Exception):
    pass


def publish(results: Results, root: Path) -> None:
    """Writes nothing unless every block that the pages ask for can be filled."""
    if "table" not in results.sections:
        raise PublishError("There are no figures to publish. Run `make bench` first.")
    blocks = results.all_blocks()
    pages = ["README.md", *(f"docs/{page.name}" for page in root.glob("docs/*.md"))]
    files = {page: _filled(page, (root / page).read_text("utf-8"), blocks) for page in pages}
    if unused := blocks.keys() - set(_OPENING.findall("".join(files.values()))):
        log(f"No page has a place for: {', '.join(sorted(unused))}")
    files[_CHART] = chart.draw(results.sections["table"].data, results.machine)
    for name, text in files.items():
        (root / name).write_text(text, "utf-8")
        log(f"Wrote {name}")


def _filled(page: str, text: str, blocks: dict[str, str]) -> str:
    wanted = _OPENING.findall(text)
    if missing := [name for name in wanted if name not in blocks]:
        raise PublishError(
            f"{page} asks for {', '.join(missing)}, but the results hold only {', '.join(blocks)}."
        )
    # Without a blank line, a closing marker would be read as the table's last row.
    filled, count = _BLOCK.subn(lambda m: f"{m[1]}\n\n{blocks[m[2]]}\n\n{m[3]}", text)
    if count != len(wanted):
        raise PublishError(f"{page} opens a block and has no <!-- /bench:NAME --> to close it.")
    return filled
