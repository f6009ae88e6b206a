"""The Jinja dialect of the hub's chat templates. A template is untrusted, so it is sandboxed."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import ClassVar, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from umbel.errors import OptionError


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training; here it only prints its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _fail(message: str) -> NoReturn:
    raise TemplateError(message)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # no HTML escapes
    environment.globals["raise_exception"] = _fail
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def compile_template(source: str) -> Callable[..., str]:
    return _environment().from_string(source, {"tools": None, "documents": None}).render


def variables_read(source: str) -> set[str]:
    """Those that a template takes from its caller."""
    try:
        return meta.find_undeclared_variables(_environment().parse(source))
    except (TemplateError, RecursionError) as error:
        raise OptionError(f"The chat template failed: {error}. Give another.") from None
