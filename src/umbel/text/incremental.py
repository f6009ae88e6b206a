"""Decoding one token at a time."""

import codecs
from collections.abc import Sequence

from umbel.text.tokenizer import Tokenizer

_LONGEST_UNFINISHED = 3  # bytes of a UTF-8 character, so at most as many tokens


class IncrementalDecoder:
    """The text that tokens add to a prompt. Special tokens add none."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._at_start = tokenizer.opens_text(prompt)
        self._unfinished = b""
        for token in prompt[-_LONGEST_UNFINISHED:]:  # ids may end inside a character
            self.push(token)

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        if token in self._tokenizer.special_tokens:
            return ""
        piece = self._tokenizer.token_bytes(token).removeprefix(b" " if self._at_start else b"")
        self._at_start = False
        data = self._unfinished + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD if the last character was cut off."""
        unfinished, self._unfinished = self._unfinished, b""
        return unfinished.decode(errors="replace")
