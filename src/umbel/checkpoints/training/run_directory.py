"""The run directories of Stanford's CS336 and of Nano-Transformer."""

import re
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from umbel.checkpoints.bpe_files import read_bpe
from umbel.checkpoints.families import CONFIG, parse_config
from umbel.checkpoints.families.base import LayerCount, Positive, Size, Stored, head_size_of
from umbel.checkpoints.families.rope import plain_rotary
from umbel.checkpoints.files import Fields, parse_fields, read_json
from umbel.checkpoints.saved import Conventions, SavedModel
from umbel.checkpoints.tokenizer_files import TokenizerFiles, read_tokenizer, with_settings
from umbel.checkpoints.training.base import TrainingConfig, files_near
from umbel.checkpoints.training.run_names import by_role
from umbel.checkpoints.weight_files import Contents
from umbel.errors import CheckpointError
from umbel.model.architecture import Architecture, Attention, Norm

_ABLATIONS = ("remove_rmsnorm", "use_post_norm", "remove_rope", "ffn_type")
_IN_A_LAYER = "attention_norm", "value", "attention_out", "feed_forward_norm", "gate", "up", "down"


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
        head_size = head_size_of(self.d_model, self.num_heads)
        rotary = plain_rotary(self._theta, head_size) if self._theta else None
        return Architecture(
            family="cs336",
            vocab_size=self.vocab_size,
            context_length=self.context_length,
            width=self.d_model,
            heads=self.num_heads,
            kv_heads=self.num_heads,
            head_size=head_size,
            feed_forward_width=self.d_ff,
            layers=(Attention(head_size**-0.5, rotary),) * self.num_layers,
            norm=None if self.remove_rmsnorm else Norm("rms", self.eps),
            activation="silu",
            gated=self.ffn_type != "silu",
            tied=self.tied,
            wiring="post" if self.use_post_norm else "pre",
            final_norm=self.has_final_norm,
        )


def open_run_directory(folder: Path, weights: Path, contents: Contents) -> SavedModel | None:
    found = _find_config(folder, weights, contents)
    if found is None:
        return None
    origin, whole, values = found
    run = parse_fields(whole, _Run, origin)
    tensors = by_role(contents.tensors, weights)
    values = {name: whole[name] for name in _ABLATIONS if name in whole} | values
    values = {name: value for name, value in values.items() if name not in _Run.model_fields}
    inner = tensors["0.up.weight"].shape[0] if "0.up.weight" in tensors else None
    # The SiLU ablation is four times as wide as the model, whatever d_ff says.
    if not values.get("d_ff") or values.get("ffn_type") == "silu":
        values["d_ff"] = inner or values.get("d_ff")
    values["tied"] = any(v is True and re.search("(^|_)t(ie|ying)", k) for k, v in values.items())
    values["has_final_norm"] = "final_norm.weight" in tensors or not values.get("use_post_norm")
    return SavedModel(
        weights,
        parse_config(RunModel, values, origin),
        tensors,
        partial(_tokenizer, origin, run),
        special_tokens=run.special_tokens,
        conventions=Conventions(slides=True),
    )


def _find_config(
    folder: Path, weights: Path, contents: Contents
) -> tuple[Path, dict[str, Any], dict[str, Any]] | None:
    """Its file, all that the file says, and the part about the model."""
    folders = [folder, weights.parent]
    if folder == weights.parent:  # a run may keep its checkpoints in a folder of their own
        folders.append(folder.resolve().parent)
    paths = [f / name for f in folders for name in ("run_config.json", "model_config.json", CONFIG)]
    for path in *filter(Path.is_file, paths), weights:
        whole = contents.fields if path == weights else read_json(path)
        for values in *(whole.get(key) for key in ("model_config", "model_args", "config")), whole:
            if isinstance(values, dict) and "d_model" in values and "model_type" not in values:
                return path, whole, {str(name): value for name, value in values.items()}
        if path.name in ("run_config.json", "model_config.json"):
            raise CheckpointError(f"Umbel cannot run {path}: d_model is missing.")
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
