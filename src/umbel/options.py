"""Every option and its validation, defined once for Python and the command line."""

import difflib
import math
import os
import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from umbel.errors import OptionError

TokenId = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]


def _plain(value: Any) -> Any:
    """NumPy values, paths and other collections as the built-in types that they stand for."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple | set | frozenset | range):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class _Strict(BaseModel):
    model_config = ConfigDict(
        strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`. None means the default, unless the option gives it a meaning."""
        for name in values.keys() - cls.model_fields.keys():
            close = difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0.7)
            options = ", ".join(cls.model_fields)
            hint = f"Did you mean {close[0]}?" if close else f"The options are {options}."
            raise OptionError(f"{name} is not an option. {hint}")
        given = {
            name: _plain(value)
            for name, value in values.items()
            if value is not None or name == "max_tokens"
        }
        try:
            return cls(**given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            reason = re.sub(r"^(Value error, |Input |String )", "", problem["msg"])
            raise OptionError(f"{name}={reprlib.repr(given[name])}: {reason}.") from None


class Options(_Strict):
    """How to generate."""

    max_tokens: int | None = Field(128, ge=0, description="New tokens at most.")
    n: int = Field(1, ge=1, le=65536, description="Completions per prompt.")
    temperature: float | None = Field(
        None, ge=0, description="0 is greedy. Unset, it is 1 with a filter or n > 1, else 0."
    )
    top_k: int = Field(0, ge=-1, description="Keep the k likeliest tokens; 0 or -1 is off.")
    top_p: float = Field(
        1.0, ge=0, le=1, description="Keep the likeliest tokens up to this mass; 0 or 1 is off."
    )
    min_p: float = Field(
        0.0, ge=0, le=1, description="Drop tokens less likely than this share of the likeliest."
    )
    seed: Seed | list[Seed] | None = Field(None, description="The same seed gives the same text.")
    repetition_penalty: float = Field(
        1.0, ge=1e-6, le=1e6, description="Divide the logits of tokens in the prompt or output."
    )
    presence_penalty: float = Field(
        0.0, ge=-1e6, le=1e6, description="Subtract from the logits of tokens in the output."
    )
    frequency_penalty: float = Field(
        0.0, ge=-1e6, le=1e6, description="Subtract for each time a token is in the output."
    )
    logit_bias: dict[TokenId, Annotated[float, Field(allow_inf_nan=True)]] = Field(
        default_factory=dict, description="Add to the logits of tokens; -inf bans."
    )
    stop: list[Annotated[str, Field(min_length=1)]] = Field(
        default_factory=list, description="End at this text, and cut it off."
    )
    eos_token_id: list[TokenId] | None = Field(
        None, description="End at this token, in place of the model's own."
    )
    min_tokens: int = Field(0, ge=0, description="No end token or stop string before this many.")
    never_end: bool = Field(False, description="Never choose an end token.")
    ignore_eos: bool = Field(False, description="Carry on past an end token.")
    bos_token_id: TokenId | None = Field(None, description="What an empty prompt starts from.")
    parse_special: bool = Field(True, description="Read special tokens typed in a prompt as such.")
    top_logprobs: int = Field(0, ge=0, description="Report this many alternatives per position.")
    prompt_logprobs: bool = Field(False, description="Score the prompt too.")
    use_cache: bool = Field(True, description="Off, each step recomputes the whole sequence.")
    speculate: Literal[0, "auto"] = Field(
        "auto", description="Tokens to guess ahead. Umbel makes no guesses, so 0 or auto."
    )

    @field_validator("stop", "eos_token_id", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _keys_from_json(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {int(k) if isinstance(k, str) and k.isdecimal() else k: v for k, v in value.items()}

    @field_validator("logit_bias")
    @classmethod
    def _finite_or_ban(cls, value: dict[int, float]) -> dict[int, float]:
        if any(math.isnan(amount) or amount == math.inf for amount in value.values()):
            raise ValueError("each amount should be finite, or -inf to ban the token")
        return value

    @property
    def effective_temperature(self) -> float:
        if self.temperature is not None:
            return self.temperature
        return float(self.n > 1 or self.top_k > 0 or 0 < self.top_p < 1 or self.min_p > 0)

    def check(self, vocab_size: int) -> None:
        """Refuse what is wrong only in combination, or for this vocabulary."""
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise OptionError(
                f"min_tokens={self.min_tokens} is above max_tokens={self.max_tokens}. "
                "Lower the first or raise the second."
            )
        if self.top_logprobs > vocab_size:
            raise OptionError(
                f"top_logprobs={self.top_logprobs}: the vocabulary has only {vocab_size} tokens."
            )
        for name, token in (
            ("logit_bias", max(self.logit_bias, default=0)),
            ("eos_token_id", max(self.eos_token_id or [0])),
            ("bos_token_id", self.bos_token_id or 0),
        ):
            if token >= vocab_size:
                raise OptionError(f"{name} has token id {token}: ids are 0 to {vocab_size - 1}.")


_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class LoadOptions(_Strict):
    """How to open a model."""

    checkpoint: str | None = Field(None, description="The weights file, if the folder has several.")
    tokenizer: str | None = Field(
        None, description="A hub name, folder or tokenizer.json, in place of the model's own."
    )
    chat_template: str | None = Field(
        None, description="A Jinja template, or a file with one, in place of the model's own."
    )
    adapter: str | None = Field(None, description="A LoRA adapter (not supported).")
    revision: str | None = Field(None, description="A branch, tag or commit on the hub.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="The weights' precision; auto is the checkpoint's own."
    )
    device: Literal["auto", "cpu"] = Field("auto", description="Where to run.")
    backend: Literal["auto", "native"] = Field("auto", description="What runs the model.")
    threads: int | None = Field(
        None, ge=1, le=1024, description="CPU threads. Unset, one for each usable core."
    )
    cache_memory: int | None = Field(
        None, gt=0, description="The KV cache's limit: bytes, or a size such as 2GB."
    )
    tensor_parallel: int = Field(1, ge=1, description="Devices to split the model over (only 1).")
    compile: bool = Field(False, description="Use torch.compile (not supported).")

    @field_validator("cache_memory", mode="before")
    @classmethod
    def _size_in_bytes(cls, value: Any) -> Any:
        if isinstance(value, float) and value.is_integer():
            return int(value)
        if not isinstance(value, str):
            return value
        match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *([kmgt]i?|)b?", value.strip().lower())
        if not match:
            raise ValueError('should be bytes, or a size such as "2GB" or "512MiB"')
        return int(float(match[1]) * _UNITS[match[2]])

    @field_validator("adapter")
    @classmethod
    def _no_adapter(cls, _: str) -> str:
        raise ValueError("adapters are not supported; merge it into the model and load that")

    @field_validator("tensor_parallel", "compile")
    @classmethod
    def _native_only(cls, value: int) -> int:
        if value is True or value > 1:
            raise ValueError("the native back end does not support it; leave it out")
        return value
