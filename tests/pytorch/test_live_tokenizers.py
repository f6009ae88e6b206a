"""The tokenizer objects that from_torch takes."""

import pytest
import sentencepiece
import tiktoken
import tokenizers
import torch
import transformers

import umbel
from tests.support import tiny
from tests.support.trained import bpe, sentencepiece_model

TEXT = "Once upon a time, café 猫 🦉"


def adopted(tokenizer, vocab=tiny.VOCAB):
    return umbel.from_torch(lambda ids: torch.zeros(*ids.shape, vocab), tokenizer)


def library(kind=tiny.byte_level_tokenizer):
    return tokenizers.Tokenizer.from_str(kind())


class Hidden:
    """Nothing but the two methods."""

    def __init__(self, inner):
        self.encode = lambda text: inner.encode(text, add_special_tokens=False).ids
        self.decode = lambda ids: inner.decode(ids, skip_special_tokens=False)


class Bytes:
    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode()  # which raises for half a character


class WithVocabulary(Hidden):
    vocab = bpe()[0]


def encoding():
    ranks = {piece: token for token, piece in bpe()[0].items() if token > 2}
    special = {"<|endoftext|>": 1}
    return tiktoken.Encoding(
        "tiny", pat_str=r" ?\S+|\s", mergeable_ranks=ranks, special_tokens=special
    )


@pytest.mark.parametrize(
    "make",
    [
        library,
        encoding,
        Bytes,
        lambda: WithVocabulary(library()),
        lambda: Hidden(library(tiny.sentencepiece_tokenizer)),
        lambda: transformers.ByT5Tokenizer(extra_ids=0),
    ],
)
def test_ids_are_the_tokenizers_own_and_text_streams_whole(make):
    given = make()
    lm, ids = adopted(given), given.encode(TEXT)
    closes = isinstance(given, transformers.ByT5Tokenizer)  # with a </s>, which no prompt keeps
    assert lm.encode(TEXT) + [1] * closes == getattr(ids, "ids", ids)
    assert lm.tokenizer.decode(lm.encode(TEXT), skip_special=True) == TEXT
    events = lm.stream("a", choices=[" café 猫"], eos_token_id=0)
    assert "".join(event.text for event in events) == " café 猫"


def test_a_transformers_tokenizer_brings_its_template_and_is_left_alone(llama_folder, shared_model):
    given = transformers.PreTrainedTokenizerFast.from_pretrained(llama_folder)
    given.backend_tokenizer.enable_truncation(3)
    lm, chat = adopted(given), [{"role": "user", "content": "Hi </s>"}]
    assert (lm.encode(chat), lm.eos_token_ids) == (shared_model.encode(chat), [tiny.EOS])
    assert given.backend_tokenizer.truncation["max_length"] == 3


def test_sentencepiece():
    given = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    lm = adopted(given, given.vocab_size())
    assert lm.encode("a time") == [given.bos_id(), *given.encode("a time")]


def test_ids_that_the_tokenizer_lacks_are_never_drawn():
    drawn = adopted(Bytes(), 400).generate("a", n=8, max_tokens=30, seed=0).completions
    assert 200 < max(token for completion in drawn for token in completion.tokens) < 256


def test_what_is_no_tokenizer():
    with pytest.raises(umbel.OptionError, match="NoneType, which lacks encode or decode"):
        adopted(None)
    with pytest.raises(umbel.CheckpointError, match="351 tokens, but the model only 99"):
        adopted(library(), 99)
