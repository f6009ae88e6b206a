"""Guessing the next tokens by looking up the last few in the prompt and the output so far.

A guess only saves steps. Each position is drawn as it would have been anyway, and the draws after
the first one that differs from its guess are thrown away.
"""

import sys
from collections.abc import Sequence

from umbel.decoding.task import Task

_MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 16)
_SURE = 12  # a match this long is worth every spare row


class Proposer:
    def __init__(self, task: Task) -> None:
        self._prompt, self._setting = task.prompt, task.options.speculate
        if self._setting == "auto" and not task.options.use_cache:
            self._setting = 0  # no row is spare where every step computes them all
        self._history = ""  # a character for each token, so that `str.rfind` does the search
        self._generated = 0  # how many of the output's tokens it has
        self._misses = 0  # in a row: each makes a match count for one token less

    def propose(self, generated: Sequence[int], spare_rows: int) -> list[int]:
        """What may follow. Fewer for a short match, unless the option gives a number."""
        setting = self._setting
        most = spare_rows if setting == "auto" else setting
        if most <= 0:
            return []
        self._history = self._history or _as_text(self._prompt.given)
        self._history += _as_text(generated[self._generated :])
        self._generated = len(generated)
        length, end = self._longest_match()
        if setting == "auto":
            most = min(max(length - self._misses, 0), _SURE) * most // _SURE
        return list(map(ord, self._history[end : end + most]))

    def learn(self, right: int) -> None:
        """So many of the last guesses were right."""
        self._misses = 0 if right else min(self._misses + 1, _SURE)

    def _longest_match(self) -> tuple[int, int]:
        """How many of the last tokens also occur earlier, and where that occurrence ends."""
        history = self._history
        best = 0, len(history)
        for length in _MATCH_LENGTHS:
            if (start := history.rfind(history[-length:], 0, len(history) - 1)) < 0:
                break
            best = length, start + length
        return best


def _as_text(tokens: Sequence[int]) -> str:
    return "".join([chr(token % (sys.maxunicode + 1)) for token in tokens])
