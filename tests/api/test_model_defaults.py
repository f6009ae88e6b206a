"""`model_defaults` and `skip_special_tokens`."""

import json

import pytest

import umbel
from tests.support import tiny
from umbel import OptionError
from umbel.checkpoints.sampling_defaults import of_generation_config, of_gguf
from umbel.openai_api.fields import with_temperature

SUGGESTED = {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.5}


def load(folder, **settings):
    (tiny.write_llama(folder) / "generation_config.json").write_text(json.dumps(settings))
    return umbel.load(folder)


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return load(tmp_path_factory.mktemp("defaults"), do_sample=True, num_beams=4, **SUGGESTED)


@pytest.mark.parametrize(
    ("method", "given", "meant"),
    [
        ("generate", {}, SUGGESTED),
        ("generate", {"top_k": 0, "top_p": None}, SUGGESTED | {"top_k": 0}),
        ("generate", {"temperature": 0}, {"repetition_penalty": 1.5}),
        ("beam_search", {}, {"repetition_penalty": 1.5}),
        ("beam_search", {"temperature": 1}, SUGGESTED | {"temperature": 1}),
    ],
)
def test_it_fills_what_is_unset(lm, method, given, meant):
    def tokens(**options):
        return getattr(lm, method)("a a a", max_tokens=40, seed=1, **options).completions[0].tokens

    assert tokens(model_defaults=True, **given) == tokens(**meant) != tokens(**given)


def test_what_is_read(lm):
    assert lm.info.model_defaults == SUGGESTED
    greedy = {"do_sample": False, "top_p": 0.5, "no_repeat_ngram_size": 3}
    assert of_generation_config(greedy) == {"temperature": 0, "no_repeat_ngram": 3}
    assert of_gguf({"general.sampling.temp": 0.6000000238}) == {"temperature": 0.6}


def test_the_servers_temperature_gives_way():
    assert "temperature" not in with_temperature({"model_defaults": True}, SUGGESTED)
    assert with_temperature({"model_defaults": True}, {})["temperature"] == 1
    assert with_temperature({}, SUGGESTED)["temperature"] == 1


def test_a_bad_default_is_refused_only_when_it_is_taken(tmp_path):
    lm = load(tmp_path, top_p=7)
    with pytest.raises(OptionError, match="model_defaults has top_p=7"):
        lm.generate("a", model_defaults=True)
    assert lm.generate("a", model_defaults=True, top_p=1, max_tokens=1).completions


def test_special_tokens_can_stay_in_the_text(lm):
    options = {"logit_bias": {tiny.TURN: 99}, "max_tokens": 3}
    assert lm.generate("a", **options).text == ""
    options |= {"skip_special_tokens": False}
    assert lm.generate("a", **options).text == "<|turn|>" * 3
    assert "".join(event.text for event in lm.stream("a", **options)) == "<|turn|>" * 3
    assert lm.generate("a", stop="|><|", **options).text == "<|turn"
    assert lm.generate("a", stop="<|turn|>", **options).completions[0].tokens == [tiny.TURN]
