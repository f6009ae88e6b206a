"""Messages and tools to a prompt, through a chat template."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from re import Pattern
from typing import Any

from umbel.errors import OptionError
from umbel.text.dialect import TemplateDialect, Tools
from umbel.text.disguise import Disguise, added_marks, encode_parts, mark_starts, tags
from umbel.text.messages import Message, checked_message
from umbel.text.plain_tools import PLAIN_MARKS
from umbel.text.template_variables import template_variables
from umbel.text.tokenizer import Tokenizer


class ChatTemplate:
    """Only the template can write a mark. In a message or a tool, one stays text."""

    def __init__(self, source: str, tokenizer: Tokenizer, variables: Mapping[str, str]) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._variables = variables  # bos_token and the like
        self._dialect = TemplateDialect(source, self._run)

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Tools = (),
        plain_tools: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        continue_final_message: bool = False,
    ) -> list[str | int]:
        """The conversation up to where the assistant writes next, as parts for `encode`.

        A tool is {"type": "function", "function": {"name", "description", "parameters"}}. With
        `plain_tools`, the prompt asks for the plain form of call even if the template has its own.
        """
        variables = self._checked_variables(chat_template_kwargs or {}, reasoning_effort)
        checked = [checked_message(message, number) for number, message in enumerate(messages)]
        has_tools = bool(tools) or any("tool_calls" in m or m["role"] == "tool" for m in checked)
        marks = self._marks_with_tools if has_tools else self._marks_of_turns
        disguise = Disguise([self.source, self._variables, checked, tools, variables])
        try:
            hidden = [self._hidden(message, disguise, marks) for message in checked]
            tools, variables = disguise.hide([tools, variables], marks)
        except RecursionError:
            raise OptionError("A message is nested too deep. Flatten it.") from None
        if continue_final_message:
            end = disguise.new_stand_in()
            hidden[-1] = _to_continue(hidden[-1], end)
        try:
            adapted = self._dialect.adapted(hidden, tools, plain=plain_tools)
            opens_turn = not continue_final_message
            text = self._dialect.render(*adapted, **variables, add_generation_prompt=opens_turn)
        except Exception as error:  # a template is a program, and can raise anything
            reason = "".join(disguise.reveal(str(error))).rstrip(".")
            raise OptionError(
                f"The chat template failed: {reason}. "
                "Change the messages, or give another chat_template."
            ) from None
        if continue_final_message:
            text = _up_to(end, text)
        parts: list[str | int] = []
        for part in self._tokenizer.split_special(text):
            parts += [part] if isinstance(part, int) else disguise.reveal(part)
        return parts

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        """The ids of what `render` gave."""
        return encode_parts(self._tokenizer, parts)

    def _checked_variables(self, given: Mapping[str, Any], effort: str | None) -> dict[str, Any]:
        if not given and effort is None:
            return {}
        for name in sorted(given.keys() & self._variables.keys()):
            raise OptionError(f"chat_template_kwargs cannot set {name}, which is the tokenizer's.")
        return template_variables(self.source, self._variables_read, given, effort)

    def _hidden(self, message: Message, disguise: Disguise, marks: Pattern[str]) -> dict[str, Any]:
        hidden: dict[str, Any] = disguise.hide(message, marks)
        if message["role"] == "assistant":
            hidden["content"] = disguise.hide(message["content"], self._marks_of_turns)
        return hidden

    def _run(self, **variables: Any) -> str:
        return self._compiled({"add_generation_prompt": True, **self._variables, **variables})

    @cached_property
    def _marks_with_tools(self) -> Pattern[str]:
        tokenizer, sample = self._tokenizer, self._dialect.sample + self._dialect.sample_with_tools
        found = added_marks(tokenizer, self.source + sample) | tags(tokenizer, sample)
        return mark_starts(tokenizer, found | PLAIN_MARKS)

    @cached_property
    def _marks_of_turns(self) -> Pattern[str]:
        """The other marks keep their tokens in a past reply, where the model wrote them, and in a
        chat with no tools, where a prompt may well ask for <think> or <answer> tags."""
        found = added_marks(self._tokenizer, self._dialect.sample)
        return mark_starts(self._tokenizer, {mark for mark in found if "think" not in mark.lower()})

    @cached_property
    def _variables_read(self) -> set[str]:
        from umbel.text.sandbox import variables_read

        return variables_read(self.source) - self._variables.keys()

    @cached_property
    def _compiled(self) -> Callable[..., str]:
        from umbel.text.sandbox import compile_template  # only chats pay for importing Jinja

        return compile_template(self.source)


def _to_continue(message: Message, end: str) -> dict[str, Any]:
    """`end` shows where its text stops, and the space after it whether the template trims."""
    if message["role"] != "assistant" or "tool_calls" in message:
        raise OptionError(
            "continue_final_message needs the last message to be the assistant's, with no "
            "tool_calls. Add one, or leave the option out."
        )
    return {**message, "content": f"{message['content']}{end} "}


def _up_to(end: str, text: str) -> str:
    before, found, after = text.rpartition(end)
    if not found or end in before:
        raise OptionError(
            "continue_final_message cannot be honoured, since the chat template does not write "
            "the last message once and as it is. Give the prompt as text."
        )
    return before if after.startswith(" ") else before.rstrip()
