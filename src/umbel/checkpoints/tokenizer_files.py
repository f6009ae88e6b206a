"""A tokenizer in a file or folder, with its named special tokens and its chat template."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from pydantic import Field, field_validator

from umbel.checkpoints.bpe_files import END_OF_TEXT, read_bpe
from umbel.checkpoints.files import (
    Fields,
    is_there,
    parse_json,
    read_bytes,
    read_fields,
    read_json,
    read_text,
    some,
)
from umbel.checkpoints.pickles import is_pickle, read_plain_pickle
from umbel.errors import CheckpointError
from umbel.text.characters import CharacterTokenizer
from umbel.text.json_tokenizer import JsonTokenizer
from umbel.text.tokenizer import Tokenizer

TOKENIZER, VOCABULARY, MERGES = "tokenizer.json", "vocab.json", "merges.txt"
_T5_PIECES, _MARIAN_SOURCE, _MARIAN_TARGET = "spiece.model", "source.spm", "target.spm"
TOKENIZERS = (TOKENIZER, "tokenizer.model", _T5_PIECES, _MARIAN_SOURCE, VOCABULARY)  # best first
COMPANIONS = {VOCABULARY: [MERGES], _MARIAN_SOURCE: [_MARIAN_TARGET, VOCABULARY]}  # needed with it
_CONFIG, _SPECIALS = "tokenizer_config.json", "special_tokens_map.json"
_TEMPLATE, _ADDED = "chat_template.jinja", "added_tokens.json"
_NAMED = ("bos_token", "eos_token", "pad_token", "unk_token")
_STDERR, _STDERR_LOCK = 2, threading.Lock()


class _Added(Fields):
    content: str
    special: bool = True


class _Settings(Fields):
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    unk_token: str | None = None
    chat_template: str | None = None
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


class TokenizerFiles(NamedTuple):
    origin: Path | str
    tokenizer: Tokenizer
    named_tokens: dict[str, str]  # {"eos_token": "</s>", ...}
    eos_token_id: int | None
    bos_token_id: int | None
    chat_template: str | None


def optional_files(folder: Path) -> list[str]:
    """Those that would matter to the tokenizer in `folder`, if they exist."""
    has_json, *others = (is_there(folder / name) for name in TOKENIZERS)
    added = [_ADDED] if any(others) and not has_json else []
    return [TOKENIZER, _CONFIG, _SPECIALS, _TEMPLATE, *added]


def read_tokenizer(path: Path, special_tokens: Sequence[str] | None = None) -> TokenizerFiles:
    """A file's kind is told from its contents. Its settings are the files beside it."""
    if path.is_dir():
        path = _tokenizer_in(path)
    is_marians = path.name in (_MARIAN_SOURCE, *COMPANIONS[_MARIAN_SOURCE])
    if is_marians and is_there(path.with_name(_MARIAN_SOURCE)):
        return with_settings(_marian(path.parent), path)
    start = read_bytes(path, 64)
    if start.startswith(b"\n") and b"\x15" in start:  # a piece, and its score
        return with_settings(_sentencepiece(path), path)
    if is_pickle(path):
        data = read_plain_pickle(path)
    elif tokenizer := _tokenizer_json(path):
        return with_settings(tokenizer, path)
    else:
        data = parse_json(read_text(path), path)
    if isinstance(data, dict) and isinstance(data.get("itos"), dict | list):
        return with_settings(_characters(data["itos"], path), path)
    combined = isinstance(data, dict) and isinstance(data.get("merges"), list)
    return with_settings(_bpe(path, path if combined else _merges_for(path), special_tokens), path)


def with_settings(tokenizer: Tokenizer, path: Path) -> TokenizerFiles:
    named = _named_tokens(path.parent)
    template = read_fields(path.parent / _CONFIG, _Settings).chat_template
    if is_there(path.parent / _TEMPLATE):
        template = read_text(path.parent / _TEMPLATE)
    ids = {text: token for token, text in tokenizer.special_tokens.items()}
    eos = ids.get(named.get("eos_token", END_OF_TEXT if END_OF_TEXT in ids else "</s>"))
    bos = ids.get(named.get("bos_token", ""))
    return TokenizerFiles(path, tokenizer, named, eos, bos, template)


