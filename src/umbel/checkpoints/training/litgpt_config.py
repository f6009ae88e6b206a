"""litgpt's model_config.yaml, as the config of the hub's family that has the same arithmetic."""

from pathlib import Path
from typing import Any, Literal, Self

import yaml  # type: ignore[import-untyped]
from pydantic import ConfigDict, model_validator

from umbel.checkpoints.families.base import head_size_of
from umbel.checkpoints.families.fields import LayerCount, Positive, Size
from umbel.checkpoints.families.rope import Share
from umbel.checkpoints.files import Fields, is_there, parse_fields, read_text
from umbel.checkpoints.weight_files import LITGPT_CONFIG
from umbel.errors import CheckpointError

# What a family's layer is made of. Where it has None, the hub's config has a field for it.
_LLAMA = {
    **{"norm_class_name": "RMSNorm", "mlp_class_name": "LLaMAMLP", "rotary_percentage": 1},
    **dict.fromkeys(("norm_1", "norm_2"), True),
    **dict.fromkeys(("bias", "attn_bias", "norm_qk", "parallel_residual"), False),
    **dict.fromkeys(("post_attention_norm", "post_mlp_norm", "scale_embeddings"), False),
    **dict.fromkeys(("attention_logit_softcapping", "final_logit_softcapping"), 0),
    **dict.fromkeys(("attention_scores_scalar", "sliding_window_size", "rope_local_base_freq"), 0),
}
_NORMS_AFTER = {"post_attention_norm": True, "post_mlp_norm": True}
_GEMMA = {
    **_NORMS_AFTER,
    **{"mlp_class_name": "GemmaMLP", "scale_embeddings": True},
    **dict.fromkeys(("attention_scores_scalar", "sliding_window_size")),
}
_UNLIKE_LLAMA: dict[str, dict[str, object]] = {
    "llama": {"bias": None},
    "mistral": {"sliding_window_size": None},
    "qwen2": {"attn_bias": True, "sliding_window_size": None},
    "qwen3": {"norm_qk": True, "norm_qk_type": "default", "sliding_window_size": None},
    "phi3": {"rotary_percentage": None, "sliding_window_size": None},
    "gemma2": _GEMMA | dict.fromkeys(("attention_logit_softcapping", "final_logit_softcapping")),
    "gemma3_text": _GEMMA
    | {"norm_qk": True, "norm_qk_type": "default", "rope_local_base_freq": None},
    "olmo2": _NORMS_AFTER | {"norm_qk": True, "norm_1": False, "norm_2": False},
    "mixtral": {"mlp_class_name": "LLaMAMoE", "sliding_window_size": None},
    "qwen3_moe": {"mlp_class_name": "LLaMAMoE", "norm_qk": True, "norm_qk_type": "default"},
    "gpt_neox": {"norm_class_name": "LayerNorm", "mlp_class_name": "GptNeoxMLP", "bias": True}
    | dict.fromkeys(("rotary_percentage", "parallel_residual", "attn_bias")),
}


class _RopeAdjustments(Fields, extra="forbid"):
    """Not YaRN's, which litgpt computes in a way of its own."""

    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_seq_len: Size | None = None


