"""`umbel beam`."""

from typing import Any

import click

from umbel.cli.flags import checked, given, load_model, model_flags, option_flags
from umbel.cli.prompt_input import PromptInput, prompt_flags
from umbel.cli.samples import Clock, SampleText, print_in_order, stats_flag, with_calls
from umbel.cli.views import OutputFormat, view_flags
from umbel.results import Generation

_WIDTH, _CANDIDATES = 16, 3


@click.command(
    params=[
        *prompt_flags(),
        *view_flags(),
        stats_flag(),
        *option_flags("beam_search", width=_WIDTH, n=_CANDIDATES),
        *model_flags(),
    ]
)
def beam(**flags: Any) -> None:
    """Find the best continuations of each PROMPT. With none, ask for prompts until Ctrl-D."""
    options: dict[str, Any] = {"width": _WIDTH} | given(flags)
    options.setdefault("n", max(min(_CANDIDATES, options["width"]), 1))
    checked("beam_search", options)
    view, prompts = OutputFormat(flags, options), PromptInput(flags, ask_if_none=True)

    def run(texts: list[str]) -> None:
        clock = Clock()
        with model.stream(list(map(prompts.wrap, texts)), **options) as stream:
            for _ in clock.watch(stream):
                pass
            generations = stream.result()
        if view:
            view.show(model, texts, generations)
        else:
            _print(generations, has_tools=bool(flags["tools"]))
        if flags["stats"]:
            click.echo(clock.report(generations), err=True)

    with load_model(flags) as model:
        prompts.feed(run)


def _print(generations: list[Generation], *, has_tools: bool) -> None:
    sequences = []
    for prompt, generation in enumerate(generations, 1):
        for number, completion in enumerate(generation.completions, 1):
            heading = f"=== Prompt {prompt} ===\n" if len(generations) > 1 and number == 1 else ""
            heading += f"Sequence #{number} (score {completion.score:.4f})\n"
            text = with_calls(completion) if has_tools else completion.text
            sequences.append(SampleText(heading, "", text, finished=True))
    print_in_order(sequences, ())
