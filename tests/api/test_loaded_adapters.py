"""Loading, choosing and unloading adapters while a model runs."""

import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import umbel
from tests.server.serving import until
from tests.support import oracle, tiny
from tests.support.decoders import EXPERTS
from tests.support.hub_models import gpt2, llama_like, save
from tests.support.lora import ALL, train
from tests.support.spy import Spy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ENDLESS = {"max_tokens": 10**9, "context_length": 99, "context_stride": 50, "ignore_eos": True}
SAMPLED = {"n": 2, "seed": 5, "max_tokens": 20, "ignore_eos": True}
IDS, HI = tiny.random_ids(70), [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    return {name: tiny.write_lora(folder / name, rank) for name, rank in (("a", 3), ("b", 20))}


@pytest.fixture
def lm(llama_folder, loras):
    with umbel.load(llama_folder, lora=loras) as model:
        yield model


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4"])
def test_no_bit_depends_on_the_neighbours_the_threads_or_the_chunks(llama_folder, loras, dtype):
    names = [None, "a", "b", "a", None, "b"]
    prompts = [IDS[: 20 + 9 * index] for index in range(len(names))]
    with umbel.load(llama_folder, lora=loras, dtype=dtype, threads=2) as lm:
        spy = Spy(lm, batch_rows=23)
        own = [{"adapter": name, "seed": 5} for name in names]
        mixed = lm.generate(prompts, per_prompt=own, **SAMPLED)
        assert max(len(batch.spans) for batch in spy.batches) > 4
    for name, prompt, result in zip(names, prompts, mixed, strict=True):
        alone = {name: loras[name]} if name else None
        with umbel.load(llama_folder, lora=alone, dtype=dtype, threads=1) as lm:
            assert lm.generate(prompt, adapter=name, **SAMPLED).completions == result.completions


def test_loading_and_unloading_beside_a_running_request(lm, loras):
    expected = lm.generate("Once", adapter="a", **SAMPLED)
    with lm.stream("a", adapter="b", **ENDLESS) as stream:
        tokens = list(next(stream).tokens)
        lm.unload_adapter("a")
        assert list(lm.adapters) == ["b"]
        info = lm.load_adapter(loras["a"], name="c")
        assert (info.rank, info.source, lm.adapters["c"]) == (3, str(loras["a"]), info)
        assert lm.generate("Once", adapter="c", **SAMPLED).completions == expected.completions
        while len(tokens) < 200:
            tokens += next(stream).tokens
    alone = lm.generate("a", adapter="b", **ENDLESS | {"max_tokens": len(tokens)})
    assert tokens == alone.completions[0].tokens


def test_one_that_is_in_use_is_refused_or_waited_for(lm):
    running = lm.submit("a", adapter="a", **ENDLESS)
    with pytest.raises(umbel.OptionError, match=r"'a' is in use by 1 .*wait=True"):
        lm.unload_adapter("a")
    assert lm.generate("a", adapter="a", max_tokens=1)
    with ThreadPoolExecutor(1) as pool:
        unloading = pool.submit(lm.unload_adapter, "a", wait=True)
        until(lambda: "a" not in lm.adapters)
        with pytest.raises(umbel.OptionError, match="not the name of a loaded"):
            lm.generate("a", adapter="a")
        assert lm.generate("a", adapter="b", max_tokens=5)
        assert (unloading.done(), running.done()) == (False, False)
        running.cancel()
        unloading.result(60)


def test_unloading_and_closing_let_go_of_the_weights(lm):
    held = {name: weakref.ref(lm._preparer.adapters[name].adapter) for name in "ab"}
    result = lm.generate(IDS, adapter="a", **SAMPLED)
    lm.unload_adapter("a")
    until(lambda: held["a"]() is None)
    lm.close()
    assert (held["b"](), bool(result)) == (None, True)
    with pytest.raises(umbel.UmbelError, match="closed"):
        lm.load_adapter("anything", "c")


def test_a_branch_keeps_its_adapter_unless_a_call_names_another(lm):
    branch = lm.prefill(IDS[:60], adapter="a")
    (logprobs,) = lm.advance([branch], [IDS[60:]])
    assert logprobs[1:] == lm.score(IDS[:60], [IDS[60:]], adapter="a").completions[0].logprobs[1:]
    for given, used in (None, "a"), ("a", "a"), ("b", "b"):
        ours, expected = (
            lm.generate(p, adapter=n, **SAMPLED) for p, n in [(branch, given), (IDS, used)]
        )
        assert ours.completions == expected.completions
    lm.unload_adapter("a")
    with pytest.raises(umbel.OptionError, match="adapter='a' is not"):
        lm.generate(branch)


def test_a_chat_adapter_brings_its_template_and_its_end_token(llama_folder, tmp_path):
    adapter = tiny.write_lora(tmp_path / "chat")
    template = "{% for m in messages %}{{ m.content }}?{% endfor %}"
    settings = {"eos_token": "<|turn|>", "chat_template": template}
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    (adapter / "generation_config.json").write_text('{"eos_token_id": [70, 9999]}')
    with umbel.load(llama_folder, lora={"chat": adapter}) as lm:
        assert lm.adapters["chat"].eos_token_ids == (tiny.EOS, 70, tiny.TURN)
        assert lm.encode(HI, adapter="chat") == lm.encode("Hi?") != lm.encode(HI)
        own = [{"adapter": "chat"}, {}]
        both = lm.generate([HI, HI], per_prompt=own, logit_bias={tiny.TURN: 99}, max_tokens=3)
        assert [each.completions[0].finish_reason for each in both] == ["stop", "length"]
    with umbel.load(llama_folder, lora={"chat": adapter}, chat_template=tiny.CHAT_TEMPLATE) as lm:
        assert lm.encode(HI, adapter="chat") == lm.encode(HI)


def test_bad_names(lm, loras):
    for name in "c", str(loras["a"]):  # a path is no name
        with pytest.raises(umbel.OptionError, match=r"adapter=.* one of \['a', 'b'\]"):
            lm.generate("a", adapter=name)
    with pytest.raises(umbel.OptionError, match="Prompt 1: adapter='c'"):
        lm.generate(["a", "b"], per_prompt=[{}, {"adapter": "c"}])
    for name, words in ("c", "not the name"), (None, "name=None"):
        with pytest.raises(umbel.OptionError, match=words):
            lm.unload_adapter(name)
    for name, words in ("a", "is taken"), ("", "name=''"), ("a\nb", "printable"), (3, "name=3"):
        with pytest.raises(umbel.OptionError, match=words):
            lm.load_adapter(loras["b"], name)
    with pytest.raises(umbel.OptionError, match="source=3"):
        lm.load_adapter(3, "c")
    assert [each.rank for each in lm.adapters.values()] == [3, 20]


def refusal(lm, folder):
    before = lm.adapters, lm.generate("Once", max_tokens=4).completions
    with pytest.raises(umbel.CheckpointError) as caught:
        lm.load_adapter(folder, "bad")
    assert (lm.adapters, lm.generate("Once", max_tokens=4).completions) == before
    return str(caught.value)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (llama_like(), "does not fit the model: the model has no layers.2"),
        (llama_like(num_hidden_layers=2), "has the shape (42, 75), and its change (36, 4)"),
        (gpt2(), "the model has no transformer.h.0"),
    ],
)
def test_an_adapter_for_another_base(lm, tmp_path, config, words):
    train(save(config, tmp_path / "base"), tmp_path / "lora", ALL)
    assert words in refusal(lm, tmp_path / "lora")


