"""What a job asks of the model for each row."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Any

from umbel.api.prompts import is_conversation
from umbel.compatibility import chat_options, check_options, check_without_messages
from umbel.errors import OptionError
from umbel.jobs.openai_lines import is_openai_line, read_line
from umbel.jobs.reading.json_rows import unpacked, whole
from umbel.jobs.reading.rows import Cells, Wanted, field, fold
from umbel.openai_api.completions import CompletionRequest
from umbel.openai_api.fields import with_adapter
from umbel.options import Options

_HINT = "Write a field as {name}, and a brace itself as {{ or }}."


class Template:
    """A prompt with {fields} in it. Unlike in str.format, a name is only a name."""

    def __init__(self, text: str) -> None:
        try:
            pieces = list(Formatter().parse(text))
        except ValueError as error:
            raise OptionError(f"template={text!r}: {error}. {_HINT}") from None
        self._pieces = [(literal, name) for literal, name, _, _ in pieces]
        self.names = tuple(name for _, name in self._pieces if name is not None)
        if any(style or conversion for _, _, style, conversion in pieces):
            raise OptionError(f"template={text!r} has a ':' or '!' between braces. {_HINT}")
        if not self.names or not all(map(fold, self.names)):
            raise OptionError(f"template={text!r} needs the name of a field. {_HINT}")

    def fill(self, fields: dict[str, Any]) -> str:
        parts = (text + (_spelled(fields, name) if name else "") for text, name in self._pieces)
        return "".join(parts)


def _spelled(fields: dict[str, Any], name: str) -> str:
    value = field(fields, name)
    if value is None or value != value:  # pandas writes a missing text as NaN
        raise OptionError(f"The row has no {name!r}, which the template needs.")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Recipe:
    def __init__(
        self,
        options: Mapping[str, Any],
        *,
        column: str | None = None,
        template: str | None = None,
        chat: bool = False,
        system: str | None = None,
        models: Sequence[str] = (),
        labels: Sequence[str] = (),
    ) -> None:
        """`options` are for the rows that lack their own. With `labels`, the job scores those."""
        if column is not None and template is not None:
            raise OptionError("column and template both make the prompt. Give one.")
        if column is not None and not fold(column):
            raise OptionError(f"column={column!r}: should be the name of a field.")
        if system is not None and not chat:
            raise OptionError("system needs chat.")
        if isinstance(labels, str) or not all(labels) or len(set(labels)) < len(labels):
            raise OptionError(f"The labels to score should be different texts, not {labels!r}.")
        self.options, self.labels = dict(options), list(labels)
        self._column, self._chat, self._system = column, chat, system
        self._template = None if template is None else Template(template)

        self._models = list(models)  # what an OpenAI line can name: the base, and then adapters

        parsed = Options.parse(options)
        check_options("score" if labels else "beam_search" if parsed.width else "generate", parsed)
        self.needs_messages = bool(chat_options(parsed))
        if template is not None and not chat:
            check_without_messages(parsed)
        # The same for the same results, however they were asked for.
        invisible = {"speculate", "processors"}
        self.identity = parsed.model_dump(exclude_defaults=True, exclude=invisible)
        self.identity |= {"parse_special": options.get("parse_special"), "score": self.labels}
        self.identity |= {"column": column, "template": template, "chat": chat, "system": system}

    @property
    def wanted(self) -> Wanted:
        if self._template:
            return Wanted((self._template.names,))
        if self._column:
            return Wanted(((self._column,),))
        return Wanted((("prompt",), ("messages",), ("custom_id", "body")))

    def request(self, fields: dict[str, Any]) -> CompletionRequest:
        if is_openai_line(fields) and not self._template and not self._column:
            body = with_adapter(fields["body"], self._models[:1], self._models[1:])
            fields = fields | {"body": body}
            request = read_line(fields, self.options, scoring=bool(self.labels))
            return request._replace(prompts=list(map(self.framed, request.prompts)))
        own = unpacked(_value(fields, "options"), "options")
        if not isinstance(own, dict | None):
            raise OptionError(
                f'options should be an object such as {{"n": 2}}, not {reprlib.repr(own)}. If the '
                "field is data, rename it."
            )
        # Tables give every row every option, with null for those that it does not set.
        given = {name: whole(value) for name, value in (own or {}).items() if value is not None}
        if "tools" in given:  # a column of structs would give each tool the others' parameters
            given["tools"] = unpacked(given["tools"], "tools")
        if given:
            Options.parse(given)  # the other arguments of `generate` are not for rows
        return CompletionRequest([self.framed(self._prompt(fields))], self.options | given)

    def framed(self, prompt: str | list[Any]) -> str | list[Any]:
        if not self._chat:
            return prompt
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if not is_conversation(prompt):
            raise OptionError("chat needs text or messages, and the row has another list.")
        if self._system is None or prompt[0].get("role") == "system":
            return prompt
        return [{"role": "system", "content": self._system}, *prompt]

    def _prompt(self, fields: dict[str, Any]) -> str | list[Any]:
        if self._template:
            return self._template.fill(fields)
        name = self._column or "prompt"
        prompt = _value(fields, name)
        if not self._column and (messages := _value(fields, "messages")) is not None:
            if prompt is not None:
                raise OptionError("The row has both prompt and messages. Choose with --column.")
            name, prompt = "messages", messages
        if prompt is None:
            raise OptionError(f"The row has no {self.wanted}.")
        if fold(name) == "messages" and not is_conversation(prompt := unpacked(prompt, name)):
            raise OptionError(
                f'{name} should be a list such as [{{"role": "user", "content": "Hi"}}], not '
                f"{reprlib.repr(prompt)}."
            )
        if not isinstance(prompt, str | list):
            raise OptionError(
                f"{name} should be text, messages or token ids, not {reprlib.repr(prompt)}."
            )
        return prompt


def _value(fields: dict[str, Any], name: str) -> Any:
    value = field(fields, name)
    is_blank = isinstance(fields, Cells) and isinstance(value, str) and not value.strip()
    return None if is_blank or value != value else value  # pandas writes a gap as NaN
