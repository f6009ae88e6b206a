"""Prompts from files, pipes and the keyboard."""

import codecs
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import BinaryIO

import click


def read_prompt(file: BinaryIO) -> str:
    """The whole file, less the last line break: a model would take that for the prompt's end."""
    return read_text(file).removesuffix("\n")


def read_text(file: BinaryIO) -> str:
    data = file.read()
    encoding = "utf-16" if data[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise click.UsageError(
            f"{file.name} is not UTF-8 text (see byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise click.UsageError(f"{file.name} holds NUL bytes, so is not text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
