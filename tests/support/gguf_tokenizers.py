"""GGUF files for the tests of tokenizers and names, and texts that are hard to split."""

import random
import sys
import unicodedata
from collections import defaultdict
from functools import cache

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from tests.support import tiny
from tests.support.gguf_files import Contents

_COMMON = [
    *"abcXYZ019 \n\r\t'/.,$+<=>^~|`_-▁ſ\x85\x1c\xa0\u3000\u180e\ufeff\0\x0b\ufffd猫éЖ🦉",  # noqa: RUF001
    *("  ", "'s", "'LL", "'Re", " the", "Hello", "12345", "\n\n", " " * 40, "\n" * 40),
]


def write(path, general=None, architecture="llama", parts=1, **tokenizer):
    """A model of one layer. `tokenizer` changes the keys of tiny's, and None drops one."""
    keys = {"block_count": 1, "context_length": 320, "embedding_length": 8}
    keys |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    square = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    shapes = {f"blk.0.{name}": (8, 8) for name in square}
    shapes |= dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"), 8)
    shapes["token_embd"] = len(tokenizer.get("tokens") or range(tiny.VOCAB)), 8
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": rng.normal(size=s).astype("f4") for name, s in shapes.items()}
    own = {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    contents = Contents(architecture, keys, tensors, own | (general or {}))
    return contents.write(path, split_max_tensors=-(-len(tensors) // parts) * (parts > 1))


@cache
def _categories():
    characters = defaultdict(list)
    for character in map(chr, range(sys.maxunicode + 1)):
        characters[unicodedata.category(character)].append(character)
    del characters["Cs"], characters["Cn"]  # libraries differ in which version of Unicode they know
    return list(characters.values())


def any_texts(count):
    """Each of Unicode's categories is as likely as any other."""
    rng = random.Random(0)

    def piece():
        return rng.choice(_COMMON if rng.random() < 0.6 else rng.choice(_categories()))

    return ["".join(piece() for _ in range(rng.randrange(1, 9))) for _ in range(count)]


def every_pair():
    """Any two bytes merge, so the ids show where a text was split. No merge makes Hello."""
    alphabet = sorted(ByteLevel.alphabet())
    pairs = [(left, right) for left in alphabet for right in alphabet]
    random.Random(0).shuffle(pairs)
    tokens = ["<s>", "</s>", "Hello", *alphabet, *map("".join, pairs)]
    types = [3, 3] + [1] * (len(tokens) - 2)
    return {"tokens": tokens, "merges": list(map(" ".join, pairs)), "token_type": types}
