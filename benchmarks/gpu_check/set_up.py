"""set_up.py DEVICE FOLDER SHAPE...: writes random models, and prints what it finds of the card.

It is a process of its own, so that it can be stopped, and leaves the card's memory free.
"""

import json
import sys
import time
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.shapes import SHAPES, Shape
from benchmarks.tiny import byte_tokenizer

_SPREAD = 0.02  # of a weight


def write(shape: Shape, folder: Path, device: str) -> None:
    """The file holds one layer under every layer's names, so the 8B takes 2.5 GB of disk. An
    engine copies each to the card, and so has as much to read as in a real model."""

    def random(*size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.bfloat16, device=device).normal_(0, _SPREAD).cpu()

    ones = torch.ones(shape.width, dtype=torch.bfloat16)
    layer = {name: random(*size) for name, size in shape.matrices.items()}
    layer |= {f"{name}_layernorm": ones for name in ("input", "post_attention")}
    weights = {
        f"model.layers.{i}.{name}.weight": tensor
        for i in range(shape.layers)
        for name, tensor in layer.items()
    }
    weights["model.embed_tokens.weight"] = random(shape.vocabulary, shape.width)
    if not shape.tied:
        weights["lm_head.weight"] = random(shape.vocabulary, shape.width)
    # Logits with a spread of 3, as trained models have, so that the filters have real work.
    weights["model.norm.weight"] = ones * (3 / (_SPREAD * shape.width**0.5))
    folder.mkdir()
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(shape.config))
    byte_tokenizer(shape.vocabulary).save(str(folder / "tokenizer.json"))


def bandwidth(device: str) -> float:
    """Bytes a second: the best of reading and of copying, at a size that no cache holds."""
    source = torch.ones(1 << (28 if device == "cuda" else 20), device=device)
    target, best = torch.empty_like(source), 0.0
    for passes, work in [(1, source.sum), (2, lambda: target.copy_(source))] * 3:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(20):
            work()
        torch.get_device_module(device).synchronize()
        best = max(best, 20 * passes * source.nbytes / (time.perf_counter() - start))
    return best


def facts(device: str) -> dict[str, Any]:
    wanted = "torch", "triton", "pytorch-triton", "transformers", "numpy"
    versions = {each.name: each.version for each in distributions() if each.name in wanted}
    card = {"name": "the CPU", "free_bytes": 2**62}
    if device == "cuda":
        major, minor = torch.cuda.get_device_capability()
        name = f"{torch.cuda.get_device_name()} (sm_{major}{minor})"
        card = {"name": name, "free_bytes": torch.cuda.mem_get_info()[0]}
        versions["CUDA"] = torch.version.cuda
    return card | {"bandwidth": bandwidth(device), "versions": versions}


if __name__ == "__main__":
    device, root, *names = sys.argv[1:]
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"There is no GPU: PyTorch {torch.__version__} finds no CUDA device.")
    found = facts(device)
    torch.manual_seed(0)
    for name in names:
        write(SHAPES[name], Path(root, name), device)
    print(json.dumps(found))
