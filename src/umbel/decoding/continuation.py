"""One growing completion: its tokens, its text, and whether it has ended."""

import math
from collections.abc import Sequence
from typing import TypeVar

from umbel.decoding.readings import alternatives
from umbel.decoding.task import Task
from umbel.results import Alternative, Completion, Event, FinishReason
from umbel.text.incremental import IncrementalDecoder
from umbel.text.stops import StopMatcher

_Plain = TypeVar("_Plain")


class Continuation:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = "length" if task.max_tokens == 0 else None
        self.constraint = task.constraint and task.constraint.fork()
        self._logprobs: list[float] = []
        self._alternatives: list[list[Alternative]] = []
        self.text = ""
        self.end_token: int | None = None
        self._end_logprob: float | None = None
        self._end_alternatives: list[Alternative] | None = None
        self._stop_string: str | None = None
        self._decoder = IncrementalDecoder(task.tokenizer, task.prompt.tokens)
        self._stops = StopMatcher(task.options.stop, task.tokenizer.special_tokens.values())
        self._before = 0, 0  # tokens and characters, before the last step

    @property
    def steps(self) -> int:
        """Tokens taken, an end token included."""
        return len(self.tokens) + (self.end_token is not None)

    def fork(self) -> "Continuation":
        twin = _copy(self)
        twin.tokens, twin._logprobs = self.tokens.copy(), self._logprobs.copy()
        twin._alternatives = self._alternatives.copy()
        twin._decoder, twin._stops = _copy(self._decoder), _copy(self._stops)
        twin.constraint = self.constraint and self.constraint.fork()
        return twin

    def supposing(self, token: int) -> "Continuation":
        """A stand-in with one more token: enough to set up a draw, and not to be accepted into."""
        twin = _copy(self)
        twin.tokens = [*self.tokens, token]
        if self.constraint:
            twin.constraint = self.constraint.fork()
            twin.constraint.push(token)
        return twin

    def accept(self, token: int, logprob: float, top: Sequence[tuple[int, float]]) -> None:
        task = self.task
        self._before = len(self.tokens), len(self.text)
        if token in task.end_tokens and not task.options.ignore_eos:
            self.end_token, self._end_logprob, self.finish_reason = token, logprob, "stop"
            self._end_alternatives = alternatives(top, task.tokenizer) or None
        else:
            self.tokens.append(token)
            self._logprobs.append(logprob)
            if task.options.top_logprobs:
                self._alternatives.append(alternatives(top, task.tokenizer))
            if self.constraint:
                self.constraint.push(token)
            self._add_text(token)
            if self._stop_string is not None:
                self.finish_reason = "stop"
            elif len(self.tokens) == task.max_tokens:
                complete = self.constraint and self.constraint.complete
                self.finish_reason = "stop" if complete else "length"
        if self.finish_reason:
            self.text += self._stops.flush()
            if self._stop_string is None and self.tokens:
                self.text += self._decoder.flush()

    def report(
        self, index: int | None, branch: int, parent: int | None = None, *, whole: bool = False
    ) -> None:
        """Send the last step, or the `whole` completion, to the task's stream if it has one."""
        if self.task.emit is None:
            return
        tokens, characters = (0, 0) if whole else self._before
        event = Event(
            index=index,
            text=self.text[characters:],
            tokens=self.tokens[tokens:],
            logprobs=self._logprobs[tokens:],
            top_logprobs=self._alternatives[tokens:] if self.task.options.top_logprobs else None,
            finish_reason=None if index is None else self.finish_reason,
            prompt_index=self.task.index,
            branch=branch,
            parent=parent,
            end_token=self.end_token,
            end_logprob=self._end_logprob,
            end_top_logprobs=self._end_alternatives,
        )
        self.task.emit(event)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(
            text=self.text,
            tokens=self.tokens,
            logprobs=self._logprobs,
            top_logprobs=self._alternatives if self.task.options.top_logprobs else None,
            finish_reason=self.finish_reason,
            end_token=self.end_token,
            end_logprob=self._end_logprob,
            stop_string=self._stop_string,
            score=math.fsum([*self._logprobs, self._end_logprob or 0.0]),
            end_top_logprobs=self._end_alternatives,
        )

    def _add_text(self, token: int) -> None:
        mark = self._stops.mark(self.task.tokenizer.special_tokens.get(token))
        armed = len(self.tokens) >= self.task.options.min_tokens
        text, self._stop_string = self._stops.push(self._decoder.push(token) + mark, armed=armed)
        self.text += text


def _copy(original: _Plain) -> _Plain:
    """For objects with plain attributes. `copy.copy` is slow enough to show in a beam search."""
    twin = object.__new__(type(original))
    twin.__dict__ = original.__dict__.copy()
    return twin
