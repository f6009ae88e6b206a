"""What `umbel batch --dry-run` prints."""

from collections.abc import Iterator

from umbel.cli.samples import quoted, visible
from umbel.jobs.preview import Preview

_END = "∎"  # or white space at a prompt's end could not be seen


def preview_lines(found: Preview) -> Iterator[str]:
    for prompt in found.first:
        yield f"Row {prompt.row}, {_counted(prompt.tokens, 'token')}:"
        yield visible(prompt.text) + _END
        if prompt.labels:
            yield f"Labels: {', '.join(map(quoted, prompt.labels))}"
        yield ""
    yield (
        f"{_counted(found.rows, 'row')}. The prompts that can run have "
        f"{_counted(found.tokens, 'token')}, and the longest {found.longest:,}."
    )
    for rows, what in (
        (found.too_long, "won't fit"),
        (found.failing, "will fail for another reason"),
        (found.sliding, "will lose the prompt's start, as the context slides"),
        (found.cramped, "will have less room than --max-tokens"),
    ):
        if rows.count or rows is found.too_long:
            yield f"{_counted(rows.count, 'row')} {what}. {rows.first}".rstrip()


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
