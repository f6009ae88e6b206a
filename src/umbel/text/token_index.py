"""Finding tokens by their bytes."""

import re
from bisect import bisect_left, bisect_right

import numpy as np
from numpy.typing import NDArray

from umbel.text.tokenizer import Tokenizer

_BORDER = b"\xff"  # no text has this byte


class TokenIndex:
    """Of the tokens below `size` that add text, so not of special ones."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        plain = (t for t in range(min(size, tokenizer.size)) if t not in tokenizer.special_tokens)
        pairs = sorted((piece, t) for t in plain if (piece := tokenizer.token_bytes(t)))
        self._pieces = [piece for piece, _ in pairs]
        self.ids = np.array([token for _, token in pairs], np.intp)  # in the order of their bytes
        self._joined = _BORDER.join([*self._pieces, b""])
        self._ends = np.cumsum([len(piece) + 1 for piece in self._pieces])

    def starting_with(self, start: bytes) -> range:
        """Their places in `ids`."""
        first = bisect_left(self._pieces, start)
        return range(first, bisect_right(self._pieces, start, first, key=lambda p: p[: len(start)]))

    def containing(self, text: str) -> NDArray[np.intp]:
        return self._matching(text.encode())

    def ending_in(self, text: str) -> NDArray[np.intp]:
        return self._matching(text.encode() + _BORDER)

    def _matching(self, data: bytes) -> NDArray[np.intp]:
        if data not in self._joined:  # as most are not, and this is quicker than a pattern
            return self.ids[:0]
        starts = [match.start() for match in re.finditer(re.escape(data), self._joined)]
        return self.ids[np.searchsorted(self._ends, starts, "right")]
