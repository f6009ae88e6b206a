"""Warns of the characters that a tokenizer drops."""

from collections.abc import Iterable, Sequence
from unicodedata import normalize

from umbel.errors import warn
from umbel.text.tokenizer import Tokenizer


def warn_of_losses(tokenizer: Tokenizer, parts: Iterable[str | int], ids: Sequence[int]) -> None:
    """`ids` encode `parts`: plain texts, and the special tokens between them."""
    text = "".join(part for part in parts if isinstance(part, str))
    plain = (token for token in ids if token not in tokenizer.special_tokens)
    kept = b"".join(map(tokenizer.token_bytes, plain)).decode(errors="ignore")
    # A change of case or of Unicode form is the tokenizer's way to read a text, and no loss.
    if set(text) - set(kept) and (lost := sorted(_characters(text) - _characters(kept + " "))):
        listed = ", ".join(map(repr, lost[:8])) + " and more" * (len(lost) > 8)
        warn(f"The tokenizer has no token for {listed}, so the model does not see that.")


def _characters(text: str) -> set[str]:
    return set(normalize("NFKC", text.replace("▁", " ")).casefold())
