"""Marian's tokenizer as files: a SentencePiece model for each language, and their vocabulary."""

import re
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from umbel.checkpoints.files import read_bytes, read_json
from umbel.checkpoints.tokenizer_settings import added_specials, named_tokens, read_settings
from umbel.errors import CheckpointError
from umbel.text.marian_tokenizer import MarianTokenizer

_NAMED = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


def read_marian(source: Path, target: Path, vocabulary: Path) -> MarianTokenizer:
    folder = source.parent
    added = added_specials(folder)
    if added is None or read_settings(folder).separate_vocabs:
        what = "added tokens that are not special" if added is None else "separate_vocabs"
        raise CheckpointError(
            f"The tokenizer in {folder} has {what}, which Umbel does not read for Marian. Load "
            "the model with transformers, and give it to umbel.from_torch."
        )
    ids = read_json(vocabulary) | {text: token for token, text in added.items()}
    named = _NAMED | named_tokens(folder)
    eos, unknown = named["eos_token"], named["unk_token"]
    are_ids = all(type(token) is int and 0 <= token < 2 * len(ids) for token in ids.values())
    are_texts = not re.search("[\ud800-\udfff]", "".join(ids))
    if not (are_ids and are_texts and eos in ids and unknown in ids):
        raise CheckpointError(
            f"{vocabulary} should give each piece an id, {eos} and {unknown} too. Repair it, or "
            "download it again."
        )
    specials = added | {ids[text]: text for text in named.values() if text in ids}
    splitters = _splitter(source), _splitter(target)
    return MarianTokenizer(*splitters, ids, specials, eos=ids[eos], unknown=ids[unknown])


def _splitter(path: Path) -> SentencePieceProcessor:
    splitter = SentencePieceProcessor()
    try:
        splitter.load_from_serialized_proto(read_bytes(path))
    except (RuntimeError, UnicodeDecodeError):
        raise CheckpointError(f"{path} is a damaged SentencePiece model. Get it again.") from None
    return splitter
