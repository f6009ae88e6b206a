"""A request's fields as the library's options, with OpenAI's defaults and the server's limits."""

import json
from collections.abc import Mapping
from typing import Any

from umbel.compatibility import TAKES
from umbel.errors import OptionError
from umbel.openai_fields import schema_of, unsupported
from umbel.options import CONSTRAINTS
from umbel.server import settings
from umbel.server.bodies import Json, check_limit, without_nulls
from umbel.server.errors import bad_field

OPTIONS = frozenset(TAKES["beam_search"] - {"processors"})


def options_of(fields: Mapping[str, Any], prompts: int) -> Json:
    """What is wrong with a value, other than its size, is for the library to say."""
    given = without_nulls(fields)
    if name := unsupported(given):
        raise bad_field(name, f"{name} is not supported. Leave it out.", "unsupported_parameter")
    options = {name: value for name, value in given.items() if name in OPTIONS}
    options.setdefault("temperature", 0 if "width" in options else 1)
    try:
        schema = schema_of(given.get("response_format"))
    except OptionError as error:
        raise bad_field("response_format", str(error)) from None
    if schema is not None:
        for name in options.keys() & CONSTRAINTS:
            raise bad_field(name, f"response_format and {name} each constrain the text. Give one.")
        options["json_schema"] = schema
    if not isinstance(options.get("json_schema", {}), dict):  # as text, it could nest at will
        raise bad_field("json_schema", "json_schema should be an object.")
    _check_limits(given, options, prompts)
    return options


def _check_limits(given: Json, options: Json, prompts: int) -> None:
    for name in "n", "best_of", "width":
        check_limit(name, branches := given.get(name), settings.MAX_BRANCHES)
        if isinstance(branches, int):
            what = f"sequences to grow over {prompts:,} prompts"
            check_limit(name, branches * prompts, settings.MAX_SEQUENCES, what)
    for name in "max_tokens", "max_completion_tokens":
        check_limit(name, given.get(name), settings.MAX_TOKENS)
    for name in "logprobs", "top_logprobs":
        check_limit(name, given.get(name), settings.MAX_ALTERNATIVES)
    stops = stop if isinstance(stop := given.get("stop", []), list) else [stop]
    check_limit("stop", len(stops), settings.MAX_STOPS, "strings")
    longest = max((len(stop) for stop in stops if isinstance(stop, str)), default=0)
    check_limit("stop", longest, settings.MAX_STOP_LENGTH, "characters in one string")
    for name in options.keys() & CONSTRAINTS:
        length = len(json.dumps(options[name], ensure_ascii=False))
        field = name if name in given else "response_format"
        limit = settings.MAX_REGEX_LENGTH if name == "regex" else settings.MAX_CONSTRAINT_LENGTH
        check_limit(field, length, limit, "characters")
