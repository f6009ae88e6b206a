"""Decoding a text as it grows."""

import codecs
from collections.abc import Sequence

from umbel.text.tokenizer import Tokenizer

_LONGEST_UNFINISHED = 3  # bytes of a UTF-8 character, so at most as many tokens


class IncrementalDecoder:
    """The text that tokens add to a prompt. With `skip_special`, special tokens add none."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        *,
        skip_special: bool = True,
        healed: int | None = None,
    ) -> None:
        """`healed` is the prompt's last token, if the tokens are to spell that again first."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_tokens if skip_special else {}
        self._at_start, self._unfinished = False, b""
        self.owed = 0  # bytes of that token that are still to come
        if healed is not None:
            self.owed = len(tokenizer.token_bytes(healed))
            return
        self.push(*prompt[-_LONGEST_UNFINISHED:])  # ids may end inside a character
        self._at_start = tokenizer.opens_text(prompt)

    def push(self, *tokens: int) -> str:
        """The characters that these tokens complete."""
        spell, skipped = self._tokenizer.token_bytes, self._skipped
        pieces = [spell(token) for token in tokens if token not in skipped]
        if pieces and self._at_start:
            pieces[0], self._at_start = pieces[0].removeprefix(b" "), False
        data = self._unfinished + b"".join(pieces)
        if self.owed:
            data, self.owed = data[self.owed :], max(self.owed - len(data), 0)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD if the last character was cut off."""
        unfinished, self._unfinished = self._unfinished, b""
        return unfinished.decode(errors="replace")
