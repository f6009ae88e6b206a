"""The request lines of OpenAI's Batch API, as a prompt and options."""

import reprlib
from typing import Any

from umbel.errors import OptionError

# These say who answers and how it is billed. They stay in the output, under `input`.
_BOOKKEEPING = (
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
)


def is_request(fields: dict[str, Any]) -> bool:
    return "custom_id" in fields and isinstance(fields.get("body"), dict)


def unpack(request: dict[str, Any]) -> dict[str, Any]:
    """A plain row. The body's other fields pass on as options, to be honoured or refused."""
    url = request.get("url") or "/v1/completions"
    if not isinstance(url, str) or not url.rstrip("/").endswith("/completions"):
        raise OptionError(
            f"url={reprlib.repr(url)}: should be /v1/chat/completions or /v1/completions."
        )
    body = {k: v for k, v in request["body"].items() if v is not None and k not in _BOOKKEEPING}
    row = {name: body.pop(name, None) for name in ("prompt", "messages")}
    for name in "stream", "echo":
        if body.pop(name, False):
            raise OptionError(f"A batch job has no use for {name}. Leave it out.")
    if "max_completion_tokens" in body:
        limit = body.pop("max_completion_tokens")
        if body.setdefault("max_tokens", limit) != limit:
            raise OptionError("max_tokens and max_completion_tokens differ. Give one.")
    # Every result has log-probabilities. For a plain prompt, a number asks for alternatives.
    if not isinstance(alternatives := body.pop("logprobs", False), bool):
        body.setdefault("top_logprobs", alternatives)
    if (schema := _schema(body.pop("response_format", {"type": "text"}))) is not None:
        body["json_schema"] = schema
    return row | {"options": body}


def _schema(response_format: Any) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise OptionError(
        f"response_format={reprlib.repr(response_format)}: should have the type text or "
        "json_object, or json_schema with a schema."
    )
