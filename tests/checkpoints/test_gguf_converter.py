"""Files that llama.cpp's own converter wrote, against transformers and against llama.cpp."""

import json

import numpy as np
import pytest

import umbel
from benchmarks import install
from tests.support import oracle, tiny
from tests.support.decoders import wrapped
from tests.support.gguf_models import MODELS, assert_packed, gemma
from tests.support.hub_models import IDS, assert_same, save

pytestmark = pytest.mark.large

# llama.cpp knows the two largest, which scale their scores in another way, by their depth.
CONFIGS = MODELS | {
    "gemma2, 27B": gemma("gemma2", 46, size=8),
    "gemma3, 27B": gemma("gemma3_text", 62, size=8),
}
WRAPPED = "gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl"
WAYS = {
    "plain": ["--outtype", "f32"],
    "fused": ["--outtype", "f32", "--fuse-qkv"],
    "split": ["--outtype", "q8_0", "--split-max-tensors", "7", "--no-tensor-first-split"],
}
FUSE_EXPERTS = "qwen35moe", "gemma4, experts"
LOGITS = """
import sys, json, numpy
from benchmarks.engines.llama_cpp import Engine
for folder in sys.argv[2:]:
    numpy.save(f"{folder}/logits.npy", Engine(folder, None, 1).logits(json.loads(sys.argv[1])))
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, commands = tmp_path_factory.mktemp("converted"), []
    for name, config in (CONFIGS | {f"whole {kind}": wrapped(kind) for kind in WRAPPED}).items():
        if name == "whole gemma3":  # a file can have no other
            config.text_config.query_pre_attn_scalar = config.text_config.head_dim
        save(config, folder := root / name)
        if name == "gptneox":  # the converter looks where transformers 4 had it
            tiny.edit_json(folder / "config.json", rotary_pct=0.5)
        for way, options in WAYS.items():
            (folder / way).mkdir()
            own = ["--model-name", "tiny"]  # llama.cpp wants certain tokens of a "phi3"
            own += ["--no-mtp"] * ("qwen35" in name.replace("_", ""))
            own += ["--fuse-gate-up-exps"] * (way == "fused" and name in FUSE_EXPERTS)
            out = f"{folder / way}/model.gguf"
            commands.append([str(folder), "--outfile", out, *options, *own])
    program = install.python("converters"), "-m", "tests.support.llama_cpp_converter"
    install.run(*program, install.gguf_converter(), json.dumps(commands), HF_HUB_OFFLINE="1")
    plain = [root / name / "plain" for name in CONFIGS]
    install.run(install.python("llama.cpp"), "-c", LOGITS, json.dumps(IDS), *plain)
    return root


@pytest.mark.parametrize("way", ["plain", "fused"])
@pytest.mark.parametrize("name", [*CONFIGS, *(f"whole {kind}" for kind in WRAPPED)])
def test_against_transformers(folders, name, way):
    # Over so many layers, transformers' own float32 drifts by more than the tolerance.
    dtype = "float64" if "27B" in name else "float32"
    assert_same(umbel.load(folders / name / way), oracle.load(folders / name, dtype))


@pytest.mark.parametrize("name", MODELS)
def test_quantised_parts(folders, name):
    assert_packed(folders / name / "split")


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "phi3"])
def test_against_llama_cpp(folders, name):
    """It leaves out Phi-3's window. Its cache is in float16, which can change a token's experts."""
    logits = np.load(folders / name / "plain/logits.npy")[:-1].astype(np.float64)
    expected = logits[np.arange(len(logits)), IDS[1:]] - np.logaddexp.reduce(logits, -1)
    result = umbel.load(folders / name / "plain").generate(IDS, max_tokens=1, prompt_logprobs=True)
    assert np.median(np.abs(result.prompt_logprobs[1:] - expected)) < 0.02
