"""Rows that will be answered, but likely not as was meant."""

from collections import Counter
from contextlib import suppress
from typing import Any

from umbel.errors import OptionError, warn
from umbel.jobs.reading.nested import lookup
from umbel.jobs.recipe import Recipe

_EMPTY = "a field of the template is empty, and leaves a gap in the prompt"
_JOINED = "no space parts the prompt from a label. If one should, end the template with it"


class Doubts:
    """Watches the rows, and then warns once of each kind, with a count."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._counts = Counter[str]()
        self._examples: dict[str, str] = {}

    def watch(self, number: int, fields: dict[str, Any]) -> None:
        with suppress(OptionError):  # then the row fails, which is not silent
            for doubt, example in (_EMPTY, self._empty(fields)), (_JOINED, self._joined(fields)):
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

    def _joined(self, fields: dict[str, Any]) -> str | None:
        if self._recipe.score_columns:
            prompt = self._recipe.request(fields).prompts[0]
            if isinstance(prompt, str) and prompt[-1:].strip():
                labels = self._recipe.labels_of(fields)
                return next((prompt[-20:] + each[:20] for each in labels if each[0].strip()), None)
        return None
