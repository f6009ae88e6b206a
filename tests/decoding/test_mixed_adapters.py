"""Several adapters and their base in one batch, against PEFT."""

from copy import deepcopy
from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import umbel
from tests.checkpoints.test_families import CONFIGS
from tests.checkpoints.test_gguf_families import contents_of, model_of
from tests.support import oracle, seq2seq_models, tiny
from tests.support.gguf_files import Type
from tests.support.hub_models import IDS, save
from tests.support.lora import train
from tests.support.spy import Spy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:.*a copy of the base's")

SMALL = {"threads": 1, "cache_memory": "4MB"}
ALL = CONFIGS | {"bart": seq2seq_models.bart()}
# Between them they have each way of storing a matrix, recurrent layers and an encoder.
KINDS = {"llama, grouped and tied", "gpt2", "gpt_neox", "phi3", "gemma4", "lfm2", "t5, gated"}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On models this small, PyTorch's others would only spin."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def trained(base, folder):
    """PEFT's models by their adapters' names. They differ in rank, scale and targets."""
    kinds = ("Linear", "Conv1D")
    names = [name for name, each in base.named_modules() if type(each).__name__ in kinds]
    settings = {
        "all": {"target_modules": names},
        "some": {"target_modules": names[1::3], "r": 19, "use_rslora": True},
        "few": {"target_modules": names[:2], "r": 1, "rank_pattern": {names[1]: 7}},
    }
    torch.manual_seed(0)
    return {name: train(deepcopy(base), folder / name, own) for name, own in settings.items()}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @cache
    def made(name):
        folder = tmp_path_factory.mktemp("family")
        base = save(ALL[name], folder / "base")
        return folder, {None: base} | trained(base, folder)

    return made


def errors(lm, models):
    """Of each adapter's log-probabilities in one batch, from each of PEFT's models."""
    names, spy = [*models, "all"], Spy(lm)
    prompts = [IDS[: 40 - index] for index in range(len(names))]
    own = [{"adapter": name} for name in names]
    results = lm.generate(prompts, per_prompt=own, max_tokens=6, ignore_eos=True, speculate=0)
    assert max(len(batch.spans) for batch in spy.batches) >= len(models)
    found = {}
    for name, prompt, result in zip(names, prompts, results, strict=True):
        made = result.completions[0]
        for other in {name, None}:
            if models[other].config.is_encoder_decoder:
                start = models[other].config.decoder_start_token_id
                rows = oracle.logprobs(models[other], [start, *made.tokens[:-1]], source=prompt)
            else:
                rows = oracle.logprobs(models[other], prompt + made.tokens[:-1])[len(prompt) - 1 :]
            found.setdefault((name, other), []).extend(made.logprobs - rows[range(6), made.tokens])
    return {pair: np.abs(each) for pair, each in found.items()}


def assert_as_peft(lm, models):
    for (name, other), error in errors(lm, models).items():
        assert error.max() < 2e-4 if name == other else error.max() > 1e-3, (name, other)


def loaded(source, folder, **options):
    loras = {name: folder / name for name in ("all", "some", "few")}
    return umbel.load(source, lora=loras, **SMALL, **options)


@pytest.mark.parametrize(
    "name", [name if name in KINDS else pytest.param(name, marks=pytest.mark.large) for name in ALL]
)
def test_every_family(family, name):
    folder, models = family(name)
    with loaded(folder / "base", folder) as lm:
        assert_as_peft(lm, models)


@pytest.mark.parametrize(
    "name", ["llama", "gptneox", "qwen35"]
)  # each has its rows in its own order
def test_on_a_gguf_file(tmp_path, name):
    models = {None: model_of(name)} | trained(model_of(name), tmp_path)
    with loaded(contents_of(name).write(tmp_path / "model.gguf"), tmp_path) as lm:
        assert_as_peft(lm, models)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "q8_0"])
def test_on_narrow_weights_which_stay_narrow(tmp_path, backend, dtype):
    if dtype != "bfloat16" and backend != "native":
        pytest.skip("only the native back end keeps weights quantised")
    models = {None: model_of("llama")} | trained(model_of("llama"), tmp_path)
    path = contents_of("llama").write(tmp_path / "m.gguf", *[Type.Q8_0] * (dtype == "q8_0"))
    with loaded(path, tmp_path, dtype="auto" if dtype == "q8_0" else dtype) as lm:
        assert lm.info.dtype == dtype
        found = {pair: error.mean() for pair, error in errors(lm, models).items()}
    for name in "all", "some":  # what is left is the rounding that the base has too
        assert found[name, name] < min(4 * found[None, None], found[name, None] / 10), found


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "seed": 1},
        {"width": 4, "n": 2},
        {"width": 3, "temperature": 1.0, "seed": 2},
        {"token_healing": True},
        {"context_length": 8},
        {"use_cache": False},
        {"speculate": 4, "logit_bias": {70: 9}},
        {"prompt_logprobs": True},
    ],
    ids=str,
)
def test_every_way_of_decoding_gives_what_the_merged_adapter_gives(llama_folder, tmp_path, options):
    adapter = tiny.write_lora(tmp_path / "lora")
    with (
        umbel.load(llama_folder, lora={"a": adapter}, **SMALL) as lm,
        umbel.load(llama_folder, adapter=adapter, **SMALL) as merged,
    ):
        ours = lm.generate("Once upon a time", adapter="a", max_tokens=12, **options)
        theirs = merged.generate("Once upon a time", max_tokens=12, **options)
    for one, other in zip(ours.completions, theirs.completions, strict=True):
        assert one.tokens == other.tokens
        assert_allclose(one.logprobs, other.logprobs, rtol=0, atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*only with speculate=N")
def test_a_draft_changes_nothing_beside_adapters_and_the_options_on_text(
    llama_folder, tmp_path, same
):
    edits = {"token_healing": True, "bad_words": ["ddd"], "dry_multiplier": 2, "top_n_sigma": 2}
    options = edits | {"logit_bias": {70: 6}, "max_tokens": 30, "ignore_eos": True, "seed": 0}
    options["per_prompt"] = [{"adapter": "a"}, {}]
    lora = {"a": tiny.write_lora(tmp_path)}
    with umbel.load(llama_folder, lora=lora, draft=llama_folder, **SMALL) as lm:
        spy, prompts = Spy(lm), ["Once upon a "] * 2
        guessed = [each.completions for each in lm.generate(prompts, speculate=3, **options)]
        assert max(spy.rows[2:]) == 2 * 4
        plain = [each.completions for each in lm.generate(prompts, speculate=0, **options)]
    assert guessed == same(plain)


@pytest.mark.parametrize("name", ["llama, grouped and tied", "lfm2", "t5, gated"])
def test_no_adapter_sees_anothers_cached_prefix(family, name):
    folder, _ = family(name)
    with loaded(folder / "base", folder) as lm:

        def cached(adapter):
            return lm.generate(IDS, adapter=adapter, max_tokens=1).cached_tokens

        assert [cached(each) for each in (None, "all", "some")] == [0, 0, 0]
        assert min(cached(each) for each in (None, "all", "some")) >= 32
        lm.unload_adapter("all")
        lm.load_adapter(folder / "few", "all")
        assert cached("all") == 0
