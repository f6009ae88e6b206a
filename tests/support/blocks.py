"""Matrices of GGML's blocks, with every bit random but those that keep the scales modest."""

import gguf
import numpy as np

from tests.support import tiny
from tests.support.gguf_files import Contents
from tests.support.rig import tensor_of
from umbel.model.quantised import PACKED, Quantised

# Where a block has its float16s, and about the most that their integers multiply them by.
_HALVES = {
    "q4_0": ([0], 8),
    "q5_0": ([0], 16),
    "q5_1": ([0, 2], 32),
    "q8_0": ([0], 128),
    "q4_k": ([0, 2], 500),
    "q5_k": ([0, 2], 1000),
    "q6_k": ([208], 4000),
    "q2_k": ([80, 82], 30),
}
# Every type that is kept as it is, with the three of one product all unlike.
MIXED = {"attn_q": "q4_k", "attn_k": "q5_k", "attn_v": "q8_0", "attn_output": "q5_0"}
MIXED |= {"ffn_gate": "q4_0", "ffn_up": "mxfp4", "ffn_down": "q5_1", "token_embd": "q6_k"}


def kind_of(dtype):
    return gguf.GGMLQuantizationType[dtype.upper()]


def random_blocks(dtype, shape, rng, size=1.0):
    """Bytes for weights of this shape, of which the larger are about `size`."""
    weights, length = gguf.GGML_QUANT_SIZES[kind_of(dtype)]
    blocks = rng.integers(256, size=(np.prod(shape) // weights, length), dtype=np.uint8)
    if dtype == "mxfp4":
        blocks[:, 0] = np.log2(size) + rng.integers(123, 126, len(blocks))
    else:
        places, most = _HALVES[dtype]
        for at in places:
            scales = rng.uniform(-1, 1, (len(blocks), 1)) * size / most
            blocks[:, at : at + 2] = np.float16(scales).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def quantised(dtype, blocks):
    return Quantised.of(tensor_of(blocks, dtype))


def values_of(dtype, blocks):
    return gguf.dequantize(blocks, kind_of(dtype))


def mixed_llama(types=MIXED):
    """The contents of a GGUF file, as small as the blocks allow."""
    rng, vectors = np.random.default_rng(0), ("attn_norm", "ffn_norm")
    shapes = {"attn_q": (96, 256), "attn_k": (24, 256), "attn_v": (24, 256)}
    shapes |= {"attn_output": (256, 96), "ffn_gate": (64, 256), "ffn_up": (64, 256)}
    shapes |= {"ffn_down": (256, 64), "token_embd": (tiny.VOCAB, 256)}

    def tensor(role):
        if role not in shapes:
            return np.ones(256, np.float32)
        return random_blocks(types[role], shapes[role], rng, 0.1), kind_of(types[role])

    roles = {role: role for role in ("token_embd", "output_norm")}
    roles |= {f"blk.{i}.{r}": r for i in (0, 1) for r in (*shapes, *vectors) if r != "token_embd"}
    keys = {"block_count": 2, "embedding_length": 256, "context_length": tiny.CONTEXT}
    keys |= {"attention.head_count": 4, "attention.head_count_kv": 1, "attention.key_length": 24}
    return Contents("llama", keys, {f"{name}.weight": tensor(role) for name, role in roles.items()})


def write_for_layer(folder):
    """What tests/backends/layer.cpp reads. Returns its inputs, and the weights of each type."""
    rng = np.random.default_rng(0)
    (x := np.float32(rng.normal(size=(23, 768)))).tofile(folder / "x")
    blocks = {dtype: random_blocks(dtype, (131, 768), rng) for dtype in PACKED}
    for dtype, each in blocks.items():
        each.tofile(folder / dtype)
    return x, {dtype: values_of(dtype, each) for dtype, each in blocks.items()}


def assert_products(y, left, weights, bias=0):
    """An offset is multiplied apart, so what rounds is as large as a group's largest weight."""
    sizes = abs(weights).reshape(len(weights), -1, 32).max(-1).repeat(32, axis=1)
    bound = 1e-6 * (abs(left) @ sizes.T + abs(bias))
    assert (abs(y - (left @ np.float64(weights).T + bias)) <= bound).all()
