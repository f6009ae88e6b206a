"""Rows that will be answered, but likely not as was meant."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

from umbel.errors import OptionError, warn
from umbel.jobs.reading.nested import lookup
from umbel.jobs.recipe import Recipe

_EMPTY = "a field of the template is empty, and leaves a gap in the prompt"
_JOINT = "a label follows the prompt after no space, or after two. A template may end in one"


class Doubts:
    """Watches the rows, and then warns once of each kind, with a count."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._counts = Counter[str]()
        self._examples: dict[str, str] = {}

    def watch(self, number: int, fields: dict[str, Any]) -> None:
        with suppress(OptionError):  # then the row fails, which is not silent
            for doubt, example in (_EMPTY, self._empty(fields)), (_JOINT, self._joint(fields)):
                if example:
                    self._counts[doubt] += 1
                    self._examples.setdefault(doubt, f"row {number}, with {example!r}")

    def report(self) -> None:
        for doubt, count in self._counts.items():
            rows = f"{count:,} row{'s' * (count != 1)}"
            warn(f"In {rows}, {doubt}. The first is {self._examples[doubt]}.")

    def _empty(self, fields: dict[str, Any]) -> str | None:
        for name in self._recipe.filled:
            if isinstance(value := lookup(fields, name), str) and not value.strip():
                return f"{{{name}}}"
        return None

    def _joint(self, fields: dict[str, Any]) -> str | None:
        if self._recipe.score_columns:
            prompt = self._recipe.request(fields).prompts[0]
            for label in self._recipe.labels_of(fields) if isinstance(prompt, str) else ():
                if re.fullmatch(r"\S\S|  ", prompt[-1:] + label[0]):
                    return str(prompt[-20:] + label[:20])
        return None
