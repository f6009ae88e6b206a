"""The run directories of Stanford's CS336 and of Nano-Transformer."""

import re
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from umbel.checkpoints.bpe_files import read_bpe
from umbel.checkpoints.families import CONFIG, parse_config
from umbel.checkpoints.families.base import Stored, head_size_of
from umbel.checkpoints.families.fields import LayerCount, Positive, Size
from umbel.checkpoints.families.rope import plain_rotary
from umbel.checkpoints.files import Fields, is_there, parse_fields, read_json
from umbel.checkpoints.saved import SavedModel
from umbel.checkpoints.tokenizer_files import TokenizerFiles, read_tokenizer, with_settings
from umbel.checkpoints.training.base import TrainingConfig, files_near
from umbel.checkpoints.training.run_names import by_role
from umbel.checkpoints.weight_files import Contents
from umbel.errors import CheckpointError
from umbel.model.architecture import Architecture, Layer, Stack
from umbel.model.attention import Attention
from umbel.model.mlp import Dense
from umbel.model.ops import NormSpec

_ABLATIONS = ("remove_rmsnorm", "use_post_norm", "remove_rope", "ffn_type")
_CONFIGS = ("run_config.json", "model_config.json")
_SECTIONS = ("model_config", "model_args", "config", "args")
_OPTIMIZER = {"lr", "learning_rate", "weight_decay", "betas", "beta1"}
_IN_A_LAYER = "attention_norm", "value", "attention_out", "mlp_norm", "gate", "up", "down"


class _Run(Fields):
    vocab_path: str | None = None
    merges_path: str | None = None
    special_tokens: list[str] | None = None


class RunModel(TrainingConfig):
    places: ClassVar[dict[str, Stored]] = {
        **{role: Stored(role) for role in ("embedding", "final_norm", "head")},
        **{role: Stored(f"{{}}.{role}") for role in _IN_A_LAYER},
        **{role: Stored(f"{{}}.{role}", interleaved=True) for role in ("query", "key")},
    }

    vocab_size: Size
    context_length: Size = Field(validation_alias=AliasChoices("context_length", "max_seq_len"))
    d_model: Size
    num_layers: LayerCount
    num_heads: Size
    d_ff: Size
    rope_theta: Positive | None = Field(10000, validation_alias=AliasChoices("rope_theta", "theta"))
    eps: Positive = 1e-5
    remove_rmsnorm: bool = False
    use_post_norm: bool = False
    remove_rope: bool = False
    ffn_type: Literal["swiglu", "silu"] | None = None
    # These two are taken from the tensors.
    tied: bool = False
    has_final_norm: bool = True

    def place_of(self, name: str) -> Stored:
        place = super().place_of(name)
        return place._replace(interleaved=False) if self._theta is None else place

    @property
    def _theta(self) -> float | None:
        return None if self.remove_rope else self.rope_theta

    def architecture(self) -> Architecture:
        size, heads = self.d_model, self.num_heads
        head_size = head_size_of(size, heads)
        rotary = plain_rotary(self._theta, head_size) if self._theta else None
        norm = None if self.remove_rmsnorm else NormSpec("rms", self.eps)
        mixer = Attention(size, heads, heads, head_size, rotary=rotary)
        mlp = Dense(size, self.d_ff, "silu", gated=self.ffn_type != "silu")
        layer = Layer(mixer, mlp, norm, "post" if self.use_post_norm else "pre")
        decoder = Stack(size, [layer] * self.num_layers, norm if self.has_final_norm else None)
        return Architecture("cs336", self.vocab_size, self.context_length, decoder, self.tied)


def open_run_directory(folder: Path, weights: Path, contents: Contents) -> SavedModel | None:
    found = _find_config(folder, weights, contents)
    if found is None:
        return None
    origin, whole, values = found
    run = parse_fields(whole | values, _Run, origin)
    tensors = by_role(contents.tensors, weights)
    values = {name: whole[name] for name in _ABLATIONS if name in whole} | values
    values = {name: value for name, value in values.items() if name not in _Run.model_fields}
    if values.keys() & _OPTIMIZER:
        values.pop("eps", None)  # AdamW's, and not the norm's
    inner = tensors["0.up.weight"].shape[0] if "0.up.weight" in tensors else None
    # The SiLU ablation is four times as wide as the model, whatever d_ff says.
    if not values.get("d_ff") or values.get("ffn_type") == "silu":
        values["d_ff"] = inner or values.get("d_ff")
    values["tied"] = any(v is True and re.search("(^|_)t(ie|ying)", k) for k, v in values.items())
    values["has_final_norm"] = "final_norm.weight" in tensors or not values.get("use_post_norm")
    config, tokenizer = parse_config(RunModel, values, origin), partial(_tokenizer, origin, run)
    return SavedModel(weights, config, tensors, tokenizer, config.conventions, run.special_tokens)


def _find_config(
    folder: Path, weights: Path, contents: Contents
) -> tuple[Path, dict[str, Any], dict[str, Any]] | None:
    """Its file, all that is said of the run, and the part about the model."""
    paths = [f / name for f in (folder, weights.parent) for name in (*_CONFIGS, CONFIG)]
    if folder == weights.parent:  # a run may keep its checkpoints in a folder of their own
        above = folder.resolve().parent  # a config.json there may be the project's defaults
        paths += [*(above / name for name in _CONFIGS), weights, above / CONFIG]
    incomplete, run = None, dict[str, Any]()
    for path in filter(is_there, dict.fromkeys([*paths, weights])):
        whole = contents.fields if path == weights else read_json(path)
        for values in *map(whole.get, _SECTIONS), whole:
            if not isinstance(values, dict) or "d_model" not in values:
                continue
            if path.name in _CONFIGS or "model_type" not in values:
                return path, run | whole, {str(name): value for name, value in values.items()}
        if path.name in _CONFIGS and not incomplete:
            incomplete, run = path, whole
    if incomplete:
        raise CheckpointError(f"Umbel cannot run {incomplete}: d_model is missing.")
    return None


def _tokenizer(config: Path, run: _Run) -> TokenizerFiles:
    if not run.vocab_path or not run.merges_path:
        return read_tokenizer(config.parent, run.special_tokens)
    vocabulary = _find(config, "vocab_path", run.vocab_path)
    merges = _find(config, "merges_path", run.merges_path)
    return with_settings(read_bpe(vocabulary, merges, run.special_tokens), vocabulary)


def _find(config: Path, field: str, given: str) -> Path:
    path, name = given.replace("\\", "/"), PureWindowsPath(given).name
    for candidate in files_near(config.parent, path):
        return candidate
    if name and any(file.name == name for file in config.parent.iterdir()):
        return config.parent / name
    raise CheckpointError(
        f"{field} in {config} is {given}, which is not there. Copy it into the run's folder, "
        "or use the tokenizer option."
    )
