"""What generation returns."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Alternative:
    """One of the likeliest tokens at a position."""

    id: int
    text: str  # bytes that are not a whole character show as \xNN
    logprob: float


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A finished call of one of the `tools`."""

    id: str  # for the `tool_call_id` of its result; the same prompt and reply give the same id
    name: str
    arguments: dict[str, Any]

    def to_openai(self) -> dict[str, Any]:
        """As an item of a message's `tool_calls`, whose arguments are JSON text."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class Completion:
    """One continuation of a prompt. Log-probabilities are those that `logprobs_mode` names."""

    text: str  # all that was generated
    tokens: list[int]  # without the end token, but with those of a stop string
    logprobs: list[float]
    top_logprobs: list[list[Alternative]] | None
    finish_reason: FinishReason
    end_token: int | None
    end_logprob: float | None
    stop_string: str | None
    score: float  # the sum of `logprobs` and `end_logprob`; for a beam, see docs/decoding.md
    end_top_logprobs: list[Alternative] | None = None  # at the end token's position
    # The parts of a reply to messages. After any other prompt, all the text is `content`.
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0  # how many of the `tokens` it took

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant's message in OpenAI's form, to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_openai() for call in self.tool_calls]
        return message


@dataclass(frozen=True, slots=True)
class Generation:
    """The completions of one prompt."""

    prompt_tokens: list[int]
    completions: list[Completion]
    seed: int  # repeats this generation when given with this prompt alone
    cached_tokens: int
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[list[Alternative] | None] | None = None  # with `top_logprobs` too
    # What `token_healing` took off `prompt_tokens`. Each completion's tokens start by spelling it.
    healed_token: int | None = None

    @property
    def text(self) -> str:
        """The first completion's text."""
        return self.completions[0].text

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for JSON."""
        return {"text": self.text, **asdict(self)}


@dataclass(frozen=True, slots=True)
class Event:
    """What one step added to one branch. A completion's last event has a `finish_reason`.

    While a beam search runs, its events have no `index`. At the end, each completion comes whole.
    """

    index: int | None  # of the completion
    text: str  # empty while a character or a possible stop string is incomplete
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[Alternative]] | None = None
    finish_reason: FinishReason | None = None
    prompt_index: int = 0  # in a batch
    branch: int = 0
    parent: int | None = None  # the branch that a new one grows from; None is the prompt
    # As in `Completion`, if this step took an end token.
    end_token: int | None = None
    end_logprob: float | None = None
    end_top_logprobs: list[Alternative] | None = None
    # What it added to each part of a `Completion`. A call comes once, whole, when it is finished.
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
