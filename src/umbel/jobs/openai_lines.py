"""The lines of OpenAI's Batch API: which endpoint one is for, and what a job cannot carry."""

import reprlib

from umbel.errors import OptionError
from umbel.jobs.reading.json_rows import unpacked, whole
from umbel.openai_api.completions import CompletionRequest, read_request
from umbel.openai_api.fields import OPTIONS, Json, without_nulls
from umbel.openai_api.responses import read_response_request
from umbel.options import Options

_NOT_SERVED = Options.model_fields.keys() - OPTIONS  # such as `end`, which is for scoring


def is_openai_line(row: object) -> bool:
    return isinstance(row, dict) and "custom_id" in row and isinstance(row.get("body"), dict)


def read_line(line: Json, defaults: Json, *, scoring: bool) -> CompletionRequest:
    """`defaults` are the job's options."""
    url = line.get("url") or "/v1/completions"
    if not isinstance(url, str) or not url.rstrip("/").endswith(("/completions", "/responses")):
        raise OptionError(
            f"url={reprlib.repr(url)}: should be /v1/chat/completions, /v1/completions or "
            "/v1/responses."
        )
    body = {name: whole(value) for name, value in line["body"].items()}
    own = without_nulls({name: body.pop(name, None) for name in _NOT_SERVED})
    body["tools"] = unpacked(body.get("tools"), "tools")
    if "/responses" in url or body.get("input") is not None:
        request = read_response_request(body).chat
    else:
        request = _read_completion(body, url, defaults)

    options, several = defaults | own | request.options, len(request.prompts) > 1
    if request.stream:
        raise OptionError("A batch job has no use for stream. Leave it out.")
    if scoring and (several or request.echo or request.best_of):
        raise OptionError("--score has no use for a list in prompt, for echo or for best_of.")
    if several and options.get("prompt_logprobs"):
        raise OptionError(
            "A line holds one prompt's scores, so prompt cannot be a list with prompt_logprobs, "
            "or with echo and logprobs. Give each prompt a line."
        )
    return request._replace(options=options)


def _read_completion(body: Json, url: str, defaults: Json) -> CompletionRequest:
    body["messages"] = unpacked(body.get("messages"), "messages")
    if body.get("best_of") is not None and body.get("n") is None:
        body["n"] = defaults.get("n")
    has_prompt, has_messages = body.get("prompt") is not None, body["messages"] is not None
    chat = has_messages if has_prompt != has_messages else "/chat/" in url
    return read_request(body, chat=chat, lenient=True)
