"""The request lines of OpenAI's Batch API, as a prompt and options."""

import reprlib
from typing import Any

from umbel.errors import OptionError
from umbel.openai_fields import IDLE, ROLES, UNSUPPORTED, schema_of, unsupported

_NOT_OPTIONS = IDLE | {"model", *UNSUPPORTED}  # they stay in the output, under `input`


def is_request(fields: dict[str, Any]) -> bool:
    return "custom_id" in fields and isinstance(fields.get("body"), dict)


def unpack(request: dict[str, Any]) -> dict[str, Any]:
    """A plain row. The body's other fields pass on as options, to be honoured or refused."""
    url = request.get("url") or "/v1/completions"
    if not isinstance(url, str) or not url.rstrip("/").endswith("/completions"):
        raise OptionError(
            f"url={reprlib.repr(url)}: should be /v1/chat/completions or /v1/completions."
        )
    if lacking := unsupported(request["body"]):
        raise OptionError(f"{lacking} is not supported. Leave it out.")
    body = {k: v for k, v in request["body"].items() if v is not None and k not in _NOT_OPTIONS}
    row = {name: body.pop(name, None) for name in ("prompt", "messages")}
    if isinstance(row["messages"], list):
        row["messages"] = list(map(_with_known_role, row["messages"]))
    for name in "stream", "echo":
        if body.pop(name, False):
            raise OptionError(f"A batch job has no use for {name}. Leave it out.")
    if "max_completion_tokens" in body:
        limit = body.pop("max_completion_tokens")
        if body.setdefault("max_tokens", limit) != limit:
            raise OptionError("max_tokens and max_completion_tokens differ. Give one.")
    # Every result has log-probabilities. For a plain prompt, a number asks for alternatives.
    count = body.pop("logprobs", False)
    if not isinstance(count, bool) and body.setdefault("top_logprobs", count) != count:
        raise OptionError("logprobs and top_logprobs differ. Give one.")
    if (schema := schema_of(body.pop("response_format", None))) is not None:
        if "json_schema" in body:
            raise OptionError("response_format and json_schema each constrain the text. Give one.")
        body["json_schema"] = schema
    return row | {"options": body}


def _with_known_role(message: Any) -> Any:
    match message:
        case {"role": str(role)} if role in ROLES:
            return message | {"role": ROLES[role]}
    return message
