"""The text between a call's marks, to the tool's name and its arguments as JSON."""

import json
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import regex

from umbel.schemas import Schema
from umbel.text.replies.format import Mark, ReplyFormat
from umbel.text.replies.kinds import kinds, type_of

BARE_KEY = r"[\w$@.-]+"
# Templates print these as Python does, so models write them so.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


def read_calls(
    form: ReplyFormat, name: str | None, body: str, tools: Mapping[str, Schema]
) -> list[ParsedCall]:
    """Empty unless it is all well formed, and names only these tools."""
    field = form.calls
    try:
        if field.keys:
            value = _loads(form.marks.spell(body))
            found = value if field.is_list else [value]
            pairs = [(each[field.keys[0]], each[field.keys[1]]) for each in found]
        elif field.tag:
            pairs = [(name, _from_tags(form, field.tag, body, tools[name or ""]))]
        else:
            text = _as_json(form, field.quotes, body) if field.quotes else form.marks.spell(body)
            pairs = [(name, _loads(text))]
        if all(tool in tools and isinstance(arguments, dict) for tool, arguments in pairs):
            return [ParsedCall(tool, _dumps(arguments)) for tool, arguments in pairs]
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return []


def _from_tags(form: ReplyFormat, tag: Mark, body: str, schema: Schema) -> dict[str, Any]:
    arguments, end = {}, 0
    for match in tag.pattern.finditer(body):
        key, text = map(form.marks.spell, match.group("key", "value"))
        allowed = [
            each.get("properties", {}).get(key, each.get("additionalProperties", True))
            for each in kinds(schema, schema)
        ]
        arguments[key], end = _typed(text, kinds({"anyOf": allowed}, schema)), match.end()
    if body[end:].strip():
        raise ValueError("The closing mark is inside a value.")
    return arguments


def _typed(text: str, allowed: list[Schema]) -> Any:
    """A string has no quotes here, so only the schema can tell "5" from 5."""
    try:
        value = _loads(PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    name = type_of(value)
    names = {"integer", "number"} if name == "integer" else {name}
    fits = any(each["type"] in names and value in each.get("enum", [value]) for each in allowed)
    may_be_text = any(each["type"] == "string" for each in allowed)
    return text if may_be_text and (name == "string" or not fits) else value


def _as_json(form: ReplyFormat, quotes: tuple[Mark, Mark], body: str) -> str:
    def rewritten(match: "regex.Match[str]") -> str:
        if match["text"] is not None:
            return json.dumps(form.marks.spell(match["text"]))
        return PYTHON_WORDS.get(match[0], match[0])

    left, right = (quote.pattern.pattern for quote in quotes)
    pieces = rf'{left}(?P<text>.*?){right}|"(?:\\.|[^"\\])*"|(?P<text>{BARE_KEY})(?=\s*:)|\w+'
    return str(regex.sub(pieces, rewritten, body, flags=regex.DOTALL))


def _loads(text: str) -> Any:
    return json.loads(text, strict=False, parse_float=_finite, parse_constant=int)  # NaN raises


def _finite(text: str) -> float:
    """1e999 is JSON, but the infinity that it would become is not."""
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


def _dumps(arguments: dict[str, Any]) -> str:
    """An escape that is half of a surrogate pair stays an escape."""
    return json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
