"""One growing completion: its tokens, its text, and whether it has ended."""

import math
from typing import Self, TypeAlias, TypeVar

from umbel.decoding.penalties import TokenCounts
from umbel.decoding.task import Task
from umbel.protocols import Top
from umbel.results import Alternative, Completion, Event, FinishReason, ToolCall
from umbel.text.incremental import IncrementalDecoder
from umbel.text.stops import StopMatcher

ReplyParts: TypeAlias = tuple[str, str, list[ToolCall]]  # content, reasoning and calls
_Plain = TypeVar("_Plain")


class Continuation:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = "length" if task.max_tokens == 0 else None
        self.constraint = task.constraint and task.constraint.fork()
        self.forced_by_step = task.forced
        options, prompt = task.options, task.prompt.tokens
        is_counted = options.presence_penalty or options.frequency_penalty
        self.counts = TokenCounts() if is_counted or options.repetition_penalty != 1 else None
        self.ngrams = task.ngrams and task.ngrams.fork()
        self.repeats, self.bad_words = task.repeats and task.repeats.fork(), task.bad_words
        self._logprobs: list[float] = []
        self._alternatives: list[list[Alternative]] = []
        self.end_token: int | None = None
        self._end_logprob: float | None = None
        self._end_alternatives: list[Alternative] | None = None
        self._stop_string: str | None = None
        self._text, self._decoded = "", 0  # of so many tokens
        skips = options.skip_special_tokens
        self._decoder = IncrementalDecoder(
            task.tokenizer, prompt, skip_special=skips, healed=task.prompt.healed_token
        )
        specials = task.tokenizer.special_tokens.values() if skips else ()
        self._stops = StopMatcher(options.stop, specials) if options.stop else None
        self._reported = 0, 0  # tokens and characters
        if self.constraint and self._ends_unaided():
            self.finish_reason = "stop"

    @property
    def text(self) -> str:
        """Decoded only when it is read, unless there are stop strings to look for."""
        if self._decoded < len(self.tokens):
            self._text += self._decoder.push(*self.tokens[self._decoded :])
            self._decoded = len(self.tokens)
        if self.finish_reason and self._stop_string is None and self.tokens:
            self._text += (self._stops.flush() if self._stops else "") + self._decoder.flush()
        return self._text

    @property
    def steps(self) -> int:
        """Tokens taken, an end token included."""
        return len(self.tokens) + (self.end_token is not None)

    @property
    def score(self) -> float:
        return math.fsum([*self._logprobs, self._end_logprob or 0.0])

    @property
    def forced(self) -> int | None:
        """The next token, if the model's settings or a reasoning budget leave no choice."""
        return self.forced_by_step.get(len(self.tokens))

    def fork(self) -> Self:
        twin = self._fork_for_a_draw()
        twin._logprobs, twin._alternatives = self._logprobs.copy(), self._alternatives.copy()
        twin._decoder, twin._stops = _copy(self._decoder), self._stops and _copy(self._stops)
        return twin

    def supposing(self, token: int) -> Self:
        """A stand-in with one more token: enough to ask for a draw, and not to be accepted into."""
        twin = self._fork_for_a_draw()
        twin._push(token)
        return twin

    def accept(self, token: int, logprob: float, top: Top) -> None:
        task = self.task
        if token in task.end_tokens and not task.options.ignore_eos:
            self.end_token, self._end_logprob = token, logprob
            self.finish_reason = "stop" if self.forced is None else "length"  # it was cut short
            self._end_alternatives = task.alternatives(top) or None
            return
        self._push(token)
        self._logprobs.append(logprob)
        if top:
            self._alternatives.append(task.alternatives(top))
        is_stopped = self._stops and self._completes_a_stop(self._stops, token)
        if is_stopped or (self.constraint and self._ends_unaided()):
            self.finish_reason = "stop"
        elif len(self.tokens) == task.max_tokens:
            complete = self.constraint and self.constraint.complete
            self.finish_reason = "stop" if complete else "length"

    def report(
        self,
        index: int | None,
        branch: int,
        parent: int | None = None,
        *,
        whole: bool = False,
        parts: ReplyParts | None = None,
    ) -> None:
        """Send what is new, or the `whole` completion, to the task's stream if it has one."""
        if self.task.emit is None:
            return
        tokens, characters = (0, 0) if whole else self._reported
        text = self.text[characters:]
        self._reported = len(self.tokens), len(self._text)
        content, reasoning, calls = parts or (text, "", [])
        event = Event(
            index=index,
            text=text,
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
            content=content,
            reasoning=reasoning,
            tool_calls=calls,
        )
        self.task.emit(event)

    def completion(self, index: int) -> Completion:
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
            score=self.score,
            end_top_logprobs=self._end_alternatives,
            content=self._text,
        )

    def _fork_for_a_draw(self) -> Self:
        twin = _copy(self)
        twin.tokens = self.tokens.copy()
        twin.counts = self.counts and self.counts.fork()
        twin.ngrams = self.ngrams and self.ngrams.fork()
        twin.repeats = self.repeats and self.repeats.fork()
        twin.constraint = self.constraint and self.constraint.fork()
        return twin

    def _ends_unaided(self) -> bool:
        """With no end token to choose, a text ends when its constraint lets nothing follow."""
        may_end = not self.task.end_tokens and len(self.tokens) >= self.task.options.min_tokens
        return may_end and self.constraint is not None and self.constraint.complete

    def _push(self, token: int) -> None:
        # A token that the model's settings force is special, and adds no text.
        if self.constraint and len(self.tokens) not in self.task.forced:
            self.constraint.push(token)
        self.tokens.append(token)
        if self.counts:
            self.counts.push(token)
        if self.ngrams:
            self.ngrams.push(self.tokens)
        if self.repeats:
            self.repeats.push(token)
        if self.bad_words:
            self.bad_words = self.bad_words.after(token)

    def _completes_a_stop(self, stops: StopMatcher, token: int) -> bool:
        mark = stops.mark(self.task.tokenizer.special_tokens.get(token))
        armed = len(self.tokens) >= self.task.options.min_tokens
        text, self._stop_string = stops.push(self._decoder.push(token) + mark, armed=armed)
        self._text, self._decoded = self._text + text, len(self.tokens)
        return self._stop_string is not None


def _copy(original: _Plain) -> _Plain:
    """For objects with plain attributes. `copy.copy` is slow enough to show in a beam search."""
    twin = object.__new__(type(original))
    twin.__dict__ = original.__dict__.copy()
    return twin
