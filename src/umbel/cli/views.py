"""The ways to show a finished generation: --json, --tree and --trace."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import click

import umbel
from umbel.cli.trace import LIKELIEST, print_trace

_HELP = {
    "json": "Print one JSON object for each prompt.",
    "tree": "Draw the completions as a tree that forks where they part.",
    "trace": "Show each token, its probability and the runners-up.",
}


def view_flags() -> list[click.Parameter]:
    return [click.Option([f"--{name}"], is_flag=True, help=text) for name, text in _HELP.items()]


class OutputFormat:
    """False if the command is to print in its own way."""

    def __init__(self, flags: Mapping[str, Any], options: dict[str, Any]) -> None:
        """Adds what the view needs to `options`."""
        chosen = [name for name in _HELP if flags[name]]
        if len(chosen) > 1:
            raise click.UsageError(
                f"--{chosen[0]} and --{chosen[1]} are different views. Give one."
            )
        self._name = next(iter(chosen), None)
        if options.get("prompt_logprobs") and self._name != "json":
            raise click.UsageError("--prompt-logprobs only shows with --json.")
        if options.get("top_logprobs") and self._name not in ("json", "trace"):
            raise click.UsageError("--top-logprobs only shows with --json or --trace.")
        if self._name == "trace" and not options.get("top_logprobs"):
            options["top_logprobs"] = LIKELIEST

    def __bool__(self) -> bool:
        return self._name is not None

    def show(
        self,
        model: "umbel.LanguageModel",
        prompts: Sequence[str],
        generations: Sequence[umbel.Generation],
    ) -> None:
        for prompt, generation in zip(prompts, generations, strict=True):
            if self._name == "json":
                click.echo(json.dumps(generation.to_dict()))
            elif self._name == "trace":
                print_trace(prompt, generation, model.tokenizer)
            else:
                from umbel.cli.tree import print_tree  # only a tree pays for importing rich

                print_tree(prompt, generation, model.tokenizer)
