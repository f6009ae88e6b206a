"""What reinforcement learning needs: `logprobs_mode`, `per_prompt` and `to_arrays`."""

import pickle

import numpy as np
import pytest
import torch
import transformers as hf

import umbel
from tests.support import oracle, tiny
from tests.support.agreement import METHODS
from tests.support.replying import QUESTION
from tests.support.spy import Spy

PROMPT = tiny.random_ids(7)
ENDS = {"eos_token_id": list(range(100, 150)), "max_tokens": 6, "seed": 0}


@pytest.fixture(scope="module")
def theirs(llama_folder):
    return oracle.load(llama_folder)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"n": 3}, []),
        ({"n": 3, "temperature": 0.7}, [hf.TemperatureLogitsWarper(0.7)]),
        ({"n": 3, "top_k": 2}, [hf.TopKLogitsWarper(2)]),
        (
            {"n": 3, "repetition_penalty": 1.5, "temperature": 2, "top_p": 0.8},
            [
                hf.RepetitionPenaltyLogitsProcessor(1.5),
                hf.TemperatureLogitsWarper(2.0),
                hf.TopPLogitsWarper(0.8),
            ],
        ),
        ({"logit_bias": {7: 4}}, [hf.SequenceBiasLogitsProcessor([[[7], 4.0]])]),
        (
            {"width": 3, "n": 3, "logit_bias": {7: 4}},
            [hf.SequenceBiasLogitsProcessor([[[7], 4.0]])],
        ),
        ({"width": 3, "n": 3, "min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
    ],
)
def test_processed_logprobs_are_transformers_scores(shared_model, theirs, options, steps):
    options = ENDS | options | {"top_logprobs": 3, "prompt_logprobs": True}
    raw = shared_model.generate(PROMPT, **options)
    result = shared_model.generate(PROMPT, logprobs_mode="processed", **options)
    assert [c.tokens for c in result.completions] == [c.tokens for c in raw.completions]
    assert result.prompt_logprobs == raw.prompt_logprobs
    for each in result.completions:
        ids = torch.tensor([PROMPT + oracle.all_tokens(each)])
        logprobs = [*each.logprobs, each.end_logprob]
        tops = [*each.top_logprobs, each.end_top_logprobs]
        for step, at in enumerate(range(len(PROMPT), ids.shape[1])):
            logits = theirs(ids[:, :at]).logits[:, -1].detach()
            row = hf.LogitsProcessorList(steps)(ids[:, :at], logits)[0].log_softmax(0)
            assert logprobs[step] == pytest.approx(row[ids[0, at]].item(), abs=1e-4)
            best = {i: row[i].item() for i in row.topk(3).indices.tolist() if row[i] > -np.inf}
            assert {a.id: a.logprob for a in tops[step]} == pytest.approx(best, abs=1e-4)


def test_a_constraint_renormalises_them(shared_model):
    options = {"choices": ["x", "y"], "logprobs_mode": "processed", "temperature": 1}
    result = shared_model.beam_search("a", n=2, length_penalty=0, **options)
    assert [c.end_logprob for c in result.completions] == [0, 0]
    assert sum(np.exp(c.score) for c in result.completions) == pytest.approx(1)


def test_each_prompt_gets_what_it_would_alone_in_one_batch(lm, same):
    own = [
        *METHODS,
        {"regex": "[xy]+"},
        {"max_tokens": 2, "seed": 7, "n": 2},
        {"top_k": None},
        None,
    ]
    prompts = [f"Once {index}" for index in range(len(own) - 1)] + [QUESTION]
    shared, spy = {"max_tokens": 5, "repetition_penalty": 1.2}, Spy(lm)
    results = lm.generate(prompts, per_prompt=own, seed=1, **shared)
    assert len(spy.batches) <= 6
    seeds = [each.seed for each in lm.generate(prompts, seed=1, max_tokens=0)]
    assert [each.seed for each in results] == [*seeds[:6], 7, *seeds[7:]]
    for prompt, options, result in zip(prompts, own, results, strict=True):
        alone = lm.generate(prompt, **shared | (options or {}) | {"seed": result.seed})
        assert result.completions == same(alone.completions)


