"""DRY and top-n-sigma: against their definitions and, in the large tests, llama.cpp's own code."""

import json
import random
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

import umbel
from benchmarks import install
from tests.support import gguf_tokenizers, tiny
from tests.support.agreement import METHODS
from umbel.api.lexicon import Lexicon
from umbel.checkpoints.named_tokenizers import open_tokenizer
from umbel.decoding.dry import Repeats
from umbel.decoding.filters import top_n_sigma
from umbel.options import Options


@pytest.fixture
def folder():
    """With `tmp_path`, a test would run once for each back end."""
    with TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture
def tokenizer(folder):
    return open_tokenizer(str(tiny.write_tokenizer(folder))).tokenizer


def cases(tokenizer, count):
    """Settings in the order that llama.cpp takes them, and tokens with many repeats."""
    rng = random.Random(0)
    pieces = [tokenizer.encode_fragment(text) for text in ("x", "y", "z", " a", ":", "q!", "!")]
    for _ in range(count):
        options = {
            "dry_multiplier": rng.choice([0.8, 3.0]),
            "dry_base": rng.choice([1.0, 1.25, 1.75]),
            "dry_allowed_length": rng.choice([1, 2, 2, 4]),
            "dry_penalty_last_n": rng.choice([-1, -1, 3, 9, 25]),
            "dry_sequence_breakers": rng.choice([[], [":"], [":", "q!"], ["zq!x", "q", "a!"]]),
        }
        weights = [rng.random() ** 4 for _ in pieces]
        chosen = rng.choices(pieces, weights, k=rng.randrange(1, 40))
        yield options, [token for piece in chosen for token in piece]


def ours(lexicon, options, tokens, cut):
    """The row of penalties, when the first `cut` tokens were the prompt."""
    parsed = Options.parse(options)
    repeats = Repeats(parsed, lexicon.breakers(parsed), tuple(tokens[:cut]))
    for token in tokens[cut:]:
        repeats.fork().push(tokens[0])  # the parent stays as it was
        repeats.push(token)
    row = np.zeros(tiny.VOCAB)
    for token, amount in repeats.penalties().items():
        row[token] = amount
    return row


def by_definition(tokenizer, options, tokens):
    """For breakers whose tokens after the first are single characters."""
    multiplier, base, allowed, window, breakers = options.values()
    tokens, row = tokens[-window:] if window > 0 else tokens, np.zeros(tiny.VOCAB)
    texts, unbroken = list(map(tokenizer.token_text, tokens)), len(tokens)
    for head, text in enumerate(texts):
        tails = [0 for breaker in breakers if breaker in text] + [
            len(breaker) - cut
            for breaker in breakers
            for cut in range(1, len(breaker))
            if text.endswith(breaker[:cut])
            and texts[head + 1 :][: len(breaker) - cut] == list(breaker[cut:])
        ]
        unbroken = len(tokens) - 1 - head - max(tails) if tails else unbroken
    for place, token in enumerate(tokens):
        lengths = range(allowed, min(place, unbroken) + 1)
        for length in (n for n in lengths if tokens[place - n : place] == tokens[-n:]):
            if not any(breaker in texts[place] for breaker in breakers):
                row[token] = max(row[token], multiplier * base ** (length - allowed))
    return row


def test_dry_is_kept_up_to_date_as_its_definition_has_it(tokenizer):
    penalised = 0
    lexicon = Lexicon(tokenizer, tiny.VOCAB, None)
    for options, tokens in cases(tokenizer, 150):
        expected = by_definition(tokenizer, options, tokens)
        penalised += expected.any()
        for cut in 1, len(tokens) // 2 + 1, len(tokens):
            np.testing.assert_allclose(ours(lexicon, options, tokens, cut), expected, rtol=1e-12)
    assert penalised > 35


