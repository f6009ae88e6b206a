"""`umbel generate`."""

import sys
from typing import Any

import click

from umbel.cli.flags import checked, given, load_model, model_flags, option_flags
from umbel.cli.prompt_flags import PromptInput, prompt_flags
from umbel.cli.samples import blank_samples, grow, print_in_order
from umbel.cli.stats import Clock, stats_flag
from umbel.cli.strategy import apply_strategy, strategy_flag
from umbel.cli.views import OutputFormat, view_flags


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
            updates = grow(samples, clock.watch(stream), n)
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
