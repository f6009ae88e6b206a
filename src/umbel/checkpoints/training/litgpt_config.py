"""litgpt's model_config.yaml, as the config of the hub's family that has the same arithmetic."""

from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import ConfigDict, model_validator

from umbel.checkpoints.families.base import head_size_of
from umbel.checkpoints.families.fields import LayerCount, Positive, Size
from umbel.checkpoints.families.rope import Share
from umbel.checkpoints.files import Fields, SomeFields, is_there, parse_fields, read_text
from umbel.errors import CheckpointError

# What litgpt's config must say for each family to compute the same.
_ANY = object()
_LLAMA: dict[str, object] = {
    "norm_class_name": "RMSNorm",
    "mlp_class_name": "LLaMAMLP",
    "rotary_percentage": 1,
    "norm_1": True,
    "norm_2": True,
    "norm_qk": False,
    "post_attention_norm": False,
    "post_mlp_norm": False,
    "parallel_residual": False,
    "bias": False,
    "attn_bias": False,
    "scale_embeddings": False,
    "attention_scores_scalar": None,
    "attention_logit_softcapping": None,
    "final_logit_softcapping": None,
    "sliding_window_size": None,
    "rope_local_base_freq": None,
}
_WINDOWED = _LLAMA | {"sliding_window_size": _ANY}
_NORMS_AFTER = {"post_attention_norm": True, "post_mlp_norm": True}
_HEAD_NORMS = {"norm_qk": True, "norm_qk_type": "default"}
_GEMMA = {
    **_WINDOWED,
    **_NORMS_AFTER,
    "mlp_class_name": "GemmaMLP",
    "scale_embeddings": True,
    "attention_scores_scalar": _ANY,
    "final_logit_softcapping": _ANY,
}
_FAMILIES = {
    "llama": _LLAMA | {"bias": _ANY},
    "mistral": _WINDOWED,
    "qwen2": _WINDOWED | {"attn_bias": True},
    "qwen3": _WINDOWED | _HEAD_NORMS,
    "phi3": _WINDOWED | {"rotary_percentage": _ANY},
    "olmo2": _LLAMA | _NORMS_AFTER | {"norm_qk": True, "norm_1": False, "norm_2": False},
    "gemma2": _GEMMA | {"attention_logit_softcapping": _ANY},
    "gemma3_text": _GEMMA | _HEAD_NORMS | {"rope_local_base_freq": _ANY, "rope_condense_ratio": 1},
    "gpt_neox": {
        **_LLAMA,
        "norm_class_name": "LayerNorm",
        "mlp_class_name": "GptNeoxMLP",
        "bias": True,
        "rotary_percentage": _ANY,
        "parallel_residual": _ANY,
    },
}


class _RopeAdjustments(Fields):
    """Linear, or Llama 3's. litgpt computes YaRN in a way of its own."""

    model_config = ConfigDict(extra="forbid")

    factor: Positive = 1
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_seq_len: Size | None = None


class _Source(Fields):
    name: str = ""


