"""A tool's schema as a grammar of its arguments, where they are not JSON.

llguidance holds JSON to a schema by itself. Here it is given the parts that are JSON, and the rest
is spelled out: strings with no escapes, and objects with tags or with bare keys.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from umbel.errors import OptionError, warn
from umbel.schemas import Schema
from umbel.text.replies.calls import BARE_KEY, PYTHON_WORDS
from umbel.text.replies.kinds import kinds
from umbel.text.replies.lark import ANY, Lark, either, lexeme
from umbel.text.replies.mark_tokens import STAND_IN
from umbel.text.replies.spellings import SPACE, escaped

_DATE = r"[0-9]{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9]|3[01])"
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": r"[A-Za-z0-9_%+-]+(?:\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:(?:[A-Za-z0-9._~:\/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_NOT_HELD = {
    "string": ["not", "if"],
    "array": ["not", "if", "uniqueItems", "contains"],
    "object": [
        *("not", "if", "minProperties", "maxProperties", "patternProperties", "propertyNames"),
        *("dependentRequired", "dependentSchemas"),
    ],
}
_OF_STRINGS = "enum", "minLength", "maxLength", "pattern", "format"
_WORDS: dict[str, list[bool | None]] = {"boolean": [True, False], "null": [None]}
_NEW_KEY = "[A-Za-z0-9_.-]{1,64}"


def arguments_rule(
    lark: Lark, delimiters: Sequence[str], name: str, schema: Schema, *, strict: bool = False
) -> str:
    """For the tool of this name. `delimiters` are a `CallField`'s, and JSON has none."""
    schema = {"type": "object", **schema}
    if not delimiters:
        return lark.json(schema)
    kind = _QuotedArguments if len(delimiters) == 2 else _TaggedArguments
    writer = kind(lark, schema, delimiters)
    try:
        rule = lark.rule(writer.grammar())
    except (TypeError, AttributeError, LookupError, RecursionError) as error:
        raise OptionError(f"tools has {name}, whose schema is malformed ({error}).") from None
    if words := ", ".join(sorted(writer.left_out)):
        problem = f"This model's calls are not JSON, and cannot be held to {words}"
        if strict:
            raise OptionError(f"{problem} in the tool {name!r}. Remove that, or strict.")
        warn(f"{problem} in the tool {name!r}. Check its arguments.")
    return rule


class _ArgumentRules(ABC):
    _sorts_keys = False

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._root = lark, root
        self.left_out: set[str] = set()  # keywords that the grammar does not hold

    def _kinds(self, schema: Schema | bool) -> list[Schema]:
        if not (found := kinds(schema, self._root)):
            raise OptionError(f"tools has a schema that no value fits: {json.dumps(schema)[:200]}.")
        return found

    def _note(self, kind: Schema) -> None:
        self.left_out |= {word for word in _NOT_HELD[kind["type"]] if kind.get(word)}

    def _string(self, kind: Schema, close: str) -> str:
        """With the mark that closes it."""
        self._note(kind)
        conditions = []
        if "enum" in kind:
            conditions.append(lexeme(f"(?:{'|'.join(map(escaped, kind['enum']))})"))
        if "minLength" in kind or "maxLength" in kind:
            least, most = kind.get("minLength", 0), kind.get("maxLength", "")
            conditions.append(lexeme(f"(?s:.{{{least},{most}}})"))
        if "pattern" in kind:
            conditions.append(lexeme(_anchored(kind["pattern"])))
        if kind.get("format") in _FORMATS:
            conditions.append(lexeme(_FORMATS[kind["format"]]))
        elif "format" in kind:
            self.left_out.add("format")
        return self._lark.until(close, conditions)

    def _json(self, kind: Schema, *, spaced: bool) -> str:
        if '"$ref"' in json.dumps(kind):  # its references start from the whole schema
            moved = json.dumps([kind, self._root]).replace('"$ref": "#', '"$ref": "#/$defs/root')
            own, root = json.loads(moved)
            kind = own | {"$defs": {"root": root}}
        return self._lark.json(kind, spaced=spaced)

    def _members(self, kind: Schema, separator: str) -> str:
        """Those that are listed, in order, and then others if it asks for them."""
        self._note(kind)
        lark, required = self._lark, kind.get("required", [])
        others = kind.get("additionalProperties", not kind.get("properties"))
        listed = dict(kind.get("properties", {}))
        listed |= {key: others or True for key in required if key not in listed}
        keys = [key for key in listed if listed[key] is not False]
        if self._sorts_keys:
            keys.sort(key=str.lower)
        # From the last one back: what may follow a member, and what may come with none before it.
        later = first = '""'
        if others is not False:
            taken = lexeme(f"(?:{'|'.join(map(escaped, listed))})")
            new = lark.rule(self._member(self._new_key([lexeme(_NEW_KEY), f"~{taken}"]), others))
            later = lark.rule(f"({separator} {new})*")
            first = lark.rule(f"({new} {later})?")
        for key in reversed(keys):
            own = lark.rule(self._member(self._key(key), listed[key]))
            is_optional = key not in required
            first = lark.rule(f"{own} {later}" + f" | {first}" * is_optional)
            later = lark.rule(f"({separator} {own}){'?' * is_optional} {later}")
        return first

    @abstractmethod
    def grammar(self) -> str: ...

    @abstractmethod
    def _key(self, key: str) -> str:
        """All that stands before the value."""

    @abstractmethod
    def _new_key(self, conditions: list[str]) -> str: ...

    @abstractmethod
    def _member(self, key: str, schema: Schema | bool) -> str: ...


