"""Guessing ahead: a step's guesses, and their lookup in the prompt and the output so far.

A guess only saves steps. Each position is drawn as it would have been anyway, and the draws after
the first one that differs from its guess are thrown away.
"""

from collections.abc import Sequence
from typing import Protocol

from umbel.decoding.continuation import Continuation
from umbel.decoding.sampler import Sampler
from umbel.decoding.task import Task, as_characters
from umbel.errors import OptionError
from umbel.protocols import LogitsRequest, Tree, TreeBranch

_MATCH_LENGTHS = (2, 3, 4, 6, 8, 12, 16)
_SURE = 12  # a match this long is worth every spare row
_OVERLAP = 128  # more than a match and the most guesses


class Proposer(Protocol):
    def learn(self, right: int, guessed: int) -> None:
        """So many of its last guesses were right."""


class Lookahead:
    """The guesses that one sample brings to its next step."""

    def __init__(
        self,
        branch: TreeBranch,
        text: Continuation,
        sampler: Sampler,
        seed: int,
        requests: list[LogitsRequest],
        proposer: Proposer,
    ) -> None:
        """`requests` has the one for the next token, and gains one for each guess."""
        self.text, self.requests, self.proposer = text, requests, proposer
        self.guesses: list[int] = []
        self._branch, self._sampler, task = branch, sampler, text.task
        room = min(task.window.length, branch.capacity) - branch.length
        self._most = min(room, task.max_tokens - len(text.tokens) - 1)
        self._seed = seed

    @property
    def is_full(self) -> bool:
        return len(self.guesses) >= self._most

    def add(self, guess: int) -> bool:
        """False if it is of no use, and then neither is any that would follow it."""
        mask = (edits := self.requests[-1].edits) and edits.allowed
        ends = self.text.task.end_tokens
        if self.is_full or (mask and (guess in ends or not mask[guess // 8] >> guess % 8 & 1)):
            return False
        try:
            self.text = self.text.supposing(guess)
            self.requests.append(self._sampler.request(self.text, self._seed))
        except OptionError:  # a grammar may give up on a text that would never have been drawn
            return False
        self.guesses.append(guess)
        return True

    def take(self, guesses: Sequence[int], tree: Tree) -> None:
        """Add them while the tree has time, and ask."""
        for guess in guesses:
            if not self.add(guess) or tree.is_overdue():
                break
        self.ask()

    def ask(self) -> None:
        self._branch.extend(self.guesses)
        self._branch.ask(self.requests)

    def settle(self, right: int) -> None:
        """Take back all but so many."""
        if guessed := len(self.guesses):
            self.proposer.learn(right, guessed)
            self._branch.truncate(self._branch.length - guessed + right)


class PromptLookup:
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

    def learn(self, right: int, guessed: int) -> None:
        self._misses = 0 if right else min(self._misses + 1, _SURE)

    def _longest_match(self, most: int) -> tuple[int, str]:
        """How many of the last tokens also occur earlier, and `most` of what came next there."""
        recent, prompt = self._recent, self._prompt.characters
        best = 0, ""
        for length in _MATCH_LENGTHS:
            for text in recent, prompt:
                if (start := text.rfind(recent[-length:], 0, len(text) - 1)) >= 0:
                    following = text[start + length : start + length + most]
                    # What runs up to the end of the output is a loop, and is likely to go on.
                    best = length, (following * most)[:most] if text is recent else following
                    break
            else:
                break
        return best
