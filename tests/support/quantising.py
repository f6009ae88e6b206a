"""Writes quantised checkpoints from random codes, a bit at a time, and knows their values."""

import re
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny

RANDOM = np.random.default_rng(0)
MATRICES = r"(layers|\.h)\.\d+\..*(proj\w*|w[123]|c_attn|c_fc|dense\w*|key_value)\.weight"


def packed(codes, bits):
    """Along each row, lowest bit first, in words of 32 bits."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32)


def _scales(shape, size, dtype):
    return torch.tensor(RANDOM.uniform(size / 2, size, shape)).to(dtype)


@dataclass
class Integers:
    method: str  # or a format of compressed-tensors
    bits: int = 4
    group: int = 32
    symmetric: bool = True
    shuffled: bool = False
    scale_dtype: torch.dtype = torch.float16
    size: float = 1.0

    def config(self):
        sizes = {"bits": self.bits, "group_size": self.group}
        if self.method == "awq":
            return {"quant_method": "awq", "version": "GEMM", **sizes}
        if "gptq" in self.method:
            own = {"sym": self.symmetric, "desc_act": self.shuffled}
            return {"quant_method": "gptq", "checkpoint_format": self.method, **sizes, **own}
        weights = {"num_bits": self.bits, "symmetric": self.symmetric, "group_size": self.group}
        weights["strategy"] = "group" if self.group > 0 else "channel"
        return compressed(self.method, **weights, actorder="group" if self.shuffled else None)

    def matrix(self, outputs, inputs):
        """Its values in float32, and its tensors by the last part of their names."""
        groups = np.arange(inputs) // (self.group if self.group > 0 else inputs)
        grid, levels = (outputs, groups[-1] + 1), 1 << self.bits
        groups = RANDOM.permutation(groups) if self.shuffled else groups
        codes = RANDOM.integers(levels, size=(outputs, inputs))
        zeros = np.full(grid, levels // 2) if self.symmetric else RANDOM.integers(levels, size=grid)
        scales = _scales(grid, self.size * 0.5 / levels, self.scale_dtype)
        values = torch.tensor(
            np.float32(codes - zeros[:, groups]) * scales.float().numpy()[:, groups]
        )
        return values, self._tensors(codes, zeros, scales, groups.astype(np.int32))

    def _tensors(self, codes, zeros, scales, groups):
        bits, middle = self.bits, 1 << self.bits - 1
        if self.method == "awq":
            order = np.arange(len(codes)).reshape(-1, 4, 2).swapaxes(1, 2).ravel()
            words = {"qweight": packed(codes[order].T, 4), "qzeros": packed(zeros[order].T, 4)}
            return words | {"scales": scales.T}
        if "gptq" in self.method:
            zeros = packed(zeros.T - (self.method == "gptq"), bits)
            words = {"qweight": packed(codes, bits).T, "qzeros": zeros}
            return words | {"scales": scales.T, "g_idx": groups}
        if self.method == "pack-quantized":
            tensors = {"weight_packed": packed(codes, bits), "weight_shape": np.array(codes.shape)}
            zeros = packed(zeros.T, bits).T
        else:
            tensors, zeros = {"weight": np.int8(codes - middle)}, np.int8(zeros - middle)
        tensors |= {} if self.symmetric else {"weight_zero_point": zeros}
        return (
            tensors | {"weight_scale": scales} | ({"weight_g_idx": groups} if self.shuffled else {})
        )


@dataclass
class Floats:
    settings: dict
    tile: tuple = (10**6, 10**6)
    scale: str = "weight_scale"
    scale_dtype: torch.dtype = torch.float32

    def config(self):
        return self.settings

    def matrix(self, *shape):
        codes = torch.tensor(RANDOM.normal(0, 100, shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        down, across = (np.arange(size) // n for size, n in zip(shape[-2:], self.tile, strict=True))
        scales = _scales((*shape[:-2], down[-1] + 1, across[-1] + 1), 0.002, self.scale_dtype)
        values = codes.float() * torch.tensor(scales.float().numpy()[..., down, :][..., across])
        scales = scales.reshape(()) if scales.numel() == 1 else scales
        return values, {"weight": codes, self.scale: scales, "input_scale": torch.tensor(0.5)}


def compressed(name, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": name, "config_groups": groups}


def quantise(folder, into, scheme, *, transposed=False):
    """Gives `folder`'s matrices new values, and writes the same model quantised in `into`."""
    plain, tensors = load_file(folder / "model.safetensors"), {}
    for name, weight in plain.items():
        if re.search(MATRICES, name) and weight.ndim == 2:
            values, parts = scheme.matrix(*weight.shape[:: -1 if transposed else 1])
            plain[name] = (values.T if transposed else values).contiguous()
            tensors |= {name.removesuffix("weight") + part: t for part, t in parts.items()}
        else:
            tensors[name] = weight
    into.mkdir()
    for file in folder.glob("*.json"):
        (into / file.name).write_bytes(file.read_bytes())
    save_tensors(plain, folder)
    save_tensors(tensors, into)
    tiny.edit_json(into / "config.json", quantization_config=scheme.config())
    return into


def save_tensors(tensors, folder):
    own = {name: torch.as_tensor(t).clone().contiguous() for name, t in tensors.items()}
    save_file(own, folder / "model.safetensors", {"format": "pt"})
