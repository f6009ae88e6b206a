"""A GGUF file's rotary positions, as the hub's `rope_parameters`."""

from typing import Any

from umbel.checkpoints.gguf.hparams import Hparams
from umbel.model.weights import convert

# Divisors of the frequencies. The long ones are for a context past the original, which is cut off.
DIVISORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_MOST_FREQUENCIES = 32768


def rope_parameters(
    file: Hparams,
    context: int,
    *,
    theta: float = 1e4,
    kind: str = "linear",
    factor: float = 1.0,
    trained: int = 0,
    truncate: bool = True,
) -> dict[str, Any]:
    """The keywords are for a file that does not say. Ollama writes 0 or "" for what it lacks."""
    kind = file.get("rope.scaling.type", "") or kind
    factor = file.get("rope.scaling.factor", 0.0) or factor
    trained = file.get("rope.scaling.original_context_length", 0) or trained or context
    if kind not in ("none", "default", "linear", "yarn", "longrope"):
        raise file.error(f"rope.scaling.type is {kind[:80]!r}, which is not implemented")
    if kind in ("none", "default"):
        factor = 1.0
    rope = {
        "rope_type": "default" if factor == 1 else "linear",
        "rope_theta": file.get("rope.freq_base", 0.0) or theta,
        "factor": factor,
        "original_max_position_embeddings": trained,
    }
    is_yarn = kind == "yarn" and factor != 1
    if not (name := next((name for name in DIVISORS[:2] if name in file.tensors), None)):
        if kind == "longrope":
            raise file.error(f"rope.scaling.type is longrope, but {DIVISORS[1]} is missing")
        return rope | _yarn(file, truncate=truncate) if is_yarn else rope
    divisors = file.tensors[name]
    if is_yarn or len(divisors.shape) > 1 or divisors.shape[0] > _MOST_FREQUENCIES:
        raise file.error(f"{name} should be one short row, and cannot go with yarn")
    return rope | {
        "rope_type": "longrope",  # which is the hub's way to give each frequency a divisor
        "short_factor": [factor * each for each in convert(divisors.whole(), "float32").tolist()],
        "attention_factor": file.get("rope.scaling.attn_factor", 0.0) or 1,
        "original_max_position_embeddings": context if name == DIVISORS[0] else trained,
    }


def turned_share(file: Hparams, head_size: int) -> float:
    turned = file.get("rope.dimension_count", head_size)
    if not 0 < turned <= head_size:
        raise file.error(f"rope.dimension_count is {turned}, for heads of {head_size}")
    return min((turned + 0.5) / head_size, 1)  # a family rounds its product down


def _yarn(file: Hparams, *, truncate: bool) -> dict[str, Any]:
    # Converters have put the hub's attention_factor under both keys. One below 1 came from its
    # attn_factor, which neither transformers nor llama.cpp reads.
    keys = "rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"
    amplitude = max(file.get(key, 0.0) for key in keys)
    return {
        "rope_type": "yarn",
        "attention_factor": amplitude if amplitude >= 1 else None,
        "beta_fast": file.get("rope.scaling.yarn_beta_fast", 0.0) or None,
        "beta_slow": file.get("rope.scaling.yarn_beta_slow", 0.0) or None,
        "mscale": file.get("rope.scaling.mscale", 1.0),
        "mscale_all_dim": file.get("rope.scaling.yarn_log_multiplier", 0.0),
        "truncate": file.get("rope.scaling.yarn_truncate", truncate),
    }
