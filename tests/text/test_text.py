"""Tokenizers, incremental decoding and stop strings, on arbitrary text."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import tiny
from umbel import OptionError
from umbel.text.incremental import IncrementalDecoder
from umbel.text.json_tokenizer import JsonTokenizer
from umbel.text.stops import StopMatcher

KINDS = [tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer]
quick = settings(deadline=None, derandomize=True)
texts = st.lists(st.text() | st.sampled_from([" ", " a", "Once", "\n", "🦉"])).map("".join)


@pytest.fixture(scope="module", params=KINDS)
def pair(request):
    theirs, inner = (tokenizers.Tokenizer.from_str(request.param()) for _ in range(2))
    return JsonTokenizer(inner), theirs


@quick
@given(text=texts)
def test_agrees_with_the_library(pair, text):
    ours, theirs = pair
    ids = ours.encode(text)
    assert ids == theirs.encode(text).ids
    assert ours.decode(ids, skip_special=True) == theirs.decode(ids)


@quick
@given(ids=st.lists(st.integers(0, 280)), cut=st.integers(0, 5))
def test_streamed_text_continues_the_prompt_as_whole_decoding_does(pair, ids, cut):
    ours, _ = pair
    prompt = [tiny.BOS, *ours.encode("a time")[-cut:]] if cut else [tiny.BOS]
    decoder = IncrementalDecoder(ours, prompt)
    streamed = "".join(map(decoder.push, ids)) + decoder.flush()
    at_once = IncrementalDecoder(ours, prompt)
    assert at_once.push(*ids) + at_once.flush() == streamed
    whole = ours.decode(prompt + ids, skip_special=True)
    assert ours.decode(prompt, skip_special=True) + streamed == whole


def test_a_prompt_of_ids_may_end_inside_a_character(pair):
    ours, _ = pair
    *prompt, last = ours.encode("a𝄞")
    assert IncrementalDecoder(ours, prompt).push(last) == "𝄞"
    assert ours.token_text(last) == "\\x9e"


def test_typed_special_tokens(pair):
    ours, _ = pair
    assert ours.encode("a</s>")[-1] == tiny.EOS
    assert ours.decode(ours.encode("a</s>")).endswith("a</s>")
    plain = ours.encode("a</s>", parse_special=False)
    assert tiny.EOS not in plain
    assert ours.decode(plain, skip_special=True) == "a</s>"
    assert ours.encode("<s>a").count(tiny.BOS) == 1


def test_padding_and_truncation_in_the_file_are_ignored():
    inner = tokenizers.Tokenizer.from_str(tiny.byte_level_tokenizer())
    expected = inner.encode(tiny.TEXT).ids
    inner.enable_truncation(4)
    inner.enable_padding(length=999)
    assert JsonTokenizer(inner).encode(tiny.TEXT) == expected


def test_bad_input(pair):
    with pytest.raises(OptionError, match="not valid Unicode"):
        pair[0].encode("a\udc80")
    with pytest.raises(OptionError, match="-1"):
        pair[0].decode([-1])


@quick
@given(
    st.lists(st.text("abc", max_size=3)),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1),
)
def test_a_stop_string_is_found_wherever_the_chunks_end(chunks, stops):
    matcher, shown, seen = StopMatcher(stops), "", ""
    for chunk in chunks:
        text, stop = matcher.push(chunk)
        shown, seen = shown + text, seen + chunk
        starts = [seen.find(each) for each in stops if each in seen]
        assert (stop is not None) == bool(starts)
        if starts:
            assert shown == seen[: min(starts)]
            assert seen.startswith(shown + stop)
            return
        held = seen[len(shown) :]
        assert not held or any(each.startswith(held) for each in stops)
    assert shown + matcher.flush() == seen
