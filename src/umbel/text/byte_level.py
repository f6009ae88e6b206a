"""GPT-2's kind of BPE, from a vocabulary and merges."""

from collections.abc import Mapping, Sequence

import tokenizers

from umbel.text.byte_alphabet import spelled
from umbel.text.json_tokenizer import JsonTokenizer


class ByteLevelTokenizer(JsonTokenizer):
    def __init__(
        self,
        vocabulary: Mapping[int, bytes],
        merges: Sequence[tuple[bytes, bytes]],
        special_tokens: Sequence[str],
    ) -> None:
        """Special tokens that the vocabulary lacks are appended to it."""
        pieces = dict(sorted(vocabulary.items()))
        for token in special_tokens:
            if token.encode() not in pieces.values():
                pieces[max(pieces) + 1] = token.encode()
        names = {token.encode(): token for token in special_tokens}

        def name(piece: bytes) -> str:
            return names.get(piece) or spelled(piece)

        # Two merges can make the same bytes. Encoding then gives the later id, and both decode.
        ids = {name(piece): token for token, piece in pieces.items() if piece}
        pairs = [(spelled(left), spelled(right)) for left, right in dict.fromkeys(merges)]
        pairs = [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens(list(special_tokens))
        super().__init__(inner)
        self._bytes |= pieces
        self._missing -= {token for token, piece in pieces.items() if piece}
