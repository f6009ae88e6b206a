"""Holds one model to another, over every kind of request."""

from dataclasses import astuple, is_dataclass

from numpy.testing import assert_allclose

from tests.support import tiny

REQUESTS = {
    "greedy": {"top_logprobs": 3, "repetition_penalty": 1.3},
    "samples": {"n": 5, "top_k": 40, "top_p": 0.9, "temperature": 0.9},
    "unfiltered": {"n": 2, "temperature": 1.0},
    "beams": {"width": 4, "n": 3},
    "stochastic beams": {"width": 3, "n": 3, "temperature": 1.0},
    # With two tokens to choose from, guesses are often right and often wrong.
    "speculation": {"speculate": 4, "logit_bias": {70: 60, 71: 60}, "temperature": 3.0},
}
# Greedy, samples, and plain, diverse and stochastic beams.
METHODS = [
    {},
    {"n": 3, "temperature": 2.0},
    {"width": 4, "n": 4},
    {"width": 4, "n": 2, "groups": 2, "diversity": 0.5},
    {"width": 3, "n": 3, "temperature": 2.0},
]
RAGGED = [tiny.random_ids(length, length) for length in (1, 17, 17, 40, 70)]
RAGGED[2] = [*RAGGED[1][:16], 9]


class Nearly:
    """Equal to any result that differs only by the rounding of its floats."""

    def __init__(self, expected):
        self.expected = expected

    def __eq__(self, actual):
        expected = self.expected
        if isinstance(expected, float):
            return abs(actual - expected) < 1e-4
        if is_dataclass(expected):
            return Nearly(astuple(expected)) == astuple(actual)
        if isinstance(expected, list | tuple):
            return list(map(Nearly, expected)) == list(actual)
        return expected == actual

    def __repr__(self):
        return f"Nearly({self.expected!r})"


def assert_same_completions(ours, theirs, tolerance=1e-3):
    assert [c.tokens for c in ours] == [c.tokens for c in theirs]
    for a, b in zip(ours, theirs, strict=True):
        assert (a.text, a.finish_reason, a.end_token) == (b.text, b.finish_reason, b.end_token)
        assert_allclose(a.logprobs, b.logprobs, rtol=0, atol=tolerance)
        tops = ([[other.id for other in top] for top in c.top_logprobs or []] for c in (a, b))
        assert next(tops) == next(tops)


def assert_agree(lm, reference, prompts=RAGGED, requests=REQUESTS, max_tokens=12):
    for name in requests:
        options = REQUESTS[name] | {"max_tokens": max_tokens, "seed": 3}
        results = (model.generate(prompts, **options) for model in (lm, reference))
        for ours, theirs in zip(*results, strict=True):
            assert_same_completions(ours.completions, theirs.completions)
