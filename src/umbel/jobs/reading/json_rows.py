"""JSON Lines, where a bad line is a bad row, and JSON that spans lines, read a value at a time."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, TextIO

from ijson import IncompleteJSONError, JSONError, from_iter
from ijson.backends.python import basic_parse  # the C parser garbles half a surrogate pair

from umbel.errors import OptionError
from umbel.jobs.reading.rows import FENCE, RowData, Unreadable, Wanted, checked

_CHUNK = 1 << 16  # characters; an array may be one endless line
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_WHOLE_WORDS = re.compile(rf'(?:{_STRING}|[^"\w`]|[\w`]++(?=.))*+')
# What people's files have between strings and JSON lacks: Python's numbers, fences and marks.
_NOT_JSON = re.compile(rf"({_STRING})|NaN|Infinity|```\w*|[\ufeff\x1a]")
_AS_JSON = {"NaN": "null", "Infinity": "1e999"}
_ARRAY_START, _ARRAY_END = ("start_array", None), ("end_array", None)
_OBJECT_START, _OBJECT_END = ("start_map", None), ("end_map", None)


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
    line = 1

    def pieces() -> Iterator[bytes]:
        nonlocal line
        rest = ""
        while (text := file.readline(max(_CHUNK, len(rest)))) or rest:
            rest += text
            words = None if text[-1:] in "\n" else _WHOLE_WORDS.match(rest)
            piece, rest = (words[0], rest[words.end() :]) if words else (rest, "")
            piece = _NOT_JSON.sub(lambda match: match[1] or _AS_JSON.get(match[0], " "), piece)
            if piece:
                yield piece.encode(errors="backslashreplace")
            line += text.endswith("\n")

    events = basic_parse(from_iter(pieces()), multiple_values=True)
    try:
        for first in events:
            for item in iter(events.__next__, _ARRAY_END) if first == _ARRAY_START else [first]:
                place = f"The value on line {line}"
                yield _row(_value(item, events), wanted, place)
    except (JSONError, ValueError, RecursionError) as error:
        raise OptionError(
            f"{name} is not valid JSON at line {line} ({_reason(error)}). Repair it or, if it has "
            "a row a line, give --format jsonl."
        ) from None


def _value(first: tuple[str, Any], events: Iterator[tuple[str, Any]]) -> Any:
    """The value that starts with this event. `ijson.items` would hide a repeated key."""
    if first == _ARRAY_START:
        return [_value(item, events) for item in iter(events.__next__, _ARRAY_END)]
    if first == _OBJECT_START:
        keys = iter(events.__next__, _OBJECT_END)
        return _object([(key, _value(next(events), events)) for _, key in keys])
    return float(first[1]) if isinstance(first[1], Decimal) else first[1]


def _row(value: Any, wanted: Wanted, place: str) -> RowData:
    if isinstance(value, _Twice):
        return Unreadable(f"{place} has {value.key!r} twice. Remove one.")
    if not isinstance(value, dict | str):
        return Unreadable(f"{place} should be an object or a text, not {reprlib.repr(value)}.")
    return checked({wanted.lone_name: value} if isinstance(value, str) else value, place)


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    if isinstance(error, IncompleteJSONError):
        return "It is cut off"
    if isinstance(error, JSONError):
        return (str(error).rpartition(" at ")[0] or str(error))[:60]
    return "It is nested too deep" if isinstance(error, RecursionError) else "A number is too long"
