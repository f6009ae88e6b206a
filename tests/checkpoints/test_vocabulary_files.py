"""Every spelling of a vocabulary and its merges gives the tokenizer that wrote them."""

import json
import pickle

import pytest
from tokenizers import Tokenizer

from tests.support import tiny
from tests.support.trained import bpe, sentencepiece_model
from umbel import CheckpointError, UmbelWarning
from umbel.checkpoints.bpe_files import read_bpe
from umbel.checkpoints.tokenizer_files import read_tokenizer
from umbel.text.json_tokenizer import spelled

VOCABULARY, MERGES = bpe()
TEXT = f"{tiny.TEXT}</s>\x00\x85\xa0 \r\n\t"


def by_id(spell):
    return json.dumps({i: spell(token) for i, token in VOCABULARY.items()}, indent=1)


def lines(spell, separator=" ", head=""):
    return head + "".join(f"{spell(a)}{separator}{spell(b)}\n" for a, b in MERGES)


VOCABULARIES = {
    "pickle": pickle.dumps(VOCABULARY),
    "pickle, protocol 2": pickle.dumps(VOCABULARY, 2),
    "gpt2": json.dumps(
        {spelled(t): i for i, t in VOCABULARY.items()}, ensure_ascii=False, indent=1
    ),
    "gpt2 by id": by_id(spelled),
    "integers": by_id(list),
    "latin-1": by_id(lambda token: token.decode("latin-1")),
    "literals": by_id(repr),
}
MERGE_FILES = {
    "pickle": pickle.dumps(MERGES),
    "spaces": lines(spelled),
    "versioned": lines(spelled, head="#version: 0.2\n"),
    "tabs": lines(spelled, "\t"),
    "literals": lines(repr),
    "tuples": "\n".join(map(repr, MERGES)),
    "integers": json.dumps([[list(a), list(b)] for a, b in MERGES], indent=1),
}


def read(folder, vocabulary, merges, **saving):
    for name, content in ("vocab", vocabulary), ("merges", merges):
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            content = content.replace("\n", "\n\n") if saving else content
            (folder / name).write_text(content, **saving or {"encoding": "utf-8"})
    return read_bpe(folder / "vocab", folder / "merges", tiny.SPECIALS)


@pytest.mark.parametrize("saving", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}], ids=len)
@pytest.mark.parametrize(
    ("vocabulary", "merges"),
    [*((name, "pickle") for name in VOCABULARIES), *(("gpt2", name) for name in MERGE_FILES)],
)
def test_spellings(tmp_path, vocabulary, merges, saving):
    ours = read(tmp_path, VOCABULARIES[vocabulary], MERGE_FILES[merges], **saving)
    assert ours.encode(TEXT) == Tokenizer.from_str(tiny.byte_level_tokenizer()).encode(TEXT).ids
    assert {i: ours.token_bytes(i) for i in range(ours.size)} == VOCABULARY


@pytest.mark.parametrize("errors", ["replace", "ignore", "backslashreplace"])
def test_lossy_files_are_refused(tmp_path, errors):
    def lossy(token):
        return token.decode(errors=errors)

    for files in (by_id(lossy), MERGE_FILES["pickle"]), (VOCABULARIES["pickle"], lines(lossy)):
        with pytest.raises(CheckpointError, match="lossy"):
            read(tmp_path, *files)


def test_merges_that_are_cut_off_or_foreign(tmp_path):
    with pytest.warns(UmbelWarning, match="makes 5 of the tokens"):
        read(tmp_path, VOCABULARIES["pickle"], pickle.dumps(MERGES[:-5]))
    with pytest.raises(CheckpointError, match="no merges"):
        read(tmp_path, VOCABULARIES["pickle"], "")
    with pytest.raises(CheckpointError, match=f"Merge {len(MERGES) + 1} of .*zz z"):
        read(tmp_path, VOCABULARIES["pickle"], MERGE_FILES["spaces"] + "zz z")


def test_two_ids_with_the_same_bytes_both_decode(tmp_path):
    twice = VOCABULARY | {tiny.VOCAB: VOCABULARY[300]}
    ours = read(tmp_path, pickle.dumps(twice), MERGE_FILES["pickle"])
    assert ours.token_bytes(300) == ours.token_bytes(tiny.VOCAB) == VOCABULARY[300]
    assert not ours.missing_ids()


@pytest.mark.parametrize("spell", [spelled, lambda token: token.decode("latin-1")])
def test_a_special_token_that_is_written_as_itself_keeps_its_id(tmp_path, spell):
    tokens = {spell(token): i for i, token in VOCABULARY.items()} | {"<é>": tiny.VOCAB}
    (tmp_path / "vocab").write_text(json.dumps(tokens))
    (tmp_path / "merges").write_bytes(MERGE_FILES["pickle"])
    ours = read_bpe(tmp_path / "vocab", tmp_path / "merges", ["<é>"])
    assert (ours.encode("<é>"), ours.size) == ([tiny.VOCAB], tiny.VOCAB + 1)


@pytest.mark.parametrize("separator", [" ", "\t"])
def test_merges_in_plain_text_whose_tokens_have_spaces(tmp_path, separator):
    merges = [(" ", " "), (" ", "t"), ("h", "e"), (" t", "he")]
    tokens = [*(bytes([byte]) for byte in range(256)), *((a + b).encode() for a, b in merges)]
    ours = read(tmp_path, pickle.dumps(tokens), "\n".join(map(separator.join, merges)))
    assert ours.encode(" the  ") == [259, 256]


@pytest.mark.parametrize("piece", [b"<0xA9>", "▁t".encode()])
def test_a_sentencepiece_model_with_a_damaged_piece(tmp_path, piece):
    damaged = sentencepiece_model().replace(piece, piece[:-1] + b"\xfc", 1)
    (tmp_path / "tokenizer.model").write_bytes(damaged)
    with pytest.raises(CheckpointError, match="damaged"):
        read_tokenizer(tmp_path)
