"""Builds a model with transformers' own classes.

transformers gets values and tensors, never a path. So it downloads nothing, runs no code that comes
with a model, and loads just the files that Umbel chose.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_utils import load_state_dict
from transformers.utils import logging

from umbel.checkpoints.fallback_config import Blueprint, FallbackConfig
from umbel.checkpoints.families.registry import FAMILIES
from umbel.checkpoints.files import parse_fields, read_json, some
from umbel.checkpoints.naming import bare_name
from umbel.checkpoints.weight_files import shards_of
from umbel.errors import CheckpointError, UmbelError, cause_of, warn
from umbel.extras import how_to_install
from umbel.model.ops import Parameter

_LIBRARY = f"transformers {transformers.__version__}"
_UPGRADE = how_to_install("transformers", upgrade=True)
_CONTEXT = "max_position_embeddings", "n_positions", "max_seq_len"
_NAMES_CODE = re.compile(r"auto_map|_?(attn|experts)_implementation.*")  # such as a hub's kernel
_CAP = re.compile(r'"attn_logit_softcapping": \d')
# Tables that older versions saved, and the value head of a run of TRL.
_NOT_WEIGHTS = re.compile(
    r"(\.|^)(masked_bias|causal_mask|inv_freq|position_ids|_float_tensor|version)$"
    r"|\.(attn|attention)\.bias$|^v_head\."
)


@contextmanager
def calling_transformers(what: str) -> Iterator[None]:
    """Quietly, with no kernels from the hub, and with Umbel's errors. `what` follows "cannot"."""
    with ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        if (before := os.environ.get("USE_HUB_KERNELS")) is None:
            undo.callback(os.environ.pop, "USE_HUB_KERNELS", None)
        else:
            undo.callback(os.environ.update, USE_HUB_KERNELS=before)
        os.environ["USE_HUB_KERNELS"] = "NO"
        try:
            yield
        except UmbelError:
            raise
        except Exception as error:  # a model's code can fail in any way
            raise CheckpointError(f"{_LIBRARY} cannot {what} ({cause_of(error)}).") from error


def read_fallback_config(path: Path, reason: str | None) -> FallbackConfig:
    """`reason` is why Umbel cannot run it itself."""
    values = read_json(path)
    config = parse_fields(values, FallbackConfig, path)
    nor = f", and nor can Umbel: {reason}" if reason else ""
    with calling_transformers(f"run {path}{nor}"):
        hub_config = _hub_config(values, path)
        kind = _model_class(hub_config, path)
        if kind.config_class is hub_config.sub_configs.get("text_config"):
            hub_config = hub_config.get_text_config()
        with torch.device("meta"):
            module = kind(deepcopy(hub_config))
        parameters = [Parameter(name, tuple(p.shape)) for name, p in module.named_parameters()]
        table = module.get_input_embeddings()
        embedding = next(name for name, part in module.named_modules() if part is table)
        text = hub_config if hub_config.is_encoder_decoder else hub_config.get_text_config()
        sizes = text.vocab_size, _context_length(text)
        _fill_token_ids(config, hub_config)
    config._blueprint = Blueprint(reason, kind, hub_config, parameters, embedding, *sizes)
    return config


def load_module(blueprint: Blueprint, weights: Path, dtype: torch.dtype) -> Any:
    """On the CPU. Its tensors may still be mapped from the files."""
    with calling_transformers(f"load {weights}"):
        files = [load_state_dict(str(shard), weights_only=True) for shard in shards_of(weights)]
        tensors = {bare_name(name): tensor for file in files for name, tensor in file.items()}
        _warn_of_zeros(weights, tensors)
        module, report = blueprint.model_class.from_pretrained(
            None,
            config=deepcopy(blueprint.hub_config),
            state_dict=tensors,
            dtype=dtype,
            # The default attention leaves out a cap on the scores.
            attn_implementation="eager"
            if _CAP.search(blueprint.hub_config.to_json_string(False))
            else None,
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
        )
    misshapen = [each if isinstance(each, str) else each[0] for each in report["mismatched_keys"]]
    extra = [name for name in report["unexpected_keys"] if not _NOT_WEIGHTS.search(name)]
    for problem, names in (
        ("it gives another shape to", misshapen),
        ("they lack", report["missing_keys"]),
        ("it has no place for", extra),
    ):
        if names:
            raise CheckpointError(
                f"The weights in {weights} do not match the model's config: {problem} "
                f"{some(sorted(names))}. Use files that were saved together."
            )
    return module


