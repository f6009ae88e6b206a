"""A folder's tokenizer, with its named special tokens and its chat template."""

from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from pydantic import field_validator

from umbel.checkpoints.files import Fields, read_fields, read_text
from umbel.errors import CheckpointError
from umbel.text.json_tokenizer import JsonTokenizer
from umbel.text.tokenizer import Tokenizer

TOKENIZER = "tokenizer.json"
_CONFIG, _SPECIALS, _TEMPLATE = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
OPTIONAL_FILES = (_CONFIG, _SPECIALS, _TEMPLATE)


class _Settings(Fields):
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    unk_token: str | None = None
    chat_template: str | None = None

    @field_validator("bos_token", "eos_token", "pad_token", "unk_token", mode="before")
    @classmethod
    def _content(cls, value: Any) -> Any:
        return value.get("content") if isinstance(value, dict) else value

    @field_validator("chat_template", mode="before")
    @classmethod
    def _default_template(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        entries = (entry for entry in value if isinstance(entry, dict))
        return next((e.get("template") for e in entries if e.get("name") == "default"), None)


class TokenizerFiles(NamedTuple):
    tokenizer: Tokenizer
    named_tokens: dict[str, str]  # {"eos_token": "</s>", ...}
    eos_token_id: int | None
    bos_token_id: int | None
    chat_template: str | None


def read_tokenizer(path: Path) -> TokenizerFiles:
    """`path` is a tokenizer.json, under any name. Its settings are the files beside it."""
    if not path.is_file():
        raise CheckpointError(
            f"{path.parent} has no {path.name}. Name a hub model, folder or file that has the "
            "model's tokenizer with the tokenizer option."
        )
    text = read_text(path)
    try:
        inner = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(
            f"{path} is not a valid tokenizer.json ({error}). Repair it, or download it again."
        ) from None
    named: dict[str, str] = {}
    for name in (_SPECIALS, _CONFIG):
        named |= read_fields(path.parent / name, _Settings).model_dump(exclude_none=True)
    template = named.pop("chat_template", None)
    if (path.parent / _TEMPLATE).is_file():
        template = read_text(path.parent / _TEMPLATE)
    ids = {name: inner.token_to_id(token) for name, token in named.items()}
    # A token that the settings name is special, even where tokenizer.json does not say so.
    added = inner.get_added_tokens_decoder()
    inner.add_special_tokens([named[n] for n, i in ids.items() if i is not None and i not in added])
    return TokenizerFiles(
        JsonTokenizer(inner), named, ids.get("eos_token"), ids.get("bos_token"), template
    )
