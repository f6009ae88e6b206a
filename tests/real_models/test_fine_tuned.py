"""SmolLM2 in the folders that fine-tuning leaves."""

import os
import shutil

import pytest
from numpy.testing import assert_allclose
from transformers import AutoTokenizer

import umbel
from tests.support import oracle, tiny
from tests.support.lora import ALL, train

pytestmark = pytest.mark.hub


def test_a_tokenizer_that_was_saved_with_add_eos_token(smol, tmp_path):
    closing = AutoTokenizer.from_pretrained(smol.info.folder, add_eos_token=True)
    closing.save_pretrained(tmp_path)
    # The scores are transformers' in float32. In bfloat16, its own move by 0.06.
    lm = umbel.load(smol.info.folder, tokenizer=tmp_path, dtype="float32")
    prompt = "The capital of France is"
    assert closing.encode(prompt) == [*lm.encode(prompt), closing.eos_token_id]
    assert lm.generate(prompt, max_tokens=1).text == " Paris"
    scores = [each.score for each in lm.score(prompt, [" Paris", " Lisbon"]).completions]
    assert scores == pytest.approx([-0.76, -12.22], abs=0.02)


def test_configs_that_keep_the_base_models_end_token(smol, tmp_path):
    folder = shutil.copytree(smol.info.folder, tmp_path / "m", copy_function=link_or_copy)
    for name in "config.json", "generation_config.json":
        tiny.edit_json(folder / name, eos_token_id=0)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ours, right = (lm.generate(chat).completions[0] for lm in (umbel.load(folder), smol))
    assert (ours.text, ours.finish_reason) == (right.text, "stop")


@pytest.mark.large
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_four_adapters_and_the_base_in_one_batch(smol, tmp_path):
    ids, base = smol.encode("The capital of France is Paris, on the Seine."), smol.info.folder
    model, names = oracle.load(base), list("abcd")

    def logprobs(model):
        return oracle.logprobs(model, ids[:-1])[range(len(ids) - 1), ids[1:]]

    expected = [logprobs(model)]
    for name in names:
        tuned = train(model, tmp_path / name, ALL | {"r": 16})
        expected.append(logprobs(tuned))
        model = tuned.unload()
    with umbel.load(base, dtype="float32", lora={name: tmp_path / name for name in names}) as lm:
        own = [{"adapter": name} for name in (None, *names)]
        ours = lm.generate([ids] * 5, per_prompt=own, max_tokens=0, prompt_logprobs=True)
    assert_allclose([each.prompt_logprobs[1:] for each in ours], expected, rtol=0, atol=1e-3)
    assert min(abs(each - expected[0]).max() for each in expected[1:]) > 0.1


def link_or_copy(source, target):
    (shutil.copy if source.endswith(".json") else os.symlink)(source, target)
