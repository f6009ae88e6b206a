"""`chat_template_kwargs` and `reasoning_effort` as the variables that a template reads."""

import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from umbel.errors import OptionError

# Each that Umbel sets itself, and what to give in its place.
_RESERVED = {
    "messages": "the messages as the prompt",
    "tools": "the option tools",
    "add_generation_prompt": "the option continue_final_message",
}
# The variables that switch thinking, and their values for off and on.
_SWITCHES: dict[str, tuple[object, object]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),  # Granite 3, DeepSeek V3.1
    "thinking_budget": (0, -1),  # Seed-OSS
}


def template_variables(
    source: str, read: Collection[str], given: Mapping[str, Any], effort: str | None
) -> dict[str, Any]:
    """`read` are the variables that the template takes from its caller."""
    for name, value in given.items():
        if name in _RESERVED:
            raise OptionError(f"chat_template_kwargs cannot set {name}. Give {_RESERVED[name]}.")
        # Clients switch thinking off for every model, and a budget of 0 does what no switch can.
        if name not in read and not (name in ("enable_thinking", "thinking") and value is False):
            known = ", ".join(sorted(set(read) - _RESERVED.keys())) or "none"
            raise OptionError(
                f"chat_template_kwargs has {reprlib.repr(name)}, which the chat template does "
                f"not read. It reads: {known}."
            )
    implied = {} if effort is None else _for_effort(source, read, effort)
    for name in implied.keys() & given.keys():
        if given[name] != implied[name]:
            raise OptionError(
                f"reasoning_effort={effort!r} sets {name} to {implied[name]!r}, but "
                f"chat_template_kwargs has {reprlib.repr(given[name])}. Give one."
            )
    return {**implied, **given}


def _for_effort(source: str, read: Collection[str], effort: str) -> dict[str, Any]:
    is_on = effort != "none"
    variables = {name: values[is_on] for name, values in _SWITCHES.items() if name in read}
    # gpt-oss's would print a "none" that the model has never seen.
    if "reasoning_effort" in read and (is_on or re.search("""['"]none['"]""", source)):
        variables["reasoning_effort"] = effort
    if is_on and not variables:
        raise OptionError(
            f"reasoning_effort={effort!r} cannot be honoured, since the chat template has no "
            "setting for thinking. Leave it out. For a model that always thinks, there is "
            "max_reasoning_tokens."
        )
    return variables
