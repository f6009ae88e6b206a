"""One growing completion: its tokens, its text, and whether it has ended."""

import math

from umbel.decoding.readings import token_of
from umbel.decoding.task import Task
from umbel.protocols import Reading
from umbel.results import Alternative, Completion, Event, FinishReason
from umbel.text.incremental import IncrementalDecoder
from umbel.text.stops import StopMatcher


class Continuation:
    def __init__(self, task: Task, index: int) -> None:
        self.index = index
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._task = task
        self._logprobs: list[float] = []
        self._alternatives: list[list[Alternative]] = []
        self._pieces: list[str] = []
        self._end: Reading | None = None
        self._stop_string: str | None = None
        self._decoder = IncrementalDecoder(task.tokenizer, task.prompt.tokens)
        self._stops = StopMatcher(task.options.stop)
        if task.max_tokens == 0:
            self.finish_reason = "length"
            self._report("", since=0)

    def accept(self, reading: Reading) -> None:
        """Take the drawn token."""
        token, task, since = token_of(reading), self._task, len(self.tokens)
        if token in task.end_tokens and not task.options.ignore_eos:
            self._end, self.finish_reason, text = reading, "stop", ""
        else:
            self.tokens.append(token)
            self._logprobs.append(reading.logprob)
            if task.options.top_logprobs:
                show = task.tokenizer.token_text
                self._alternatives.append([Alternative(i, show(i), p) for i, p in reading.top])
            text = self._add_text(token)
            if self._stop_string is not None:
                self.finish_reason = "stop"
            elif len(self.tokens) == task.max_tokens:
                self.finish_reason = "length"
        if self.finish_reason:
            text += self._stops.flush()
            if self._stop_string is None and self.tokens:
                text += self._decoder.flush()
        self._report(text, since)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        end = self._end
        return Completion(
            text="".join(self._pieces),
            tokens=self.tokens,
            logprobs=self._logprobs,
            top_logprobs=self._alternatives if self._task.options.top_logprobs else None,
            finish_reason=self.finish_reason,
            end_token=end.token if end else None,
            end_logprob=end.logprob if end else None,
            stop_string=self._stop_string,
            score=math.fsum([*self._logprobs, end.logprob if end else 0.0]),
        )

    def _add_text(self, token: int) -> str:
        options = self._task.options
        armed = len(self.tokens) >= options.min_tokens
        text, self._stop_string = self._stops.push(self._decoder.push(token), armed=armed)
        # A special token adds no text, but can still be named as a stop string.
        if armed and (special := self._task.tokenizer.special_tokens.get(token)) in options.stop:
            self._stop_string = special
        return text

    def _report(self, text: str, since: int) -> None:
        self._pieces.append(text)
        if self._task.emit:
            top = self._alternatives[since:] if self._task.options.top_logprobs else None
            tokens, logprobs = self.tokens[since:], self._logprobs[since:]
            self._task.emit(
                Event(self.index, text, tokens, logprobs, top, self.finish_reason, self._task.index)
            )
