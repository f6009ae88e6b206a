"""The role of each tensor in a model that its author named by hand."""

import re
from collections.abc import Mapping
from pathlib import Path

from umbel.checkpoints.files import some
from umbel.checkpoints.naming import bare_name, check_readable
from umbel.errors import CheckpointError
from umbel.model.weights import Tensor

_BUFFER = re.compile(r"rope|rotary|freq|mask|tril|(^|[._])(cos|sin)($|[._])")
_LEAF = re.compile(r"\.(weights?|w|gain|gamma|g|scale|matrix)$")

# The patterns see a name in lower case, without its leaf and its underscores.
_NORM = r"(?:rms|layer)?(?:ln|norm|rms)"
_ATTENTION = r"(?:.*(?:attn|attention|mha|mhsa).*\.)?"
_MLP = r"(?:.*(?:ff|feedforward|mlp|swiglu).*\.)?"
_PROJECTION = r"(?:proj|projection|linear)?(?:weight)?"
_IN_A_LAYER = {  # by the number of dimensions
    1: {
        "attention_norm": rf"{_NORM}1|(?:attn|attention|input){_NORM}",
        "mlp_norm": rf"{_NORM}2|(?:ffn?|mlp|feedforward){_NORM}",
    },
    2: {
        "query": rf"{_ATTENTION}w?(?:q|query){_PROJECTION}",
        "key": rf"{_ATTENTION}w?(?:k|key){_PROJECTION}",
        "value": rf"{_ATTENTION}w?(?:v|value){_PROJECTION}",
        "qkv": rf"{_ATTENTION}w?qkv{_PROJECTION}",
        "attention_out": rf"{_ATTENTION}w?(?:o|out|output){_PROJECTION}",
        **{f"w{n}": rf"{_MLP}(?:w|fc|linear){n}(?:weight)?" for n in "123"},
        **{role: rf"{_MLP}w?{role}{_PROJECTION}" for role in ("gate", "up", "down")},
    },
}
_OUTSIDE = {
    1: {"final_norm": rf"(?:.*\.)?(?:final|output|out)?{_NORM}(?:final|f|out)?"},
    2: {
        "embedding": r"(?:.*\.)?(?:wte|(?:token|tok|input)?emb(?:ed|edding)?s?(?:tokens|matrix)?)",
        "head": r"(?:.*\.)?(?:(?:lm)?head|unembed(?:ding)?|(?:out|output|final)"
        r"(?:head|linear|layer|proj|projection|embeddings?)?)",
    },
}


def by_role(tensors: Mapping[str, Tensor], origin: Path) -> dict[str, Tensor]:
    """Under the names of `Architecture.parameters`, each with .weight after it."""
    found: dict[str, Tensor] = {}
    claims: dict[str | None, list[str]] = {}
    for name, tensor in tensors.items():
        role = _role(bare_name(name).lower(), len(tensor.shape))
        if role or not _BUFFER.search(name.lower()):
            claims.setdefault(role, []).append(name)
        if role:
            check_readable(name, tensor, origin)
            found[role] = tensor
    if unclear := [n for role, names in claims.items() for n in names if not role or names[1:]]:
        raise _unclear(origin, some(unclear, 6), "Umbel knows the names in docs/models.md")
    for name in [name for name in found if name.endswith(".qkv")]:
        layer, fused = name.removesuffix("qkv"), found.pop(name)
        if fused.shape[0] % 3 or any(layer + role in found for role in ("query", "key", "value")):
            raise _unclear(origin, claims[name][0], "It should be queries, keys and values alone")
        for index, role in enumerate(("query", "key", "value")):
            found[layer + role] = fused.rows(index * fused.shape[0] // 3, fused.shape[0] // 3)
    for layer in {name.removesuffix("w1") for name in found if name.endswith(".w1")}:
        _name_mlp(found, layer, origin)
    return {f"{role}.weight": tensor for role, tensor in found.items()}


def _role(name: str, dimensions: int) -> str | None:
    name = _LEAF.sub("", name).replace("_", "")
    layer = re.fullmatch(r".*?\.(\d{1,9})\.(.*)", name)
    for role, pattern in (_IN_A_LAYER if layer else _OUTSIDE).get(dimensions, {}).items():
        if re.fullmatch(pattern, layer[2] if layer else name):
            return f"{int(layer[1])}.{role}" if layer else role
    return None


def _name_mlp(found: dict[str, Tensor], layer: str, origin: Path) -> None:
    """w1 comes first. Of w2 and w3, the one with its shape is the other way in."""
    w1, w2, w3 = (found.get(f"{layer}w{number}") for number in "123")
    roles = {"w1": "up", "w2": "down"}
    if w1 and w2 and w3:
        if w1.shape[0] == w1.shape[1]:
            way_out = "With d_ff equal to d_model, name the three gate, up and down"
            raise _unclear(origin, f"w2 and w3 of layer {layer[:-1]}", way_out)
        swapped = w2.shape == w1.shape != w3.shape
        roles = {"w1": "gate", "w2": "up" if swapped else "down", "w3": "down" if swapped else "up"}
    for number, role in roles.items():
        if layer + number in found and layer + role not in found:
            found[layer + role] = found.pop(layer + number)


def _unclear(origin: Path, names: str, way_out: str) -> CheckpointError:
    return CheckpointError(f"Cannot tell the role of {names} in {origin}. {way_out}.")