def with_settings_of(folder: Path, text: TokenizerFiles) -> TokenizerFiles:
    """An adapter's folder may have a template and an end token, and no tokenizer of its own."""
    own = with_settings(text.tokenizer, folder / TOKENIZER)
    name = own.named_tokens.get("eos_token")
    eos = text.tokenizer.token_for(name) if name else None
    return text._replace(
        named_tokens=text.named_tokens | own.named_tokens,
        eos_token_id=text.eos_token_id if eos is None else eos,
        chat_template=own.chat_template or text.chat_template,
    )


def _named_tokens(folder: Path) -> dict[str, str]:
    named: dict[str, str] = {}
    for file in _SPECIALS, _CONFIG:
        settings = read_fields(folder / file, _Settings)
        named |= settings.model_dump(include=set(_NAMED), exclude_none=True)
    return named


def _visible(folder: Path, pattern: str) -> list[Path]:
    """macOS leaves a hidden twin of each file in an archive."""
    return [path for path in sorted(folder.glob(pattern)) if not path.name.startswith(".")]


def _tokenizer_in(folder: Path) -> Path:
    known = [folder / name for name in (*TOKENIZERS, "meta.pkl") if is_there(folder / name)]
    others = [p for p in _visible(folder, "*vocab*") if p.suffix in (".json", ".pkl", ".pickle")]
    if not known and len(others) != 1:
        raise CheckpointError(
            f"{folder} has no {TOKENIZER}, and no other tokenizer that is clearly the model's. "
            "Name a hub model, folder or file with the tokenizer option."
        )
    return (known or others)[0]


def _merges_for(vocabulary: Path) -> Path:
    found = [p for p in _visible(vocabulary.parent, "*merges*") if p != vocabulary]
    twins = [p for p in found if p.stem == vocabulary.stem.replace("vocab", "merges")]
    if not twins and len(found) != 1:
        raise CheckpointError(
            f"{vocabulary} is not a {TOKENIZER}. If it is a vocabulary, put its merges beside it, "
            f"as {MERGES}."
        )
    return (twins or found)[0]


def _tokenizer_json(path: Path) -> Tokenizer | None:
    """None if it is some other JSON."""
    text = read_text(path)
    try:
        with _without_stderr():
            inner = tokenizers.Tokenizer.from_str(text)
            inner.no_padding()
            inner.no_truncation()
            inner.encode("")  # a template that names an unknown token fails only in use
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises nothing narrower, and panics too
        data = parse_json(text, path)
        if not isinstance(data, dict) or not isinstance(data.get("model"), dict):
            return None
        raise CheckpointError(
            f"{path} is not a valid {TOKENIZER} ({error}). Repair it, or download it again."
        ) from None
    # A token that the settings name is special, even where tokenizer.json does not say so.
    special = {i for i, token in inner.get_added_tokens_decoder().items() if token.special}
    ids = {token: inner.token_to_id(token) for token in _named_tokens(path.parent).values()}
    inner.add_special_tokens([t for t, i in ids.items() if i is not None and i not in special])
    return JsonTokenizer(inner)


@contextmanager
def _without_stderr() -> Iterator[None]:
    """Rust prints a panic before Python gets it. No other thread runs while the library parses."""
    with _STDERR_LOCK, ExitStack() as undo:
        with suppress(OSError):  # a daemon may have closed it
            undo.callback(os.close, original := os.dup(_STDERR))
            undo.callback(os.dup2, original, _STDERR)
            os.dup2(undo.enter_context(Path(os.devnull).open("wb")).fileno(), _STDERR)
        yield


def _bpe(vocabulary: Path, merges: Path, special_tokens: Sequence[str] | None) -> Tokenizer:
    settings = read_fields(vocabulary.parent / _CONFIG, _Settings)
    splits_as_gpt2 = (settings.tokenizer_class or "GPT2").startswith("GPT2")
    if not splits_as_gpt2 or settings.add_bos_token or settings.add_prefix_space:
        raise _needs_json(vocabulary)
    added = _added_tokens(settings, vocabulary)
    named = [*added.values(), *_named_tokens(vocabulary.parent).values()]
    tokenizer = read_bpe(vocabulary, merges, special_tokens or list(dict.fromkeys(named)) or None)
    if any(tokenizer.special_tokens.get(token) != text for token, text in added.items()):
        raise _needs_json(vocabulary)
    return tokenizer


