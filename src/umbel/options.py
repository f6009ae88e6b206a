"""Every option and its validation, defined once for Python and the command line."""

import json
import math
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic.errors import PydanticUserError

from umbel.errors import OptionError
from umbel.hints import TRANSFORMERS_NAMES, did_you_mean
from umbel.tools import OnlyFields, Tool, as_tools, read_choice

TokenId = Annotated[int, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]

FILTERS = ("top_n_sigma", "top_k", "top_fraction", "top_p", "min_p", "typical_p", "entmax")
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
# What a chat template is given beside the messages.
FOR_THE_TEMPLATE = ("tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message")
_ALSO_OFF = {"top_k": -1, "top_fraction": 0, "top_p": 0, "typical_p": 0, "temperature": 0}
_ALSO_OFF |= {"top_n_sigma": -1}


def _plain(value: Any) -> Any:
    """NumPy values, paths and other collections as the built-in types that they stand for."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple | set | frozenset | range):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {k.item() if isinstance(k, np.generic) else k: _plain(v) for k, v in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_word(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(type(token) is int and token >= 0 for token in value)
    return isinstance(value, str) and bool(value)


class _Strict(BaseModel):
    model_config = ConfigDict(
        strict=True,
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        protected_namespaces=(),  # pydantic 2.9 warns of `model_defaults`
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`. None means the default, unless the option gives it a meaning."""
        for name in sorted(values.keys() - cls.model_fields.keys()):
            hint = did_you_mean(name, cls.model_fields)
            if name in TRANSFORMERS_NAMES:
                hint = f"{hint or ''} To keep transformers' arguments, use umbel.patch.".lstrip()
            hint = hint or f"The options are {', '.join(cls.model_fields)}."
            raise OptionError(f"{name} is not an option. {hint}")
        given = {}
        for name, value in values.items():
            try:
                if value is not None or name == "max_tokens":
                    given[name] = _plain(value)
            except RecursionError:
                raise OptionError(f"{name} is nested too deep.") from None
        try:
            return cls(**given)
        except ValidationError as error:
            problem = error.errors()[0]
            if isinstance(worded := problem.get("ctx", {}).get("error"), OptionError):
                raise worded from None
            name = str(problem["loc"][0])
            reason = re.sub(r"^(Value error, |Input |String )", "", problem["msg"])
            raise OptionError(f"{name}={reprlib.repr(given[name])}: {reason}.") from None


