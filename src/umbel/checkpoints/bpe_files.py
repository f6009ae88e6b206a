"""A byte-level BPE tokenizer from a vocabulary file and a merges file, however they are spelled."""

import ast
import re
import reprlib
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from umbel.checkpoints.files import parse_json, read_text
from umbel.checkpoints.pickles import is_pickle, read_plain_pickle
from umbel.errors import CheckpointError, warn
from umbel.text.byte_alphabet import BYTE_OF
from umbel.text.byte_level import ByteLevelTokenizer

END_OF_TEXT = "<|endoftext|>"

_Spelling: TypeAlias = Callable[[Any], bytes]  # raises one of _MISSPELT
_Pair: TypeAlias = tuple[bytes, bytes]
_MISSPELT = (ValueError, KeyError, TypeError, AttributeError, SyntaxError)
_LITERAL = r"""b'(?:[^'\\]|\\.)*'|b"(?:[^"\\]|\\.)*\""""
_TWO_LITERALS = re.compile(rf"\s*[(\[]?\s*({_LITERAL})[\s,]*({_LITERAL})\s*[)\]]?,?\s*")
_LOSSY = (
    "was saved as UTF-8 text, which is lossy: it has lost the tokens that are not whole "
    "characters. Save it again from the training code, as a pickle or as lists of integers."
)


def _raw(token: bytes | list[int]) -> bytes:
    if not isinstance(token, bytes | list | tuple):
        raise TypeError(token)
    return bytes(token)


def _literal(token: str) -> bytes:
    if not re.fullmatch(_LITERAL, token):
        raise ValueError(token)
    with warnings.catch_warnings(action="error"):  # an unknown escape becomes a SyntaxError
        return bytes(ast.literal_eval(token))


def _gpt2(token: str) -> bytes:
    return bytes(map(BYTE_OF.__getitem__, token))


def _latin1(token: str) -> bytes:
    return token.encode("latin-1")


def _escaped(token: str) -> bytes:
    return token.encode(errors="surrogateescape")


_SPELLINGS: tuple[_Spelling, ...] = (_raw, _literal, _gpt2, _latin1, _escaped)


def read_bpe(
    vocabulary_path: Path, merges_path: Path, special_tokens: Sequence[str] | None
) -> ByteLevelTokenizer:
    vocabulary = _read_vocabulary(vocabulary_path, special_tokens or ())
    known = set(vocabulary.values())
    if special_tokens is None:
        special_tokens = [END_OF_TEXT] if END_OF_TEXT.encode() in known else []
    specials = [token for token in special_tokens if token]
    try:
        made = {token.encode() for token in specials}
    except UnicodeEncodeError:
        raise CheckpointError(f"The special tokens {specials!a} are not valid Unicode.") from None
    merges = _read_merges(merges_path, known)
    made |= {left + right for left, right in merges}
    unmade = [t for t in known - made if len(t) > 1 and not re.fullmatch(rb"<.*>|\[.*\]", t)]
    if unmade:
        warn(
            f"No merge in {merges_path} makes {len(unmade)} of the tokens in {vocabulary_path}, "
            f"such as {min(unmade)!r}. Is the file cut off?"
        )
    return ByteLevelTokenizer(vocabulary, merges, specials)


def _part(data: Any, key: str) -> Any:
    """Some scripts keep the vocabulary and the merges in one file."""
    inner = data.get(key) if isinstance(data, dict) else None
    return inner if isinstance(inner, dict | list) else data


def _read_vocabulary(path: Path, special_tokens: Collection[str]) -> dict[int, bytes]:
    data = read_plain_pickle(path) if is_pickle(path) else parse_json(read_text(path), path)
    tokens = _by_id(_part(data, "vocab"), path)

    def spell(token: Any, spelling: _Spelling) -> bytes:
        try:
            return spelling(token)
        except _MISSPELT:
            if isinstance(token, str) and token in special_tokens:
                return token.encode()
            raise

    for spelling in _SPELLINGS:
        with suppress(*_MISSPELT):
            vocabulary = {i: spell(token, spelling) for i, token in tokens.items()}
            # The right spelling gives every byte. Only GPT-2's is unmistakable without that.
            singles = {token for token in vocabulary.values() if len(token) == 1}
            if len(singles) == 256 or spelling is _raw or (spelling is _gpt2 and b" " in singles):
                return vocabulary
    if all(isinstance(token, str) for token in tokens.values()):
        raise CheckpointError(f"{path} {_LOSSY}")
    raise CheckpointError(f"{path} has tokens that are not bytes, text or lists of bytes.")


def _by_id(data: Any, path: Path) -> dict[int, Any]:
    items: list[Any] = list(enumerate(data)) if isinstance(data, list) else []
    if isinstance(data, dict):
        inverse = all(type(value) is int for value in data.values())
        items = [(v, k) if inverse else (k, v) for k, v in data.items()]
    if not items or not all(_is_id(i) for i, _ in items):
        raise CheckpointError(f"{path} is not a vocabulary: it should map token ids to tokens.")
    tokens = {int(i): token for i, token in items}
    if len(tokens) < len(items):
        raise CheckpointError(f"{path} gives one id to several tokens. Save it again.")
    return tokens


def _is_id(value: object) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch("[0-9]{1,7}", value))
    return type(value) is int and 0 <= value < 10**7


def _read_merges(path: Path, known: Collection[bytes]) -> list[_Pair]:
    entries = _merge_entries(path)
    furthest = 0
    for spelling in _SPELLINGS:
        merges = []
        for entry in entries:
            if (pair := _pair(entry, spelling, known)) is None:
                break
            merges.append(pair)
        else:
            return merges
        furthest = max(furthest, len(merges))
    if any(isinstance(entry, str) and "\ufffd" in entry for entry in entries):
        raise CheckpointError(f"{path} {_LOSSY}")
    raise CheckpointError(
        f"Merge {furthest + 1} of {path}, {reprlib.repr(entries[furthest])}, is not two tokens of "
        "the vocabulary that make a third. Use files that were saved together, and not as lossy "
        "UTF-8 text."
    )


def _merge_entries(path: Path) -> list[Any]:
    """Lines, or pairs."""
    if is_pickle(path):
        data = read_plain_pickle(path)
    else:
        text = read_text(path)
        if path.suffix != ".json" and not re.match(r'\s*\[\s*(\[\s*[\["]|"[^"]* |\]\s*$)', text):
            # Not splitlines, which also splits at characters that Latin-1 tokens have.
            lines = [line for line in re.split(r"\r\n|\r|\n", text) if line.strip(" \t")]
            return lines[1:] if lines and lines[0].lstrip().startswith("#version") else lines
        data = parse_json(text, path)
    data = _part(data, "merges")
    if not isinstance(data, list | tuple):
        raise CheckpointError(f"{path} is not a list of merges. Give the tokenizer's merges file.")
    return list(data)


def _pair(entry: Any, spelling: _Spelling, known: Collection[bytes]) -> _Pair | None:
    if isinstance(entry, str) and spelling is _literal:
        entry = match.groups() if (match := _TWO_LITERALS.fullmatch(entry)) else ()
    elif isinstance(entry, str):  # in the other spellings, a space can be part of a token
        entry = entry.split() if spelling is _gpt2 else entry.split("\t")
    with suppress(*_MISSPELT):
        left, right = map(spelling, entry)
        if left and right and left in known and right in known and left + right in known:
            return left, right
    return None
