"""Each architecture in a GGUF file, against the model of transformers that it was written from."""

from copy import deepcopy
from functools import cache

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import umbel
from tests.checkpoints.test_family_adapters import everything
from tests.pytorch.test_tensor_parallel import assert_shards_add_up
from tests.support import oracle, tiny
from tests.support.gguf_files import Type, blocks_of, converted, is_matrix
from tests.support.gguf_models import MODELS, assert_packed, like, scaled
from tests.support.hub_models import IDS, assert_same, randomise
from tests.support.lora import train
from tests.support.refusals import refusal
from umbel.checkpoints.checkpoint import open_checkpoint
from umbel.jobs.fingerprint import fingerprint
from umbel.model.quantised import Quantised
from umbel.model.weights import convert
from umbel.options import LoadOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SMALL = {"threads": 1, "cache_memory": "4MB"}


def built(config):
    eager = {"attn_implementation": "eager"}  # the default leaves out the cap on scores
    return randomise(oracle.auto_class(config).from_config(deepcopy(config), **eager)).eval()


@cache
def model_of(name):
    if name not in MODELS:
        pytest.skip("transformers is too old for it")
    return built(MODELS[name])


def contents_of(name):
    return converted(model_of(name), name.partition(",")[0])


def weights_of(path):
    weights = open_checkpoint(str(path), LoadOptions()).weights
    return {name: convert(tensor.whole(), "float32") for name, tensor in weights.items()}


def assert_same_weights(path, other):
    ours, expected = weights_of(path), weights_of(other)
    assert ours.keys() == expected.keys()
    for name, values in expected.items():
        assert_array_equal(ours[name], values, name)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("name", MODELS)
def test_every_architecture(path, name):
    assert_same(umbel.load(contents_of(name).write(path), **SMALL), model_of(name))


@pytest.mark.parametrize("name", MODELS)
def test_every_matrix_keeps_its_blocks(path, name):
    contents = contents_of(name)
    weights = assert_packed(contents.write(path, Type.Q8_0)).weights.values()
    matrices = {n: t for n, t in contents.tensors.items() if is_matrix(n, t)}
    kept = sum(np.prod(tensor.shape) for tensor in weights if isinstance(tensor, Quantised))
    assert kept == sum(tensor.size for tensor in matrices.values())
    for own, tensor in matrices.items():
        contents.tensors[own] = gguf.dequantize(blocks_of(tensor, Type.Q8_0), Type.Q8_0)
    assert_same_weights(path, contents.write(path.with_name("floats.gguf")))


@pytest.mark.parametrize(
    "name", ["gpt2", "gptneox", "llama", "phi3", "gemma3", "qwen35moe", "gpt-oss", "lfm2"]
)
def test_an_adapter_merges(path, name):
    contents_of(name).write(path)
    base, adapter = deepcopy(model_of(name)), path.with_name("lora")
    settings = {"target_modules": "all-linear"} if name == "gpt2" else everything(base)
    tuned = train(base, adapter, settings)
    assert_same(umbel.load(path, adapter=adapter, **SMALL), tuned)


def test_an_adapter_widens_only_what_it_changes(path):
    contents_of("llama").write(path, Type.Q8_0)
    train(deepcopy(model_of("llama")), path.with_name("lora"), {"target_modules": ["q_proj"]})
    weights = open_checkpoint(str(path), LoadOptions(adapter=str(path.with_name("lora")))).weights
    matrices = {name: tensor for name, tensor in weights.items() if len(tensor.shape) > 1}
    assert [n for n, t in matrices.items() if not isinstance(t, Quantised)] == [
        "0.query",
        "1.query",
    ]


def test_gains_are_the_files_own_to_the_last_bit(path):
    contents = contents_of("gemma3")
    stored = np.float32([*np.linspace(-3, 3, 26), -1, -0.999999, 1e-9, 3e-7, 700.3, -255.1]) + 1
    contents.tensors["output_norm.weight"] = stored
    assert_array_equal(weights_of(contents.write(path))["final_norm"], stored)


