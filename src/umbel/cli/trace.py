"""`--trace`: each step's token, its probability and the runners-up."""

import math
import unicodedata

import click

from umbel.cli.samples import quoted
from umbel.results import Generation
from umbel.text.tokenizer import Tokenizer

LIKELIEST = 4  # tokens to compare with at each step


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
            rest = "  ".join(f"{quoted(o.text)} {math.exp(o.logprob):.1%}" for o in others)
            colour = "green" if logprob > math.log(0.5) else "yellow" if logprob > -2.3 else "red"
            chance = click.style(f"{math.exp(logprob):6.1%}", fg=colour)
            padding = " " * (width - _cells(name))
            click.echo(
                f"{step + 1:4}  {name}{padding}  {chance}" + click.style(f"   {rest}", dim=True)
            )
        click.echo(f"      {completion.finish_reason}, score {completion.score:.3f}\n")


def _cells(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
