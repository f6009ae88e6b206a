"""Multimodal models, of which Umbel runs the text model alone."""

from typing import Any

# Towers for images and sound, and a head that guesses further tokens.
NOT_TEXT = r"^((vision|audio)_tower|visual|multi_modal_projector|embed_(vision|audio)|mtp)\."

# By model_type: the usual one of its text model, and whether its head is tied unless it says.
_WRAPPERS = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
    "qwen3_vl": ("qwen3_vl_text", False),
}
_OF_THE_WHOLE = "bos_token_id", "eos_token_id", "quantization_config"


def text_config(values: dict[str, Any]) -> dict[str, Any]:
    """Any other config is returned as it is."""
    wrapper, text = _WRAPPERS.get(str(values.get("model_type"))), values.get("text_config")
    if not wrapper or not isinstance(text, dict):
        return values
    model_type, tied = wrapper
    tied = values.get("tie_word_embeddings", tied) or text.get("tie_word_embeddings", False)
    whole = {name: values[name] for name in _OF_THE_WHOLE if values.get(name) is not None}
    return {"model_type": model_type} | text | whole | {"tie_word_embeddings": tied}
