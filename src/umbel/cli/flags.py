"""Flags for the library's options. Their meaning, defaults and checks stay in `umbel.options`."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import click
from pydantic import BaseModel

from umbel.options import LoadOptions, Options

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# What the sampling scripts of training repositories call them.
_ALIASES = {
    "max_tokens": ["--max-new-tokens"],
    "n": ["-n", "--num-samples"],
    "adapter": ["--lora-path"],
    "checkpoint": ["--checkpoint-path"],
}
_OFF_ALIASES = {"use_cache": "--no-kv-cache"}


def _number_or_word(text: str) -> int | str | None:
    if text.lower() == "none":
        return None
    return int(text) if text.removeprefix("-").isdecimal() else text


# How to read the options that are not plain text, int, float or bool: (parser, metavar).
_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "max_tokens": (_number_or_word, "N|none"),
    "temperature": (float, "FLOAT"),
    "seed": (int, "N"),
    "logit_bias": (json.loads, "JSON"),
    "eos_token_id": (int, "ID"),
    "bos_token_id": (int, "ID"),
    "speculate": (_number_or_word, "0|auto"),
    "threads": (int, "N"),
}
_PLAIN: dict[object, tuple[Callable[[str], Any], str]] = {int: (int, "N"), float: (float, "FLOAT")}
_REPEATABLE = ("stop", "eos_token_id")


def _flags(options: type[BaseModel]) -> list[click.Parameter]:
    flags: list[click.Parameter] = []
    for name, field in options.model_fields.items():
        flag, text = name.replace("_", "-"), field.description or ""
        if field.annotation is bool:
            off = f"--no-{flag.removeprefix('use-')}"
            names = [f"--{flag}/{off}" if field.default else f"--{flag}"]
            names += [f" /{_OFF_ALIASES[name]}"] if name in _OFF_ALIASES else []
            flags.append(click.Option([name, *names], is_flag=True, default=None, help=text))
            continue
        parser, metavar = _PARSERS.get(name) or _PLAIN.get(field.annotation, (str, "TEXT"))
        if name in _REPEATABLE:
            text += " Repeatable."
        elif field.default_factory is None and field.default:
            text += f"  [default: {field.default}]"
        names = [name, f"--{flag}", *_ALIASES.get(name, [])]
        repeat = name in _REPEATABLE
        flags.append(click.Option(names, type=parser, metavar=metavar, multiple=repeat, help=text))
    return flags


def generation_flags() -> list[click.Parameter]:
    return _flags(Options)


def model_flags() -> list[click.Parameter]:
    text = f"A hub name, a folder or a safetensors file.  [default: {DEFAULT_MODEL}]"
    model = click.Option(["model", "-m", "--model", "--run-dir"], metavar="SOURCE", help=text)
    return [model, *_flags(LoadOptions)]


def given(options: type[BaseModel], values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that the command line set."""
    source = click.get_current_context().get_parameter_source
    typed = click.core.ParameterSource.COMMANDLINE
    return {name: values[name] for name in options.model_fields if source(name) is typed}


def model_arguments(values: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The source and options for `umbel.load`. A checkpoint given alone is the source."""
    options = given(LoadOptions, values)
    source = values["model"]
    return options.pop("checkpoint", DEFAULT_MODEL) if source is None else source, options
