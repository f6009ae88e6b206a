"""One choice of an answer, whole or in chunks, for each of the two endpoints."""

from abc import ABC, abstractmethod
from typing import ClassVar

from umbel import Completion, Event, Generation
from umbel.server import logprobs
from umbel.server.bodies import Json
from umbel.server.orders import Order
from umbel.text.incremental import IncrementalDecoder
from umbel.text.tokenizer import Tokenizer


class ChoiceWriter(ABC):
    id_prefix: ClassVar[str]
    answer_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, order: Order, index: int, prompt: Generation, tokenizer: Tokenizer) -> None:
        """`prompt` is for what it says of the prompt. It may have no completions yet."""
        self._order, self._index, self._prompt, self._tokenizer = order, index, prompt, tokenizer

    @abstractmethod
    def opening(self) -> Json | None:
        """What a stream sends before the first token."""

    @abstractmethod
    def chunk(self, event: Event) -> Json: ...

    @abstractmethod
    def whole(self, completion: Completion) -> Json: ...

    def _with(self, part: Completion | Event | None, **content: object) -> Json:
        choice = {"index": self._index, **content, "finish_reason": part and part.finish_reason}
        if isinstance(part, Completion):
            choice |= {"score": logprobs.finite(part.score), "seed": self._prompt.seed}
        if self._order.prompt_logprobs and not isinstance(part, Event):
            scores = self._prompt.prompt_logprobs or ()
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
        if not self._order.logprobs:
            return None
        return logprobs.chat_logprobs(logprobs.generated(part), self._tokenizer)


class TextWriter(ChoiceWriter):
    id_prefix, answer_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, order: Order, index: int, prompt: Generation, tokenizer: Tokenizer) -> None:
        super().__init__(order, index, prompt, tokenizer)
        given = order.prompts[index // order.n] if order.echo else ""
        self._echo = given if isinstance(given, str) else tokenizer.decode(given)
        self._decoder = IncrementalDecoder(tokenizer, prompt.prompt_tokens)
        self._offset = len(self._echo)

    def opening(self) -> Json | None:
        wanted = self._order.echo or self._order.prompt_logprobs
        return self._text(None, echo=self._order.echo) if wanted else None

    def chunk(self, event: Event) -> Json:
        return self._text(event, echo=False)

    def whole(self, completion: Completion) -> Json:
        return self._text(completion, echo=self._order.echo)

    def _text(self, part: Completion | Event | None, *, echo: bool) -> Json:
        text = self._echo * echo + (part.text if part else "")
        scores = self._logprobs(part, echo=echo) if self._order.logprobs else None
        return self._with(part, text=text, logprobs=scores)

    def _logprobs(self, part: Completion | Event | None, *, echo: bool) -> Json:
        positions = logprobs.prompted(self._prompt) if echo else []
        tokens = [position.token for position in positions]
        offsets = list(logprobs.prompt_offsets(tokens, self._echo, self._tokenizer))
        for position in logprobs.generated(part) if part else ():
            positions.append(position)
            offsets.append(self._offset)
            self._offset += len(self._decoder.push(position.token))
        return logprobs.text_logprobs(positions, offsets, self._tokenizer)
