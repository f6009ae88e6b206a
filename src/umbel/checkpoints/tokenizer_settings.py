"""The settings that transformers saves beside a tokenizer."""

from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from umbel.checkpoints.files import Fields, is_there, read_fields, read_text

_CONFIG, _SPECIALS = "tokenizer_config.json", "special_tokens_map.json"
_TEMPLATE, ADDED = "chat_template.jinja", "added_tokens.json"
PROCESSOR_TEMPLATE = "chat_template.json"  # of a multimodal model; Mistral Small 3.1 has no other
SETTINGS_FILES = _CONFIG, _SPECIALS, _TEMPLATE
_NAMED = ("bos_token", "eos_token", "pad_token", "unk_token")


class _Added(Fields):
    content: str
    special: bool = True


class Settings(Fields):
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    unk_token: str | None = None
    chat_template: str | None = None
    response_template: Any = None  # checked when a reply is first read
    # The rest matter only where there is no tokenizer.json.
    tokenizer_class: str | None = None
    add_bos_token: bool | None = None
    add_prefix_space: bool | None = None
    separate_vocabs: bool = False
    extra_ids: int = Field(100, ge=0, le=65536)
    added_tokens_decoder: dict[int, _Added] = Field(default_factory=dict)

    @field_validator(*_NAMED, mode="before")
    @classmethod
    def _content(cls, value: Any) -> Any:
        content = value.get("content") if isinstance(value, dict) else value
        if isinstance(content, str):
            content.encode()  # raises a ValueError for half of a surrogate pair
        return content

    @field_validator("chat_template", mode="before")
    @classmethod
    def _default_template(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        entries = (entry for entry in value if isinstance(entry, dict))
        return next((e.get("template") for e in entries if e.get("name") == "default"), None)


def read_settings(folder: Path) -> Settings:
    return read_fields(folder / _CONFIG, Settings)


def named_tokens(folder: Path) -> dict[str, str]:
    """{"eos_token": "</s>", ...}"""
    named: dict[str, str] = {}
    for file in _SPECIALS, _CONFIG:
        settings = read_fields(folder / file, Settings)
        named |= settings.model_dump(include=set(_NAMED), exclude_none=True)
    return named


def chat_template(folder: Path) -> str | None:
    if is_there(path := folder / _TEMPLATE):
        return read_text(path)
    own = read_settings(folder).chat_template
    return own or read_fields(folder / PROCESSOR_TEMPLATE, Settings).chat_template


def added_specials(folder: Path) -> dict[int, str] | None:
    """None unless all the added tokens are known to be special."""
    added = dict(sorted(read_settings(folder).added_tokens_decoder.items()))
    in_old_form = not added and is_there(folder / ADDED)
    if in_old_form or not all(token.special and 0 <= i < 2**24 for i, token in added.items()):
        return None
    return {i: token.content for i, token in added.items()}
