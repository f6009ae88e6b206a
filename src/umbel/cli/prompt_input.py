"""Prompts from files, pipes and the keyboard."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import BinaryIO

import click

from umbel.jobs.reading.encodings import decoded


def read_prompt(file: BinaryIO) -> str:
    """The whole file, less the last line break: a model would take that for the prompt's end."""
    return read_text(file).removesuffix("\n")


def read_text(file: BinaryIO) -> str:
    return decoded(file.read(), file.name)


def typed_prompts() -> Iterator[str]:
    """A prompt for each line, until Ctrl-D."""
    on_screen = sys.stdin.isatty() and sys.stdout.isatty()
    if on_screen:
        with suppress(ImportError):
            import_module("readline")  # gives input() line editing and history
    while True:
        if sys.stdin.isatty() and not on_screen:
            click.echo("> ", nl=False, err=True)
        try:
            yield input("> " if on_screen else "").removesuffix("\r")
        except EOFError:
            if sys.stdin.isatty():
                click.echo(err=True)
            return
