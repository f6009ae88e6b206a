"""DRY, as in llama.cpp: a token that would lengthen a repeat loses more, the longer that is.

llama.cpp searches its whole window at each step. Here a step visits only the places where the last
token occurs, and each repeat's length is that of the step before, plus one.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from umbel.options import Options
from umbel.text.token_index import TokenIndex
from umbel.text.tokenizer import Tokenizer

DEFAULT_BREAKERS = ("\n", ":", '"', "*")
_LONGEST_TAIL = 20  # tokens of a breaker after its first
_LARGEST_PENALTY = 1e30  # a sum with any bias stays finite in float32

_Places: TypeAlias = NDArray[np.int32]  # [2, count]: positions, ascending, and the next tokens
_NOWHERE: _Places = np.empty((2, 0), np.int32)


class Breakers:
    """The tokens, and runs of tokens, that spell a text which no repeat reaches across."""

    def __init__(self, texts: Iterable[str], tokenizer: Tokenizer, index: TokenIndex) -> None:
        self.tokens: set[int] = set()
        # By its last token: each tail that finishes a breaker, and the tokens that it may follow.
        self._tails: defaultdict[int, list[tuple[tuple[int, ...], set[int]]]] = defaultdict(list)
        for text in texts:
            self.tokens.update(index.containing(text).tolist())
            self.tokens.update(t for t, name in tokenizer.special_tokens.items() if text in name)
            for cut in range(1, len(text)):
                heads = set(index.ending_in(text[:cut]).tolist())
                if heads and (tail := tokenizer.encode_fragment(text[cut:])[:_LONGEST_TAIL]):
                    self._tails[tail[-1]].append((tuple(tail), heads))

    def ending_at(self, tokens: tuple[int, ...], last: int) -> int:
        """The length of the shortest breaker whose last token is `tokens[last]`, or 0."""
        if tokens[last] in self.tokens:
            return 1
        lengths = [
            len(tail) + 1
            for tail, heads in self._tails.get(tokens[last], ())
            if (head := last - len(tail)) >= 0
            and tokens[head] in heads
            and tokens[head + 1 : last + 1] == tail
        ]
        return min(lengths, default=0)


class Repeats:
    """Where a sequence's end also occurs earlier in it. Forks share the prompt's index."""

    def __init__(self, options: Options, breakers: Breakers, prompt: tuple[int, ...]) -> None:
        self._options, self._breakers = options, breakers
        self._window = options.dry_penalty_last_n if options.dry_penalty_last_n > 0 else 2**31
        prompt = prompt[-self._window :]  # positions count from here
        self._length, self._recent = len(prompt), prompt[-1 - _LONGEST_TAIL :]
        self._breaker = -1, -1  # the first and last positions of the one that starts last
        for last in reversed(range(len(prompt))):
            if last < self._breaker[0]:
                break
            if length := breakers.ending_at(prompt, last):
                self._breaker = max(self._breaker, (last + 1 - length, last))

        tokens = np.array(prompt, np.int32)
        order = np.argsort(tokens[:-1], kind="stable")
        self._sorted = tokens[order]
        self._in_prompt = np.array([order, tokens[order + 1]], np.int32)
        self._in_output: dict[int, _Places] = {}  # forks share the arrays, so none is changed
        # The earlier places of the last token, and how many tokens up to each match the end.
        self._places = self._places_of(prompt[-1])
        self._lengths = np.array(_suffix_matches(prompt), np.int32)[self._places[0]]

    def fork(self) -> Self:
        twin = copy(self)
        twin._in_output = self._in_output.copy()
        return twin

    def push(self, token: int) -> None:
        previous, place = self._recent[-1], np.array([[self._length - 1], [token]], np.int32)
        self._in_output[previous] = np.hstack([self._in_output.get(previous, _NOWHERE), place])
        self._length += 1
        self._recent = (*self._recent[-_LONGEST_TAIL:], token)
        if length := self._breakers.ending_at(self._recent, len(self._recent) - 1):
            self._breaker = max(self._breaker, (self._length - length, self._length - 1))

        goes_on = self._places[1] == token
        positions, lengths = self._places[0, goes_on] + 1, self._lengths[goes_on] + 1
        self._places = self._places_of(token)
        self._lengths = np.ones(self._places.shape[1], np.int32)
        self._lengths[self._places[0].searchsorted(positions)] = lengths

    def penalties(self) -> dict[int, float]:
        """What to subtract from each token's logit."""
        options, start = self._options, self._start
        first, last = self._breaker
        unbroken = self._length - 1 - last if first >= start else self._length
        if min(unbroken, self._lengths.max(initial=0)) < options.dry_allowed_length:
            return {}
        lengths = np.minimum(self._lengths, self._places[0] + 1 - start).clip(max=unbroken)
        order = lengths.argsort()[::-1][: np.count_nonzero(lengths >= options.dry_allowed_length)]
        tokens, longest = np.unique(self._places[1, order], return_index=True)
        with np.errstate(over="ignore"):
            growth = options.dry_base ** (lengths[order[longest]] - options.dry_allowed_length)
            amounts = np.minimum(options.dry_multiplier * growth, _LARGEST_PENALTY)
        pairs = zip(tokens.tolist(), amounts.tolist(), strict=True)
        return {token: amount for token, amount in pairs if token not in self._breakers.tokens}

    @property
    def _start(self) -> int:
        """Of the window."""
        return max(self._length - self._window, 0)

    def _places_of(self, token: int) -> _Places:
        first, stop = self._sorted.searchsorted(np.array([token, token + 1], np.int32))
        parts = self._in_prompt[:, first:stop], self._in_output.get(token, _NOWHERE)
        if start := self._start:
            return np.hstack([part[:, part[0].searchsorted(np.int32(start)) :] for part in parts])
        return np.hstack(parts)


def _suffix_matches(tokens: Sequence[int]) -> list[int]:
    """For each position, how many tokens up to it equal the last ones: the Z algorithm."""
    backwards, lengths = tokens[::-1], [0] * len(tokens)
    left = right = 0  # the match that reaches furthest
    for at in range(1, len(tokens)):
        length = min(lengths[at - left], right - at) if at < right else 0
        while at + length < len(tokens) and backwards[length] == backwards[at + length]:
            length += 1
        lengths[at] = length
        if at + length > right:
            left, right = at, at + length
    return lengths[::-1]
