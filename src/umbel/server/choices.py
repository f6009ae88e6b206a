"""One choice of an answer, whole or in chunks, for each of the two endpoints."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from umbel import Completion, Event, Generation
from umbel.openai_api.completions import CompletionRequest
from umbel.openai_api.fields import Json
from umbel.server import logprobs
from umbel.text.incremental import IncrementalDecoder
from umbel.text.tokenizer import Tokenizer


@dataclass
class ChoiceWriter(ABC):
    id_prefix: ClassVar[str]
    answer_object: ClassVar[str]
    chunk_object: ClassVar[str]

    request: CompletionRequest
    index: int
    prompt: Generation  # for what it says of the prompt; it may have no completions yet
    tokenizer: Tokenizer

    @abstractmethod
    def opening(self) -> Json | None:
        """What a stream sends before the first token."""

    @abstractmethod
    def chunk(self, event: Event) -> Json: ...

    @abstractmethod
    def whole(self, completion: Completion) -> Json: ...

    def _with(self, part: Completion | Event | None, **content: object) -> Json:
        choice = {"index": self.index, **content, "finish_reason": part and part.finish_reason}
        if isinstance(part, Completion):
            choice |= {"score": logprobs.finite(part.score), "seed": self.prompt.seed}
        if self.request.prompt_logprobs and not isinstance(part, Event):
            scores = self.prompt.prompt_logprobs or ()
            choice["prompt_logprobs"] = [score and logprobs.finite(score) for score in scores]
        return choice


class ChatWriter(ChoiceWriter):
    id_prefix, answer_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Json:
        return self._with(None, delta={"role": "assistant", "content": ""}, logprobs=None)

    def chunk(self, event: Event) -> Json:
        return self._with(event, delta={"content": event.text}, logprobs=self._logprobs(event))

    def whole(self, completion: Completion) -> Json:
        message = {"role": "assistant", "content": completion.text, "refusal": None}
        return self._with(completion, message=message, logprobs=self._logprobs(completion))

    def _logprobs(self, part: Completion | Event) -> Json | None:
        if not self.request.logprobs:
            return None
        return logprobs.chat_logprobs(logprobs.generated(part), self.tokenizer)


@dataclass
class TextWriter(ChoiceWriter):
    id_prefix, answer_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __post_init__(self) -> None:
        given = self.request.prompts[self.index // self.request.n] if self.request.echo else ""
        self._echo = given if isinstance(given, str) else self.tokenizer.decode(given)
        self._decoder = IncrementalDecoder(self.tokenizer, self.prompt.prompt_tokens)
        self._offset = len(self._echo)

    def opening(self) -> Json | None:
        wanted = self.request.echo or self.request.prompt_logprobs
        return self._text(None, echo=self.request.echo) if wanted else None

    def chunk(self, event: Event) -> Json:
        return self._text(event, echo=False)

    def whole(self, completion: Completion) -> Json:
        return self._text(completion, echo=self.request.echo)

    def _text(self, part: Completion | Event | None, *, echo: bool) -> Json:
        text = self._echo * echo + (part.text if part else "")
        scores = self._logprobs(part, echo=echo) if self.request.logprobs else None
        return self._with(part, text=text, logprobs=scores)

    def _logprobs(self, part: Completion | Event | None, *, echo: bool) -> Json:
        positions = logprobs.prompted(self.prompt) if echo else []
        tokens = [position.token for position in positions]
        offsets = list(logprobs.prompt_offsets(tokens, self._echo, self.tokenizer))
        for position in logprobs.generated(part) if part else ():
            positions.append(position)
            offsets.append(self._offset)
            self._offset += len(self._decoder.push(position.token))
        return logprobs.text_logprobs(positions, offsets, self.tokenizer)
