"""A completion that is an assistant's reply, with reasoning or tool calls beside its content."""

import hashlib
import json
import string
from copy import copy
from dataclasses import replace
from typing import Self

from umbel.decoding.continuation import Continuation, ReplyParts
from umbel.decoding.task import Task
from umbel.results import Completion, ToolCall
from umbel.text.replies.parser import ReplyParser

# Mistral's templates refuse an id that is not nine of these.
_ID_CHARACTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9


def begin(task: Task) -> Continuation:
    """An empty completion, of the kind that does the least work for this task."""
    if task.parser is None:
        return Continuation(task)
    kind = Reply if task.options.reasoning_budget is None else BudgetedReply
    return kind(task, task.parser)


class Reply(Continuation):
    """Its tokens are parsed only when a stream or the result needs the parts."""

    def __init__(self, task: Task, parser: ReplyParser) -> None:
        super().__init__(task)
        self._parser, self._parsed, self._is_closed = parser.fork(), 0, False  # so many tokens
        # With stop strings: a decoder that has had just those tokens, and its count of characters.
        self._behind, self._behind_length = copy(self._decoder), 0
        self._reported_parts = 0, 0, 0  # the lengths of the content, the reasoning and the calls

    def fork(self) -> Self:
        twin = super().fork()
        twin._parser = self._parser.fork()
        return twin

    def report(
        self,
        index: int | None,
        branch: int,
        parent: int | None = None,
        *,
        whole: bool = False,
        parts: ReplyParts | None = None,
    ) -> None:
        if self.task.emit is None:
            return
        parser = self._caught_up()
        content, reasoning, calls = (0, 0, 0) if whole else self._reported_parts
        self._reported_parts = len(parser.content), len(parser.reasoning), len(parser.calls)
        parts = parser.content[content:], parser.reasoning[reasoning:], self._calls(index, calls)
        super().report(index, branch, parent, whole=whole, parts=parts)

    def completion(self, index: int) -> Completion:
        parser = self._caught_up()
        return replace(
            super().completion(index),
            content=parser.content,
            reasoning=parser.reasoning,
            tool_calls=self._calls(index, 0),
            reasoning_tokens=parser.reasoning_tokens,
        )

    def _caught_up(self) -> ReplyParser:
        parser, start = self._parser, self._parsed
        if self._is_closed:
            return parser
        may_be_cut = self._stops and (not self.finish_reason or self._stop_string is not None)
        self._parsed = self._clear_of_stops() if may_be_cut else len(self.tokens)
        parser.push(*self.tokens[start : self._parsed])
        if self.finish_reason:
            self._close()
        return parser

    def _clear_of_stops(self) -> int:
        """How many tokens lie wholly in the text, which lacks all that is or may be a stop."""
        clear, decoder, length = self._parsed, copy(self._behind), self._behind_length
        for count, token in enumerate(self.tokens[clear:], clear + 1):
            length += len(decoder.push(token))
            if length > len(self.text):
                break
            if not copy(decoder).flush():  # no character is unfinished
                clear, self._behind, self._behind_length = count, copy(decoder), length
        return clear

    def _close(self) -> None:
        task, end = self.task, self.end_token
        if self._stop_string is not None:  # which may have begun inside a token
            self._parser.push_text(self.text[self._behind_length :])
        elif end is None and self.finish_reason == "stop":  # only an end token could have followed
            end = min(task.end_tokens, default=task.vocab_size)
        self._parser.finish(end)
        self._is_closed = True
        if self._parser.calls and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"

    def _calls(self, index: int | None, first: int) -> list[ToolCall]:
        prompt, calls = self.task.prompt.tokens, self._parser.calls
        return [
            ToolCall(_id_of(prompt, index, number, name, arguments), name, json.loads(arguments))
            for number, (name, arguments) in enumerate(calls[first:], first)
        ]


class BudgetedReply(Reply):
    """Once its reasoning has taken `max_reasoning_tokens`, the mark that closes it is forced."""

    def __init__(self, task: Task, parser: ReplyParser) -> None:
        super().__init__(task, parser)
        # A parser of its own, which sees each token at once. It is dropped when the answer begins.
        self._watcher: ReplyParser | None = parser.fork()
        self._watch()

    def _fork_for_a_draw(self) -> Self:
        twin = super()._fork_for_a_draw()
        twin._watcher = self._watcher and self._watcher.fork()
        return twin

    def _push(self, token: int) -> None:
        super()._push(token)
        self._watch(token)

    def _watch(self, *tokens: int) -> None:
        if (watcher := self._watcher) is None:
            return
        watcher.push(*tokens)
        is_spent = watcher.reasoning_tokens >= (self.task.options.reasoning_budget or 0)
        if is_spent and (closing := watcher.closing_token()) is not None:
            self.forced_by_step = {len(self.tokens): closing}
        elif watcher.content or watcher.calls:
            self._watcher = None


def _id_of(*identity: object) -> str:
    """It goes into the next turn's prompt, so it cannot be random."""
    digest = hashlib.blake2b(ascii(identity).encode(), digest_size=_ID_LENGTH).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)
