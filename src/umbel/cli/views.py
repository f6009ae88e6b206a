"""The ways to show a finished generation: --json, --tree and --trace."""

import json
import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import click

import umbel
from umbel.cli.samples import quoted
from umbel.results import Generation
from umbel.text.tokenizer import Tokenizer

_HELP = {
    "json": "Print one JSON object for each prompt.",
    "tree": "Draw the completions as a tree that forks where they part.",
    "trace": "Show each token, its probability and the runners-up.",
}
LIKELIEST = 4  # tokens to compare with at each step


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
        self._skip_special = options.get("skip_special_tokens", True)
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

                print_tree(prompt, generation, model.tokenizer, skip_special=self._skip_special)


def print_trace(prompt: str, generation: Generation, tokenizer: Tokenizer) -> None:
    for number, completion in enumerate(generation.completions, 1):
        heading = f"#{number} {quoted(prompt)} → {quoted(completion.text)}"
        click.secho(heading, bold=True)
        steps = list(zip(completion.tokens, completion.logprobs, strict=True))
        if completion.end_token is not None and completion.end_logprob is not None:
            steps.append((completion.end_token, completion.end_logprob))
        names = [quoted(tokenizer.token_text(token)) for token, _ in steps]
        width = max(map(_cells, names), default=0)
        tops = [*(completion.top_logprobs or []), completion.end_top_logprobs]
        for step, ((token, logprob), name) in enumerate(zip(steps, names, strict=True)):
            others = [other for other in tops[step] or () if other.id != token]
            rest = "   " + "  ".join(f"{quoted(o.text)} {math.exp(o.logprob):.1%}" for o in others)
            colour = "green" if logprob > math.log(0.5) else "yellow" if logprob > -2.3 else "red"
            chance = click.style(f"{math.exp(logprob):6.1%}", fg=colour)
            padding = " " * (width - _cells(name))
            click.echo(f"{step + 1:4}  {name}{padding}  {chance}{click.style(rest, dim=True)}")
        click.echo(f"      {completion.finish_reason}, score {completion.score:.3f}\n")


def _cells(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