def _sentencepiece(path: Path) -> Tokenizer:
    from umbel.text.sentencepiece_tokenizer import SentencePieceTokenizer

    settings, is_t5 = read_fields(path.parent / _CONFIG, _Settings), path.name == _T5_PIECES
    try:
        return SentencePieceTokenizer(
            read_bytes(path),
            _added_tokens(settings, path),
            bos=not is_t5 if settings.add_bos_token is None else settings.add_bos_token,
            eos=is_t5,
            sentinels=settings.extra_ids * is_t5,
        )
    except (RuntimeError, UnicodeDecodeError):
        raise _damaged_pieces(path) from None


def _marian(folder: Path) -> Tokenizer:
    from sentencepiece import SentencePieceProcessor

    from umbel.text.marian_tokenizer import MarianTokenizer

    settings, ids = read_fields(folder / _CONFIG, _Settings), read_json(folder / VOCABULARY)
    if settings.separate_vocabs:
        raise CheckpointError(
            f"{folder / _CONFIG} has separate_vocabs, which is not supported. Use a model whose "
            "languages share a vocabulary."
        )
    added = {i: token.content for i, token in settings.added_tokens_decoder.items()}
    if not added and is_there(folder / _ADDED):
        raise CheckpointError(
            f"{folder / _ADDED} does not say which tokens are special. Load the tokenizer with "
            "transformers and save it again."
        )
    ids |= {text: i for i, text in added.items()}
    named = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"} | _named_tokens(
        folder
    )
    eos, unknown = ids.get(named["eos_token"]), ids.get(named["unk_token"])
    are_ids = all(type(i) is int and 0 <= i < 2 * len(ids) for i in ids.values())
    if eos is None or unknown is None or not are_ids or re.search("[\ud800-\udfff]", "".join(ids)):
        raise CheckpointError(
            f"{folder / VOCABULARY} should give each piece an id, {named['eos_token']} and "
            f"{named['unk_token']} too. Repair it, or download it again."
        )
    if plain := [
        each.content for each in settings.added_tokens_decoder.values() if not each.special
    ]:
        raise CheckpointError(
            f"{folder / _CONFIG} adds {some(plain)} as ordinary text, which is not supported for "
            "Marian. Only special tokens can be added."
        )
    models = []
    for path in folder / _MARIAN_SOURCE, folder / _MARIAN_TARGET:
        try:
            models.append(SentencePieceProcessor())
            models[-1].load_from_serialized_proto(read_bytes(path))
        except (RuntimeError, UnicodeDecodeError):
            raise _damaged_pieces(path) from None
    specials = added | {ids[text]: text for text in named.values() if text in ids}
    return MarianTokenizer(models[0], models[1], ids, specials, eos=eos, unknown=unknown)


def _damaged_pieces(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is a damaged SentencePiece model. Get it again.")


def _added_tokens(settings: _Settings, path: Path) -> dict[int, str]:
    added = dict(sorted(settings.added_tokens_decoder.items()))
    in_old_form = not added and is_there(path.parent / _ADDED)
    if in_old_form or not all(token.special and 0 <= i < 2**24 for i, token in added.items()):
        raise _needs_json(path)
    return {i: token.content for i, token in added.items()}


def _needs_json(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} has settings that Umbel reads only from a {TOKENIZER}. Load the tokenizer with "
        "transformers and save it again, which writes one."
    )


def _characters(table: dict[Any, Any] | list[Any], path: Path) -> Tokenizer:
    if isinstance(table, dict):
        table = [table.get(i, table.get(str(i))) for i in range(len(table))]
    is_character = (type(c) is str and len(c) == 1 and not "\ud800" <= c <= "\udfff" for c in table)
    if not table or not all(is_character):
        raise CheckpointError(f"itos in {path} should map each id, from 0 on, to one character.")
    return CharacterTokenizer(table)
