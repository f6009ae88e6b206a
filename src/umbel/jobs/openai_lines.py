"""The lines of OpenAI's Batch API: which endpoint one is for, and what a job cannot carry."""

import reprlib

from umbel.errors import OptionError
from umbel.jobs.reading.json_rows import unpacked, whole
from umbel.openai_api.completions import CompletionRequest, read_request
from umbel.openai_api.fields import OPTIONS, Json, without_nulls
from umbel.options import Options

_NOT_SERVED = Options.model_fields.keys() - OPTIONS  # such as `end`, which is for scoring


def read_line(line: Json, defaults: Json, *, scoring: bool) -> CompletionRequest:
    """`defaults` are the job's options."""
    url = line.get("url") or "/v1/completions"
    if not isinstance(url, str) or not url.rstrip("/").endswith("/completions"):
        raise OptionError(
            f"url={reprlib.repr(url)}: should be /v1/chat/completions or /v1/completions."
        )
    body = {name: whole(value) for name, value in line["body"].items()}
    own = without_nulls({name: body.pop(name, None) for name in _NOT_SERVED})
    body["messages"] = unpacked(body.get("messages"), "messages")
    if body.get("best_of") is not None and body.get("n") is None:
        body["n"] = defaults.get("n")
    has_prompt, has_messages = body.get("prompt") is not None, body["messages"] is not None
    chat = has_messages if has_prompt != has_messages else "/chat/" in url
    request = read_request(body, chat=chat, lenient=True)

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
