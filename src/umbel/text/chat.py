"""Messages to text and special tokens, through a chat template."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

from umbel.errors import OptionError
from umbel.text.tokenizer import Tokenizer

Message: TypeAlias = Mapping[str, Any]

# By a word in a part's type or in a field's name, as in image_url, input_audio and Ollama's images.
_MEDIA = {"image": "an image", "audio": "audio", "video": "a video"}
_MEDIA_NAME = re.compile(rf"(?:input_)?({'|'.join(_MEDIA)})s?(?:_(?:url|pil|embeds|file|path)s?)?")


class ChatTemplate:
    """Only the template can write a special token. In a message, one stays text."""

    def __init__(self, source: str, tokenizer: Tokenizer, variables: Mapping[str, str]) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._variables = variables  # bos_token and the like

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        continue_final_message: bool = False,
    ) -> list[str | int]:
        """The conversation up to where the assistant writes next, as parts for `encode`.

        A tool is {"type": "function", "function": {"name", "description", "parameters"}}.
        """
        extra = {"tools": list(tools) or None, **(chat_template_kwargs or {})}
        if reasoning_effort:
            extra |= {"enable_thinking": reasoning_effort != "none"}
        secret = secrets.token_hex(16)

        def disguise(text: str) -> str:
            parts = self._tokenizer.split_special(text)
            return "".join(f"{secret}x{p}x" if isinstance(p, int) else p for p in parts)

        def reveal(text: str) -> str:
            specials = self._tokenizer.special_tokens
            return re.sub(rf"{secret}x(\d+)x", lambda m: specials[int(m[1])], text)

        disguised = [_map_strings(_checked(m, i), disguise) for i, m in enumerate(messages)]
        try:
            text = self._render(_in_parts(disguised) if self._needs_parts else disguised, **extra)
        except Exception as error:  # a template is a program, and can raise anything
            raise OptionError(
                f"The chat template failed: {reveal(str(error))}. "
                "Change the messages, or give another chat_template."
            ) from None
        marked = self._tokenizer.split_special(text)
        return [part if isinstance(part, int) else reveal(part) for part in marked]

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        """The ids of what `render` gave."""
        return self._tokenizer.encode_marked(parts)

    @cached_property
    def knows_tools(self) -> bool:
        """If not, `render` describes them in the system message and asks for the plain form."""
        return "tools" in self.source

    def _render(self, messages: Sequence[Message], **extra: Any) -> str:
        variables = {**self._variables, **extra}
        return self._compiled(messages=messages, add_generation_prompt=True, **variables)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some multimodal models' templates read only a list of parts, and drop a string."""
        text = "two\nlines"  # a list that is merely printed would have the line break escaped

        def keeps_text(messages: Sequence[Message]) -> bool:
            try:
                return text in self._render(messages)
            except Exception:  # the real messages will show the error
                return False

        trial = [{"role": "user", "content": text}]
        return not keeps_text(trial) and keeps_text(_in_parts(trial))

    @cached_property
    def _compiled(self) -> Callable[..., str]:
        from umbel.text.sandbox import compile_template  # only chats pay for importing Jinja

        return compile_template(self.source)


def check_no_media(messages: Sequence[Message]) -> None:
    """A template would drop an image in silence, or write a placeholder that nothing fills."""
    for number, message in enumerate(messages):
        content = message.get("content")
        listed = content if isinstance(content, list | tuple) else [content]
        parts = [part for part in listed if isinstance(part, Mapping)]
        fields = (k for each in (message, *parts) for k, v in each.items() if not _is_empty(v))
        for name in (*(part.get("type") for part in parts), *fields):
            if isinstance(name, str) and (match := _MEDIA_NAME.fullmatch(name)):
                raise OptionError(
                    f"Message {number} has {_MEDIA[match[1]]} ({name}), but Umbel reads only "
                    "text. Leave it out."
                )


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def _checked(message: Message, number: int) -> dict[str, Any]:
    """The message, with its content as one string."""
    content = message.get("content")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        raise OptionError(
            f'Message {number} needs text for its "role" and "content", as in '
            '{"role": "user", "content": "Hi"}.'
        )
    return {**message, "content": content}


def _in_parts(messages: Sequence[Message]) -> list[Message]:
    return [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
