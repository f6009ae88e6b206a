"""A GGUF file's tensors under the hub's names and in its order, so that an adapter fits them."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from umbel.checkpoints.families.base import Family
from umbel.checkpoints.gguf.hparams import Hparams
from umbel.checkpoints.gguf.rope import DIVISORS
from umbel.model.architecture import Architecture
from umbel.model.attention import Attention
from umbel.model.quantised import stacked_as_stored
from umbel.model.recurrent import DeltaNet
from umbel.model.weights import Tensor, Weights

# The roles in each tensor, one after another. A layer has only some of those that share a name.
_ROLES = {
    "token_embd": "embedding",
    "position_embd": "positions",
    "output_norm": "final_norm",
    "token_embd_norm": "final_norm",
    "output": "head",
    "attn_norm": "attention_norm",
    "attn_q": "query",
    "attn_k": "key",
    "attn_v": "value",
    "attn_qkv": "query key value delta_qkv",
    "attn_q_norm": "query_norm",
    "attn_k_norm": "key_norm",
    "attn_sinks": "sinks",
    "attn_output": "attention_out",
    "attn_out": "attention_out",
    "post_attention_norm": "attention_out_norm",
    "ffn_norm": "mlp_norm",
    "ffn_gate": "gate",
    "ffn_up": "up",
    "ffn_down": "down",
    "post_ffw_norm": "mlp_out_norm",
    "ffn_gate_inp": "router",
    "ffn_gate_exps": "expert_gate",
    "ffn_up_exps": "expert_up",
    "ffn_gate_up_exps": "expert_gate expert_up",
    "ffn_down_exps": "expert_down",
    # LFM2
    "shortconv.in_proj": "conv_b",
    "shortconv.conv": "convolution",
    "shortconv.out_proj": "mixer_out",
    # Qwen3.5
    "attn_gate": "delta_gate",
    "attn_qkv_gate": "delta_qkv delta_gate",
    "ssm_alpha": "delta_a",
    "ssm_beta": "delta_b",
    "ssm_beta_alpha": "delta_b delta_a",
    "ssm_conv1d": "convolution",
    "ssm_a": "delta_log_rate",
    "ssm_dt": "delta_offset",
    "ssm_dt.bias": "delta_offset",
    "ssm_norm": "delta_norm",
    "ssm_out": "mixer_out",
    "ffn_gate_shexp": "shared_gate",
    "ffn_up_shexp": "shared_up",
    "ffn_down_shexp": "shared_down",
    "ffn_gate_inp_shexp": "shared_switch",
    # Gemma 4
    "per_layer_token_embd": "layer_embedding",
    "per_layer_model_proj": "layer_projection",
    "per_layer_proj_norm": "layer_projection_norm",
    "inp_gate": "input_gate",
    "proj": "input_out",
    "post_norm": "input_out_norm",
    "layer_output_scale": "factor",
    "post_ffw_norm_1": "dense_out_norm",
    "pre_ffw_norm_2": "experts_norm",
    "post_ffw_norm_2": "experts_out_norm",
    "ffn_gate_inp.scale": "router_norm",
    "ffn_down_exps.scale": "expert_scales",
    "ffn_gate_inp.per_expert_scale": "expert_scales",
}
_NORM_BEFORE_MLP = "gpt-oss", "gptoss", "qwen35", "qwen35moe"  # is their post_attention_norm
_PAIRED_ROPE = "llama", "mistral3", "granite", "granitemoe", "smollm3"  # turns neighbouring rows
# Towers for images and sound, which Ollama keeps in the same file, and a head that guesses tokens.
_NOT_TEXT = "v.", "a.", "mm.", "model.vision_tower.", "mtp.", *DIVISORS
_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(.*?)(?:\.weight)?\Z", re.DOTALL)
_OF_A_CACHE = "attn_k", "attn_v", "attn_k_norm"
_FIRST_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.0\.weight")

_Shapes: TypeAlias = dict[str, tuple[int, ...]]


def renamed(file: Hparams, config: Family, model: Architecture) -> dict[str, Tensor]:
    """Cut as the hub cuts them, with their values and their order still the file's."""
    parameters, found = model.parameters, dict[str, Tensor]()
    shapes: _Shapes = {}
    for name, parameter in parameters.items():
        place, (rows, *rest) = config.place_of(name).name, parameter.shape
        shapes[place] = (shapes.get(place, (0,))[0] + rows, *rest)
    roles = _ROLES | ({"post_attention_norm": "mlp_norm"} if file.name in _NORM_BEFORE_MLP else {})
    reusing = {each.scope.prefix for each in model.find(Attention) if each.reuses is not None}
    for given, tensor in _with_experts_stacked(file).items():
        layer, stem = _NAME.findall(given)[0]
        prefix, leaf = layer and f"{layer}.", ".bias" * stem.endswith(".bias") * (stem not in roles)
        is_unused = prefix in reusing and stem in _OF_A_CACHE
        if given.startswith(_NOT_TEXT) or is_unused or file.layers <= int(layer or 0) < file.blocks:
            continue
        names = [prefix + role + leaf for role in roles.get(stem.removesuffix(leaf), "").split()]
        places = [config.place_of(name).name for name in names if name in parameters]
        if not places or found.keys() & places:
            raise file.error(f"this {file.name} has no place for the tensor {given[:80]!r}")
        if prefix in reusing and stem == "attn_qkv":
            tensor = tensor.rows(0, min(shapes[places[0]][0], tensor.shape[0]))
        found.update(_cut(file, given, tensor, {place: shapes[place] for place in places}))
    return found


