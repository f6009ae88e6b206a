"""`umbel generate`."""

import sys
from typing import Any

import click

from umbel.cli.flags import checked, given, load_model, model_flags, option_flags
from umbel.cli.prompt_input import PromptInput, prompt_flags
from umbel.cli.samples import Clock, as_replies, blank_samples, grow, print_in_order, stats_flag
from umbel.cli.views import OutputFormat, view_flags
from umbel.errors import warn
from umbel.options import FILTERS

_USES = {
    "greedy": (),
    "sample": ("temperature",),
    "top_k": ("temperature", "top_k"),
    "top_p": ("temperature", "top_p"),
}


def strategy_flag() -> click.Option:
    return click.Option(
        ["--strategy"],
        type=click.Choice(list(_USES)),
        metavar="|".join(_USES),
        help="Use just this way to choose tokens, as a training repository's script would.",
    )


def apply_strategy(strategy: str | None, options: dict[str, Any]) -> dict[str, Any]:
    if strategy is None:
        return options
    if strategy in ("top_k", "top_p") and strategy not in options:
        raise click.UsageError(f"--strategy {strategy} needs {_flag(strategy)}.")
    kept = dict(options)
    for name in ("temperature", *FILTERS):
        if name not in _USES[strategy] and kept.pop(name, None) is not None:
            warn(f"--strategy {strategy} leaves {_flag(name)} unused.")
    return {"temperature": 0.0 if strategy == "greedy" else 1.0, **kept}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@click.command(
    params=[
        *prompt_flags(),
        click.Option(
            ["--echo/--no-echo"],
            default=None,
            help="Print the prompt, as is usual unless the text answers it.",
        ),
        *view_flags(),
        stats_flag(),
        strategy_flag(),
        *option_flags("generate"),
        *model_flags(),
    ]
)
def generate(**flags: Any) -> None:
    """Continue each PROMPT, or the one on a pipe. With none, start from BOS."""
    options = apply_strategy(flags["strategy"], given(flags))
    n = checked("generate", options).n
    view, prompts = OutputFormat(flags, options), PromptInput(flags)

    def run(texts: list[str]) -> None:
        continues = not model.info.encoder_layers
        echo = continues and not flags["chat"] if flags["echo"] is None else flags["echo"]
        clock, echoes = Clock(), [(text if continues else f"{text}\n") * echo for text in texts]
        samples = blank_samples(echoes, n)
        with model.stream(list(map(prompts.wrap, texts)), **options) as stream:
            events = clock.watch(stream)
            updates = grow(samples, as_replies(events) if flags["tools"] else events, n)
            if view:
                list(updates)
                view.show(model, echoes if flags["echo"] is False else texts, stream.result())
            elif len(samples) > 1 and sys.stdout.isatty():
                from umbel.cli.live import watch  # only a terminal pays for importing rich

                watch(samples, updates)
            else:
                print_in_order(samples, updates)
            generations = stream.result()
        if flags["stats"]:
            click.echo(clock.report(generations), err=True)

    with load_model(flags) as model:
        prompts.feed(run)