def joined(contents, whole, parts, axis=0):
    for layer in range(contents.keys["block_count"]):
        for leaf in "weight", "bias":
            names = [f"blk.{layer}.{part}.{leaf}" for part in parts]
            if all(name in contents.tensors for name in names):
                values = [contents.tensors.pop(name) for name in names]
                contents.tensors[f"blk.{layer}.{whole}.{leaf}"] = np.concatenate(values, axis)


@pytest.mark.parametrize("name", ["llama", "qwen35moe", "gemma4, experts"])
def test_fused_tensors(path, name):
    contents = contents_of(name)
    apart = contents.write(path.with_name("apart.gguf"), Type.Q8_0)
    joined(contents, "attn_qkv_gate", ["attn_qkv", "attn_gate"])
    joined(contents, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])
    joined(contents, "attn_qkv", ["attn_q", "attn_k", "attn_v"])
    joined(contents, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1)
    assert_packed(contents.write(path, Type.Q8_0))
    assert_same_weights(path, apart)


def test_early_files_of_mixtral(path):
    contents = contents_of("llama, mixtral")
    stacked = contents.write(path.with_name("stacked.gguf"), Type.Q8_0)
    for name in [name for name in contents.tensors if "_exps" in name]:
        for index, expert in enumerate(contents.tensors.pop(name)):
            contents.tensors[name.replace("_exps", f".{index}")] = expert
    assert_packed(contents.write(path, Type.Q8_0))
    assert_same_weights(path, stacked)


def test_layers_that_guess_further_tokens(path):
    contents = contents_of("qwen35")
    last = {n.replace("blk.3", "blk.4"): t for n, t in contents.tensors.items() if "blk.3" in n}
    contents.tensors |= last | {"blk.4.nextn.enorm.weight": np.ones(32, np.float32)}
    contents.keys |= {"block_count": 5, "nextn_predict_layers": 1}
    assert_same(umbel.load(contents.write(path), **SMALL), model_of("qwen35"))


def renamed(names, changes):
    for old, new in changes.items():
        names = {name.replace(old, new): value for name, value in names.items()}
    return names


TOWERS = dict.fromkeys(("v.blk.0.attn_q.weight", "a.conv.bias", "mm.0.weight", "mtp.fc.weight"))
# The architecture, and what becomes of the names of keys and of tensors.
OLLAMA = {
    "gemma3": ("gemma3", {"freq_base_swa": "local.freq_base"}, {}),
    "gemma4, experts": ("gemma4", {}, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}),
    "mistral3": (
        "mistral3",
        {
            "yarn_beta": "beta",
            "yarn_log_multiplier": "mscale_all_dim",
            "attention.temperature_scale": "rope.scaling_beta",
        },
        {},
    ),
    "olmo2, olmo3": ("olmo3", {}, {}),
    "qwen35": ("qwen35", {}, {"ssm_dt.bias": "ssm_dt"}),
    "lfm2": ("lfm2", {}, {"token_embd_norm": "output_norm"}),
}


@pytest.mark.parametrize("name", OLLAMA)
def test_as_ollama_writes_it(path, name):
    contents = contents_of(name)
    contents.architecture, keys, tensors = OLLAMA[name]
    contents.keys = renamed(contents.keys, keys) | {"vision.block_count": 1}
    contents.tensors = renamed(contents.tensors, tensors) | dict.fromkeys(TOWERS, np.ones(3, "f4"))
    if name == "qwen35":
        contents.keys["attention.head_count_kv"] = [0, 0, 0, 2]
    assert_same(umbel.load(contents.write(path), **SMALL), model_of(name))


def test_ollama_leaves_out_gemmas_scaling(path):
    full, near = {"rope_type": "linear", "factor": 8.0}, {"rope_type": "default"}
    ropes = {"full_attention": full | {"rope_theta": 1e6}, "sliding_attention": near}
    sizes = {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 6}
    model = built(like("gemma3_text", rope_parameters=ropes, sliding_window=9, **sizes))
    contents = converted(model, "gemma3")
    kept = {key: value for key, value in contents.keys.items() if "rope" not in key}
    contents.keys = kept | {"vision.block_count": 1, "attention.layer_norm_rms_epsilon": None}
    assert_same(umbel.load(contents.write(path), **SMALL), model)


