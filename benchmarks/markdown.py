"""Markdown tables."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head, *body = (f"| {' | '.join(map(str, row))} |" for row in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])


def figure(value: float | None, template: str, missing: str = "failed") -> str:
    return missing if value is None else template.format(value)
