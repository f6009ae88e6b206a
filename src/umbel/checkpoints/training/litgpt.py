"""litgpt's lit_model.pth, under the names of the hub's family that has the same arithmetic."""

import re
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from umbel.checkpoints.families import CONFIG, GENERATION_CONFIG, hub_config
from umbel.checkpoints.families.base import TokenIds
from umbel.checkpoints.files import is_there, read_fields
from umbel.checkpoints.naming import bare_name
from umbel.checkpoints.saved import SavedModel, saved_model
from umbel.checkpoints.stacking import joined
from umbel.checkpoints.steps import tokenizer_folder
from umbel.checkpoints.tokenizer_files import read_tokenizer
from umbel.checkpoints.training.litgpt_config import LitConfig, read_lit_config
from umbel.checkpoints.weight_files import LITGPT_CONFIG
from umbel.errors import CheckpointError
from umbel.model.weights import Tensor, Weights

# The hub's name for each part of a name.
_LLAMA = {
    **{"wte": "embed_tokens", "ln_f": "norm", "h": "layers", "attn": "self_attn"},
    **{"norm_1": "input_layernorm", "norm_2": "post_attention_layernorm"},
    **{"norm_q": "q_norm", "norm_k": "k_norm", "qkv": "qkv_proj", "out": "o_proj"},
    **{"fc_1": "gate_proj", "fc_2": "up_proj", "proj": "down_proj"},
}
_NORMS_AFTER = {
    "post_attention_norm": "post_attention_layernorm",
    "norm_2": "pre_feedforward_layernorm",
    "post_mlp_norm": "post_feedforward_layernorm",
}
_UNLIKE_LLAMA = {
    **dict.fromkeys(("gemma2", "gemma3_text", "olmo2"), _NORMS_AFTER),
    "mixtral": {"mlp": "block_sparse_moe", "fc_1": "w1", "fc_2": "w3", "proj": "w2"},
    "gpt_neox": {
        **{"wte": "embed_in", "ln_f": "final_layer_norm", "lm_head": "embed_out"},
        **{"attn": "attention", "qkv": "query_key_value", "out": "dense"},
        **{"fc": "dense_h_to_4h", "proj": "dense_4h_to_h"},
    },
}


def open_litgpt(path: Path, tensors: Weights) -> SavedModel:
    folder, config = path.parent, read_lit_config(path.parent)
    family = hub_config(config.as_hub_config(), folder / LITGPT_CONFIG)
    renamed = _as_the_hub_has_them(config, lit_tensors(config, tensors, path))
    # litgpt copies both files from the hub, and its own config has no token ids.
    ids = folder / (GENERATION_CONFIG if is_there(folder / GENERATION_CONFIG) else CONFIG)
    tokenizer = partial(read_tokenizer, tokenizer_folder(folder))
    return saved_model(path, family, renamed, tokenizer, token_ids=read_fields(ids, TokenIds))


def lit_name(given: str) -> str:
    return bare_name(given).removeprefix("_forward_module.").removeprefix("transformer.")


def lit_tensors(config: LitConfig, tensors: Weights, origin: Path) -> dict[str, Tensor]:
    """As today's litgpt holds them. It used to keep each key and value head beside its queries."""
    found = {}
    for given, tensor in tensors.items():
        name = lit_name(given)
        if re.search(r"attn\.(attn|qkv)\.", name) and tensor.shape[:1] != (sum(config.qkv),):
            raise CheckpointError(
                f"The weights in {origin} do not match the model's config: {given} has the shape "
                f"{tensor.shape}, not {sum(config.qkv)} rows. Use files that were saved together."
            )
        if ".attn.attn." in name:
            groups = np.arange(sum(config.qkv)).reshape(config.groups, -1)
            roles = np.split(groups, [-2 * config.head_width, -config.head_width], axis=1)
            tensor = tensor.take(np.concatenate([rows.ravel() for rows in roles]))
        found[name.replace(".attn.attn.", ".attn.qkv.")] = tensor
    return found


def split_qkv(config: LitConfig, fused: Tensor) -> list[Tensor]:
    starts = accumulate(config.qkv, initial=0)
    return [fused.rows(start, size) for start, size in zip(starts, config.qkv, strict=False)]


def _as_the_hub_has_them(config: LitConfig, tensors: Weights) -> dict[str, Tensor]:
    kind, found = config.model_type, {}
    words = _LLAMA | _UNLIKE_LLAMA.get(kind, {})
    for given, tensor in tensors.items():
        parts = given.replace(".attn.proj.", ".attn.out.").split(".")
        name = ".".join(words.get(part, part) for part in parts)
        if "qkv" in parts and kind == "gpt_neox":
            rows = np.arange(tensor.shape[0]).reshape(3, config.n_head, -1)  # [roles, heads, size]
            found[name] = tensor.take(rows.swapaxes(0, 1).ravel())
        elif "qkv" in parts and kind != "phi3":
            for role, part in zip("qkv", split_qkv(config, tensor), strict=True):
                found[name.replace("qkv", role)] = part
        else:
            found[name] = tensor
    for gate in [name for name in found if kind == "phi3" and ".gate_proj." in name]:
        if (up := gate.replace("gate", "up")) in found and found[gate].shape == found[
            up
        ].shape != ():
            found[gate.replace("gate", "gate_up")] = joined([found.pop(gate), found.pop(up)])
    return found
