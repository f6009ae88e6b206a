"""The program of a grammar trial: a line of JSON in, and one out. See `GrammarTrials`."""

import json
import os
import resource
import select
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from llguidance import LLMatcher

from umbel.decoding.grammar_text import STACK_PER_CHARACTER, grammar_text, with_stack_for
from umbel.errors import OptionError
from umbel.schemas import Schema, arguments_schema
from umbel.text.replies.arguments import arguments_rule
from umbel.text.replies.lark import Lark
from umbel.text.replies.mark_tokens import MarkTokens

MEMORY = 256 * 2**20


def main(seconds: float) -> None:
    os.nice(5)  # the engine's threads come first
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin:
        print(_in_a_child(seconds, line), flush=True)


def _in_a_child(seconds: float, line: str) -> str:
    """One for each grammar, so that none finds memory taken by the one before."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        with os.fdopen(writing, "w") as pipe:
            json.dump(_verdict(seconds, *json.loads(line)), pipe)
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        # The server closes the input to end a trial. Were this process killed instead, the child
        # would stay a zombie wherever the server is a container's first process.
        if pipe not in select.select([sys.stdin, pipe], [], [])[0]:
            os.kill(child, signal.SIGKILL)
        verdict = pipe.read()
    status = os.waitstatus_to_exitcode(os.wait()[1])
    return json.dumps({"status": status}) if status else verdict


def _verdict(seconds: float, name: str, value: Any) -> dict[str, str]:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # of CPU time; its signal ends the process
    try:
        if name != "tools":
            return {"text": _compiled(name, partial(grammar_text, name, value))}
        schemas, delimiters = value
        # Whatever the calls are like, the model compiles a schema as JSON to find a fault in it.
        writers = [partial(grammar_text, "json_schema", schema) for schema in schemas]
        writers += [partial(_arguments, schema, delimiters) for schema in schemas if delimiters]
        for write in writers:
            with suppress(OptionError):  # the model says it, with the tool's name
                _compiled(name, write)
        return {}
    except OptionError as error:
        return {"error": str(error)}
    except MemoryError:
        os.abort()  # as Rust does
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _arguments(schema: Schema, delimiters: list[str]) -> str:
    lark = Lark(MarkTokens({}, (), ()))
    return lark.text(arguments_rule(lark, delimiters, "", arguments_schema(schema)))


def _compiled(name: str, write: Callable[[], str]) -> str:
    _limit_memory(MEMORY)
    text = write()
    _limit_memory(MEMORY + len(text) * STACK_PER_CHARACTER)
    # What is wrong with a grammar, the model says better: it knows the vocabulary.
    with_stack_for(name, text, partial(LLMatcher.validate_grammar, text))
    return text


def _limit_memory(size: int) -> None:
    if sys.platform == "linux":  # only there does the limit count mapped memory
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        soft = size if hard == resource.RLIM_INFINITY else min(size, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


if __name__ == "__main__":
    main(float(sys.argv[1]))
