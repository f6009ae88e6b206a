"""A schema, regex or grammar as the text that llguidance compiles.

The server's trials import this in a small process of their own, so it needs no NumPy or pydantic.
"""

import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from umbel.errors import OptionError
from umbel.schemas import GUIDANCE, maskable

_Built = TypeVar("_Built")

# Room for any indentation, but a model that likes white space cannot go on for ever.
_JSON_OPTIONS: Any = GUIDANCE | {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"}
# llguidance recurses along a chain of rules. The deepest grammars found took under half of this.
STACK_PER_CHARACTER = 2048
_ALWAYS_THERE = 256 << 10  # macOS gives a thread twice this
_SETTING = threading.Lock()  # the size is a setting of the whole process


def grammar_text(name: str, value: Any) -> str:
    """For the option of this name."""
    from llguidance import LLMatcher, grammar_from  # only a grammar pays for the import

    try:
        if name == "json_schema":
            schema = json.dumps(maskable(value).schema, allow_nan=False)
            return LLMatcher.grammar_from_json_schema(schema, overrides=_JSON_OPTIONS)
        if name == "regex":
            return LLMatcher.grammar_from_regex(value)
        return grammar_from("gbnf", value)  # which passes Lark through
    except MemoryError:  # a trial's limit, and no fault of the grammar's text
        raise
    except Exception as error:  # the GBNF converter raises nothing narrower
        raise refusal(name, str(error)) from None


def refusal(name: str, reason: str) -> OptionError:
    return OptionError(f"{name} cannot be used: {' '.join(reason.split())[:300].rstrip('.')}.")


def with_stack_for(name: str, grammar: str, build: Callable[[], _Built]) -> _Built:
    """Compile a grammar on a stack that is deep enough for it."""
    if (size := len(grammar) * STACK_PER_CHARACTER) <= _ALWAYS_THERE:
        return build()
    with ThreadPoolExecutor(1) as pool:
        with _SETTING:
            before = threading.stack_size((size // 2**20 + 8) * 2**20)
            try:
                outcome = pool.submit(build)
            except RuntimeError:
                raise refusal(name, "it is too large for this machine's memory") from None
            finally:
                threading.stack_size(before)
        return outcome.result()
