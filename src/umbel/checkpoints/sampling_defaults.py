"""The sampling settings that a model's makers recommend, under the names of Umbel's options."""

from collections.abc import Mapping
from typing import Any

_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "typical_p")}
_PENALTIES = {
    f"{kind}_penalty": f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")
}
_PENALTIES["no_repeat_ngram_size"] = "no_repeat_ngram"
_IN_GGUF = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_IN_GGUF |= {name: name for name in ("top_k", "top_p", "min_p")}


def of_generation_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """They are checked only when they are used, so a bad one does not keep a model from loading."""
    do_sample = values.get("do_sample")
    names = _PENALTIES if do_sample is False else _SAMPLING | _PENALTIES
    given = {option: values[key] for key, option in names.items() if values.get(key) is not None}
    return ({"temperature": float(do_sample)} if isinstance(do_sample, bool) else {}) | given


def of_gguf(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A converter copies them there as float32, in which 0.6 is 0.60000002."""
    given = {option: metadata.get(f"general.sampling.{key}") for key, option in _IN_GGUF.items()}
    return {option: round(x, 6) for option, x in given.items() if isinstance(x, int | float)}