def test_every_call_takes_per_prompt(shared_model, same):
    lm, texts = shared_model, ["a</s>b c", "a</s>b c"]
    own = [{}, {"parse_special": False}]
    assert [b.tokens for b in lm.prefill(texts, per_prompt=own)] == [
        lm.prefill(texts[0], **each).tokens for each in own
    ]
    assert lm.perplexity(texts, per_prompt=own) == same([lm.perplexity(texts[0], **o) for o in own])
    scored = lm.score(texts, [" a"], per_prompt=[{}, {"end": True}])
    assert [each.completions[0].end_token for each in scored] == [None, tiny.EOS]
    # The shared options need only fit each prompt's own.
    beams = lm.beam_search(texts, n=5, max_tokens=2, per_prompt=[{"width": 5}, {"n": 1}])
    assert [len(each.completions) for each in beams] == [5, 1]
    assert lm.generate([], per_prompt=[]) == []


@pytest.mark.parametrize(
    ("prompts", "per_prompt", "words"),
    [
        ("a", [{}], "per_prompt is for a batch"),
        (["a", "b"], [{}], "1 entries for 2 prompts"),
        (["a", "b"], {"n": 2}, "list of dicts"),
        (["a", "b"], [{}, {1: 2}], "list of dicts"),
        (["a", "b"], [{}, {"top_q": 1}], "Prompt 1: top_q is not an option"),
        (["a", "b"], [{}, {"regex": "("}], "Prompt 1: regex"),
        (["a", "b"], [{"groups": 2}, {}], "Prompt 0: generate has no use for groups"),
        (["a", "b"], [{"seed": [1, 2]}, {}], "Prompt 0: .*one number"),
    ],
)
def test_bad_per_prompt(shared_model, prompts, per_prompt, words):
    with pytest.raises(umbel.OptionError, match=words):
        shared_model.generate(prompts, per_prompt=per_prompt)


@pytest.mark.parametrize("side", ["right", "left"])
def test_arrays_line_up_with_a_forward_pass(shared_model, theirs, side):
    made = shared_model.generate([PROMPT, PROMPT[:2]], n=6, **ENDS)
    rows = [(each.prompt_tokens, c) for each in made for c in each.completions]
    assert {c.finish_reason for _, c in rows} == {"stop", "length"}
    arrays = umbel.to_arrays(made, pad_id=9, padding_side=side)
    ids, real, generated, logprobs = map(torch.from_numpy, arrays.values())
    assert list(arrays) == ["input_ids", "attention_mask", "completion_mask", "logprobs"]
    for row, (prompt, completion) in enumerate(rows):
        assert ids[row][real[row] == 1].tolist() == prompt + oracle.all_tokens(completion)
        assert ids[row][generated[row] == 1].tolist() == oracle.all_tokens(completion)
    assert set(ids[real == 0].tolist()) == {9}
    assert real[:, 0 if side == "right" else -1].all()
    logits = theirs(ids, attention_mask=real, position_ids=(real.cumsum(1) - 1).clamp(0)).logits
    expected = logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] * generated[:, 1:]
    torch.testing.assert_close(logprobs[:, 1:], expected, rtol=0, atol=1e-4)
    assert (pickle.loads(pickle.dumps(arrays)).logprobs == arrays["logprobs"]).all()


def test_arrays_of_one_generation_of_none_and_of_other_things(shared_model):
    scored = shared_model.score([5, 6], [[7], []], end=True)
    assert umbel.to_arrays(scored).input_ids.tolist() == [[5, 6, 7, 1], [5, 6, 1, 0]]
    assert umbel.to_arrays([]).logprobs.shape == (0, 0)
    for given, options, words in [
        (scored.completions, {}, "what generate or score returns"),
        (scored, {"pad_id": None}, "pad_id"),
        (scored, {"padding_side": "both"}, "padding_side"),
    ]:
        with pytest.raises(umbel.OptionError, match=words):
            umbel.to_arrays(given, **options)
