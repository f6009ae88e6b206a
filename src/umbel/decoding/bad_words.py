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
        self.sequences, self.texts, self._longest = _WordNode(), _WordNode(), 0
        self._allowed = unpacked(spellable, vocab_size)
        special = {name: t for t, name in tokenizer.special_tokens.items() if t < vocab_size}
        for word in dict.fromkeys(words):
            symbols = word.encode() if isinstance(word, str) else word
            self._longest = max(self._longest, len(symbols))
            if not isinstance(word, str):
                self.sequences.add(word)
                continue
            assert index is not None
            self.texts.add(symbols)
            self._allowed[index.containing(word)] = False
            if word in special:
                self.sequences.add([special[word]])
        # As in transformers, so that a list of all the special tokens still lets a text end.
        self._allowed[[t for t in self.sequences.endings() if t not in end_tokens]] = False
        self._usual_mask = packed(self._allowed)

    def after(self, prompt: Sequence[int]) -> "WordsBegun":
        tail = prompt[-self._longest :]
        data = b"".join(map(self.text_of, tail))[-self._longest :]
        return WordsBegun(self, _follow(self.sequences, (), tail), _follow(self.texts, (), data))

    def text_of(self, token: int) -> bytes:
        is_unseen = self._index is None or token in self._tokenizer.special_tokens
        return b"" if is_unseen else self._tokenizer.token_bytes(token)

    def mask(self, begun: "WordsBegun", spared: int | None) -> bytes:
        """The tokens that complete no word, and the `spared` one."""
        endings = [token for node in begun.sequences for token in node.endings()]
        spans = {span for node in begun.texts for span in self._spans(node)}
        if not endings and not spans and spared is None:
            return self._usual_mask
        allowed = self._allowed.copy()
        allowed[endings] = False
        for span in spans:
            assert self._index is not None
            allowed[self._index.ids[span.start : span.stop]] = False
        if spared is not None:
            allowed[spared] = True
        return packed(allowed)

    def _spans(self, start: _WordNode) -> list[range]:
        """Of the tokens that start with the rest of a text."""
        assert self._index is not None
        if start.spans is None:
            spans, paths = [], [(b"", start)]
            while paths:
                path, node = paths.pop()
                for byte, child in node.children.items():
                    span = self._index.starting_with(rest := path + bytes([byte]))
                    if span and child.is_end:
                        spans.append(span)
                    elif span:
                        paths.append((rest, child))
            start.spans = spans
        return start.spans


class WordsBegun(NamedTuple):
    """The bad words that one sequence's end has begun. It never changes, so forks share it."""

    words: BadWords
    sequences: _Begun
    texts: _Begun

    def after(self, token: int) -> "WordsBegun":
        words = self.words
        sequences = _follow(words.sequences, self.sequences, [token])
        return WordsBegun(words, sequences, _follow(words.texts, self.texts, words.text_of(token)))

    def mask(self, spared: int | None = None) -> bytes:
        return self.words.mask(self, spared)


def _follow(root: _WordNode, begun: _Begun, symbols: Iterable[int]) -> _Begun:
    for symbol in symbols:
        begun = [child for node in (root, *begun) if (child := node.children.get(symbol))]
    return begun
