"""`umbel serve`."""

import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from umbel.cli.flags import load_model, model_and_options, model_flags
from umbel.extras import require
from umbel.server.settings import ServerConfig

_CLIENT_TIMEOUT = "Drop a client that sends or reads nothing for so long; 0 never does."
_COMPILE_TIMEOUT = "Refuse a schema, regex or grammar that compiles for longer; 0 never does."
_STALL_TIMEOUT = "Fail /health while a step has run for longer; 0 never does."
_SHUTDOWN_TIMEOUT = "How long running requests may go on after SIGTERM or Ctrl-C."


def _limit(name: str, kind: Any, metavar: str, text: str) -> Callable[[Any], Any]:
    flag, default = f"--{name.replace('_', '-')}", getattr(ServerConfig, name)
    return click.option(flag, default=default, type=kind, metavar=metavar, help=text)


def _seconds(text: str) -> float:
    if not 0 <= float(text) <= 86400:  # NaN too
        raise ValueError(f"{text} is not from 0 to 86400 seconds.")
    return float(text)


def _each_like(pattern: str, example: str) -> Any:
    def check(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str]:
        for value in values:
            if value != "*" and not re.fullmatch(pattern, value):
                raise click.BadParameter(f"{value!r} should be like {example}, or * for any.")
        return [value.lower().removesuffix("/") for value in values]

    return check


def _key(_: click.Context, __: click.Parameter, key: str | None) -> str | None:
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise click.BadParameter("it should be printable ASCII with no spaces, and not empty.")
    return key


@click.command(context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), help="0 takes a free one.")
@click.option("--name", help="What answers call the model. Unset, its source.")
@click.option(
    "--api-key",
    envvar="UMBEL_API_KEY",
    show_envvar=True,
    callback=_key,
    help="Refuse requests that lack this bearer token.",
)
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    callback=_each_like(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?", "umbel.example.org"),
    help="Another name for this server, such as a proxy's. Repeatable.",
)
@click.option(
    "--allow-origin",
    multiple=True,
    metavar="ORIGIN",
    callback=_each_like(r"[\w+.-]+://[^/\s*]+/?", "https://app.example.org"),
    help="Let this site's pages call the server (CORS). Repeatable.",
)
@_limit("max_body", click.IntRange(1), "BYTES", "The largest request.")
@_limit("max_queue", click.IntRange(1), "N", "Requests in progress at most.")
@_limit("client_timeout", _seconds, "SECONDS", _CLIENT_TIMEOUT)
@_limit("compile_timeout", _seconds, "SECONDS", _COMPILE_TIMEOUT)
@_limit("stall_timeout", _seconds, "SECONDS", _STALL_TIMEOUT)
@_limit("shutdown_timeout", _seconds, "SECONDS", _SHUTDOWN_TIMEOUT)
def serve(host: str, port: int, **flags: Any) -> None:
    """Serve a model in OpenAI's protocol, with a playground."""
    require("serve", "The server")
    from umbel.server import running

    settings = ServerConfig(**{field.name: flags[field.name] for field in fields(ServerConfig)})
    for name in flags["lora"].keys() & {settings.name, model_and_options(flags)[0]}:
        raise click.UsageError(f"--lora {name} has the name of the model itself. Give another.")
    with running.listen(host, port) as listener:  # a port that is taken shows before the wait
        address, port = listener.getsockname()[:2]
        running.warn_if_exposed(address, settings)
        with load_model(flags, one_request=False) as model:
            running.prepare(model)
            url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
            adapters = f" with the adapters {', '.join(model.adapters)}" * bool(model.adapters)
            click.echo(f"Serving {model.info.source}{adapters}", err=True)
            click.echo(f"  Playground  {url}/\n  OpenAI API  {url}/v1", err=True)
            running.Server(model, settings, address).run([listener])
            running.exit_soon()


serve.params = [*model_flags(), *serve.params]
