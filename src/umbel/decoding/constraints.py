"""What a constraint is, and the simplest one: a list of choices."""

from collections.abc import Collection, Sequence
from copy import copy
from typing import Protocol, Self, TypeAlias

from umbel.errors import OptionError
from umbel.text.tokenizer import Tokenizer, check_in_model


class Constraint(Protocol):
    """How far one text has come through a format."""

    @property
    def name(self) -> str:
        """Of the option."""

    @property
    def valid(self) -> bool:
        """The text may end here."""

    @property
    def complete(self) -> bool:
        """The text is valid, and nothing can follow it."""

    def fork(self) -> Self: ...

    def push(self, token: int) -> None: ...

    def mask(self) -> bytearray:
        """A bit for each token that can follow."""


def allowed(constraint: Constraint, end_tokens: Collection[int]) -> bytes:
    """Its mask, with the end tokens allowed just when the text is valid."""
    mask, valid = constraint.mask(), constraint.valid
    for token in end_tokens:
        mask[token // 8] = mask[token // 8] & ~(1 << token % 8) | valid << token % 8
    return bytes(mask)


_Trie: TypeAlias = dict[int, "_Trie"]
_END = -1  # the key that marks a whole choice


class Choices:
    """A trie of tokens. As a grammar, a choice would have many spellings that the model never saw
    in training, and beam search's length penalty would favour the longest."""

    name = "choices"

    def __init__(
        self,
        choices: Sequence[str],
        lead: str,
        tokenizer: Tokenizer,
        vocab_size: int,
        min_tokens: int,
        forced: int,
        healed: str = "",
    ) -> None:
        """So many `forced` tokens come before a choice, and count for `min_tokens`. Its own tokens
        start with the `healed` end of the prompt."""
        self._mask_bytes = vocab_size // 8 + 1
        self._node: _Trie = {}
        last_nodes = {}
        for choice in choices:
            text = healed + (choice and lead + choice)
            tokens = tokenizer.encode_fragment(text)
            if b"".join(map(tokenizer.token_bytes, tokens)) != text.encode():
                raise OptionError(f"choices has {choice!r}, which the vocabulary cannot spell.")
            check_in_model(tokenizer, tokens, vocab_size)
            node = self._node
            if forced + len(tokens) >= min_tokens:
                for token in tokens:
                    node = node.setdefault(token, {})
                node[_END], last_nodes[choice] = {}, node
        # Those whose tokens are the start of another's.
        self.unfinished = [choice for choice, node in last_nodes.items() if len(node) > 1]
        if not self._node:
            raise OptionError(f"None of the choices has min_tokens={min_tokens} tokens. Lower it.")

    @property
    def valid(self) -> bool:
        return _END in self._node

    @property
    def complete(self) -> bool:
        return self._node.keys() == {_END}

    def fork(self) -> Self:
        return copy(self)

    def push(self, token: int) -> None:
        self._node = self._node[token]

    def mask(self) -> bytearray:
        mask = bytearray(self._mask_bytes)
        for token in self._node.keys() - {_END}:
            mask[token // 8] |= 1 << token % 8
        return mask
