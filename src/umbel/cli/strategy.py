"""`--strategy`, which sampling scripts use to choose among their other flags."""

from typing import Any

import click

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
            click.echo(
                f"umbel: warning: --strategy {strategy} leaves {_flag(name)} unused.", err=True
            )
    return {"temperature": 0.0 if strategy == "greedy" else 1.0, **kept}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
