"""JSON Lines, where a bad line is a bad row, and JSON that spans lines, read a value at a time."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from umbel.errors import OptionError
from umbel.jobs.reading.rows import FENCE, RowData, Unreadable, Wanted, checked

_CHUNK = 1 << 16
_LONGEST_VALUE = 1 << 26  # and so the most that a syntax error makes us hold
_NOT_SPACE = re.compile(r"[^\s\ufeff\x1a]")


class _Twice(dict[str, Any]):
    """An object with a repeated key, of whose values Python would keep the last in silence."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) == len(pairs):
        return fields
    twice = _Twice(fields)
    twice.key = Counter(key for key, _ in pairs).most_common(1)[0][0]
    return twice


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)  # a tab may stand as typed


def parse(text: str, place: str) -> Any:
    try:
        return _DECODER.decode(text.strip())
    except (ValueError, RecursionError) as error:
        column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise OptionError(f"{place} is not valid JSON{column} ({_reason(error)}).") from None


def unpacked(value: Any, name: str) -> Any:
    """A cell holds a structure as JSON."""
    return parse(value, f"The {name} field") if isinstance(value, str) else value


def whole(value: Any) -> Any:
    """pandas writes 2.0 for 2 in a column that has gaps. Above 2**53, digits would be lost."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value


def json_lines(lines: Iterable[str], wanted: Wanted) -> Iterator[RowData]:
    for number, line in enumerate(lines, 1):
        if line.strip() and not FENCE.fullmatch(line):
            try:
                yield _row(parse(line, f"Line {number}"), wanted, f"Line {number}")
            except OptionError as error:
                yield Unreadable(str(error))


def json_values(file: TextIO, wanted: Wanted, name: str) -> Iterator[RowData]:
    """The items of an array, or values one after another, as jq prints them."""
    text = _Scanner(file, name)
    while text.peek():
        if text.skip_fence():
            continue
        if not text.skip("["):
            place = f"The value on line {text.line}"
            yield _row(text.value(), wanted, place)
            continue
        while not text.skip("]"):
            place = f"The item on line {text.line}"
            yield _row(text.value(), wanted, place)
            if not text.skip(",") and text.peek() != "]":
                raise text.refusal("Expecting ',' or ']'" if text.peek() else "It is cut off")


def _row(value: Any, wanted: Wanted, place: str) -> RowData:
    if isinstance(value, _Twice):
        return Unreadable(f"{place} has {value.key!r} twice. Remove one.")
    if not isinstance(value, dict | str):
        return Unreadable(f"{place} should be an object or a text, not {reprlib.repr(value)}.")
    return checked({wanted.lone_name: value} if isinstance(value, str) else value, place)


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    return "It is nested too deep" if isinstance(error, RecursionError) else "A number is too long"


class _Scanner:
    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """Moves to the next character that is not white space. Empty at the end."""
        while not (match := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(match.start())
        return match[0]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def skip_fence(self) -> bool:
        if self.peek() != "`":
            return False
        self._read_more()
        match = FENCE.match(self._text, self._at)
        self._move(match.end() if match else self._at)
        return bool(match)

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:  # or the rest is only unread
                if len(self._text) - self._at < _LONGEST_VALUE and self._read_more():
                    continue
                self._move(error.pos)
                raise self.refusal(_reason(error)) from None
            except (ValueError, RecursionError) as error:
                raise self.refusal(_reason(error)) from None
            if end + len("e-") < len(self._text) or not self._read_more():  # a number may go on
                self._move(end)
                return value

    def refusal(self, reason: str) -> OptionError:
        return OptionError(
            f"{self._name} is not valid JSON at line {self.line} ({reason}). Repair it or, if it "
            "has a row a line, give --format jsonl."
        )

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
