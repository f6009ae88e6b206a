"""A `response_template`, read for one vocabulary."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import regex

from umbel.errors import warn
from umbel.text.replies.built_in import HERMES, built_in_template
from umbel.text.replies.mark_tokens import STAND_IN, MarkTokens
from umbel.text.replies.spellings import KEY, NAME, SPACE, VALUE, MarkSpelling, escaped, spellings
from umbel.text.tokenizer import Tokenizer

_REASONING = "reasoning_content", "thinking", "reasoning"
_LARGEST = 20_000  # characters of a template


@dataclass(frozen=True)
class Mark:
    """What opens or closes a field."""

    pattern: "regex.Pattern[str]"
    spellings: list[MarkSpelling]
    only_first: bool  # nothing but white space may stand before it in the answer
    can_grow: bool  # more text may lengthen a match


@dataclass(frozen=True, eq=False)
class Field:
    open: Mark | None  # None for content that is whatever stands outside the other fields
    close: Mark | None


@dataclass(frozen=True, eq=False)
class CallField(Field):
    open: Mark
    # Of the name and the arguments in a JSON object. None where the opening mark has the name.
    keys: tuple[str, str] | None
    is_list: bool
    # Arguments are JSON, unless one of these is set.
    tag: Mark | None  # matches one argument
    quotes: tuple[Mark, Mark] | None  # around strings, in an object with bare keys

    @property
    def delimiters(self) -> list[str]:
        """The regexes of the three around a tag's key and value, or of the two quotes."""
        if self.tag:
            return re.split(f"[{KEY}{VALUE}]", self.tag.spellings[0].regex)
        return [quote.spellings[0].regex for quote in self.quotes or ()]


class ReplyFormat:
    def __init__(
        self, tokenizer: Tokenizer, chat_template: str, response_template: Any = None
    ) -> None:
        """Build it once for a model. `chat_template` is the source."""
        self.tokenizer = tokenizer
        built_in = built_in_template(chat_template)
        try:
            self._read(built_in if response_template is None else response_template, built_in)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            warn(
                f"The model's response_template cannot be used ({type(error).__name__}: {error}), "
                "so replies are read as the chat template writes them."
            )
            self._read(built_in, built_in)

    @property
    def has_reasoning(self) -> bool:
        return self.reasoning is not None

    @property
    def delimiters_as_text(self) -> list[str]:
        """Those of a call's arguments, for a grammar that is compiled with no vocabulary."""
        return [
            STAND_IN.sub(lambda mark: escaped(self.marks.spell(mark[0])), each)
            for each in self.calls.delimiters
        ]

    def _read(self, template: Mapping[str, Any], built_in: Mapping[str, Any]) -> None:
        if template.get("version", 1) != 1 or len(json.dumps(template)) > _LARGEST:
            raise ValueError(f"Umbel reads version 1, of up to {_LARGEST} characters")
        fields = template["fields"]
        reasoning = next((fields[name] for name in _REASONING if name in fields), None)
        content, calls = fields.get("content", {}), fields.get("tool_calls")
        if not (calls and _can_be_held(calls)):
            calls = built_in["fields"].get("tool_calls")
        # The prompt must then describe the tools and ask for the plain form:
        # <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>
        self.is_plain = calls is None
        calls = calls or HERMES
        used = {key: value for key, value in template.items() if key != "fields"}
        tokenizer, patterns = self.tokenizer, _strings([used, reasoning, content, calls])
        added = {tokenizer.token_text(t): t for t in range(tokenizer.size) if tokenizer.is_added(t)}
        self.marks = MarkTokens(added, tokenizer.special_tokens, patterns)
        self.anchor = self._mark(template, "start_anchor")
        self.content = Field(self._mark(content, "open"), self._mark(content, "close"))
        self.calls = self._calls(calls)
        self.reasoning: Field | None = None
        if reasoning is not None:
            opening = self._mark(reasoning, "open") or self._mark({"open_pattern": "^"}, "open")
            self.reasoning = Field(opening, self._required(reasoning, "close"))

    def _calls(self, field: Mapping[str, Any]) -> CallField:
        arguments, keys = field.get("content_args", {}), _keys(field)
        opening, tag, quotes = self._required(field, "open"), self._mark(arguments, "tag"), None
        for way, _ in opening.spellings:
            if way.strip(SPACE)[:1] in NAME or way.count(NAME) != (keys is None):
                raise ValueError("a call must open with a mark, and name its tool once")
        if tag and not re.fullmatch(f".+{KEY}.+{VALUE}.+", tag.spellings[0].example, re.DOTALL):
            raise ValueError("tag_pattern needs a key and then a value, between marks")
        for left, right in arguments.get("string_delims", [])[:1]:
            quotes = self._required({"open": left}, "open"), self._required({"open": right}, "open")
        is_list = field.get("transform_each", False)
        return CallField(opening, self._mark(field, "close"), keys, is_list, tag, quotes)

    def _required(self, field: Mapping[str, Any], key: str) -> Mark:
        if mark := self._mark(field, key):
            return mark
        raise ValueError(f"a field lacks {key!r}")

    def _mark(self, field: Mapping[str, Any], key: str) -> Mark | None:
        if key in field:
            texts = [field[key]] if isinstance(field[key], str) else field[key]
            if not texts or not all(texts):
                raise ValueError(f"{key!r} is empty")
            source = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
            can_grow = any(a != b and a.startswith(b) for a in texts for b in texts)
        elif f"{key}_pattern" in field:
            # Templates forget that a tool's name may have a hyphen.
            source = field[f"{key}_pattern"].replace(r"(?P<name>\w+)", r"(?P<name>[\w.-]+)")
            can_grow = True
        else:
            return None
        try:
            only_first, source = source[:1] == "^", self.marks.in_pattern(source.removeprefix("^"))
            ways = spellings(source)  # first, since it refuses what would be slow to compile
            return Mark(regex.compile(source, regex.DOTALL), ways, only_first, can_grow)
        except (re.error, regex.error) as error:
            raise ValueError(f"{key}_pattern: {error}") from None


def _can_be_held(field: Mapping[str, Any]) -> bool:
    """Whether Umbel has a grammar for calls of this kind."""
    arguments = field.get("content_args", {})
    if field.get("content") == "xml-inline":
        values = arguments.get("value_parser", {"name": "text"})
        is_bare = values.get("name") == "text" or values.get("args", {}).get("allow_non_json")
        return bool(is_bare) and "value_parser_by" not in arguments and _keys(field) is None
    has_quotes = bool(arguments.get("string_delims"))
    return field.get("content") == "json" and not (has_quotes and _keys(field))


def _keys(field: Mapping[str, Any]) -> tuple[str, str] | None:
    transform = field.get("transform", {})
    function = transform.get("function", transform) if isinstance(transform, Mapping) else None
    if not function or isinstance(function, str):
        return "name", "arguments"
    name, arguments = (
        function[key][1:-1].removeprefix("content.") for key in ("name", "arguments")
    )
    return None if arguments == "content" else (name, arguments)


def _strings(value: Any) -> list[str]:
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return [text for item in items for text in _strings(item)]
    return [value] if isinstance(value, str) else []
