"""Tokenising takes some 200 bytes for each character, so a long text is measured first."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from umbel.errors import OptionError
from umbel.text.disguise import Spelled
from umbel.text.tokenizer import Tokenizer, check_text

_PIECE = 2**16  # characters
_CUT_TOKENS = 64  # far more than a cut in a text adds to its tokens


class LongTexts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._turn = threading.Lock()

    @contextmanager
    def turn(
        self, parts: Sequence[str | int], context: int | None, *, encoder: bool = False
    ) -> Iterator[None]:
        """To encode `parts` in. Long ones go one at a time, and only if they may fit `context`."""
        if sum(len(part) if isinstance(part, str) else 1 for part in parts) <= _PIECE:
            yield
            return
        with self._turn:
            if context is not None and self._surely_exceed(parts, context):
                raise too_long(f"The text has more than {context}", context, encoder=encoder)
            yield

    def _surely_exceed(self, parts: Sequence[str | int], most: int) -> bool:
        count = sum(isinstance(part, int | Spelled) for part in parts)
        for text in (check_text(part) for part in parts if isinstance(part, str)):
            for start in range(0, len(text), _PIECE):
                if count > most:
                    return True
                tokens = self._tokenizer.encode_marked([text[start : start + _PIECE]])
                count += max(len(tokens) - _CUT_TOKENS, 0)
        return count > most


def too_long(what: str, context: int, *, encoder: bool = False) -> OptionError:
    """`what` ends in a number of tokens."""
    way_out = "Shorten or split it" if encoder else 'Shorten it, or generate with overflow="slide"'
    return OptionError(f"{what} tokens, but the context holds {context}. {way_out}.")
