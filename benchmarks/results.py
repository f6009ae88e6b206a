"""The results file: the latest figures of each section, all from one machine."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.markdown import table
from benchmarks.sections import SECTIONS

FORMAT = 1  # raise it when a section's data changes shape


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

    def on(self, machine: dict[str, Any]) -> "Results":
        """What may stand beside new figures from this machine: nothing from another."""
        return self if machine == self.machine else Results(machine)

    def blocks(self, name: str) -> dict[str, str]:
        everything = {name: section.data for name, section in self.sections.items()}
        return SECTIONS[name].render(everything[name], everything)

    def all_blocks(self) -> dict[str, str]:
        blocks = {"machine": self.describe_machine(), "versions": self._describe_versions()}
        for name in self.sections:
            blocks |= self.blocks(name)
        return blocks

    def describe_machine(self) -> str:
        machine = self.machine
        features = f" with {', '.join(machine['features'])}" if machine["features"] else ""
        return (
            f"Measured on {machine['cpu']}{features}: {machine['threads']} threads on "
            f"{machine['cores']} cores, {machine['system']}."
        )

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
