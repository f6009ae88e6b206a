"""The Jinja dialect of the hub's chat templates. A template is untrusted, so it is sandboxed."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training; here it only prints its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _fail(message: str) -> NoReturn:
    raise TemplateError(message)


def compile_template(source: str) -> Callable[..., str]:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # no HTML escapes
    variables = {
        "raise_exception": _fail,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        "tools": None,
        "documents": None,
    }
    return environment.from_string(source, variables).render
