"""`umbel generate`."""

import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, BinaryIO

import click

import umbel
from umbel.cli.flags import generation_flags, given, model_arguments, model_flags
from umbel.cli.prompt_input import read_prompt, typed_prompts
from umbel.cli.samples import blank_samples, grow, print_in_order
from umbel.cli.stats import Clock
from umbel.cli.strategy import apply_strategy, strategy_flag
from umbel.options import Options


@click.command()
@click.argument("arguments", nargs=-1, metavar="[PROMPT]...")
@click.option("--prompt", "prompts", multiple=True, help="A prompt. Repeatable.")
@click.option(
    "--prompt-file", "files", type=click.File("rb"), multiple=True, help="A whole prompt."
)
@click.option("-i", "--interactive", is_flag=True, help="Ask for prompts until Ctrl-D.")
@click.option("--chat", is_flag=True, help="Send the prompt as a user's turn; print the reply.")
@click.option("--system", help="The system message, with --chat.")
@click.option("--echo/--no-echo", default=True, help="Print the prompt before its continuation.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each prompt.")
@click.option("--stats", is_flag=True, help="Report the speed and the seed on stderr.")
def generate(
    arguments: tuple[str, ...],
    prompts: tuple[str, ...],
    files: tuple[BinaryIO, ...],
    interactive: bool,
    chat: bool,
    system: str | None,
    echo: bool,
    as_json: bool,
    stats: bool,
    strategy: str | None,
    **flags: Any,
) -> None:
    """Continue each PROMPT, or the one on a pipe. With none, start from BOS."""
    options = apply_strategy(strategy, given(Options, flags))
    checked = Options.parse(options)  # before the wait for the model
    if (checked.top_logprobs or checked.prompt_logprobs) and not as_json:
        raise click.UsageError("--top-logprobs and --prompt-logprobs only show with --json.")
    if system is not None and not chat:
        raise click.UsageError("--system needs --chat.")
    texts = [*arguments, *prompts, *map(read_prompt, files)]
    if not texts and not interactive:
        texts = [read_prompt(sys.stdin.buffer) if sys.stdin and not sys.stdin.isatty() else ""]
        if chat and texts == [""]:
            raise click.UsageError("--chat needs a prompt, or -i.")

    source, load_options = model_arguments(flags)
    with umbel.load(source, **load_options) as model:
        job = _Job(model, options, checked.n, chat, system, echo and not chat, as_json, stats)
        if texts:
            job.run(texts)
        for text in typed_prompts() if interactive else ():
            try:
                job.run([text])
            except (umbel.OptionError, umbel.CapacityError) as error:
                click.echo(f"umbel: {error}", err=True)
            except KeyboardInterrupt:  # ends this answer only
                continue


generate.params += [strategy_flag(), *generation_flags(), *model_flags()]


@dataclass(frozen=True)
class _Job:
    model: "umbel.LanguageModel"
    options: dict[str, Any]
    n: int
    chat: bool
    system: str | None
    echo: bool
    as_json: bool
    stats: bool

    def run(self, texts: list[str]) -> None:
        clock = Clock()
        with self.model.stream(list(map(self._prompt, texts)), **self.options) as stream:
            events = clock.watch(stream)
            if self.as_json:
                for _ in events:
                    pass
                for generation in stream.result():
                    click.echo(json.dumps(generation.to_dict()))
            else:
                self._print(texts, events)
            generations = stream.result()
        if self.stats:
            click.echo(clock.report(generations), err=True)

    def _prompt(self, text: str) -> str | list[dict[str, str]]:
        if not self.chat:
            return text
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, {"role": "user", "content": text}]

    def _print(self, texts: list[str], events: Iterable[umbel.Event]) -> None:
        samples = blank_samples([text * self.echo for text in texts], self.n)
        if len(samples) > 1 and sys.stdout.isatty():
            from umbel.cli.live import watch  # only a terminal pays for importing rich

            watch(samples, grow(samples, events, self.n))
        else:
            print_in_order(samples, grow(samples, events, self.n))
