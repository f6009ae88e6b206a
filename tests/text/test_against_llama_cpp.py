"""GGUF tokenizers against llama.cpp's ids. Each known difference is left out by its cause."""

import json
import random
import subprocess
from pathlib import Path
from unicodedata import category, normalize

import pytest

from benchmarks import install
from tests.support import gguf_tokenizers
from umbel.checkpoints.gguf.reader import read_gguf
from umbel.checkpoints.gguf.splitting import RULES
from umbel.checkpoints.gguf.tokenizer import read_tokenizer
from umbel.checkpoints.gguf.vocabulary import token_ids
from umbel.checkpoints.named_tokenizers import open_tokenizer

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore:.*how its tokenizer splits")]

WITH_EXPECTED_IDS = [
    *("command-r", "deepseek-coder", "gemma-4", "gpt-2", "llama-bpe", "llama-spm"),
    *("mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]


def has_case_beyond_ascii(character):
    return not character.isascii() and category(character) in ("Lu", "Ll", "Lt")


def is_space_beyond_ascii(character):
    return character.isspace() and character not in " \t\n\v\f\r"


# Characters that llama.cpp treats otherwise than the model's own tokenizer does.
DIFFERENCES = {
    **dict.fromkeys(("tekken", "pixtral", "gpt-4o", "llama4", "kanana2"), has_case_beyond_ascii),
    **dict.fromkeys(("deepseek-coder", "phi-3"), is_space_beyond_ascii),
}


@pytest.fixture(scope="module")
def llama_cpp():
    script = Path(gguf_tokenizers.__file__).with_name("llama_cpp_tokenizer.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([install.python("llama.cpp"), "-P", script], **pipes) as process:

        def ask(path, overrides, texts):
            print(json.dumps([str(path), overrides, texts]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


@pytest.fixture(scope="module")
def pairs_file(tmp_path_factory):
    keys = gguf_tokenizers.every_pair()
    return gguf_tokenizers.write(tmp_path_factory.mktemp("pairs") / "pairs.gguf", **keys)


def vocabulary_file(name):
    return install.gguf_converter().with_name("models") / f"ggml-vocab-{name}.gguf"


def assert_agrees(llama_cpp, name, path, overrides, count):
    metadata = read_gguf(path).metadata | overrides
    tokenizer = read_tokenizer(metadata, path).tokenizer
    differs = DIFFERENCES.get(name, lambda _: False)
    texts = [
        "".join(c for c in text if not differs(c)) for text in gguf_tokenizers.any_texts(count)
    ]
    rng, marks = random.Random(0), list(tokenizer.special_tokens.values())
    texts += [f"a{rng.choice(texts)}{rng.choice(marks)}{rng.choice(texts)}" for _ in range(200)]
    expected, ends = llama_cpp(path, overrides, texts)
    assert [t for t, ids in zip(texts, expected, strict=True) if tokenizer.encode(t) != ids] == []
    ours = set(token_ids(metadata, path).eos_token_id)
    assert ours == {i for i in ends if i in ours or tokenizer.token_text(i) != "</s>"}


@pytest.mark.parametrize("name", WITH_EXPECTED_IDS)
def test_real_vocabularies(llama_cpp, name):
    path = vocabulary_file(name)
    assert_agrees(llama_cpp, name, path, {}, 3000)
    tokenizer = open_tokenizer(str(path)).tokenizer
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{path}.out").read_text().splitlines()
    for text, ids in zip(texts[: len(lines)], lines, strict=True):
        assert tokenizer.encode_marked([text]) == list(map(int, ids.split()))


@pytest.mark.parametrize("name", RULES)
def test_every_splitting_rule(llama_cpp, pairs_file, name):
    assert_agrees(llama_cpp, name, pairs_file, {"tokenizer.ggml.pre": name}, 1000)


def test_a_file_that_names_no_rule_splits_as_its_architectures_own_tokenizer():
    ours = open_tokenizer(str(vocabulary_file("gpt-neox"))).tokenizer
    own = open_tokenizer("EleutherAI/pythia-70m").tokenizer
    texts = [normalize("NFC", text) for text in gguf_tokenizers.any_texts(3000)]
    assert [text for text in texts if ours.encode(text) != own.encode(text)] == []