class _TaggedArguments(_ArgumentRules):
    r"""<parameter=city>\nParis\n</parameter>: a string is bare, and any other value is JSON."""

    def __init__(self, lark: Lark, root: Schema, delimiters: Sequence[str]) -> None:
        super().__init__(lark, root)
        self._before, self._between, self._after = delimiters

    def grammar(self) -> str:
        space = lexeme(SPACE)
        objects = [kind for kind in self._kinds(self._root) if kind["type"] == "object"]
        return f"{space} {either(self._members(kind, '') for kind in objects)}"

    def _key(self, key: str) -> str:
        # Its start is a lexeme of its own, as it is before a new key.
        return " ".join(map(self._lark.sequence, [self._before, escaped(key) + self._between]))

    def _new_key(self, conditions: list[str]) -> str:
        text, *rest = STAND_IN.split(self._between, maxsplit=1)
        before, after = map(self._lark.sequence, [self._before, "".join(rest)])
        return f"{before} {self._lark.terminal(conditions, text)} {after}"

    def _member(self, key: str, schema: Schema | bool) -> str:
        found = self._kinds(schema)
        # Bare text that is free to be anything has every other value in it.
        free = [k for k in found if k["type"] == "string" and k.keys().isdisjoint(_OF_STRINGS)]
        return f"{key} {either(map(self._value, free or found))} {lexeme(SPACE)}"

    def _value(self, kind: Schema) -> str:
        """With the mark that closes it."""
        if kind["type"] == "string":
            return self._string(kind, self._after)
        if kind["type"] in _WORDS:  # one lexeme, or a string's would take the mark for its text
            return self._lark.sequence(_words(kind) + self._after)
        return f"{self._json(kind, spaced=True)} {self._lark.sequence(self._after)}"


class _QuotedArguments(_ArgumentRules):
    """{city:<|"|>Paris<|"|>,days:[1,2]}: keys are bare, and strings lie between marks."""

    _sorts_keys = True

    def __init__(self, lark: Lark, root: Schema, quotes: Sequence[str]) -> None:
        super().__init__(lark, root)
        self._left, self._right = quotes
        self._rules: dict[str, str] = {}

    def grammar(self) -> str:
        return either(self._kind(k) for k in self._kinds(self._root) if k["type"] == "object")

    def _value(self, schema: Schema | bool) -> str:
        if (key := json.dumps(schema)) not in self._rules:
            name = self._rules[key] = self._lark.reserve()
            self._lark.rule(either(map(self._kind, self._kinds(schema))), name)
        return self._rules[key]

    def _kind(self, kind: Schema) -> str:
        lark = self._lark
        if kind["type"] == "string":
            return f"{lark.sequence(self._left)} {self._string(kind, self._right)}"
        if kind["type"] in _WORDS:
            return lexeme(_words(kind))
        if kind["type"] not in ("array", "object"):
            return self._json(kind, spaced=False)
        if "enum" in kind:
            return either(self._kind(_only(value)) for value in kind["enum"])
        if kind["type"] == "array":
            return f'"[" {self._items(kind)} "]"'
        members = self._members(kind, '","')
        return f'"{{" {members} "}}"'

    def _items(self, kind: Schema) -> str:
        self._note(kind)
        least, most = kind.get("minItems", 0), kind.get("maxItems")
        rest, fixed = kind.get("items", True), kind.get("prefixItems", [])[:most]
        most = len(fixed) if rest is False else most
        if most == 0:
            return '""'
        fixed, items = fixed or [rest], '""'
        if most != len(fixed):
            limit = "" if most is None else most - len(fixed)
            items = f'("," {self._value(rest)}){{{max(0, least - len(fixed))},{limit}}}'
        for index in reversed(range(len(fixed))):
            comma, optional = '"," ' * bool(index), "?" * (index >= least)
            items = self._lark.rule(f"({comma}{self._value(fixed[index])} {items}){optional}")
        return items

    def _key(self, key: str) -> str:
        left, right = ("", "") if re.fullmatch(BARE_KEY, key) else (self._left, self._right)
        return self._lark.sequence(f"{left}{escaped(key)}{right}:")

    def _new_key(self, conditions: list[str]) -> str:
        return self._lark.terminal(conditions, ":")

    def _member(self, key: str, schema: Schema | bool) -> str:
        return f"{key} {self._value(schema)}"


def _words(kind: Schema) -> str:
    words = [str(value) for value in kind.get("enum", _WORDS[kind["type"]])]
    return f"(?:{'|'.join([*words, *(PYTHON_WORDS[word] for word in words)])})"


def _only(value: list[Any] | dict[str, Any]) -> Schema:
    """The schema that nothing else fits."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value)}


def _anchored(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and its classes are ASCII."""
    classes = {r"\d": "[0-9]", r"\w": "[A-Za-z0-9_]", "/": r"\/", "\n": r"\n"}
    pattern = re.sub(r"\\.|[/\n]", lambda match: classes.get(match[0], match[0]), pattern)
    starts, ends = pattern[:1] == "^", pattern[-1:] == "$" and pattern[-2:] != r"\$"
    inner = pattern[starts : len(pattern) - ends].replace("$|^", "|")
    return f"{ANY * (not starts)}(?:{inner}){ANY * (not ends)}"
