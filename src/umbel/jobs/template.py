"""A prompt with {fields} in it. Unlike str.format, a name is only a name."""

import json
from string import Formatter
from typing import Any

from umbel.errors import OptionError
from umbel.jobs.reading.rows import field, fold

_HINT = "Write a field as {name}, and a brace itself as {{ or }}."


class Template:
    def __init__(self, text: str) -> None:
        try:
            pieces = list(Formatter().parse(text))
        except ValueError as error:
            raise OptionError(f"template={text!r}: {error}. {_HINT}") from None
        self._pieces = [(literal, name) for literal, name, _, _ in pieces]
        self.names = tuple(name for _, name in self._pieces if name is not None)
        if any(style or conversion for _, _, style, conversion in pieces):
            raise OptionError(f"template={text!r} has a ':' or '!' between braces. {_HINT}")
        if not self.names or not all(map(fold, self.names)):
            raise OptionError(f"template={text!r} needs the name of a field. {_HINT}")

    def fill(self, fields: dict[str, Any]) -> str:
        return "".join(
            text + (_spelled(fields, name) if name else "") for text, name in self._pieces
        )


def _spelled(fields: dict[str, Any], name: str) -> str:
    value = field(fields, name)
    if value is None or value != value:  # pandas writes a missing text as NaN
        raise OptionError(f"The row has no {name!r}, which the template needs.")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
