"""A row of the input, and how its fields are found by name."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from umbel.errors import OptionError

_DEEPEST = 64  # far below Python's recursion limit, so that no later step meets that
FENCE = re.compile(r"\s*```\w*\s*")  # around data that was copied from a chat or a page
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Unreadable(NamedTuple):
    reason: str


class Cells(dict[str, Any]):
    """The fields of a table's row. There, an empty cell is how a value is left out."""


RowData: TypeAlias = dict[str, Any] | Unreadable


class Wanted(NamedTuple):
    """The fields that make a prompt: all those of any one of `choices`."""

    choices: tuple[tuple[str, ...], ...]

    def met_by(self, names: Collection[str]) -> bool:
        """Whether columns of these names could hold them."""
        folded = set(map(fold, names))
        return any(
            all(folded.intersection(map(fold, holders(name))) for name in choice)
            for choice in self.choices
        )

    @property
    def lone_name(self) -> str:
        """The field of a row that is only a text."""
        return self.choices[0][0]

    def __str__(self) -> str:
        return " or ".join(" and ".join(map(repr, choice)) for choice in self.choices[:2])


def fold(name: str) -> str:
    """So that "Review Text" is review_text."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def holders(name: str) -> list[str]:
    """The fields that may be `a.b[0]` or hold it: that, `a.b` and `a`."""
    return [name[:end] for end in range(len(name), 0, -1) if name[end : end + 1] in ".["]


def field(fields: dict[str, Any], name: str) -> Any:
    """None if the row lacks it."""
    if name in fields:
        return fields[name]
    matches = [other for other in fields if fold(other) == fold(name)]
    if len(matches) > 1:
        raise OptionError(f"{matches[0]!r} and {matches[1]!r} could both be {name!r}. Rename one.")
    return fields[matches[0]] if matches else None


def checked(fields: dict[str, Any], place: str) -> RowData:
    """Refuses what could not be written out again."""
    level: list[Any] = [fields]
    for _ in range(_DEEPEST):
        if any(isinstance(value, str) and _SURROGATE.search(value) for value in level):
            return Unreadable(f"{place} has bytes or escapes that are not valid text. Repair them.")
        if not (level := [inner for value in level for inner in _inside(value)]):
            return fields
    return Unreadable(f"{place} is nested more than {_DEEPEST} deep. Flatten it.")


def _inside(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    return value if isinstance(value, list) else ()


def plain_lines(file: Iterable[str]) -> Iterator[str]:
    """Files that were joined have byte-order marks within, and DOS ends a file with Ctrl-Z."""
    return (line.lstrip("\ufeff") for line in file if line != "\x1a")
