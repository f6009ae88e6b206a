"""litgpt's lit_model.pth, under the names of the hub's family that has the same arithmetic."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from umbel.checkpoints.families import CONFIG, GENERATION_CONFIG, hub_config
from umbel.checkpoints.families.base import TokenIds
from umbel.checkpoints.files import Fields, is_there, read_fields
from umbel.checkpoints.naming import bare_name, mismatch
from umbel.checkpoints.sampling_defaults import of_generation_config
from umbel.checkpoints.saved import SavedModel, saved_model
from umbel.checkpoints.steps import tokenizer_folder
from umbel.checkpoints.tokenizer_files import read_tokenizer
from umbel.checkpoints.training.litgpt_config import LitConfig, read_yaml
from umbel.checkpoints.weight_files import LITGPT_CONFIG
from umbel.errors import warn
from umbel.model.weights import Tensor, Weights, joined

# The hub's word for each part of a name.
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
    "gpt_neox": {
        **{"wte": "embed_in", "ln_f": "final_layer_norm", "lm_head": "embed_out"},
        **{"attn": "attention", "qkv": "query_key_value", "out": "dense"},
        **{"fc": "dense_h_to_4h", "proj": "dense_4h_to_h"},
    },
}


class _PromptStyle(Fields):
    class_path: str


def open_litgpt(path: Path, tensors: Weights) -> SavedModel:
    folder, config = path.parent, read_yaml(path.with_name(LITGPT_CONFIG), LitConfig)
    family = hub_config(config.as_hub_config(), folder / LITGPT_CONFIG)
    renamed = as_hub_tensors(config, tensors, path)
    warn_of_prompt_style(folder)
    # litgpt copies both files from the hub, and its own config has no token ids.
    ids = folder / (GENERATION_CONFIG if is_there(folder / GENERATION_CONFIG) else CONFIG)
    tokenizer = partial(read_tokenizer, tokenizer_folder(folder))
    settings = read_fields(ids, TokenIds)
    defaults = of_generation_config(settings.raw)
    return saved_model(
        path, family, renamed, tokenizer, token_ids=settings, sampling_defaults=defaults
    )


def warn_of_prompt_style(folder: Path) -> None:
    """A style is Python code, with which litgpt wraps the prompts of a model that it tuned."""
    path = folder / "prompt_style.yaml"
    style = read_yaml(path, _PromptStyle).class_path if is_there(path) else ""
    if style not in ("", "litgpt.prompts.Default"):
        warn(
            f"{path} says that the model was tuned on prompts in the style {style}, which Umbel "
            "does not apply. Write prompts in that form, or give it as a chat_template."
        )


def as_hub_tensors(config: LitConfig, tensors: Weights, origin: Path) -> dict[str, Tensor]:
    words, found = _LLAMA | _UNLIKE_LLAMA.get(config.model_type, {}), {}
    for given, tensor in tensors.items():
        own = bare_name(given, ("_forward_module.", "transformer."))
        parts = own.replace(".attn.proj.", ".attn.out.").replace(".attn.attn.", ".attn.qkv.")
        name = ".".join(words.get(part, part) for part in parts.split("."))
        if not re.search(r"\.attn\.(attn|qkv)\.", own):
            found[name] = tensor
        elif tensor.shape[:1] == (sum(config.qkv),):
            fused = _ungrouped(config, tensor) if ".attn.attn." in own else tensor
            found |= _attention_inputs(config, name, fused)
        else:
            problem = f"{given} has the shape {tensor.shape}, not {sum(config.qkv)} rows"
            raise mismatch(origin, problem)
    return _with_gates_fused(found) if config.model_type == "phi3" else found


def _ungrouped(config: LitConfig, fused: Tensor) -> Tensor:
    """Older files keep each key head and value head right after its queries."""
    groups = np.arange(fused.shape[0]).reshape(config.groups, -1)  # [KV heads, rows]
    roles = np.split(groups, [-2 * config.head_width, -config.head_width], axis=1)
    return fused.take(np.concatenate([rows.ravel() for rows in roles]))


def _attention_inputs(config: LitConfig, name: str, fused: Tensor) -> dict[str, Tensor]:
    """From all queries, then all keys, then all values."""
    if config.model_type == "phi3":
        return {name: fused}
    if config.model_type == "gpt_neox":
        rows = np.arange(fused.shape[0]).reshape(3, config.n_head, -1)  # [roles, heads, size]
        return {name: fused.take(rows.swapaxes(0, 1).ravel())}
    return {
        name.replace("qkv", role): fused.rows(sum(config.qkv[:index]), config.qkv[index])
        for index, role in enumerate("qkv")
    }


def _with_gates_fused(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for gate in [name for name in tensors if ".gate_proj." in name]:
        up = gate.replace("gate", "up")
        if up in tensors and _can_join(tensors[gate], tensors[up]):
            tensors[gate.replace("gate", "gate_up")] = joined([tensors.pop(gate), tensors.pop(up)])
    return tensors


def _can_join(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape != ()