class LitConfig(Fields):
    model_config = ConfigDict(extra="allow")

    name: str = ""
    hf_config: _Source = _Source()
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
    bias: bool = True
    mlp_class_name: Literal["GptNeoxMLP", "LLaMAMLP", "GemmaMLP"] = "GptNeoxMLP"
    gelu_approximate: Literal["none", "tanh"] = "none"
    scale_embeddings: bool = False
    lm_head_bias: Literal[False] = False
    final_logit_softcapping: Positive | None = None
    # Only its experts read these.
    n_expert: int = 0
    n_expert_per_token: int = 0
    routed_scaling_factor: float = 1
    norm_topk_prob: bool = False

    @model_validator(mode="after")
    def _fits_its_family(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None:
                raise ValueError(f"{name} is not supported")
        kind = self.model_type
        for name, needed in _FAMILIES[kind].items():
            if needed is not _ANY and (value := getattr(self, name)) != needed:
                raise ValueError(f"{name} has {value}, but in {kind}, the nearest, it is {needed}")
        if self.qkv != (self.n_embd,) * 3 and kind == "gpt_neox":
            raise ValueError("n_query_groups and head_size are not supported with a GptNeoxMLP")
        if len(self._windowed) < self.n_layer:
            raise ValueError("sliding_window_indices should have an entry for each of n_layer")
        if kind == "phi3" and self.sliding_window_size and not all(self._windowed):
            raise ValueError("sliding_window_indices must be all 1 beside a rotary_percentage")
        if self._rope_scaling.get("rope_type") == "llama3" and self.rope_condense_ratio != 1:
            raise ValueError("rope_condense_ratio is not supported beside Llama 3's adjustments")
        local = self._layers_with(self.rope_local_base_freq, self.rope_indices)
        if kind == "gemma3_text" and local != self._windowed:
            raise ValueError("rope_indices must be the same as sliding_window_indices")
        return self

    @property
    def model_type(self) -> str:
        if self.norm_class_name == "LayerNorm":
            return "gpt_neox"
        if "Gemma" in (self.name or self.hf_config.name):  # litgpt then adds 1 to each gain
            return "gemma3_text" if self.norm_qk else "gemma2"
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

    def as_hub_config(self) -> dict[str, Any]:
        """With the fields of all the families, each of which reads its own."""
        gelu = "gelu_pytorch_tanh" if self.gelu_approximate == "tanh" else "gelu"
        padded = -(-self.vocab_size // self.padding_multiple) * self.padding_multiple
        return {
            "model_type": self.model_type,
            "vocab_size": self.padded_vocab_size or padded,
            "max_position_embeddings": self.block_size,
            "hidden_size": self.n_embd,
            "intermediate_size": self.intermediate_size or 4 * self.n_embd,
            "num_hidden_layers": self.n_layer,
            "num_attention_heads": self.n_head,
            "num_key_value_heads": self.groups,
            "head_dim": self.head_width,
            "hidden_act": "silu" if self.mlp_class_name == "LLaMAMLP" else gelu,
            "hidden_activation": gelu,
            **dict.fromkeys(("rms_norm_eps", "layer_norm_eps"), self.norm_eps),
            **dict.fromkeys(("attention_bias", "mlp_bias"), self.bias),
            "tie_word_embeddings": True,  # it saves both, and two that differ are kept apart
            "use_parallel_residual": self.parallel_residual,
            "query_pre_attn_scalar": self.attention_scores_scalar or self.head_width,
            "attn_logit_softcapping": self.attention_logit_softcapping,
            "final_logit_softcapping": self.final_logit_softcapping,
            "use_sliding_window": any(self._windowed),
            "sliding_window": self.sliding_window_size,
            "layer_types": [f"{'sliding' if w else 'full'}_attention" for w in self._windowed],
            **dict.fromkeys(("rope_theta", "rotary_emb_base"), self.rope_base),
            **dict.fromkeys(("partial_rotary_factor", "rotary_pct"), self.rotary_percentage),
            "rope_local_base_freq": self.rope_local_base_freq or self.rope_base,
            "rope_scaling": self._rope_scaling,
        }

    @property
    def _windowed(self) -> list[bool]:
        return self._layers_with(self.sliding_window_size, self.sliding_window_indices)

    def _layers_with(self, setting: float | None, marks: list[bool] | None) -> list[bool]:
        """A setting holds in every layer, unless some are marked."""
        return marks[: self.n_layer] if setting and marks else [bool(setting)] * self.n_layer

    @property
    def _rope_scaling(self) -> dict[str, Any]:
        given = self.rope_adjustments or _RopeAdjustments()
        if given.low_freq_factor or given.high_freq_factor:
            trained = {"original_max_position_embeddings": given.original_max_seq_len}
            return {"rope_type": "llama3", **given.model_dump(), **trained}
        factor = given.factor * self.rope_condense_ratio
        return {"rope_type": "linear", "factor": factor} if factor != 1 else {}


def read_yaml(path: Path, kind: type[SomeFields]) -> SomeFields:
    if not is_there(path):
        raise CheckpointError(f"{path} is missing. Copy it from the folder that litgpt wrote.")
    try:
        values = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = " ".join(str(error).split())
        raise CheckpointError(f"{path} is not plain YAML ({problem}). Repair it.") from None
    return parse_fields(values, kind, path)
