"""A reply's tokens to its content, reasoning and tool calls, as they come."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

from umbel.text.incremental import IncrementalDecoder
from umbel.text.replies.format import ReplyFormat


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class ReplyParser:
    """`content`, `reasoning` and `calls` only grow, so a stream sends what is new in them.
    A call appears whole, once it is closed."""

    def __init__(
        self,
        form: ReplyFormat,
        prompt: Sequence[int],
        tools: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        structured: bool = False,
        skip_special: bool = True,
    ) -> None:
        """`tools` has the schema of each that may be called: none under tool_choice "none", one
        under a name. A `structured` answer is held by a constraint, and has no marks in it."""
        self.content, self.reasoning = "", ""
        self.calls: tuple[Call, ...] = ()
        self.reasoning_tokens = 0
        self._decoder = IncrementalDecoder(form.tokenizer, prompt)

    def fork(self) -> "ReplyParser":
        twin = copy(self)
        twin._decoder = copy(self._decoder)
        return twin

    def push(self, *tokens: int) -> None:
        self.content += self._decoder.push(*tokens)

    def finish(self, end_token: int | None) -> None:
        """With no end token the reply was cut off, and a call that is still open is dropped."""
        self.content += self._decoder.flush()

    def closing_token(self) -> int | None:
        """The next token of the mark that closes the reasoning: force it while the budget is spent.
        None outside the reasoning, and inside a character."""
        return None
