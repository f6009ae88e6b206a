"""What penalties need to know of a sequence, kept up to date a token at a time."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np

from umbel.protocols import IntArray

_NONE = array("i")
# Runs are told apart by a polynomial hash, so a long one costs no more than a short one.
_PRIME, _BASE = 2**127 - 1, 0x5851F42D4C957F2D14057B7EF767814F
_LOW_BITS = 2**64 - 1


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
        self._prompt, self._run_length, self._hash = prompt, size - 1, 0
        self._oldest_weight = pow(_BASE, size - 1, _PRIME)
        self._in_output: dict[int, IntArray] = {}  # forks share the arrays, so none is changed
        hashes = array("Q")
        for position, token in enumerate(prompt):
            hashes.append(self._hash & _LOW_BITS)
            start = position - self._run_length
            self._slide(token, prompt[start] if start >= 0 else 0)
        # The prompt's are two sorted columns with no row twice: 12 bytes for a token at most.
        runs, followers = np.asarray(hashes)[size - 1 :], np.array(prompt[size - 1 :], np.int32)
        order = np.lexsort((followers, runs))
        runs, followers, is_new = runs[order], followers[order], np.ones(len(order), bool)
        is_new[1:] = (runs[1:] != runs[:-1]) | (followers[1:] != followers[:-1])
        self._runs = array("Q", runs[is_new].tobytes())
        self._followers = array("i", followers[is_new].tobytes())

    def fork(self) -> Self:
        twin = copy(self)
        twin._in_output = self._in_output.copy()
        return twin

    def push(self, output: Sequence[int]) -> None:
        """Take in the last token of the output."""
        token, start = output[-1], len(output) - 1 - self._run_length
        if start < -len(self._prompt):  # the first run is not whole yet
            return self._slide(token, 0)
        self._in_output[self._hash] = self._in_output.get(self._hash, _NONE) + array("i", [token])
        return self._slide(token, (self._prompt if start < 0 else output)[start])

    def repeats(self) -> IntArray:
        """The tokens that would complete a run of `size` that is already there."""
        key = self._hash & _LOW_BITS
        in_prompt = self._followers[bisect_left(self._runs, key) : bisect_right(self._runs, key)]
        return in_prompt + self._in_output.get(self._hash, _NONE)

    def _slide(self, token: int, oldest: int) -> None:
        self._hash = (self._hash * _BASE + token - oldest * self._oldest_weight) % _PRIME