def test_ollamas_first_gpt_oss(path):
    """It has the published checkpoint's fused experts, and its order of bits as the type 4."""
    contents, model = contents_of("gpt-oss"), deepcopy(model_of("gpt-oss"))
    rng, tensors = np.random.default_rng(0), contents.tensors
    numbers = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for index, layer in enumerate(model.model.layers):
        for role in "gate_up", "down":
            weight, name = (
                getattr(layer.mlp.experts, f"{role}_proj"),
                f"blk.{index}.ffn_{role}_exps",
            )
            experts, inputs, outputs = weight.shape
            codes = rng.integers(16, size=(experts, outputs, inputs // 32, 32), dtype=np.uint8)
            scales = rng.integers(122, 125, size=(*codes.shape[:-1], 1), dtype=np.uint8)
            values = (numbers[codes] * 2.0 ** (scales - 127.0)).reshape(experts, outputs, inputs)
            weight.data.numpy()[:] = values.swapaxes(1, 2)
            blocks = np.concatenate([scales, codes[..., ::2] | codes[..., 1::2] << 4], -1)
            tensors[f"{name}.weight"] = blocks.reshape(experts, outputs, -1), Type.MXFP4
            tensors[f"{name}.bias"] = getattr(layer.mlp.experts, f"{role}_proj_bias").data.numpy()
    joined(contents, "attn_qkv", ["attn_q", "attn_k", "attn_v"])
    kept = {n: t for n, t in tensors.items() if "n_gate_exps" not in n and "n_up_exps" not in n}
    names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"}
    contents.architecture, contents.tensors = "gptoss", renamed(kept, names)
    contents.keys |= {"rope.scaling.type": None, "rope.scaling.original_context_length": 0}
    data = bytearray(contents.write(path).read_bytes())
    for name in (name.encode() for name in contents.tensors if name.endswith("_exps.weight")):
        data[data.index(name) + len(name) + 4 + 3 * 8] = 4
    path.write_bytes(data)
    assert_packed(path)
    assert_same(umbel.load(path, dtype="float32", **SMALL), model)


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({"attention_factor": 1.5}, {"rope.scaling.attn_factor": 1.5}),
        ({"attention_factor": 1.5}, {"rope.scaling.yarn_attn_factor": 1.5}),
        ({}, {"rope.scaling.yarn_attn_factor": 0.87}),
        ({"truncate": False}, {"rope.scaling.yarn_truncate": False}),
        ({"beta_slow": 3.0}, {"rope.scaling.yarn_beta_slow": 3.0}),
    ],
)
def test_yarn(path, settings, keys):
    contents = converted(model := built(scaled("llama", "yarn", **settings)), "llama")
    contents.keys |= keys
    assert_same(umbel.load(contents.write(path), **SMALL), model)


def test_a_window_in_llamas_architecture(path):
    model = built(like("mistral", sliding_window=9))
    assert_same(umbel.load(converted(model, "llama").write(path), **SMALL), model)


@pytest.mark.parametrize(("name", "length"), [("phi3, longrope", 300), ("llama, llama3", 400)])
def test_the_context_ends_where_the_arithmetic_changes(path, name, length):
    assert umbel.load(contents_of(name).write(path), **SMALL).info.context_length == length


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "attention.causal", False),
        ("llama", "attention.max_alibi_bias", 8.0),
        ("llama", "logit_scale", 2.0),
        ("llama", "attention.value_length", 4),
        ("llama", "attention.head_count", [4, 2]),
        ("llama", "attention.head_count_kv", [2, 2, 2]),
        ("llama", "attention.rope_pattern", [True, False]),
        ("llama", "rope.scaling.type", "dynamic"),
        ("llama", "rope.scaling.type", "longrope"),
        ("llama", "rope.dimension_count", 4),
        ("phi3", "rope.dimension_count", 400),
        ("llama", "block_count", "2"),
        ("llama", "block_count", 2**31),
        ("llama", "block_count", None),
        ("llama", "embedding_length", 32.0),
        ("llama", "context_length", [1]),
        ("llama", "rope.freq_base", True),
        ("llama, mixtral", "expert_gating_func", 2),
        ("llama, mixtral", "expert_weights_norm", False),
        ("granite", "rope.scaling.finetuned", False),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gpt-oss", "rope.freq_base_swa", 7.0),
        ("lfm2", "attention.sliding_window", 9),
    ],
)
def test_a_key_is_refused_by_name(path, name, key, value):
    contents = contents_of(name)
    contents.keys[key] = value
    assert key in refusal(contents.write(path))


