"""Flags for the library's options. Their meaning, defaults and checks stay in `umbel.options`."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

import umbel
from umbel.cli.prompt_input import read_prompt
from umbel.compatibility import TAKES, check_options
from umbel.options import LoadOptions, Options

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# What the sampling scripts of training repositories call them.
_ALIASES = {
    "max_tokens": ["--max-new-tokens"],
    "n": ["-n", "--num-samples", "--num-candidates"],
    "width": ["--beam-width"],
    "use_cache": [" /--no-kv-cache"],
    "choices": ["--choice"],
    "bad_words": ["--bad-word"],
    "adapter": ["--lora-path"],
    "checkpoint": ["--checkpoint-path"],
}


def _value(text: str) -> object:
    """A whole number, or a word."""
    if text.removeprefix("-").isdecimal():
        return int(text)
    return {"none": None, "true": True, "false": False}.get(text.lower(), text)


def _text_or_file(text: str) -> str:
    if not os.path.isfile(text):  # noqa: PTH113 - Path's own raises for a long text
        if text.endswith((".json", ".lark", ".gbnf")):
            # Older versions of click drop the words of a ValueError.
            raise click.BadParameter(f"there is no file {text}")
        return text
    with Path(text).open("rb") as file:
        return read_prompt(file)


def _json_or_file(text: str) -> Any:
    try:
        return json.loads(_text_or_file(text))
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is neither JSON nor a file of JSON: {error}") from None


def _named_sources(_: click.Context, __: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for value in values:
        name, _sign, source = value.partition("=")
        if not name or not source:
            raise click.BadParameter(f"{value!r} should be NAME=SOURCE, such as sql=out/sql-lora.")
        if name in sources:
            raise click.BadParameter(f"{name!r} is the name of two adapters.")
        sources[name] = source
    return sources


# How to read the options that are not plain text, int, float or bool: (parser, metavar).
_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "max_tokens": (_value, "N|none"),
    "logit_bias": (json.loads, "JSON"),
    "json_schema": (_text_or_file, "JSON|FILE"),
    "grammar": (_text_or_file, "TEXT|FILE"),
    "tools": (_json_or_file, "JSON|FILE"),
    "tool_choice": (str, "auto|none|required|NAME"),
    "reasoning_effort": (str, "none|low|high|..."),
    "chat_template_kwargs": (_json_or_file, "JSON|FILE"),
    "dry_sequence_breakers": (json.loads, "JSON"),
    "logprobs_mode": (str, "raw|processed"),
    "overflow": (str, "stop|slide"),
    "seed": (int, "N"),
    "eos_token_id": (int, "ID"),
    "bos_token_id": (int, "ID"),
    "speculate": (_value, "N|auto"),
    "early_stopping": (_value, "[true|false|never]"),
    "entmax": (float, "[ALPHA]"),
    "cache_memory": (str, "SIZE"),
    "adapter": (str, "SOURCE|NAME"),
    "lora": (str, "NAME=SOURCE"),
}
_PLAIN: dict[object, tuple[Callable[[str], Any], str]] = {
    **dict.fromkeys([int, int | None], (int, "N")),
    **dict.fromkeys([float, float | None], (float, "FLOAT")),
}
_REPEATABLE = ("stop", "eos_token_id", "choices", "bad_words")
_WHEN_BARE = {"entmax": "1.3", "early_stopping": "true"}


def _flag(name: str, field: FieldInfo, default: object) -> click.Option:
    flag, text = name.replace("_", "-"), field.description or ""
    if field.annotation is bool:
        spelling = f"--{flag}/--no-{flag.removeprefix('use-')}" if field.default else f"--{flag}"
        names = [name, spelling, *_ALIASES.get(name, [])]
        return click.Option(names, is_flag=True, default=None, help=text)
    parser, metavar = _PARSERS.get(name) or _PLAIN.get(field.annotation, (str, "TEXT"))
    settings: dict[str, Any] = {"type": parser, "metavar": metavar}
    if name in _REPEATABLE:
        text += " Repeatable."
        settings["multiple"] = True
    elif name == "lora":
        text += " Repeatable."
        settings |= {"multiple": True, "callback": _named_sources}
    elif name == "adapter":
        text += " Or the name of one that --lora loads."
    elif name in _WHEN_BARE:
        text += f" Bare, it means {_WHEN_BARE[name]}."
        settings |= {"is_flag": False, "flag_value": _WHEN_BARE[name]}
    elif field.default_factory is None and default:
        text += f"  [default: {default}]"
    return click.Option([name, f"--{flag}", *_ALIASES.get(name, [])], help=text, **settings)


def option_flags(*methods: str, **defaults: object) -> list[click.Parameter]:
    """For the options that the methods take. `defaults` are a command's own, for its help."""
    names = {name for method in methods for name in TAKES[method]} - {"processors"}
    names.discard("adapter")  # `model_flags` has it
    fields = Options.model_fields.items()
    return [_flag(name, f, defaults.get(name, f.default)) for name, f in fields if name in names]


def model_flags() -> list[click.Parameter]:
    text = (
        "A hub name, a folder, a weights or GGUF file, OWNER/REPO:Q4_K_M or ollama:NAME.  "
        f"[default: {DEFAULT_MODEL}]"
    )
    return [
        click.Option(["-m", "--model"], metavar="SOURCE", help=text),
        click.Option(["--run-dir"], metavar="FOLDER", help="The model, if it is a folder."),
        *(_flag(name, field, field.default) for name, field in LoadOptions.model_fields.items()),
    ]


def given(flags: Mapping[str, Any], options: type[BaseModel] = Options) -> dict[str, Any]:
    """Those of the options that the command line set."""
    source = click.get_current_context().get_parameter_source
    names = list(options.model_fields)
    # --adapter is a request's option if it names a loaded adapter, and else one of loading.
    if (flags["adapter"] in flags["lora"]) != (options is Options):
        names.remove("adapter")
    return {n: flags[n] for n in names if source(n) is click.core.ParameterSource.COMMANDLINE}


def as_flags(options: Mapping[str, Any]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())


def checked(method: str, options: Mapping[str, Any]) -> Options:
    """Refuses what it can before the wait for the model."""
    parsed = Options.parse(options)
    check_options(method, parsed)
    return parsed


def load_model(flags: Mapping[str, Any], *, one_request: bool = True) -> "umbel.LanguageModel":
    """A command that is not for `one_request` has no single adapter to choose."""
    chosen = flags["adapter"] in flags["lora"]
    if one_request and flags["lora"] and not chosen:
        name = next(iter(flags["lora"]))
        raise click.UsageError(f"--lora only loads an adapter. To use it, add --adapter {name}.")
    if chosen and not one_request:
        raise click.UsageError("Here --adapter can only name one to merge, and not one of --lora.")
    source, options = model_and_options(flags)
    return umbel.load(source, **options)


def model_and_options(flags: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The arguments of `umbel.load`."""
    options, source = given(flags, LoadOptions), flags["model"]
    if flags["run_dir"] is not None:
        if source is not None:
            raise click.UsageError("--model and --run-dir both name the model. Give one.")
        source = Path(flags["run_dir"]).absolute()  # so that a missing one is not sought on the hub
    if source is None:
        source = options.pop("checkpoint", DEFAULT_MODEL)
    return str(source), options
