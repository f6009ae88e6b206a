"""Guessing the next tokens by looking up the last few in the prompt and the output so far.

A guess only saves steps. Each position is drawn as it would have been anyway, and the draws after
the first one that differs from its guess are thrown away.
"""

from collections.abc import Sequence

from umbel.decoding.task import Task, as_characters

_MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 16)
_SURE = 12  # a match this long is worth every spare row
_OVERLAP = 128  # more than a match and the most guesses


class Proposer:
    def __init__(self, task: Task) -> None:
        self._prompt, self._setting = task.prompt, task.options.speculate
        if self._setting == "auto" and not task.options.use_cache:
            self._setting = 0  # no row is spare where every step computes them all
        # The prompt's last tokens and the output, as characters. All samples share the rest.
        self._recent = ""
        self._generated = 0  # how many of the output's tokens it has
        self._misses = 0  # in a row: each makes a match count for one token less

    def propose(self, generated: Sequence[int], spare_rows: int) -> list[int]:
        """What may follow. Fewer for a short match, unless the option gives a number."""
        setting = self._setting
        most = spare_rows if setting == "auto" else setting
        if most <= 0:
            return []
        self._recent = self._recent or self._prompt.characters[-_OVERLAP:]
        self._recent += as_characters(generated[self._generated :])
        self._generated = len(generated)
        length, following = self._longest_match(most)
        if setting == "auto":
            most = min(max(length - self._misses, 0), _SURE) * most // _SURE
        return list(map(ord, following[:most]))

    def learn(self, right: int) -> None:
        """So many of the last guesses were right."""
        self._misses = 0 if right else min(self._misses + 1, _SURE)

    def _longest_match(self, most: int) -> tuple[int, str]:
        """How many of the last tokens also occur earlier, and `most` of what came next there."""
        recent, prompt = self._recent, self._prompt.characters
        best = 0, ""
        for length in _MATCH_LENGTHS:
            for text in recent, prompt:
                if (start := text.rfind(recent[-length:], 0, len(text) - 1)) >= 0:
                    best = length, text[start + length : start + length + most]
                    break
            else:
                break
        return best
