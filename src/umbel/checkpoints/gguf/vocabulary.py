"""What a GGUF file says of its tokens: their texts and kinds, and which of them end a text."""

import re
from collections.abc import Mapping
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from umbel.checkpoints.families.base import TokenIds
from umbel.checkpoints.files import Fields, parse_fields


class TokenType(IntEnum):
    """SentencePiece's numbers, which GGUF took over."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # a special token
    USER_DEFINED = 4  # text that is one token wherever it stands
    UNUSED = 5
    BYTE = 6


# A file has room for one id of each sort, so llama.cpp finds the other end tokens by their text.
_END_TEXTS = frozenset(
    """<|endoftext|> <|end_of_text|> </s> <eos> [EOS] <｜end▁of▁sentence｜> <|im_end|> <|end|>
    <|eot_id|> <|eom_id|> <|eot|> <EOT> _<EOT> [EOT] <end_of_turn> <end_of_utterance> <turn|>
    <|tool_response> <|return|> <|call|> <|calls|> <|flush|> [e~[ <|ifm|im_end|>
    <|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo> <REPO>
    <reponame> <|file_sep|>""".split()  # noqa: RUF001, SIM905
)
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_NAMES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_BARRED = re.compile(r"<[|｜].+>|<.+[|｜]>")  # noqa: RUF001


def _numbers(kinds: str, what: str) -> BeforeValidator:
    def check(value: object) -> object:
        if not (isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in kinds):
            raise ValueError(f"should be an array of {what}")
        return value

    return BeforeValidator(check)


_Texts = Annotated[list[str], Field(fail_fast=True)]
_IntegerArray = Annotated[Any, _numbers("iu", "integers")]


class TokenTable(Fields):
    model_config = ConfigDict(strict=True, alias_generator="tokenizer.ggml.{}".format)

    architecture: str = Field("", alias="general.architecture")
    chat_template: str | None = Field(None, alias="tokenizer.chat_template")
    nfc: bool = Field(False, alias="tokenizer.ggml.normalizer.nfc")
    model: str = "none"
    pre: str = ""
    tokens: _Texts = Field(default_factory=list)
    merges: _Texts | None = None
    token_type: _IntegerArray = None
    scores: Annotated[Any, _numbers("iuf", "numbers")] = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eos_token_ids: _IntegerArray = ()  # Ollama's
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    fim_pad_token_id: int | None = None
    fim_rep_token_id: int | None = None
    fim_sep_token_id: int | None = None
    padding_token_id: int | None = None
    unknown_token_id: int | None = None

    @classmethod
    def read(cls, metadata: Mapping[str, Any], origin: Path) -> Self:
        return parse_fields(dict(metadata), cls, origin)

    @model_validator(mode="after")
    def _fits_the_tokens(self) -> Self:
        count = len(self.tokens)
        for key, values in ("token_type", self.token_type), ("scores", self.scores):
            if values is not None and len(values) < count:
                raise ValueError(f"tokenizer.ggml.{key} has {len(values)} of {count} entries")
        for key in "bos_token_id", "eos_token_id", "eot_token_id", "eom_token_id":
            if count and not 0 <= (token := getattr(self, key) or 0) < count:
                raise ValueError(f"tokenizer.ggml.{key} is {token}, but there are {count} tokens")
        return self

    def id_of(self, role: str) -> int | None:
        token: int | None = getattr(self, f"{role}_token_id")
        if token is None and self.model == "llama":
            token = _SENTENCEPIECE_IDS.get(role)
        # A config's -1 for "no padding" is stored as it is.
        return token if token is not None and 0 <= token < (len(self.tokens) or 2**31) else None

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        ids = {name: self.id_of(role) for name, role in _NAMES.items()}
        return {name: self.tokens[i] for name, i in ids.items() if i is not None}

    @cached_property
    def ends(self) -> list[int]:
        found = {text: self.tokens.index(text) for text in _END_TEXTS.intersection(self.tokens)}
        if "</s>" in found and self._stored_kinds()[found["</s>"]] != TokenType.CONTROL:
            del found["</s>"]  # to Qwen and Gemma it is HTML
        ids = [*map(self.id_of, _ENDING_ROLES), *map(int, self.eos_token_ids)]
        if {"<|return|>", "<|call|>"} <= found.keys() or {"<|calls|>", "<|flush|>"} <= found.keys():
            message_end = found.pop("<|end|>", None)  # gpt-oss answers after its reasoning ends
            ids = [token for token in ids if token != message_end]
        ids += sorted(found.values())
        limit = len(self.tokens) or 2**31
        return [token for token in dict.fromkeys(ids) if token is not None and 0 <= token < limit]

    @cached_property
    def kinds(self) -> NDArray[np.uint8]:
        """(tokens,), with the converters' habits undone. The unknown token is a control token."""
        kinds = self._stored_kinds()
        for token in np.flatnonzero(kinds != TokenType.NORMAL).tolist():
            kinds[token] = _true_kind(token, self.tokens[token], int(kinds[token]))
        for named in *self.ends, *map(self.id_of, _NAMES.values()):
            if named is not None and _BRACKETED.fullmatch(self.tokens[named]):
                kinds[named] = TokenType.CONTROL
        if "" in self.tokens:
            kinds[[not text for text in self.tokens]] = TokenType.UNUSED
        return kinds

    def ids(self, *kinds: TokenType) -> list[int]:
        return list(np.flatnonzero(np.isin(self.kinds, kinds)).tolist())

    def _stored_kinds(self) -> NDArray[np.uint8]:
        if self.token_type is None:
            return np.full(len(self.tokens), TokenType.NORMAL, np.uint8)
        return np.asarray(self.token_type[: len(self.tokens)].clip(0, 127), np.uint8)


def _true_kind(token: int, text: str, kind: int) -> int:
    is_filler = text == f"[PAD{token}]"  # it brings the vocabulary up to the embedding's size
    if is_filler or not TokenType.NORMAL <= kind <= TokenType.BYTE:
        return TokenType.UNUSED
    if kind == TokenType.CONTROL and text.startswith("<unused"):
        return TokenType.USER_DEFINED  # as Gemma's own tokenizer has its thousands
    # Marks such as <|tool_call> are stored as text, with which a message could forge a call.
    is_mark = kind == TokenType.USER_DEFINED and _BARRED.fullmatch(text)
    return TokenType.CONTROL if is_mark or kind == TokenType.UNKNOWN else kind


def token_ids(metadata: Mapping[str, Any], origin: Path) -> TokenIds:
    """These are known even where the tokenizer is refused, and the user names another."""
    vocabulary = TokenTable.read(metadata, origin)
    return TokenIds(bos_token_id=vocabulary.id_of("bos"), eos_token_id=vocabulary.ends)
