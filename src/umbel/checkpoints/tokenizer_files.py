"""A tokenizer in a file or folder, with its named special tokens and its chat template."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from umbel.checkpoints.bpe_files import END_OF_TEXT, read_bpe
from umbel.checkpoints.families import CONFIG
from umbel.checkpoints.files import is_there, parse_json, read_bytes, read_json, read_text
from umbel.checkpoints.pickles import is_pickle, read_plain_pickle
from umbel.checkpoints.tokenizer_settings import (
    ADDED,
    PROCESSOR_TEMPLATE,
    SETTINGS_FILES,
    added_specials,
    chat_template,
    named_tokens,
    read_settings,
)
from umbel.errors import CheckpointError
from umbel.text.characters import CharacterTokenizer
from umbel.text.json_tokenizer import JsonTokenizer
from umbel.text.tokenizer import Tokenizer

TOKENIZER, VOCABULARY, MERGES = "tokenizer.json", "vocab.json", "merges.txt"
_T5_PIECES, _MARIAN = "spiece.model", ("source.spm", "target.spm", VOCABULARY)
TOKENIZERS = (TOKENIZER, "tokenizer.model", _T5_PIECES, _MARIAN[0], VOCABULARY)  # best first
COMPANIONS = {VOCABULARY: (MERGES,), _MARIAN[0]: _MARIAN[1:]}  # that it cannot be read without
_BART_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_STDERR, _STDERR_LOCK = 2, threading.Lock()


class TokenizerFiles(NamedTuple):
    origin: Path | str
    tokenizer: Tokenizer
    named_tokens: dict[str, str]  # {"eos_token": "</s>", ...}
    eos_token_id: int | None
    bos_token_id: int | None
    chat_template: str | None
    response_template: object = None


def optional_files(folder: Path) -> list[str]:
    """Those that would matter to the tokenizer in `folder`, if they exist."""
    has_json, *others = (is_there(folder / name) for name in TOKENIZERS)
    added = [ADDED] if any(others) and not has_json else []
    is_multimodal = "text_config" in _config_in(folder)
    return [TOKENIZER, *SETTINGS_FILES, *added, *[PROCESSOR_TEMPLATE] * is_multimodal]


def read_tokenizer(path: Path, special_tokens: Sequence[str] | None = None) -> TokenizerFiles:
    """A file's kind is told from its contents. Its settings are the files beside it."""
    if path.is_dir():
        path = _tokenizer_in(path)
    if path.name in _MARIAN and is_there(path.with_name(_MARIAN[0])):
        from umbel.checkpoints.marian_files import read_marian

        return with_settings(read_marian(*map(path.with_name, _MARIAN)), path)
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
    named, template = named_tokens(path.parent), chat_template(path.parent)
    ids = {text: token for token, text in tokenizer.special_tokens.items()}
    eos = ids.get(named.get("eos_token", END_OF_TEXT if END_OF_TEXT in ids else "</s>"))
    bos = ids.get(named.get("bos_token", ""))
    replies = read_settings(path.parent).response_template
    return TokenizerFiles(path, tokenizer, named, eos, bos, template, replies)


def with_settings_of(folder: Path, text: TokenizerFiles) -> TokenizerFiles:
    """An adapter's folder may have a template and an end token, and no tokenizer of its own."""
    named = named_tokens(folder)
    eos = text.tokenizer.token_for(named["eos_token"]) if "eos_token" in named else None
    return text._replace(
        named_tokens=text.named_tokens | named,
        eos_token_id=text.eos_token_id if eos is None else eos,
        chat_template=chat_template(folder) or text.chat_template,
        response_template=read_settings(folder).response_template or text.response_template,
    )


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
        with without_stderr():
            inner = tokenizers.Tokenizer.from_str(text)
            _try_out(inner)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises nothing narrower, and panics too
        data = parse_json(text, path)
        if not isinstance(data, dict) or not isinstance(data.get("model"), dict):
            return None
        reason = error if isinstance(error, Exception) else "its parts do not fit together"
        raise CheckpointError(
            f"{path} is not a valid {TOKENIZER} ({reason}). Repair it, or download it again."
        ) from None
    # A token that the settings name is special, even where tokenizer.json does not say so.
    special = {i for i, token in inner.get_added_tokens_decoder().items() if token.special}
    ids = {token: inner.token_to_id(token) for token in named_tokens(path.parent).values()}
    inner.add_special_tokens([t for t, i in ids.items() if i is not None and i not in special])
    return JsonTokenizer(inner)


def _try_out(inner: tokenizers.Tokenizer) -> None:
    """Some damage panics only in use. An ordinary error says just that a character is unknown."""
    inner.no_padding()
    inner.no_truncation()
    for text in "", " ", "A café, 12 猫.\n":
        with suppress(Exception):
            for token in inner.encode(text).ids:
                inner.decode([token])


@contextmanager
def without_stderr() -> Iterator[None]:
    """Rust prints a panic before Python gets it. The library holds the GIL, so little is lost."""
    with _STDERR_LOCK, ExitStack() as undo:
        with suppress(OSError):  # a daemon may have closed it
            undo.callback(os.close, original := os.dup(_STDERR))
            undo.callback(os.dup2, original, _STDERR)
            os.dup2(undo.enter_context(Path(os.devnull).open("wb")).fileno(), _STDERR)
        yield


def _bpe(vocabulary: Path, merges: Path, special_tokens: Sequence[str] | None) -> Tokenizer:
    folder, settings = vocabulary.parent, read_settings(vocabulary.parent)
    kind = settings.tokenizer_class or ("Bart" if _holds_bart(folder) else "GPT2")
    is_barts = kind.startswith(("Bart", "Roberta"))
    splits_as_gpt2 = is_barts or kind.startswith("GPT2")
    if not splits_as_gpt2 or settings.add_bos_token or settings.add_prefix_space:
        raise _needs_json(vocabulary)
    added = _added_tokens(vocabulary)
    named = [*_BART_SPECIALS * is_barts, *added.values(), *named_tokens(folder).values()]
    tokenizer = read_bpe(vocabulary, merges, special_tokens or list(dict.fromkeys(named)) or None)
    if any(tokenizer.special_tokens.get(token) != text for token, text in added.items()):
        raise _needs_json(vocabulary)
    return tokenizer.as_barts() if is_barts and not special_tokens else tokenizer


def _holds_bart(folder: Path) -> bool:
    return _config_in(folder).get("model_type") == "bart"


def _config_in(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}


def _sentencepiece(path: Path) -> Tokenizer:
    from umbel.text.sentencepiece_tokenizer import SentencePieceTokenizer

    settings, is_t5 = read_settings(path.parent), path.name == _T5_PIECES
    try:
        return SentencePieceTokenizer(
            read_bytes(path),
            _added_tokens(path),
            bos=not is_t5 if settings.add_bos_token is None else settings.add_bos_token,
            eos=is_t5,
            sentinels=settings.extra_ids * is_t5,
        )
    except (RuntimeError, UnicodeDecodeError):
        raise CheckpointError(f"{path} is a damaged SentencePiece model. Get it again.") from None


def _added_tokens(path: Path) -> dict[int, str]:
    if (added := added_specials(path.parent)) is None:
        raise _needs_json(path)
    return added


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
