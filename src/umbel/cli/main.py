"""The command's entry point, and how its failures look."""

import io
import os
import sys
import warnings
from typing import NoReturn

import click

import umbel
from umbel.cli.batch import batch
from umbel.cli.beam import beam
from umbel.cli.chat import chat
from umbel.cli.generate import generate
from umbel.cli.info import info
from umbel.cli.score import score
from umbel.cli.serve import serve

# As shells report a death by SIGINT and by SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


@click.group(
    commands=[generate, beam, score, chat, batch, serve, info],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
)
@click.version_option(umbel.__version__, prog_name="umbel")
def commands() -> None:
    """Read a prompt once, and grow many continuations from it."""


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model can write what the locale cannot
    warnings.showwarning = _show_warning
    try:
        with commands.make_context("umbel", sys.argv[1:] or ["--help"]) as context:
            commands.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except KeyboardInterrupt:
        if sys.stderr.isatty():
            click.echo(err=True)
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        _abandon_stdout()
        sys.exit(_PIPE_CLOSED)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "umbel"
        _fail(f"{error.format_message()}\nSee '{command} --help'.", 2)
    except umbel.OptionError as error:
        _fail(str(error), 2)
    except umbel.UmbelError as error:
        _fail(str(error), 1)
    except Exception as error:
        if os.environ.get("UMBEL_DEBUG"):
            raise
        _abandon_stdout()
        _fail(f"{type(error).__name__}: {error}\nSet UMBEL_DEBUG=1 to see where it happened.", 1)
    sys.exit(0)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"umbel: warning: {message}", err=True)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"umbel: {message}", err=True)
    sys.exit(status)


def _abandon_stdout() -> None:
    """Otherwise the interpreter's last flush fails again, noisily."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