def _hub_config(values: dict[str, Any], path: Path) -> Any:
    model_type = values["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        code = " Umbel never runs the code that comes with a model." * ("auto_map" in values)
        raise CheckpointError(
            f"The architecture {model_type!r} (model_type in {path}) is not supported by Umbel or "
            f"by {_LIBRARY}.{code} Use one of these: {', '.join(FAMILIES)}. Or try a newer "
            f"transformers. {_UPGRADE}"
        )
    if model_type == "mistral" and "layer_types" in values:  # Mistral's class would ignore them
        model_type = "ministral"
    kind, values = transformers.CONFIG_MAPPING[model_type], _cleaned(values)
    text = values.get("text_config") or values
    if rope := text.get("rope_parameters"):
        if _LIBRARY.startswith("transformers 4"):
            raise CheckpointError(f"{_LIBRARY} would ignore rope_parameters in {path}. {_UPGRADE}")
        if text.get("rope_scaling") and "rope_theta" in rope:  # the scaling would replace it
            text.setdefault("rope_theta", rope["rope_theta"])
    return kind.from_dict(values)


def _cleaned(value: Any) -> Any:
    """Without the fields that name code, and with the floats that JSON lacks, such as infinity."""
    if isinstance(value, list):
        return [_cleaned(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "__float__" in value:
        return float(value["__float__"])
    return {name: _cleaned(v) for name, v in value.items() if not _NAMES_CODE.fullmatch(name)}


def _model_class(config: Any, path: Path) -> Any:
    """A model that also takes images is built whole, so that each of its tensors has a place."""
    tables = [transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING]
    if not config.is_encoder_decoder:
        tables = [
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        ]
    kinds = [table[type(config)] for table in tables if type(config) in table]
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    decodes = any(getattr(config, n, False) for n in ("is_decoder", "is_encoder_decoder", "causal"))
    if not kinds or (is_masked and not decodes):
        raise CheckpointError(
            f"The architecture {config.model_type!r} (model_type in {path}) does not write text "
            "from text. Use a causal language model, or one with an encoder and a decoder."
        )
    return next((kind for kind in kinds if kind.__name__ in (config.architectures or ())), kinds[0])


def _fill_token_ids(config: FallbackConfig, hub_config: Any) -> None:
    """transformers also finds them in an inner config, and starts a decoder with BOS by default."""
    ids = transformers.GenerationConfig.from_model_config(hub_config)
    config.bos_token_id, config.eos_token_id = ids.bos_token_id, ids.eos_token_id
    start = ids.decoder_start_token_id
    config.decoder_start_token_id = ids.bos_token_id if start is None else start


def _context_length(config: Any) -> int | None:
    lengths = [getattr(config, name, None) for name in _CONTEXT]
    rope, original = getattr(config, "rope_scaling", None) or {}, "original_max_position_embeddings"
    if rope.get("rope_type", rope.get("type")) == "longrope":  # past that, cached keys go stale
        lengths.insert(0, getattr(config, original, rope.get(original)))
    return next((length for length in lengths if type(length) is int and length > 0), None)


def _warn_of_zeros(weights: Path, tensors: dict[str, torch.Tensor]) -> None:
    """A download that stopped early leaves zeros up to a file's end."""
    matrices = {name: t for name, t in tensors.items() if t.ndim > 1 and len(t) > 1}
    if zeros := [name for name, t in matrices.items() if not (t[-1].any() or t.any())]:
        warn(
            f"{weights} has only zeros in all of {some(zeros)}. Unless the model is untrained, a "
            "download or a copy stopped early: delete the weights, and get them again."
        )
