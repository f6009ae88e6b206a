"""On any text, each tokenizer agrees with the library that its vocabulary comes from."""

import warnings

import pytest
import sentencepiece
import tiktoken
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import umbel
from tests.support import tiny
from tests.support.trained import bpe, sentencepiece_model
from umbel.checkpoints.named_tokenizers import open_tokenizer
from umbel.text.characters import CharacterTokenizer
from umbel.text.incremental import IncrementalDecoder
from umbel.text.json_tokenizer import ByteLevelTokenizer
from umbel.text.sentencepiece_tokenizer import SentencePieceTokenizer
from umbel.text.tiktoken_tokenizer import TiktokenTokenizer
from umbel.text.tokenizer import warn_of_losses

words = st.sampled_from([*tiny.TEXT.split(), *tiny.SPECIALS, " ", "  ", "\n", "\r\n", "'s", "'LL"])
texts = st.lists(words | st.text(max_size=6), max_size=12).map("".join)
examples = settings(max_examples=400, deadline=None, derandomize=True)

ENCODING = tiktoken.Encoding(
    "tiny",
    pat_str=r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    mergeable_ranks={token: i for i, token in bpe()[0].items() if i >= len(tiny.SPECIALS)},
    special_tokens={token: i for i, token in enumerate(tiny.SPECIALS)},
)
TOKENIZERS = {
    "bpe": ByteLevelTokenizer(*bpe(), tiny.SPECIALS),
    "tiktoken": TiktokenTokenizer(ENCODING),
    "pieces": SentencePieceTokenizer(sentencepiece_model(), {}, bos=True, eos=False),
    "unigram": SentencePieceTokenizer(sentencepiece_model("unigram"), {}, bos=False, eos=True),
    "characters": CharacterTokenizer(sorted(set(tiny.TEXT))),
}
LIBRARY = tokenizers.Tokenizer.from_str(tiny.byte_level_tokenizer())


@pytest.mark.parametrize("name", ["bpe", "tiktoken"])
@examples
@given(texts)
def test_byte_level(name, text):
    ours = TOKENIZERS[name]
    assert ours.encode(text) == ENCODING.encode(text, allowed_special="all")
    assert ours.encode(text) == LIBRARY.encode(text).ids
    assert ours.encode(text, parse_special=False) == ENCODING.encode_ordinary(text)
    assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(("name", "kind"), [("pieces", "bpe"), ("unigram", "unigram")])
@examples
@given(texts)
def test_sentencepiece(name, kind, text):
    theirs = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(kind))
    ids = TOKENIZERS[name].encode(text, parse_special=False)
    assert ids == theirs.encode(text, add_bos=kind == "bpe", add_eos=kind != "bpe")
    if theirs.unk_id() not in ids:
        assert TOKENIZERS[name].decode(ids, skip_special=True) == theirs.decode(ids)


@pytest.mark.parametrize("name", TOKENIZERS)
@examples
@given(st.lists(st.integers(0, 999), max_size=20))
def test_streamed_decoding_equals_whole_decoding(name, numbers):
    tokenizer = TOKENIZERS[name]
    ids, decoder = [n % tokenizer.size for n in numbers], IncrementalDecoder(tokenizer, [])
    streamed = "".join(map(decoder.push, ids)) + decoder.flush()
    assert streamed == tokenizer.decode(ids, skip_special=True)


@pytest.mark.parametrize("name", ["bpe", "pieces"])
@examples
@given(texts)
def test_a_tokenizer_that_drops_nothing_gives_no_warning(name, text):
    tokenizer = TOKENIZERS[name]
    with warnings.catch_warnings(action="error"):
        warn_of_losses(tokenizer, tokenizer.split_special(text), tokenizer.encode(text))


def test_a_tiktoken_name(monkeypatch):
    def fetch(name):
        if name != "cl100k_base":
            raise ConnectionError
        return ENCODING

    monkeypatch.setattr(tiktoken, "get_encoding", fetch)
    assert open_tokenizer("cl100k_base").tokenizer.encode("Once") == ENCODING.encode("Once")
    with pytest.raises(umbel.CheckpointError, match="cannot download o200k_base"):
        open_tokenizer("o200k_base")
