"""One of tiktoken's encodings."""

from collections.abc import Collection, Sequence

import tiktoken

from umbel.errors import OptionError
from umbel.text.tokenizer import Tokenizer, check_text


class TiktokenTokenizer(Tokenizer):
    def __init__(self, inner: tiktoken.Encoding) -> None:
        self._inner = inner
        self.description, self.size = f"tiktoken {inner.name}", inner.n_vocab
        ids = {inner.encode_single_token(text): text for text in inner.special_tokens_set}
        self.special_tokens = dict(sorted(ids.items()))

    def encode_marked(self, parts: Sequence[str | int]) -> list[int]:
        encode = self._inner.encode_ordinary
        texts = [part if isinstance(part, int) else check_text(part) for part in parts]
        try:
            return [i for t in texts for i in ([t] if isinstance(t, int) else encode(t))]
        except ValueError as error:
            raise OptionError(f"The tokenizer cannot encode the prompt: {error}.") from error

    def token_bytes(self, token: int) -> bytes:
        try:
            return self._inner.decode_single_token_bytes(token)
        except KeyError:
            return b""

    def missing_ids(self) -> Collection[int]:
        return [token for token in range(self.size) if not self.token_bytes(token)]