@pytest.mark.parametrize("method", METHODS)
def test_every_method_subtracts_it(shared_model, method):
    dry = {"dry_multiplier": 2.0, "dry_base": 1.75, "dry_allowed_length": 2}
    whole = dry | {"dry_penalty_last_n": -1, "dry_sequence_breakers": ["\n", ":", '"', "*"]}

    def subtract(tokens, logits):
        return logits - by_definition(shared_model.tokenizer, whole, tokens)

    bias = dict.fromkeys(shared_model.encode("x:y"), 9)
    options = {"max_tokens": 8, "seed": 0, "logit_bias": bias, "repetition_penalty": 1.05} | method
    plain, actual, expected = (
        shared_model.generate("xyxy", **options, **each).completions
        for each in ({}, {"dry_multiplier": 2.0}, {"processors": subtract})
    )
    assert [c.tokens for c in actual] == [c.tokens for c in expected] != [c.tokens for c in plain]
    assert [c.score for c in actual] == pytest.approx([c.score for c in expected], abs=1e-3)


def test_a_repeat_of_any_length_stays_a_penalty_and_lifts_no_ban(shared_model):
    options = {"max_tokens": 3, "dry_multiplier": 1e6, "dry_base": 1e6}
    assert 70 not in shared_model.generate([70] * 300, **options).completions[0].tokens[:1]
    assert shared_model.generate([70] * 300, regex="d{3}", **options).text == "ddd"
    with pytest.raises(umbel.OptionError, match="banned"):
        shared_model.generate([70] * 300, regex="d{3}", logit_bias={70: -np.inf}, **options)


@pytest.mark.parametrize("temperature", [0.3, 1, 50])
def test_top_n_sigma_keeps_the_same_tokens_at_any_temperature(shared_model, temperature):
    logits = np.float64(shared_model.prefill("Once").logits)
    left = np.delete(logits, best := int(logits.argmax()))  # a banned token does not count
    expected = set(np.flatnonzero(logits >= left.max() - 1.2 * left.std())) - {best}
    options = {"max_tokens": 1, "top_logprobs": 300, "logprobs_mode": "processed", "seed": 0}
    options |= {"logit_bias": {best: -np.inf}, "temperature": temperature, "ignore_eos": True}
    result = shared_model.generate("Once", top_n_sigma=1.2, n=20, **options)
    assert {other.id for other in result.completions[0].top_logprobs[0]} == expected
    assert 1 < len({c.tokens[0] for c in result.completions} & expected) <= len(expected) < 100


@pytest.mark.large
def test_against_llama_cpp(tokenizer, folder):
    path, rng = gguf_tokenizers.write(folder / "tiny.gguf"), np.random.default_rng(0)
    repeats = [(*case, [0] * tiny.VOCAB) for case in cases(tokenizer, 2000)]
    rows = rng.normal(size=(200, tiny.VOCAB)) * rng.uniform(0.1, 9, (200, 1))
    rows[rng.random(rows.shape) < 0.2] = -np.inf
    sigmas = [({"top_n_sigma": rng.uniform(0.1, 4)}, [], row.tolist()) for row in rows]
    script = Path(tiny.__file__).with_name("llama_cpp_samplers.py")
    given = json.dumps([str(path), repeats + sigmas]).encode()
    answer = subprocess.check_output([install.python("llama.cpp"), "-P", script], input=given)
    theirs, lexicon = np.array(json.loads(answer)), Lexicon(tokenizer, tiny.VOCAB, None)

    assert theirs[: len(repeats)].any(1).sum() > 500
    for (options, tokens, _), row in zip(repeats, theirs, strict=False):
        np.testing.assert_allclose(ours(lexicon, options, tokens, len(tokens) // 2 + 1), -row, 1e-6)
    for (options, _, _), row, left in zip(sigmas, rows, theirs[len(repeats) :], strict=True):
        kept = top_n_sigma(row[row > -np.inf], options["top_n_sigma"])
        assert kept.tolist() == (left[row > -np.inf] > -np.inf).tolist()
