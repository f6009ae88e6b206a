"""Why a request to the hub failed, and the way out, from the error of any version of its client."""

import errno
import textwrap

from huggingface_hub import errors

_TOKEN = "Check your token and its permissions, then run: hf auth login"
_ADVICE = {401: _TOKEN, 403: _TOKEN, 429: "Wait, or log in for a higher limit: hf auth login"}


def explain(error: BaseException, name: str, revision: str | None, lack: str) -> str:
    """`lack` starts a sentence, and says what the request was needed for."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.HFValidationError):
        return f"{name!r} is not a folder, a file or a hub name such as openai-community/gpt2."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{lack}, and HF_HUB_OFFLINE forbids a download."
    if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
        return f"{lack}, and it cannot be stored ({error}). Make room, or point HF_HOME elsewhere."
    # After its retries, an older client raises its HTTP library's error in place of its own.
    if (response := getattr(error, "response", None)) is None:
        cause = str(error).partition("\n")[0] or repr(error)
        return (
            f"{lack}, and the hub cannot be reached ({cause}). "
            "Check the network, or give the path of a local folder."
        )
    status = response.status_code
    words = getattr(error, "server_message", None) or response.headers.get("X-Error-Message")
    answer = textwrap.shorten(f"HTTP {status}: {words}", 400) if words else f"HTTP {status}"
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{lack}, and the model is gated ({answer}). "
            "Accept its terms on the hub, then run: hf auth login"
        )
    is_about_a_file = "/resolve/" in str(response.url)
    if status == 404 and revision and not is_about_a_file:
        return (
            f"{lack}, and the hub has no such model with revision={revision!r}. Check both names."
        )
    # The hub's words would mislead: it answers an unknown name as it does a wrong password.
    if isinstance(error, errors.RepositoryNotFoundError) or (status == 404 and not is_about_a_file):
        return (
            f"{lack}, and the hub has no such model for you (HTTP {status}). "
            "Check the name; for a private model, run: hf auth login"
        )
    return f"{lack}, and the hub refuses ({answer}). {_ADVICE.get(status, 'Try again later.')}"
