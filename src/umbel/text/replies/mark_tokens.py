"""The marks of a reply that are tokens, as single characters that no text can spell."""

import re
from collections.abc import Collection, Iterable, Mapping

# Decoding never gives half of a surrogate pair, so these are free.
_FIRST, _LAST = "\ud800", "\udbff"
STAND_IN = re.compile(f"([{_FIRST}-{_LAST}])")
_NEGATED_CLASS = re.compile(r"(?<!\\)\[\^(?!-)((?:\\.|[^\]\\])+)\]")


class MarkTokens:
    """Where the vocabulary has a token for a mark, only that token is the mark: the same letters
    in pieces are text. A mark that has no token is found in the text, however it is cut."""

    def __init__(
        self, added: Mapping[str, int], special: Collection[int], patterns: Iterable[str]
    ) -> None:
        """`added` has the vocabulary's added tokens, by their texts."""
        written = re.sub(r"\\(\W)", r"\1", "\n".join(patterns))
        # A fine-tune may also add ordinary words and runs of white space.
        found = [text for text in added if re.fullmatch(r"[^\w\s]\S+[^\w\s]", text)]
        found = sorted((text for text in found if text in written), key=len, reverse=True)
        self._texts = dict(zip(range(ord(_FIRST), ord(_LAST)), found, strict=False))
        self.tokens = {chr(code): added[text] for code, text in self._texts.items()}
        self.stand_ins = {token: stand_in for stand_in, token in self.tokens.items()}
        self.special = {s for s, token in self.tokens.items() if token in special}
        self._shown = self._texts | dict.fromkeys(map(ord, self.special), "")

    def in_text(self, text: str) -> str:
        for code, mark in self._texts.items():
            text = text.replace(mark, chr(code))
        return text

    def in_pattern(self, pattern: str) -> str:
        for code, text in self._texts.items():
            letters = (c if c.isalnum() else r"\\?" + re.escape(c) for c in text)
            pattern = re.sub(r"(?<!\(\?P)" + "".join(letters), chr(code), pattern)
        return _NEGATED_CLASS.sub(self._with_marks, pattern)

    def _with_marks(self, negated: re.Match[str]) -> str:
        """What stops at a "<" must stop at the token for a "<mark>"."""
        passes = re.compile(f"{negated[0]}*").fullmatch
        stops = (chr(code) for code, text in self._texts.items() if not passes(text))
        return f"[^{''.join(stops)}{negated[1]}]"

    def spell(self, text: str, *, skip_special: bool = False) -> str:
        return text.translate(self._shown if skip_special else self._texts)
