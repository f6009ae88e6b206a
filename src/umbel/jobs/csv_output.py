"""A job's lines as a table for a spreadsheet: the input's columns, and then the answer's."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from umbel.jobs.reading.rows import fold
from umbel.jobs.template import spelled

_Named: TypeAlias = dict[str, Any]

_MOST_COLUMNS = 1000  # of the input, and of the answer; with more, objects stay whole, as JSON
_PARTS = ("reasoning", "tool_calls")  # without these, a reply's content is its text
_ORDER = (
    *("label", "label_index", "probability", "text", "parsed", "content", *_PARTS),
    *("finish_reason", "error", "row", "completion"),
)
# Some spreadsheets trim a cell first, or take the full-width signs too.
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NUMBER = re.compile(r"\s*[-+]([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?\s*")


def convert(lines: Path, file: BinaryIO, options: dict[str, Any], delimiter: str) -> None:
    """`options` are the job's, as its record has them."""

    def records(*, spread: bool) -> Iterator[tuple[_Named, _Named]]:
        with lines.open("rb") as source:
            for line in map(json.loads, source):
                for answer in _answers(line, options["score"]):
                    yield line["input"] or {}, _spread(answer) if spread else answer

    always = ["label" if options["score"] or "score_column" in options else "text", "error", "row"]
    inputs = _names(given for given, _ in records(spread=False))
    spread = _names(answer for _, answer in records(spread=True))
    found = spread or _names(answer for _, answer in records(spread=False)) or []
    found = [name for name in found if name != "content" or set(found) & set(_PARTS)]
    answers = sorted(dict.fromkeys(found + always), key=lambda n: _ORDER.index(n.partition(".")[0]))

    # Without the mark, Excel reads Windows-1252. Without quotes, LibreOffice splits at semicolons.
    text = io.TextIOWrapper(file, "utf-8-sig", errors="backslashreplace", newline="")
    try:
        writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, _header(["input"] if inputs is None else inputs, answers)))
        for given, answer in records(spread=spread is not None):
            own = [given] if inputs is None else map(given.get, inputs)
            writer.writerow(map(_cell, [*own, *map(answer.get, answers)]))
    finally:
        text.detach()  # the file is the caller's to close


def _answers(line: _Named, labels: list[str]) -> Iterator[_Named]:
    """One for each completion. Scored labels share one."""
    if "error" in line:
        yield {"row": line["row"], "error": line["error"]}
    elif "label" in line:
        shares = [completion["probability"] for completion in line["completions"]]
        trimmed = [label.strip() for label in labels]
        names = trimmed if len(set(trimmed)) == len(labels) else labels
        answer: _Named = {n: line[n] for n in ("row", "label", "label_index") if n in line}
        yield answer | {"probability": dict(zip(names or range(len(shares)), shares, strict=True))}
    else:
        for index, made in enumerate(line["completions"]):
            answer = {name: made.get(name) for name in ("text", "content", "finish_reason")}
            answer |= {name: made[name] for name in _PARTS if made.get(name)}
            if made.get("parsed") is not None:
                answer["parsed"] = made["parsed"]
            if len(line["completions"]) > 1:
                answer["completion"] = index
            yield answer | {"row": line["row"]}


def _spread(answer: _Named) -> _Named:
    """A column for each field of an object."""
    cells: _Named = {}
    for name, value in answer.items():
        is_object = isinstance(value, dict) and value
        cells |= {f"{name}.{k}": v for k, v in value.items()} if is_object else {name: value}
    return cells


def _names(records: Iterable[_Named]) -> list[str] | None:
    """In the order of their first use. None if there are too many."""
    names: dict[str, None] = {}
    for record in records:
        names |= dict.fromkeys(record)
        if len(names) > _MOST_COLUMNS:
            return None
    return list(names)


def _header(inputs: list[str], answers: list[str]) -> list[str]:
    """The input's columns keep their names."""
    taken, header = set(map(fold, inputs)), list(inputs)
    for name in answers:
        while fold(name) in taken:
            name = f"output_{name}"
        header.append(name)
    return header


def _cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    if value is None or type(value) in (int, float):
        return value
    text = spelled(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
