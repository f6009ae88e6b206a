"""Each call's options, for editors. scripts/write_arguments.py writes this from options.py."""

from collections.abc import Callable, Collection, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

import numpy as np
from pydantic import BaseModel

if TYPE_CHECKING:
    import torch

Int: TypeAlias = int | np.integer[Any]
Float: TypeAlias = float | np.floating[Any] | Int


class _ForBatches(TypedDict, total=False):
    per_prompt: Collection[Mapping[str, Any] | None] | None
    attention_mask: Collection[Int] | Collection[Collection[Int]] | None
    pad_id: Int | None


class _Framing(TypedDict, total=False):
    adapter: str | None
    tools: Collection[Mapping[str, Any] | Callable[..., Any]] | None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    bos_token_id: Int | None
    parse_special: bool | None


class _Common(_Framing, total=False):
    eos_token_id: Collection[Int] | Int | None
    top_logprobs: Int | None
    prompt_logprobs: bool | None
    context_length: Int | None
    overflow: Literal["stop", "slide"] | None
    context_stride: Int | None
    use_cache: bool | None
    speculate: Int | Literal["auto"] | None


class _Decoding(_Common, total=False):
    max_tokens: Int | None
    n: Int | None
    temperature: Float | None
    top_k: Int | None
    top_fraction: Float | None
    top_p: Float | None
    min_p: Float | None
    typical_p: Float | None
    top_n_sigma: Float | None
    entmax: Float | None
    model_defaults: bool | None
    repetition_penalty: Float | None
    presence_penalty: Float | None
    frequency_penalty: Float | None
    dry_multiplier: Float | None
    dry_base: Float | None
    dry_allowed_length: Int | None
    dry_penalty_last_n: Int | None
    dry_sequence_breakers: Collection[str] | str | None
    no_repeat_ngram: Int | None
    bad_words: Collection[str | Collection[Int]] | str | None
    logit_bias: Mapping[Any, Float] | None
    processors: Collection[Callable[[list[int], Any], Any]] | Callable[[list[int], Any], Any] | None
    json_schema: Mapping[str, Any] | str | type[BaseModel] | None
    regex: str | None
    choices: Collection[str] | None
    grammar: str | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    max_reasoning_tokens: Int | None
    stop: Collection[str] | str | None
    min_tokens: Int | None
    never_end: bool | None
    ignore_eos: bool | None
    token_healing: bool | None
    skip_special_tokens: bool | None
    logprobs_mode: Literal["raw", "processed"] | None
    width: Int | None
    length_penalty: Float | None
    early_stopping: bool | Literal["never"] | None
    groups: Int | None
    diversity: Float | None


class GenerateArgs(_Decoding, _ForBatches, total=False):
    seed: Int | Collection[Int] | None


class ScoreArgs(_Common, _ForBatches, total=False):
    end: bool | None


class PerplexityArgs(_ForBatches, total=False):
    adapter: str | None
    parse_special: bool | None
    context_length: Int | None
    stride: Int | None


class PrefillArgs(_Framing, _ForBatches, total=False):
    pass


class PredictorArgs(_Decoding, total=False):
    end: bool | None


class FromTorchArgs(TypedDict, total=False):
    chat_template: str | PathLike[str] | None
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8", "int4"] | None
    device: "str | torch.device | None"
    backend: Literal["auto", "native", "torch", "transformers"] | None
    threads: Int | None
    cache_memory: Int | float | str | None
    kernels: Literal["auto", "triton", "portable"] | None
    compile: bool | None


class LoadArgs(FromTorchArgs, total=False):
    checkpoint: str | PathLike[str] | None
    tokenizer: str | PathLike[str] | None
    adapter: str | PathLike[str] | None
    lora: Mapping[str, str | PathLike[str]] | None
    draft: str | PathLike[str] | None
    revision: str | PathLike[str] | None
    tensor_parallel: Int | None
