"""`umbel score`."""

import json
import math
from typing import Any, BinaryIO

import click

from umbel.cli.flags import checked, given, load_model, model_flags, option_flags
from umbel.cli.prompt_input import chat_flags, read_text, wrap
from umbel.cli.samples import quoted
from umbel.cli.views import OutputFormat, view_flags
from umbel.results import Generation


@click.command(
    params=[
        click.Argument(["texts"], nargs=-1, metavar="PROMPT CONTINUATION..."),
        click.Option(
            ["--file"], type=click.File("rb"), help="Print this text's perplexity instead."
        ),
        *chat_flags(),
        *view_flags(),
        *option_flags("score", "perplexity"),
        *model_flags(),
    ]
)
def score(texts: tuple[str, ...], file: BinaryIO | None, chat: bool, **flags: Any) -> None:
    """Give the log-probability of each CONTINUATION of PROMPT, or a file's perplexity."""
    options = given(flags)
    if file:
        if texts or chat or flags["system"] or flags["tree"] or flags["trace"]:
            raise click.UsageError("--file takes no PROMPT, --chat, --system, --tree or --trace.")
        _perplexity(read_text(file), options, flags)
        return
    if len(texts) < 2:
        raise click.UsageError("Give a PROMPT and at least one CONTINUATION, or --file.")
    checked("score", options)
    view, prompt = OutputFormat(flags, options), wrap(texts[0], chat, flags["system"])
    with load_model(flags) as model:
        generation = model.score(prompt, texts[1:], **options)
        view.show(model, texts[:1], [generation]) if view else _print(generation)


def _perplexity(text: str, options: dict[str, Any], flags: dict[str, Any]) -> None:
    checked("perplexity", options)
    with load_model(flags) as model:
        value = model.perplexity(text, **options)
    click.echo(json.dumps({"perplexity": value}) if flags["json"] else f"Perplexity {value:.4f}")


def _print(generation: Generation) -> None:
    best = max(completion.score for completion in generation.completions)
    weights = [math.exp(completion.score - best) for completion in generation.completions]
    click.secho("   logprob    share  tokens  continuation", bold=True)
    for completion, weight in zip(generation.completions, weights, strict=True):
        share, tokens = weight / sum(weights), len(completion.tokens)
        click.echo(f"{completion.score:10.4f}  {share:7.2%}  {tokens:6}  {quoted(completion.text)}")
