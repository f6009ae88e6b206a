"""Writing a grammar in llguidance's Lark.

Its lexer takes the longest match and never goes back. So free text ends either at a token, or with
a lazy lexeme that holds the mark after it.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from umbel.schemas import GUIDANCE
from umbel.text.replies.mark_tokens import STAND_IN, MarkTokens
from umbel.text.replies.spellings import MOST_REPEATS, SPACE, escaped

ANY = "(?s:.*)"
_SPACES = r"[\x20\x0A\x0D\x09]"


class Lark:
    """Its methods take the regexes of spellings, and give expressions."""

    def __init__(self, marks: MarkTokens) -> None:
        self.marks = marks
        self._lines: list[str] = []

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self) -> str:
        """The name of a rule that is yet to be defined, so that it can refer to itself."""
        self._lines.append("")
        return f"r{len(self._lines)}"

    def rule(self, body: str, name: str | None = None) -> str:
        name = name or self.reserve()
        self._lines.append(f"{name}: {body}")
        return name

    def lazy(self, regex: str) -> str:
        name = self.reserve()
        self._lines.append(f"{name}[lazy]: {lexeme(regex)}")
        return name

    def terminal(self, conditions: Iterable[str], then: str = "") -> str:
        """Text that meets all the conditions, which are lexemes or their negations."""
        name = self.reserve().upper()
        self._lines.append(f"{name}: ({' & '.join(conditions)}) {lexeme(then) if then else ''}")
        return name

    def sequence(self, regex: str) -> str:
        tokens, parts = self.marks.tokens, filter(None, STAND_IN.split(regex))
        return " ".join(f"<[{tokens[p]}]>" if p in tokens else lexeme(p) for p in parts) or '""'

    def until(self, regex: str, conditions: Iterable[str] = ()) -> str:
        """Text, and then this mark, which the text does not hold."""
        text, *rest = STAND_IN.split(regex.lstrip(SPACE), maxsplit=1)
        after = self.sequence("".join(rest))
        if not (conditions := list(conditions)):
            return f"{self.lazy(ANY + text.rstrip(SPACE)) if text else lexeme(ANY)} {after}"
        without = self.without(ANY, text or rest[0])
        return f"{self.terminal([*conditions, *without], text)} {after}"

    def without(self, before: str, mark: str) -> list[str]:
        """The conditions that keep a mark out of a text. A token passes for its letters, unless
        it is special."""
        if mark in self.marks.special:
            return []
        letters = escaped(self.marks.spell(mark)) if mark in self.marks.tokens else mark
        return [f"~{lexeme(before + letters + ANY)}"]

    def json(self, schema: Any, *, spaced: bool = True) -> str:
        spaces = {"whitespace_pattern": f"{_SPACES}{{1,{MOST_REPEATS}}}"}
        options = spaces if spaced else {"whitespace_flexible": False}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': GUIDANCE | options})}")


def lexeme(regex: str) -> str:
    return f"/{re.sub(f'{SPACE}+', lambda _: f'{_SPACES}{{0,{MOST_REPEATS}}}', regex)}/"


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"
