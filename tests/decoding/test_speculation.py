"""Guessing ahead saves steps, and changes nothing else."""

import numpy as np
import pytest

import umbel
from tests.support.spy import Spy
from tests.support.tiny import CONTEXT, random_ids

CYCLE = list(range(40, 51))
PROMPT = [*random_ids(20), *CYCLE, *CYCLE[:4]]
# With so few tokens to choose from, guesses are often right and often wrong.
FEW = {"logit_bias": {70: 30, 71: 30, 72: 30}, "max_tokens": 70, "seed": 1}


def forcing(tokens, start):
    def processor(so_far, logits):
        return np.where(np.arange(len(logits)) == tokens[len(so_far) - start], 0, -np.inf)

    return processor


def in_a_cycle(**options):
    return {"processors": [forcing(CYCLE[4:] + CYCLE * 40, len(PROMPT))], **options}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 3, "n": 2, "top_logprobs": 2},
        {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.3},
        {"no_repeat_ngram": 5},
        {"typical_p": 0.8},
        {"top_n_sigma": 1.5, "temperature": 3},
        {"dry_multiplier": 0.5, "dry_base": 1.3, "n": 2, "temperature": 2},
        {"dry_multiplier": 2, "dry_penalty_last_n": 20, "dry_sequence_breakers": ["de"]},
        {"bad_words": ["ddd", "efe", [72, 72, 70]], "temperature": 3},
        {"token_healing": True, "temperature": 3},
        {"logprobs_mode": "processed", "temperature": 3, "top_k": 2, "top_logprobs": 3},
        {"min_tokens": 50, "eos_token_id": 71},
        {"context_length": 40, "context_stride": 9},
        {"regex": "([a-e]{3} ){9}x", "logit_bias": {}, "temperature": 0.3},
        {"json_schema": {"type": "array", "items": {"enum": [11, 12]}, "minItems": 9}},
    ],
)
@pytest.mark.parametrize("speculate", ["auto", 1, 5, 64])
def test_the_output_and_the_events_are_the_same(lm, options, speculate, same):
    def run(speculate):
        stream = lm.stream(PROMPT, **FEW | options, speculate=speculate)
        return sorted(stream, key=lambda event: event.index), stream.result().completions

    expected, spy = run(0), Spy(lm)
    assert run(speculate) == same(expected)
    if speculate != "auto":
        assert any(len(b.logit_rows) > len(b.spans) for b in spy.batches)
    assert spy.settled_pages().held == 0


def test_a_quotation_takes_few_steps(lm):
    spy = Spy(lm)
    assert (
        len(lm.generate(PROMPT, **in_a_cycle(max_tokens=96, speculate=7)).completions[0].tokens)
        == 96
    )
    assert len(spy.batches) <= 15


@pytest.mark.parametrize(
    ("options", "length"),
    [({"eos_token_id": 48}, 4), ({"max_tokens": 5}, 5), ({"max_tokens": None}, CONTEXT - 35)],
)
def test_a_run_of_right_guesses_stops_where_it_should(lm, options, length):
    (text,) = lm.generate(PROMPT, **in_a_cycle(speculate=20, **options)).completions
    assert text.tokens == (CYCLE[4:] + CYCLE * 40)[:length]


def test_a_stop_string_inside_the_guesses(lm):
    stop = lm.tokenizer.decode([47, 48])
    (text,) = lm.generate(PROMPT, **in_a_cycle(speculate=20, stop=stop)).completions
    assert (text.tokens, text.stop_string) == (CYCLE[4:9], stop)


def test_a_processor_sees_only_real_sequences(lm):
    seen = []
    options = FEW | {"processors": [lambda tokens, logits: seen.append(tokens) or logits]}
    (text,) = lm.generate(PROMPT, speculate=5, temperature=3, **options).completions
    assert seen == [PROMPT + text.tokens[:i] for i in range(70)]


def test_guesses_never_overfill_the_cache(lm, llama_folder):
    small = umbel.load(llama_folder, cache_memory=lm.info.cache_bytes // lm.info.cache_tokens * 64)
    prompt = [*random_ids(25, 1), *PROMPT]
    options = {"processors": [forcing(CYCLE[4:], 60)], "eos_token_id": 48, "speculate": 20}
    assert small.generate(prompt, **options).completions[0].tokens == CYCLE[4:8]
    with pytest.raises(umbel.CapacityError, match="of 65 tokens"):
        small.generate(PROMPT, **in_a_cycle(max_tokens=90, speculate=20))


def test_auto_guesses_only_while_rows_are_spare(llama_folder):
    spy = Spy(lm := umbel.load(llama_folder))
    lm.generate(PROMPT, **in_a_cycle(max_tokens=40))
    assert max(spy.rows[1:]) == spy.limits.free_rows
    spy.batches.clear()
    lm.generate(PROMPT, **in_a_cycle(max_tokens=40, n=8))
    assert spy.rows[1:] == [8] * 39


def test_auto_backs_off_when_guesses_miss(llama_folder):
    # Each pair has been seen before, with another token after it.
    tokens = [token for other in range(100, 140) for token in (7, 8, other)]
    spy = Spy(lm := umbel.load(llama_folder, backend="native", device="cpu"))
    lm.generate([9], processors=[forcing(tokens, 1)], max_tokens=120)
    assert len(spy.rows) < sum(spy.rows) <= len(spy.rows) + 2


def test_only_generate_takes_a_number(lm):
    with pytest.raises(umbel.OptionError, match="speculate=3"):
        lm.beam_search(PROMPT, speculate=3)
    with pytest.raises(umbel.OptionError, match="speculate=3"):
        lm.score(PROMPT, ["a"], speculate=3)