class LitConfig(Fields):
    model_config = ConfigDict(extra="allow")

    name: str = ""
    hf_config: dict[str, Any] | None = None
    block_size: Size = 4096
    n_layer: LayerCount = 16
    n_embd: Size = 4096
    vocab_size: Size = 50254
    padding_multiple: Size = 512
    padded_vocab_size: Size | None = None
    norm_class_name: Literal["LayerNorm", "RMSNorm"] = "LayerNorm"
    norm_eps: Positive = 1e-5
    norm_1: bool = True
    norm_2: bool = True
    norm_qk: bool = False
    norm_qk_type: Literal["default", "olmo2"] = "default"
    post_attention_norm: bool = False
    post_mlp_norm: bool = False
    parallel_residual: bool = True
    shared_attention_norm: Literal[False] = False
    n_head: Size = 32
    head_size: Size | None = None
    n_query_groups: Size | None = None
    attn_bias: bool = False
    attention_scores_scalar: Positive | None = None
    attention_logit_softcapping: Positive | None = None
    sliding_window_size: Size | None = None
    sliding_window_indices: list[bool] | None = None
    rope_base: Positive = 10000
    rotary_percentage: Share = 0.25
    rope_condense_ratio: Positive = 1
    rope_adjustments: _RopeAdjustments | None = None
    rope_interleave: Literal[False] = False
    rope_local_base_freq: Positive | None = None
    rope_indices: list[bool] | None = None
    intermediate_size: Size | None = None
    moe_intermediate_size: Size | None = None
    bias: bool = True
    mlp_class_name: Literal["GptNeoxMLP", "LLaMAMLP", "GemmaMLP", "LLaMAMoE"] = "GptNeoxMLP"
    gelu_approximate: Literal["none", "tanh"] = "none"
    n_expert: int = 0
    n_expert_per_token: int = 0
    routed_scaling_factor: Literal[1] = 1
    norm_topk_prob: bool = False  # only its grouped router reads this
    scale_embeddings: bool = False
    lm_head_bias: Literal[False] = False
    final_logit_softcapping: Positive | None = None

    @model_validator(mode="after")
    def _has_a_family(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None:
                raise ValueError(f"{name} is not supported")
        kind = self.model_type
        for name, needed in (_LLAMA | _UNLIKE_LLAMA[kind]).items():
            if needed is not None and (getattr(self, name) or 0) != needed:
                raise ValueError(
                    f"{name} has {getattr(self, name)}, unlike {kind}, its nearest kin"
                )
        if kind == "gpt_neox" and self.qkv != (self.n_embd,) * 3:
            raise ValueError("n_query_groups and head_size are not supported with a GptNeoxMLP")
        if len(self._windowed) < self.n_layer:
            raise ValueError("sliding_window_indices should have an entry for each of n_layer")
        if kind in ("phi3", "mixtral") and len(set(self._windowed)) > 1:
            raise ValueError(f"sliding_window_indices must be all alike for {kind}")
        local = (self.rope_indices or [True] * self.n_layer)[: self.n_layer]
        if self.rope_local_base_freq and local != self._windowed:
            raise ValueError("rope_indices must be the same as sliding_window_indices")
        adjusted = self.rope_adjustments or _RopeAdjustments()
        if adjusted.low_freq_factor and self.rope_condense_ratio != 1:
            raise ValueError("rope_condense_ratio is not supported beside Llama 3's adjustments")
        return self

    @property
    def model_type(self) -> str:
        if self.norm_class_name == "LayerNorm":
            return "gpt_neox"
        if "Gemma" in (self.name or str((self.hf_config or {}).get("name"))):  # so litgpt decides
            return "gemma3_text" if self.norm_qk else "gemma2"
        if self.mlp_class_name == "LLaMAMoE":
            return "qwen3_moe" if self.norm_qk else "mixtral"
        if self.norm_qk:
            return "olmo2" if self.norm_qk_type == "olmo2" else "qwen3"
        if self.attn_bias:
            return "qwen2"
        if self.rotary_percentage != 1:
            return "phi3"
        return "mistral" if self.sliding_window_size else "llama"

    @property
    def head_width(self) -> int:
        return self.head_size or head_size_of(self.n_embd, self.n_head)

    @property
    def groups(self) -> int:
        return self.n_query_groups or self.n_head

    @property
    def qkv(self) -> tuple[int, ...]:
        """The rows of the queries, the keys and the values."""
        return tuple(heads * self.head_width for heads in (self.n_head, self.groups, self.groups))

    @property
    def _windowed(self) -> list[bool]:
        given = self.sliding_window_indices if self.sliding_window_size else None
        return (given or [bool(self.sliding_window_size)] * self.n_layer)[: self.n_layer]

    def as_hub_config(self) -> dict[str, Any]:
        """With the fields of all the families, each of which reads its own."""
        inner, gelu = self.intermediate_size or 4 * self.n_embd, "gelu"
        if self.gelu_approximate == "tanh":
            gelu = "gelu_pytorch_tanh"
        padded = -(-self.vocab_size // self.padding_multiple) * self.padding_multiple
        values = {
            "model_type": self.model_type,
            "vocab_size": self.padded_vocab_size or padded,
            "max_position_embeddings": self.block_size,
            "hidden_size": self.n_embd,
            "intermediate_size": inner,
            "num_hidden_layers": self.n_layer,
            "num_attention_heads": self.n_head,
            "num_key_value_heads": self.groups,
            "head_dim": self.head_width,
            "hidden_act": "silu" if self.mlp_class_name.startswith("LLaMA") else gelu,
            "hidden_activation": gelu,
            **dict.fromkeys(("rms_norm_eps", "layer_norm_eps"), self.norm_eps),
            **dict.fromkeys(("attention_bias", "mlp_bias"), self.bias),
            "tie_word_embeddings": True,  # it saves both, and two that differ are kept apart
            "use_parallel_residual": self.parallel_residual,
            "query_pre_attn_scalar": self.attention_scores_scalar or self.head_width,
            "attn_logit_softcapping": self.attention_logit_softcapping,
            "final_logit_softcapping": self.final_logit_softcapping,
            "use_sliding_window": any(self._windowed),
            "sliding_window": self.sliding_window_size if any(self._windowed) else None,
            "layer_types": [f"{'sliding' if w else 'full'}_attention" for w in self._windowed],
            **dict.fromkeys(("rope_theta", "rotary_emb_base"), self.rope_base),
            **dict.fromkeys(("partial_rotary_factor", "rotary_pct"), self.rotary_percentage),
            "rope_local_base_freq": self.rope_local_base_freq or self.rope_base,
            "rope_scaling": self._rope_scaling(),
        }
        if self.mlp_class_name == "LLaMAMoE":
            sizes = "intermediate_size", "moe_intermediate_size"
            values |= dict.fromkeys(sizes, self.moe_intermediate_size or inner)
            values |= dict.fromkeys(("num_experts", "num_local_experts"), self.n_expert)
            values |= {"num_experts_per_tok": self.n_expert_per_token, "norm_topk_prob": True}
        return values

    def _rope_scaling(self) -> dict[str, Any]:
        given = self.rope_adjustments or _RopeAdjustments()
        if given.low_freq_factor or given.high_freq_factor:
            trained = {"original_max_position_embeddings": given.original_max_seq_len}
            return {"rope_type": "llama3", **given.model_dump(), **trained}
        factor = (given.factor or 1) * self.rope_condense_ratio
        return {"rope_type": "linear", "factor": factor} if factor != 1 else {}


def read_yaml(path: Path) -> object:
    if not is_there(path):
        raise CheckpointError(f"{path} is missing. Copy it from the folder that litgpt wrote.")
    try:
        return yaml.safe_load(read_text(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = " ".join(str(error).split())
        raise CheckpointError(f"{path} is not plain YAML ({problem}). Repair it.") from None


def read_lit_config(folder: Path) -> LitConfig:
    return parse_fields(read_yaml(folder / LITGPT_CONFIG), LitConfig, folder / LITGPT_CONFIG)
