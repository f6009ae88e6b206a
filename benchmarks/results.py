"""The results file: the latest figures of each section."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import provenance
from benchmarks.markdown import table
from benchmarks.sections import SECTIONS

FORMAT = 2  # raise it when a section's data changes shape
# Sections are read against each other, so all are from one machine. These name their own.
_ON_THEIR_OWN = {"release", "planning", "models", "gguf", "tools", "adapters", "server", "patch"}
_ON_THEIR_OWN |= {"drafts", "shares", "pytorch", "jobs"}


class ResultsError(Exception):
    pass


@dataclass
class Section:
    commit: str
    date: str
    seconds: int
    versions: dict[str, str]  # by package
    data: Any


@dataclass
class Results:
    machine: dict[str, Any] = field(default_factory=dict)
    sections: dict[str, Section] = field(default_factory=dict)

    def for_section(self, name: str, machine: dict[str, Any]) -> "Results":
        """What may stand beside a section's new figures from this machine."""
        if machine == self.machine or (name in _ON_THEIR_OWN and self.machine):
            return self
        return Results(machine, {n: s for n, s in self.sections.items() if n in _ON_THEIR_OWN})

    def blocks(self, name: str) -> dict[str, str]:
        everything = {name: section.data for name, section in self.sections.items()}
        return SECTIONS[name].render(everything[name], everything)

    def all_blocks(self) -> dict[str, str]:
        blocks = {
            "machine": provenance.describe(self.machine),
            "versions": self._describe_versions(),
            "headline": SECTIONS["table"].headline(self.sections["table"].data),
        }
        for name in self.sections:
            blocks |= self.blocks(name)
        return blocks

    def _describe_versions(self) -> str:
        runs: dict[tuple[str, str], dict[str, Section]] = {}
        for name, section in self.sections.items():
            runs.setdefault((section.date, section.commit), {})[name] = section
        rows = []
        for (date, commit), sections in runs.items():
            used = sorted({pair for each in sections.values() for pair in each.versions.items()})
            rows.append([", ".join(sections), date, f"`{commit}`", ", ".join(map(" ".join, used))])
        return table(["Sections", "Date", "Commit", "Versions"], rows)

    def write(self, file: Path) -> None:
        sections = {name: asdict(self.sections[name]) for name in SECTIONS if name in self.sections}
        document = {"format": FORMAT, "machine": self.machine, "sections": sections}
        file.write_text(json.dumps(document, indent=1) + "\n")


def read(file: Path) -> Results:
    if not file.exists():
        return Results()
    try:
        document = json.loads(file.read_bytes())
        if document["format"] != FORMAT:
            raise ValueError(f"its format is {document['format']}, not {FORMAT}")
        sections = {name: Section(**each) for name, each in document["sections"].items()}
        return Results(document["machine"], sections)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ResultsError(f"Cannot read {file} ({error}). Delete it to start afresh.") from None
