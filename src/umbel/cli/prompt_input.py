"""Prompts from files, pipes and the keyboard."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any, BinaryIO

import click

from umbel.errors import CapacityError, OptionError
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


def prompt_flags() -> list[click.Parameter]:
    return [
        click.Argument(["arguments"], nargs=-1, metavar="[PROMPT]..."),
        click.Option(["--prompt"], multiple=True, help="A prompt. Repeatable."),
        click.Option(
            ["--prompt-file"], type=click.File("rb"), multiple=True, help="A whole prompt."
        ),
        click.Option(["-i", "--interactive"], is_flag=True, help="Ask for prompts until Ctrl-D."),
        *chat_flags(),
    ]


def chat_flags() -> list[click.Parameter]:
    return [
        click.Option(["--chat"], is_flag=True, help="Send the prompt as a user's turn."),
        click.Option(["--system"], help="The system message, with --chat."),
    ]


def wrap(text: str, chat: bool, system: str | None) -> str | list[dict[str, str]]:
    if system is not None and not chat:
        raise click.UsageError("--system needs --chat.")
    opening = [] if system is None else [{"role": "system", "content": system}]
    return [*opening, {"role": "user", "content": text}] if chat else text


class PromptInput:
    def __init__(self, flags: Mapping[str, Any], *, ask_if_none: bool = False) -> None:
        self._chat, self._system = flags["chat"], flags["system"]
        self.wrap("")  # refuses --system without --chat before the model loads
        files = map(read_prompt, flags["prompt_file"])
        self._texts = [*flags["arguments"], *flags["prompt"], *files]
        piped = sys.stdin is not None and not sys.stdin.isatty()
        self._ask = flags["interactive"] or (ask_if_none and not self._texts and not piped)
        if not self._texts and not self._ask:
            self._texts = [read_prompt(sys.stdin.buffer) if piped else ""]
            if self._chat and self._texts == [""]:
                raise click.UsageError("--chat needs a prompt, or -i.")

    def wrap(self, text: str) -> str | list[dict[str, str]]:
        return wrap(text, self._chat, self._system)

    def feed(self, run: Callable[[list[str]], None]) -> None:
        """Call `run` with the batch that was given, and then with each prompt that is typed."""
        if self._texts:
            run(self._texts)
        if self._ask:
            ask_until_the_end(lambda text: run([text]))


def ask_until_the_end(answer: Callable[[str], None]) -> None:
    """A bad prompt, or Ctrl-C, ends one answer and not the conversation."""
    failed = False
    for text in typed_prompts():
        try:
            answer(text)
        except (OptionError, CapacityError) as error:
            click.echo(f"umbel: {error}", err=True)
            failed = True
        except KeyboardInterrupt:
            continue
    if failed and not sys.stdin.isatty():  # a script did not see the message
        raise click.exceptions.Exit(2)