def _with_experts_stacked(file: Hparams) -> dict[str, Tensor]:
    """Early files of Mixtral have a tensor for each expert."""
    tensors = dict(file.tensors)
    for stem in [match[1] for name in tensors if (match := _FIRST_EXPERT.fullmatch(name))]:
        experts = list[Tensor]()
        while expert := tensors.pop(f"{stem}.{len(experts)}.weight", None):
            experts.append(expert)
        if len({each.shape for each in experts}) > 1 or f"{stem}_exps.weight" in tensors:
            raise file.error(f"the experts of {stem} differ in shape, or are there twice")
        tensors[f"{stem}_exps.weight"] = stacked_as_stored(experts)
    return tensors


def _cut(file: Hparams, given: str, tensor: Tensor, parts: _Shapes) -> dict[str, Tensor]:
    axis, first = int("_exps." in given and len(parts) > 1), next(iter(parts.values()))
    shape = *first[:axis], sum(each[axis] for each in parts.values()), *first[axis + 1 :]
    if tensor.shape != shape:  # GGML drops axes of length 1
        if [n for n in tensor.shape if n > 1] != [n for n in shape if n > 1]:
            raise file.error(f"{given} has the shape {tensor.shape}, but its keys imply {shape}")
        whole = tensor.whole
        tensor = Tensor(shape, tensor.dtype, lambda a, b: whole().reshape(shape)[a:b])
    if len(parts) == 1:
        return dict.fromkeys(parts, tensor)
    if axis and file.name == "gptoss":  # each gate is beside its other factor
        halves = tensor.mapped(lambda x: x[:, ::2]), tensor.mapped(lambda x: x[:, 1::2])
        return dict(zip(parts, halves, strict=True))
    sizes = [each[axis] for each in parts.values()]
    return {name: tensor.cut(axis, sum(sizes[:i]), sizes[i]) for i, name in enumerate(parts)}


def restored(name: str, config: Family, model: Architecture, tensors: Weights) -> dict[str, Tensor]:
    """Undoes what the converter for the architecture `name` did to the `renamed` tensors."""
    found = dict(tensors)
    for place in {config.place_of(parameter) for parameter in model.parameters}:
        if place.transposed and place.name in found:
            found[place.name] = found[place.name].transposed()
        if place.plus_one and place.name in found:  # exact, since the converter's sum was rounded
            found[place.name] = found[place.name].edited(lambda gain, _: gain - 1)
    for parameter, change in _changes(name, model):
        if (stored := config.place_of(parameter).name) in found:
            found[stored] = change(found[stored])
    return found


def _changes(name: str, model: Architecture) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    for attention in model.find(Attention):
        prefix, size = attention.scope.prefix, attention.head_size
        for leaf in "", ".bias":
            if name in _PAIRED_ROPE:
                yield f"{prefix}query{leaf}", partial(_swapped, sizes=(-1, size // 2, 2, 1))
                yield f"{prefix}key{leaf}", partial(_swapped, sizes=(-1, size // 2, 2, 1))
            elif name == "gptneox":  # which has all the queries first
                yield f"{prefix}query{leaf}", partial(_swapped, sizes=(1, 3, -1, size))
    for delta in model.find(DeltaNet):
        yield delta.spec.log_rate.name, lambda rates: rates.edited(_log_rates)


def _swapped(tensor: Tensor, sizes: tuple[int, int, int, int]) -> Tensor:
    """Its rows are seen in this shape, and the two middle axes change places."""
    return tensor.take(np.arange(tensor.shape[0]).reshape(sizes).swapaxes(1, 2).ravel())


def _log_rates(rates: NDArray[np.float32], _: slice) -> NDArray[np.float32]:
    with np.errstate(all="ignore"):  # a weight that is not finite is reported when the model runs
        return np.log(-rates)


def with_heads_grouped(config: Family, model: Architecture, tensors: Weights) -> dict[str, Tensor]:
    """DeltaNet's value heads in the hub's order. That moves columns, so one matrix is widened."""
    found = dict(tensors)
    for delta in model.find(DeltaNet):
        for role, order in grouped_orders(delta).items():
            name = config.place_of(delta.scope.prefix + role).name
            if name in found and role == "mixer_out":
                found[name] = found[name].mapped(itemgetter(np.s_[:, order]))
            elif name in found:
                found[name] = found[name].take(order)
    return found


def grouped_orders(delta: DeltaNet) -> dict[str, NDArray[np.intp]]:
    """By role, where the file has each of the hub's rows, or columns of `mixer_out`."""
    heads = np.arange(delta.heads).reshape(-1, delta.key_heads).T.ravel()
    values = np.arange(delta.heads * delta.value_size).reshape(delta.heads, -1)[heads].ravel()
    keys = 2 * delta.key_heads * delta.key_size
    mixed = np.concatenate([np.arange(keys), keys + values])
    return {
        **dict.fromkeys(("delta_a", "delta_b", "delta_log_rate", "delta_offset"), heads),
        **dict.fromkeys(("delta_qkv", "convolution"), mixed),
        **dict.fromkeys(("delta_gate", "mixer_out"), values),
    }
