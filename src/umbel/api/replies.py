"""What a chat's reply needs beyond a plain text's: a parser for its parts, and a grammar."""

import json
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from umbel.decoding.constraints import Constraint
from umbel.decoding.grammar_text import grammar_text
from umbel.decoding.grammars import after_text
from umbel.decoding.task import Prompt
from umbel.errors import OptionError
from umbel.options import Options
from umbel.schemas import arguments_schema
from umbel.text.messages import Message, checked_message
from umbel.text.replies.format import ReplyFormat
from umbel.text.replies.grammar import reply_grammar
from umbel.text.replies.parser import ReplyParser


class ReplyStart(NamedTuple):
    parser: ReplyParser
    constraint: Constraint | None


class Replies:
    """For the conversations of one call, which mostly share a grammar."""

    def __init__(
        self,
        form: ReplyFormat,
        matcher: Callable[[str, str], Constraint],
        options: Options,
        end_tokens: Collection[int],
    ) -> None:
        self._form, self._options, self._end_tokens = form, options, end_tokens
        functions = (tool["function"] for tool in options.callable_tools)
        self._schemas = {each["name"]: arguments_schema(each["parameters"]) for each in functions}
        self._matcher = matcher

    def start(self, messages: Sequence[Message], prompt: Prompt) -> ReplyStart | None:
        """None if the reply can only be content, and so is like any other text."""
        options, name = self._options, self._options.constraint_name
        if not self._schemas and not self._form.has_reasoning:
            return None
        last = checked_message(messages[-1], 0) if options.continue_final_message else {}
        healed = prompt.healed
        parser = ReplyParser(
            self._form,
            (*prompt.tokens, healed.token) if healed else prompt.tokens,
            self._schemas,
            structured=name is not None,
            skip_special=options.skip_special_tokens,
            continued=last.get("content", ""),
            healed=prompt.healed_token,
        )
        lead = healed.text if healed else ""
        if self._schemas:
            return ReplyStart(parser, self._with_calls(parser, lead))
        if name is None:
            return ReplyStart(parser, None)
        # A label or a pattern is wanted at once, unless the caller or the template asks to think.
        if name == "json_schema" or options.asks_to_think or parser.closing_token() is not None:
            return ReplyStart(parser, self._matcher(name, self._grammar(parser, lead)))
        return None

    def _with_calls(self, parser: ReplyParser, lead: str) -> Constraint:
        try:
            return self._matcher("tools", self._grammar(parser, lead))
        except OptionError:  # one of the parts, compiled alone, can say which is at fault
            if (name := self._options.constraint_name) is not None:
                self._matcher(name, self._answer(name))
            for tool, schema in self._schemas.items():
                try:
                    self._matcher("json_schema", grammar_text("json_schema", schema))
                except OptionError as error:
                    reason = str(error).removeprefix("json_schema ")
                    raise OptionError(f"tools has {tool}, whose schema {reason}") from None
            raise

    def _grammar(self, parser: ReplyParser, lead: str) -> str:
        options, name = self._options, self._options.constraint_name
        grammar = reply_grammar(
            parser,
            self._end_tokens,
            answer=name and self._answer(name),
            required=options.must_call,
            parallel=options.parallel_tool_calls,
            strict=[
                t["function"]["name"] for t in options.callable_tools if t["function"].get("strict")
            ],
        )
        return after_text(lead, grammar)

    def _answer(self, name: str) -> str:
        if (choices := self._options.choices) is not None:
            return "start: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in choices)
        return grammar_text(name, getattr(self._options, name))