@pytest.mark.parametrize(
    ("general", "tensors", "words"),
    [
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({"general.type": "mmproj"}, {}, "tower for images"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version"),
        ({}, {"token_embd.weight": None}, "not a whole model"),
        ({}, {"blk.1.attn_k.weight": None}, "lack layers.1.self_attn.k_proj.weight"),
        ({}, {"blk.0.attn_q.weight": (5, 32)}, "blk.0.attn_q.weight has the shape (5, 32)"),
        ({}, {"blk.0.attn_q.scale": (1,)}, "no place for the tensor 'blk.0.attn_q.scale'"),
        ({}, {"blk.2.attn_norm.weight": (32,)}, "no place for the tensor 'blk.2.attn_norm.weight'"),
        ({}, {"blk.0.attn_qkv.weight": (64, 32)}, "no place for the tensor 'blk.0.attn_qkv"),
    ],
)
def test_what_is_not_a_whole_model(path, general, tensors, words):
    contents = contents_of("llama")
    contents.general = general
    for name, shape in tensors.items():
        contents.tensors.pop(name, None)
        contents.tensors |= {name: np.ones(shape, np.float32)} if shape else {}
    assert words in refusal(contents.write(path))


@pytest.mark.parametrize(("name", "words"), [("mamba", "'mamba' of"), ("clip", "tower")])
def test_other_architectures(path, name, words):
    contents = contents_of("llama")
    contents.architecture = name
    assert words in refusal(contents.write(path))


def test_the_other_back_ends(path):
    contents_of("qwen35").write(path)
    assert_same(umbel.load(path, backend="torch", device="cpu", **SMALL), model_of("qwen35"))
    assert "GGUF" in refusal(path, umbel.OptionError, backend="transformers")


@pytest.mark.parametrize("name", ["gpt2", "granitemoe"])
def test_quantised_shards_add_up(path, name):
    assert_shards_add_up(contents_of(name).write(path, Type.Q8_0), 2)


def test_what_a_user_is_told(path):
    lm = umbel.load(contents_of("granitemoe").write(path, Type.Q8_0), **SMALL)
    info = lm.info
    assert (info.family, info.checkpoint_dtype) == ("granitemoe", "q8_0")
    assert (info.parameters, info.folder) == (
        model_of("granitemoe").num_parameters(),
        str(path.parent),
    )
    assert (info.has_chat_template, info.eos_token_ids) == (True, (tiny.EOS,))
    assert len(lm.generate(IDS, max_tokens=3, ignore_eos=True).completions[0].tokens) == 3


def test_a_fingerprint_follows_the_contents(path):
    def hashed(path):
        with umbel.load(contents.write(path, Type.Q8_0), **SMALL) as lm:
            return fingerprint(lm.info, {}, version_1=True)["model"]

    contents = contents_of("llama, llama3")
    seen = [hashed(path)]
    contents.general["general.name"] = "another"
    assert hashed(path.with_name("blob")) == seen[0]
    for name in "blk.1.attn_k.weight", "rope_freqs.weight":
        contents.tensors[name] = contents.tensors[name] * 2
        seen.append(hashed(path))
    contents.keys["rope.freq_base"] += 1
    assert len({*seen, hashed(path)}) == 4
