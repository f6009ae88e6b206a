"""`bad_words`: the tokens that would complete a given text or sequence of tokens."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from umbel.decoding.masks import packed, unpacked
from umbel.text.token_index import TokenIndex
from umbel.text.tokenizer import Tokenizer


class _WordNode:
    """Of a trie of tokens, or of bytes."""

    __slots__ = "children", "is_end", "spans"

    def __init__(self) -> None:
        self.children: dict[int, _WordNode] = {}
        self.is_end = False
        self.spans: list[range] | None = None  # of the tokens that finish a text from here

    def add(self, symbols: Iterable[int]) -> None:
        node = self
        for symbol in symbols:
            node = node.children.setdefault(symbol, _WordNode())
        node.is_end = True

    def endings(self) -> list[int]:
        return [symbol for symbol, child in self.children.items() if child.is_end]


_Begun: TypeAlias = Sequence[_WordNode]  # a node for each end of the sequence that starts a word


class BadWords:
    """A text is matched by its bytes, so no other way to split it into tokens gets round it."""

    def __init__(
        self,
        words: Iterable[str | Sequence[int]],
        end_tokens: Collection[int],
        tokenizer: Tokenizer,
        index: TokenIndex | None,
        vocab_size: int,
        spellable: bytes | None,
    ) -> None:
        """Only texts need the `index`."""
        self._tokenizer, self._index = tokenizer, index
        self._sequences, self._texts, self._longest = _WordNode(), _WordNode(), 0
        self._allowed = unpacked(spellable, vocab_size)
        special = {name: t for t, name in tokenizer.special_tokens.items() if t < vocab_size}
        for word in dict.fromkeys(words):
            symbols = word.encode() if isinstance(word, str) else word
            self._longest = max(self._longest, len(symbols))
            if not isinstance(word, str):
                self._sequences.add(word)
                continue
            assert index is not None
            self._texts.add(symbols)
            self._allowed[index.containing(word)] = False
            if word in special:
                self._sequences.add([special[word]])
        # As in transformers, so that a list of all the special tokens still lets a text end.
        self._allowed[[t for t in self._sequences.endings() if t not in end_tokens]] = False
        self._usual_mask = packed(self._allowed)

    def after(self, prompt: Sequence[int]) -> "WordsBegun":
        tail = prompt[-self._longest :]
        data = b"".join(map(self._bytes, tail))[-self._longest :]
        return WordsBegun(self, _follow(self._sequences, (), tail), _follow(self._texts, (), data))

    def _bytes(self, token: int) -> bytes:
        is_unseen = self._index is None or token in self._tokenizer.special_tokens
        return b"" if is_unseen else self._tokenizer.token_bytes(token)

    def _spans(self, start: _WordNode) -> list[range]:
        """Of the tokens that start with the rest of a text."""
        assert self._index is not None
        if start.spans is None:
            spans, paths = [], [(b"", start)]
            while paths:
                path, node = paths.pop()
                for byte, child in node.children.items():
                    if span := self._index.starting_with(rest := path + bytes([byte])):
                        spans.append(span) if child.is_end else paths.append((rest, child))
            start.spans = spans
        return start.spans


class WordsBegun(NamedTuple):
    """The bad words that one sequence's end has begun. It never changes, so forks share it."""

    words: BadWords
    sequences: _Begun
    texts: _Begun

    def after(self, token: int) -> "WordsBegun":
        words = self.words
        sequences = _follow(words._sequences, self.sequences, [token])
        return WordsBegun(words, sequences, _follow(words._texts, self.texts, words._bytes(token)))

    def mask(self, spared: int | None = None) -> bytes:
        """The tokens that complete none of them, and the `spared` one."""
        words = self.words
        endings = [token for node in self.sequences for token in node.endings()]
        spans = {span for node in self.texts for span in words._spans(node)}
        if not endings and not spans and spared is None:
            return words._usual_mask
        allowed = words._allowed.copy()
        allowed[endings] = False
        for span in spans:
            assert words._index is not None
            allowed[words._index.ids[span.start : span.stop]] = False
        if spared is not None:
            allowed[spared] = True
        return packed(allowed)


def _follow(root: _WordNode, begun: _Begun, symbols: Iterable[int]) -> _Begun:
    for symbol in symbols:
        begun = [child for node in (root, *begun) if (child := node.children.get(symbol))]
    return begun
