"""A tokenizer object of any library, as Umbel's own."""

import os
from typing import Any

import tokenizers

from umbel.checkpoints.bpe_files import END_OF_TEXT
from umbel.checkpoints.named_tokenizers import open_tokenizer
from umbel.checkpoints.tokenizer_files import TokenizerFiles
from umbel.errors import OptionError
from umbel.text.foreign_tokenizer import ForeignTokenizer
from umbel.text.json_tokenizer import JsonTokenizer
from umbel.text.tokenizer import Tokenizer

_NAMED = "bos_token", "eos_token", "pad_token", "unk_token"


def adopt(given: Any, vocab_size: int) -> TokenizerFiles:
    """`given` is left as it is."""
    if isinstance(given, str | os.PathLike):
        return open_tokenizer(os.fspath(given))
    tokenizer = _tokenizer(given, vocab_size)
    named = {name: text for name in _NAMED if isinstance(text := getattr(given, name, None), str)}
    ids = {text: token for token, text in tokenizer.special_tokens.items()}
    eos = ids.get(named.get("eos_token", END_OF_TEXT if END_OF_TEXT in ids else "</s>"))
    template = getattr(given, "chat_template", None)
    return TokenizerFiles(
        f"The {type(given).__name__}",
        tokenizer,
        named,
        _id(given, "eos_token_id", "eos_id", otherwise=eos),
        _id(given, "bos_token_id", "bos_id", otherwise=ids.get(named.get("bos_token", ""))),
        template.get("default") if isinstance(template, dict) else template,
        getattr(given, "response_template", None),
    )


def _tokenizer(given: Any, vocab_size: int) -> Tokenizer:
    inner = getattr(given, "backend_tokenizer", given)
    library = type(given).__module__.partition(".")[0]
    if isinstance(given, Tokenizer):
        return given
    if isinstance(inner, tokenizers.Tokenizer):  # a copy, since its padding is switched off
        return JsonTokenizer(tokenizers.Tokenizer.from_str(inner.to_str()))
    if library == "tiktoken":
        from umbel.text.tiktoken_tokenizer import TiktokenTokenizer

        return TiktokenTokenizer(given)
    if library == "sentencepiece":
        from umbel.text.sentencepiece_tokenizer import SentencePieceTokenizer

        proto = given.serialized_model_proto()
        return SentencePieceTokenizer(proto, {}, bos=given.bos_id() >= 0, eos=False, sentinels=0)
    if not all(callable(getattr(given, name, None)) for name in ("encode", "decode")):
        raise OptionError(
            f"tokenizer is a {type(given).__name__}, which lacks encode or decode. Give one of "
            "transformers, tokenizers or tiktoken, or any object with those two methods."
        )
    marks = [_id(given, f"{end}_token_id", f"{end}_id") for end in ("bos", "eos")]
    return ForeignTokenizer(given, vocab_size, [*getattr(given, "all_special_ids", ()), *marks])


def _id(given: object, *names: str, otherwise: int | None = None) -> int | None:
    values = (getattr(given, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value >= 0), otherwise)
