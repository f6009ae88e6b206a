"""Which of a model's own sampling settings a call with `model_defaults` takes."""

from collections.abc import Mapping
from typing import Any

from umbel.errors import OptionError
from umbel.options import FILTERS, Options


def defaults_taken(defaults: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """Those that the caller left unset, less any that would undo what the caller did set."""
    taken = {k: v for k, v in defaults.items() if k not in options.model_fields_set}
    asks_to_sample = options.effective_temperature > 0
    if not asks_to_sample and (options.temperature == 0 or options.width is not None):
        taken = {k: v for k, v in taken.items() if k not in ("temperature", *FILTERS)}
    elif asks_to_sample and taken.get("temperature") == 0:
        del taken["temperature"]
    try:
        Options.parse(taken)
    except OptionError as error:
        raise OptionError(f"model_defaults has {error} Set that option yourself.") from None
    return taken
