"""A text with {fields} in it. Unlike in str.format, a name only finds a value in the row."""

import json
import os
from pathlib import Path
from string import Formatter
from typing import Any

from umbel.errors import OptionError, warn
from umbel.jobs.reading.encodings import decoded
from umbel.jobs.reading.nested import lookup
from umbel.jobs.reading.rows import fold

_HINT = "Write a field as {name}, and a brace itself as {{ or }}."


class Template:
    def __init__(self, source: str | os.PathLike[str], option: str) -> None:
        """Every template has a brace, so a `source` with none is a file's name."""
        if isinstance(source, str) and "{" in source:
            self.text, shown = source, f"{option}={source!r}"
        else:
            self.text, shown = _read(os.fspath(source), option), os.fspath(source)
        try:
            pieces = list(Formatter().parse(self.text))
        except ValueError as error:
            raise OptionError(f"{shown}: {error}. {_HINT}") from None
        self._pieces = [(literal, name) for literal, name, _, _ in pieces]
        self.names = tuple(name for _, name in self._pieces if name is not None)
        for _, name, style, conversion in pieces:
            if style or conversion:
                raise OptionError(f"{shown} has a ':' or '!' after '{{{name}'. {_HINT}")
        if not self.names or not all(map(fold, self.names)):
            raise OptionError(f"{shown} needs the name of a field. {_HINT}")

    def fill(self, fields: dict[str, Any]) -> str:
        parts = (text + (_filling(fields, name) if name else "") for text, name in self._pieces)
        return "".join(parts)


def spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _filling(fields: dict[str, Any], name: str) -> str:
    value = lookup(fields, name)
    if value is None or value != value:  # pandas writes a missing text as NaN
        raise OptionError(f"The row has no {name!r}, which the template needs.")
    return spelled(value)


def _read(name: str, option: str) -> str:
    """Less the last line break, as for --prompt-file."""
    try:
        data = Path(name).read_bytes()
    except OSError as error:
        raise OptionError(
            f"{option}={name!r} lacks the name of a field, and cannot be read as a file "
            f"({error.strerror}). {_HINT}"
        ) from None
    text = decoded(data, name).removesuffix("\n")
    if "\n" in text[len(text.rstrip()) :]:
        warn(
            f"{name} ends in a blank line, which the model will see. If that is a slip, remove it."
        )
    return text