def test_an_adapter_for_a_base_with_fewer_layers_of_the_same_size(llama_folder, lm, tmp_path):
    shallow = transformers.AutoModelForCausalLM.from_pretrained(llama_folder, num_hidden_layers=1)
    train(shallow, tmp_path / "shallow", {"target_modules": ["q_proj"]})
    assert "it lacks layers.1.self_attn.q_proj.weight" in refusal(lm, tmp_path / "shallow")
    settings = {"target_modules": ["q_proj"], "layers_to_transform": [0]}
    train(oracle.load(llama_folder), tmp_path / "first", settings)
    assert lm.load_adapter(tmp_path / "first", "first").rank == 4


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (ALL | {"use_dora": True}, "use_dora"),
        (ALL | {"modules_to_save": ["norm"]}, "modules_to_save"),
        (ALL | {"trainable_token_indices": [5]}, "trainable_token_indices"),
        (ALL | {"lora_bias": True}, "lora_bias"),
        ({"target_modules": ["embed_tokens"]}, "LoRA on the embedding"),
    ],
)
def test_what_only_merging_can_honour_is_named(llama_folder, lm, tmp_path, settings, words):
    train(oracle.load(llama_folder), tmp_path, settings)
    said = refusal(lm, tmp_path)
    assert words in said
    assert "Merge it" in said


def test_lora_on_experts_is_named(tmp_path):
    base = save(EXPERTS["mixtral"], tmp_path / "base")
    train(base, tmp_path / "lora", {"target_modules": [], "target_parameters": ["down_proj"]})
    with umbel.load(tmp_path / "base") as lm:
        assert "a change to the experts" in refusal(lm, tmp_path / "lora")


def test_damaged_files(lm, tmp_path):
    assert "has no adapter_config.json" in refusal(lm, tmp_path)
    path = tiny.write_lora(tmp_path) / "adapter_model.safetensors"
    save_file({name: each * np.nan for name, each in load_file(path).items()}, path)
    assert "NaN" in refusal(lm, tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    assert "cut off" in refusal(lm, tmp_path)
    path.unlink()
    assert "adapter_model.safetensors" in refusal(lm, tmp_path)


def test_models_that_cannot_take_one_say_why(llama_folder, loras):
    with pytest.raises(umbel.OptionError, match=r"runs through transformers.*adapter="):
        umbel.load(llama_folder, backend="transformers", lora=loras)
    module, tokenizer = oracle.load(llama_folder), str(llama_folder)
    with pytest.raises(umbel.OptionError, match=r"lora is for umbel.load"):
        umbel.from_torch(module, tokenizer, lora=loras)
    with umbel.from_torch(module, tokenizer) as lm, pytest.raises(umbel.OptionError, match="PEFT"):
        lm.load_adapter(loras["a"], "a")
