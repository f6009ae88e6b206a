"""What penalties need to know of a sequence, kept up to date a token at a time."""

from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from copy import copy
from typing import Self

from umbel.protocols import IntArray

_NONE = array("i")
# Runs are told apart by a polynomial hash, so a long one costs no more than a short one.
_PRIME, _BASE = 2**127 - 1, 0x5851F42D4C957F2D14057B7EF767814F


class TokenCounts:
    """The distinct tokens of an output, and how often it has each."""

    def __init__(self) -> None:
        self.tokens, self.counts = array("i"), array("i")
        self._places: dict[int, int] = {}

    def fork(self) -> "TokenCounts":
        twin = TokenCounts()
        twin.tokens, twin.counts, twin._places = self.tokens[:], self.counts[:], self._places.copy()
        return twin

    def push(self, token: int) -> None:
        place = self._places.setdefault(token, len(self.tokens))
        if place == len(self.tokens):
            self.tokens.append(token)
            self.counts.append(0)
        self.counts[place] += 1


class Ngrams:
    """For each run of `size` - 1 tokens, those that have followed it. Forks share the prompt's."""

    def __init__(self, size: int, prompt: Sequence[int]) -> None:
        self._run: deque[int] = deque()  # the last tokens
        self._run_length, self._hash = size - 1, 0
        self._oldest_weight = pow(_BASE, size - 1, _PRIME)
        self._in_output: dict[int, IntArray] = {}  # forks share the arrays, so none is changed
        self._in_prompt: defaultdict[int, IntArray] = defaultdict(lambda: array("i"))
        for token in prompt:
            if len(self._run) == self._run_length:
                self._in_prompt[self._hash].append(token)
            self._slide(token)

    def fork(self) -> Self:
        twin = copy(self)
        twin._run, twin._in_output = self._run.copy(), self._in_output.copy()
        return twin

    def push(self, token: int) -> None:
        if len(self._run) == self._run_length:
            before = self._in_output.get(self._hash, _NONE)
            self._in_output[self._hash] = before + array("i", [token])
        self._slide(token)

    def repeats(self) -> IntArray:
        """The tokens that would complete a run of `size` that is already there."""
        return self._in_prompt.get(self._hash, _NONE) + self._in_output.get(self._hash, _NONE)

    def _slide(self, token: int) -> None:
        self._run.append(token)
        oldest = self._run.popleft() if len(self._run) > self._run_length else 0
        self._hash = (self._hash * _BASE + token - oldest * self._oldest_weight) % _PRIME
