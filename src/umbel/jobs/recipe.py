"""What a job asks of the model for each row."""

import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from umbel.api.prompts import is_conversation
from umbel.compatibility import chat_options, check_options, check_without_messages
from umbel.errors import OptionError, warn
from umbel.jobs.openai_lines import is_openai_line, read_line
from umbel.jobs.reading.json_rows import unpacked, whole
from umbel.jobs.reading.nested import lookup, opened
from umbel.jobs.reading.rows import Cells, Wanted, fold, holders
from umbel.jobs.template import Template, spelled
from umbel.openai_api.completions import CompletionRequest
from umbel.openai_api.fields import with_adapter
from umbel.options import Options

_LIKE_A_FIELD = re.compile(r"(?<!\{)\{\w[\w .\[\]-]*\}")


class Recipe:
    def __init__(
        self,
        options: Mapping[str, Any],
        *,
        column: str | None = None,
        template: str | os.PathLike[str] | None = None,
        chat: bool = False,
        system: str | None = None,
        models: Sequence[str] = (),
        system_template: str | os.PathLike[str] | None = None,
        labels: Sequence[str] = (),
        score_column: str | Sequence[str] = (),
    ) -> None:
        """`options` are for the rows that lack their own. With `labels`, the job scores those,
        and with `score_column` each row's own."""
        self.score_columns = [score_column] if isinstance(score_column, str) else [*score_column]
        if column is not None and template is not None:
            raise OptionError("column and template both make the prompt. Give one.")
        for option, name in ("column", column), *(("score_column", c) for c in self.score_columns):
            if name is not None and not fold(name):
                raise OptionError(f"{option}={name!r}: should be the name of a field.")
        _check_system(system, system_template, chat=chat)
        if isinstance(labels, str) or not all(labels) or len(set(labels)) < len(labels):
            raise OptionError(f"The labels to score should be different texts, not {labels!r}.")
        if labels and self.score_columns:
            raise OptionError("score_column gives each row its labels, so the job can have none.")
        self.options, self.labels = dict(options), list(labels)
        self.scores = bool(labels or self.score_columns)
        self._column, self._chat = column, chat
        self._template = None if template is None else Template(template, "template")
        self._system: Template | str | None = system
        if system_template is not None:
            self._system = Template(system_template, "system_template")
        system_names = self._system.names if isinstance(self._system, Template) else ()
        self.filled = (*(self._template.names if self._template else ()), *system_names)
        self._besides_the_prompt = (*system_names, *self.score_columns)
        named = (fold(holders(name)[-1]) for name in (*self.filled, *self.score_columns))
        self._options_may_be_data = "options" in named

        self._models = list(models)  # what an OpenAI line can name: the base, and then adapters

        parsed = Options.parse(options)
        method = "score" if self.scores else "beam_search" if parsed.width else "generate"
        check_options(method, parsed)
        self.needs_messages = bool(chat_options(parsed))
        if template is not None and not chat:
            check_without_messages(parsed)
        # The same for the same results, however they were asked for.
        invisible = {"speculate", "processors"}
        text = self._template and self._template.text
        self.identity = parsed.model_dump(exclude_defaults=True, exclude=invisible)
        self.identity |= {"parse_special": options.get("parse_special"), "score": self.labels}
        self.identity |= {"column": column, "template": text, "chat": chat, "system": system}
        if isinstance(self._system, Template):
            self.identity["system_template"] = self._system.text
        if self.score_columns:
            self.identity["score_column"] = self.score_columns

    @property
    def wanted(self) -> Wanted:
        choices: list[tuple[str, ...]] = [("prompt",), ("messages",), ("custom_id", "body")]
        if self._template:
            choices = [self._template.names]
        elif self._column:
            choices = [(self._column,)]
        return Wanted(tuple((*dict.fromkeys(c + self._besides_the_prompt),) for c in choices))

    def request(self, fields: dict[str, Any]) -> CompletionRequest:
        if is_openai_line(fields) and not self._template and not self._column:
            body = with_adapter(fields["body"], self._models[:1], self._models[1:])
            request = read_line(fields | {"body": body}, self.options, scoring=self.scores)
            return request._replace(prompts=[self.framed(p, fields) for p in request.prompts])
        try:
            own = _own_options(fields)
        except OptionError:
            if not self._options_may_be_data:  # many multiple-choice sets have such a field
                raise
            own = {}
        return CompletionRequest([self.framed(self._prompt(fields), fields)], self.options | own)

    def labels_of(self, fields: dict[str, Any]) -> list[str]:
        """One column holds a list of labels, and each of several holds one."""
        if not self.score_columns:
            return self.labels
        names, values = self.score_columns, [_value(fields, c) for c in self.score_columns]
        if len(names) == 1 and (values := opened(values[0], names[0])) is not None:
            if not isinstance(values, list):
                raise OptionError(
                    f'{names[0]} should be a list of labels such as ["yes", "no"], not '
                    f"{reprlib.repr(values)}. For a label a column, name each column."
                )
            names = [f"{names[0]}[{index}]" for index in range(len(values))]
        labels = ["" if value is None else spelled(value) for value in values or ()]
        while labels and not labels[-1]:  # a row may have fewer than others
            labels.pop()
        if not labels:
            raise OptionError(f"The row has no labels in {self.score_columns[0]!r}.")
        if "" in labels:  # to skip it would renumber the rest
            raise OptionError(f"The row's label {names[labels.index('')]!r} is empty.")
        return labels

    def framed(self, prompt: str | list[Any], fields: dict[str, Any]) -> str | list[Any]:
        if not self._chat:
            return prompt
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if not is_conversation(prompt):
            raise OptionError("chat needs text or messages, and the row has another list.")
        if self._system is None or prompt[0].get("role") == "system":
            return prompt
        system = self._system if isinstance(self._system, str) else self._system.fill(fields)
        return [{"role": "system", "content": system}, *prompt]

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
            names = repr(name) if self._column else "'prompt' or 'messages'"
            raise OptionError(f"The row has no {names}.")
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


def _check_system(system: str | None, template: object, *, chat: bool) -> None:
    if system is not None and template is not None:
        raise OptionError("system and system_template both make the system message. Give one.")
    if not chat and (system, template) != (None, None):
        raise OptionError(f"{'system' if template is None else 'system_template'} needs chat.")
    if unfilled := _LIKE_A_FIELD.search(system or ""):
        warn(
            f"The system message is sent as it is, with {unfilled[0]} in it. To fill that from "
            "each row, give it as --system-template."
        )


def _own_options(fields: dict[str, Any]) -> dict[str, Any]:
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
    return given


def _value(fields: dict[str, Any], name: str) -> Any:
    value = lookup(fields, name)
    is_blank = isinstance(fields, Cells) and isinstance(value, str) and not value.strip()
    return None if is_blank or value != value else value  # pandas writes a gap as NaN
