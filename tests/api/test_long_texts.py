"""A text that cannot fit is refused before it is tokenised whole."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import umbel
from tests.support import tiny
from umbel.text.json_tokenizer import JsonTokenizer

BOOK = "Once upon a time. " * 60_000


@pytest.fixture
def lengths(monkeypatch):
    """Of the texts that reach the tokenizers library."""
    seen, real = [], JsonTokenizer._encode

    def encode(inner, text, **options):
        seen.append(len(text))
        return real(inner, text, **options)

    monkeypatch.setattr(JsonTokenizer, "_encode", staticmethod(encode))
    return seen


@pytest.mark.parametrize(
    "call",
    [
        lambda lm: lm.generate(BOOK),
        lambda lm: lm.generate([BOOK] * 16),
        lambda lm: lm.generate("</s>a" * 10**5),
        lambda lm: lm.generate(BOOK, context_length=9, overflow="stop"),
        lambda lm: lm.beam_search([{"role": "user", "content": BOOK}]),
        lambda lm: lm.prefill(BOOK),
        lambda lm: lm.score(BOOK, ["a"]),
        lambda lm: lm.score("a", [BOOK]),
    ],
)
def test_a_book_is_refused_by_its_start(shared_model, lengths, call):
    with pytest.raises(umbel.OptionError, match=r"has more than (320|9) tokens, but the context"):
        call(shared_model)
    assert sum(lengths) < 2**16 + 100


def test_a_long_text_of_few_tokens_fits_exactly(tmp_path):
    tiny.write_llama(tmp_path)
    squeezing = {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "}
    tiny.edit_json(tmp_path / "tokenizer.json", normalizer=squeezing)
    with umbel.load(tmp_path) as lm:
        text = ("Once" + " " * 3001) * 100
        assert len(lm.encode(text)) < lm.context_length
        fitting = {"context_length": len(lm.encode(text)), "overflow": "stop"}
        assert lm.generate(text, **fitting).prompt_tokens == lm.encode("Once " * 100)


def test_a_text_that_may_be_long_is_read_whole(shared_model):
    text = BOOK[: 18 * 5000]
    ids = shared_model.tokenizer.encode(text)
    assert shared_model.encode(text) == ids
    assert shared_model.generate(text, context_length=8, max_tokens=1).prompt_tokens == ids


def test_long_texts_go_one_at_a_time_and_short_ones_beside_them(lm, monkeypatch):
    real, inside, most = lm.tokenizer.encode, [], []
    entered, leave = threading.Event(), threading.Event()

    def encode(text, **options):
        if len(text) > 99:
            inside.append(text)
            entered.set()
            assert leave.wait(60)
            most.append(len(inside))
            inside.pop()
        return real(text[:9], **options)

    monkeypatch.setattr(lm.tokenizer, "encode", encode)
    monkeypatch.setattr("umbel.api.preparation.warn_of_losses", lambda *_: None)
    with ThreadPoolExecutor(4) as pool:
        pool.map(lm.encode, [BOOK] * 4)
        assert entered.wait(60)
        assert len(lm.generate("a", max_tokens=200, ignore_eos=True).completions[0].tokens) == 200
        leave.set()
    assert most == [1] * 4
