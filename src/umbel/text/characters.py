"""A token for each character."""

from collections.abc import Sequence

from umbel.errors import OptionError
from umbel.text.tokenizer import Tokenizer


class CharacterTokenizer(Tokenizer):
    description = "characters"

    def __init__(self, characters: Sequence[str]) -> None:
        self.size, self.special_tokens = len(characters), {}
        self._characters = characters
        self._ids = {character: token for token, character in enumerate(characters)}

    def encode_marked(self, parts: Sequence[str | int]) -> list[int]:
        text = "".join(map(str, parts))
        if unknown := [c for c in dict.fromkeys(text) if c not in self._ids]:
            raise OptionError(
                f"The model's vocabulary lacks {', '.join(map(repr, unknown[:8]))}. "
                "Use only characters of the text that it was trained on."
            )
        return [self._ids[character] for character in text]

    def encode_fragment(self, text: str) -> list[int]:
        return [self._ids[character] for character in text if character in self._ids]

    def token_bytes(self, token: int) -> bytes:
        return self._characters[token].encode() if token < self.size else b""