class Options(_Strict):
    """How to generate."""

    adapter: Text | None = Field(None, description="The name of a loaded adapter.")
    max_tokens: int | None = Field(128, ge=0, description="New tokens at most.")
    n: int = Field(1, ge=1, le=65536, description="Completions per prompt.")
    temperature: float | None = Field(
        None, ge=0, description="0 is greedy. Unset, it is 1 with a filter or n > 1, else 0."
    )
    top_k: int = Field(0, ge=-1, description="Keep the k likeliest tokens; 0 or -1 is off.")
    top_fraction: float = Field(
        1.0, ge=0, le=1, description="Keep this share of the vocabulary; 0 or 1 is off."
    )
    top_p: float = Field(
        1.0, ge=0, le=1, description="Keep the likeliest tokens up to this mass; 0 or 1 is off."
    )
    min_p: float = Field(
        0.0, ge=0, le=1, description="Drop tokens less likely than this share of the likeliest."
    )
    typical_p: float = Field(
        1.0, ge=0, le=1, description="Keep the most typical tokens up to this mass; 0 or 1 is off."
    )
    top_n_sigma: float = Field(
        0.0,
        description="Keep logits within this many standard deviations of the best; 0 or -1 is off.",
    )
    entmax: float | None = Field(
        None, gt=1, le=2, description="Sample from entmax with this alpha, in place of softmax."
    )
    model_defaults: bool = Field(
        False, description="Take the sampling settings that are unset from the model's files."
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
    dry_multiplier: float = Field(
        0.0, ge=0, le=1e6, description="Subtract from a token that would lengthen a repeat (DRY)."
    )
    dry_base: float = Field(
        1.75, ge=1, le=1e6, description="What each further token of a repeat multiplies that by."
    )
    dry_allowed_length: int = Field(
        2, ge=1, lt=2**31, description="The longest repeat that DRY allows."
    )
    dry_penalty_last_n: int = Field(
        -1, ge=-1, lt=2**31, description="The last tokens that DRY looks at; -1 is all, and 0 none."
    )
    dry_sequence_breakers: list[Annotated[Text, Field(max_length=40)]] | None = Field(
        None, description="Texts that end a repeat. Unset, a line break, colon, quote or asterisk."
    )
    no_repeat_ngram: int = Field(0, ge=0, description="Never repeat a run of this many tokens.")
    bad_words: list[Text | Annotated[list[TokenId], Field(min_length=1)]] = Field(
        default_factory=list, description="Never complete this text, or list of token ids."
    )
    logit_bias: dict[TokenId, Annotated[float, Field(allow_inf_nan=True)]] = Field(
        default_factory=dict, description="Add to the logits of tokens; -Infinity bans."
    )
    processors: list[Callable[[list[int], Any], Any]] = Field(
        default_factory=list, description="Functions from (tokens, logits) to logits."
    )
    json_schema: dict[str, Any] | None = Field(None, description="Write JSON with this schema.")
    regex: str | None = Field(None, description="Write text that matches this as a whole.")
    choices: Annotated[list[str], Field(min_length=1)] | None = Field(
        None, description="Write one of these texts."
    )
    grammar: str | None = Field(None, description="Write text in this Lark or GBNF grammar.")
    tools: list[Tool] = Field(
        default_factory=list, description="Functions that the model may call, in OpenAI's form."
    )
    tool_choice: str | dict[str, Any] = Field(
        "auto", description="Whether to call a tool: auto, none, required, or a tool's name."
    )
    parallel_tool_calls: bool = Field(True, description="Allow several calls in one reply.")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        Field(None, description="For a chat template that reads it; none turns thinking off.")
    )
    max_reasoning_tokens: int | None = Field(
        None, ge=0, description="Close the model's thinking after this many tokens."
    )
    chat_template_kwargs: dict[str, Any] = Field(
        default_factory=dict, description="Variables for the chat template."
    )
    continue_final_message: bool = Field(
        False, description="Go on from a last assistant message, and open no new turn."
    )
    stop: list[Text] = Field(default_factory=list, description="End at this text, and cut it off.")
    eos_token_id: list[TokenId] | None = Field(
        None, description="End at this token, in place of the model's own."
    )
    min_tokens: int = Field(0, ge=0, description="No end token or stop string before this many.")
    never_end: bool = Field(False, description="Never choose an end token.")
    ignore_eos: bool = Field(False, description="Carry on past an end token.")
    bos_token_id: TokenId | None = Field(None, description="What an empty prompt starts from.")
    parse_special: bool = Field(True, description="Read special tokens typed in a prompt as such.")
    token_healing: bool = Field(
        False, description="Take back the prompt's last token, so that a longer one can replace it."
    )
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the text.")
    top_logprobs: int = Field(0, ge=0, description="Report this many alternatives per position.")
    logprobs_mode: Literal["raw", "processed"] = Field(
        "raw", description="Log-probabilities of the model, or of the distribution that is sampled."
    )
    prompt_logprobs: bool = Field(False, description="Score the prompt too.")
    context_length: int | None = Field(
        None, ge=1, description="Tokens that the model sees at once. Unset, all that it can."
    )
    overflow: Literal["stop", "slide"] | None = Field(
        None,
        description="At the context's edge. Unset: slide with context_length, or a training run.",
    )
    context_stride: int = Field(1, ge=1, description="Tokens that a sliding context drops at once.")
    use_cache: bool = Field(True, description="Off, each step recomputes the whole sequence.")
    speculate: int | Literal["auto"] = Field(
        "auto", description="Tokens to guess ahead, or auto; 0 is off. The output is the same."
    )
    width: int | None = Field(None, ge=1, le=65536, description="Beams to keep at each step.")
    length_penalty: float = Field(
        1.0, ge=-32, le=32, description="Divide a beam's score by its length to this power."
    )
    early_stopping: bool | Literal["never"] = Field(
        False, description="End once width beams have; never: once no beam can do better."
    )
    groups: int = Field(1, ge=1, description="Split the beams into groups that differ.")
    diversity: float = Field(
        0.0, ge=0, le=1e6, description="Penalise a token for each earlier group's use of it."
    )
    end: bool = Field(False, description="Score an end token after each continuation.")
    stride: int | None = Field(
        None, ge=1, description="Tokens between the windows of a perplexity. Unset, their length."
    )

    @field_validator("json_schema", mode="before")
    @classmethod
    def _schema_as_data(cls, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, BaseModel):
            try:
                return value.model_json_schema(schema_generator=OnlyFields)
            except PydanticUserError as error:
                raise ValueError(error.message.partition("\n")[0]) from None
        try:
            return json.loads(value) if isinstance(value, str) else value
        except RecursionError:
            raise ValueError("is nested too deep") from None

    @field_validator("tools", mode="before")
    @classmethod
    def _tools_as_data(cls, value: Any) -> Any:
        return as_tools(value) if isinstance(value, list) else value

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _known_choice(cls, value: Any) -> Any:
        read_choice(value)
        return value

    @field_validator("early_stopping", mode="before")
    @classmethod
    def _one_message(cls, value: Any) -> Any:
        if not isinstance(value, bool) and value != "never":
            raise ValueError('should be True, False or "never"')
        return value

    @field_validator("speculate", mode="before")
    @classmethod
    def _guesses(cls, value: Any) -> Any:
        if value != "auto" and (type(value) is not int or not 0 <= value <= 64):
            raise ValueError('should be "auto", or a number from 0 to 64')
        return value

    @field_validator("top_n_sigma")
    @classmethod
    def _sigmas_or_off(cls, value: float) -> float:
        if not (0 <= value <= 1e6 or value == -1):
            raise ValueError("should be from 0 to 1000000, or -1 for off")
        return value

    @field_validator("bad_words", mode="before")
    @classmethod
    def _words(cls, value: Any) -> Any:
        words = [value] if isinstance(value, str) else value
        if not isinstance(words, list) or not all(map(_is_word, words)):
            raise ValueError("should be a list of texts or of lists of token ids, with none empty")
        return words

    @field_validator("stop", "eos_token_id", "processors", "dry_sequence_breakers", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    @field_validator("processors")
    @classmethod
    def _not_for_transformers(cls, value: list[Any]) -> list[Any]:
        for each in value:
            if any(kind.__name__ == "LogitsProcessor" for kind in type(each).__mro__):
                raise OptionError(
                    f"processors take a list of ids and a NumPy row, but {type(each).__name__} is "
                    "for transformers' tensors. Use umbel.patch, and give it as logits_processor."
                )
        return value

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

    @cached_property
    def in_use(self) -> tuple[str, ...]:
        """The options that are set to something other than their default, or off."""
        return tuple(
            name
            for name in type(self).model_fields
            if getattr(self, name) != getattr(_defaults(), name)
            and getattr(self, name) != _ALSO_OFF.get(name, ...)
        )

    @cached_property
    def filters(self) -> tuple[str, ...]:
        return tuple(name for name in self.in_use if name in FILTERS)

    @cached_property
    def effective_temperature(self) -> float:
        if self.temperature is not None:
            return self.temperature
        return float(bool(self.filters) or (self.n > 1 and self.width is None))

    @cached_property
    def constraint_name(self) -> str | None:
        return next((name for name in self.in_use if name in CONSTRAINTS), None)

    @cached_property
    def callable_tools(self) -> list[Tool]:
        """Those that `tool_choice` lets the model call. The prompt still describes them all."""
        mode, names = read_choice(self.tool_choice)
        tools = [] if mode == "none" else self.tools
        return [tool for tool in tools if names is None or tool["function"]["name"] in names]

    @property
    def must_call(self) -> bool:
        return read_choice(self.tool_choice)[0] == "required"

    @property
    def asks_to_think(self) -> bool:
        switch = self.chat_template_kwargs.get
        effort = self.reasoning_effort not in (None, "none")
        return bool(effort or self.max_reasoning_tokens or switch("enable_thinking"))

    @cached_property
    def reasoning_budget(self) -> int | None:
        """Some templates have no switch, so thinking that was turned off is also closed at once."""
        switches = map(self.chat_template_kwargs.get, ("enable_thinking", "thinking"))
        is_off = self.reasoning_effort == "none" or any(each is False for each in switches)
        return 0 if is_off else self.max_reasoning_tokens

    @property
    def slides(self) -> bool:
        return self.overflow == "slide" or (not self.overflow and self.context_length is not None)


@cache
def _defaults() -> Options:
    """pydantic 2.10.0 cannot get a factory's default from a field alone."""
    return Options.parse({})


_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class LoadOptions(_Strict):
    """How to open a model."""

    checkpoint: str | None = Field(
        None, min_length=1, description="The weights file or the step, if the folder has several."
    )
    tokenizer: str | None = Field(
        None, min_length=1, description="Another tokenizer: a hub or tiktoken name, folder or file."
    )
    chat_template: str | None = Field(
        None, description="A Jinja template, or a file with one, in place of the model's own."
    )
    adapter: str | None = Field(
        None, min_length=1, description="A LoRA adapter to merge: a hub name, folder or file."
    )
    lora: dict[Text, Text] | None = Field(
        None, description="A LoRA adapter that requests can choose by its name."
    )
    draft: str | None = Field(
        None, min_length=1, description="A smaller model that guesses ahead, to save time."
    )
    revision: str | None = Field(None, min_length=1, description="A hub branch, tag or commit.")
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8", "int4"] = Field(
        "auto", description="The weights' precision; auto is the checkpoint's own."
    )
    device: str = Field("auto", description="Where to run: cpu, cuda, cuda:N or mps.")
    backend: Literal["auto", "native", "torch", "transformers"] = Field(
        "auto", description="What runs the model: native, torch or transformers."
    )
    threads: int | None = Field(
        None, ge=1, le=1024, description="CPU threads. Unset, one for each usable core."
    )
    cache_memory: int | None = Field(
        None, gt=0, description="The KV cache's limit: bytes, or a size such as 2GB."
    )
    tensor_parallel: int = Field(1, ge=1, le=1024, description="Devices to split the model over.")
    kernels: Literal["auto", "triton", "portable"] = Field(
        "auto", description="On CUDA: Umbel's own, in triton, or PyTorch's portable operations."
    )
    compile: bool = Field(False, description="Not needed: on CUDA, steps are graphs by default.")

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

    @field_validator("device", mode="before")
    @classmethod
    def _known_device(cls, value: Any) -> Any:
        name = str(value)  # a torch.device too
        if not re.fullmatch(r"auto|(cpu|mps)(:0)?|cuda(:[0-9]{1,3})?", name):
            raise ValueError('should be "auto", "cpu", "cuda", "cuda:N" or "mps"')
        return name if name.startswith("cuda") else name.removesuffix(":0")
