"""The llguidance grammar of a reply: reasoning, then text or an answer, then calls."""

import json
import re
from collections.abc import Collection
from functools import cached_property

from umbel.errors import OptionError
from umbel.text.replies.arguments import arguments_rule
from umbel.text.replies.format import Mark
from umbel.text.replies.lark import ANY, Lark, either, lexeme
from umbel.text.replies.mark_tokens import STAND_IN
from umbel.text.replies.parser import ReplyParser
from umbel.text.replies.spellings import NAME, SPACE, escaped

# The start of a call that tells it from text: a token, or the text before a token or the name.
_TRIGGER = re.compile(f"{STAND_IN.pattern}|[^\ud800-{NAME}]*[^\ud800-{SPACE}]")
_SPACE = lexeme(SPACE)
# Mistral Nemo gives each call in its list an id, which Umbel replaces.
_ID = lexeme(f',{SPACE}"id":{SPACE}"[A-Za-z0-9]{{9}}"{SPACE}')


def reply_grammar(
    start: ReplyParser,
    end_tokens: Collection[int],
    *,
    answer: str | None = None,
    required: bool = False,
    parallel: bool = True,
    strict: Collection[str] = (),
) -> str:
    """Reasoning, then text and calls of the tools of `start`, which has read only the prompt.

    With no tools, no call can begin. `answer` is a grammar that takes the text's place. The space
    that opens a SentencePiece text is seen to here. A keyword that cannot be held is refused in the
    schema of a `strict` tool, and left out of any other with a warning.
    """
    reply = _ReplyRules(start, end_tokens, answer is not None, required, parallel, strict)
    grammars = [{"lark_grammar": reply.lark.text(reply.whole())}]
    if answer is not None and not required:
        is_lark = not answer.lstrip().startswith("{")
        first, *rest = [{"lark_grammar": answer}] if is_lark else json.loads(answer)["grammars"]
        grammars += [first | {"name": "answer"}, *rest]
    return json.dumps({"grammars": grammars})


class _ReplyRules:
    def __init__(
        self,
        start: ReplyParser,
        end_tokens: Collection[int],
        structured: bool,
        required: bool,
        parallel: bool,
        strict: Collection[str],
    ) -> None:
        self._start, self._form, self._tools = start, start.form, start.tools
        self._structured, self._required, self._parallel = structured, required, parallel
        self._strict = strict
        self._ends = {s for s, token in start.form.marks.tokens.items() if token in end_tokens}
        self.lark = Lark(start.form.marks)

    def whole(self) -> str:
        start, form, lark = self._start, self._form, self.lark
        is_late = start.has_answered and form.calls.open.only_first
        if start.field is form.calls or (self._required and is_late):
            raise OptionError(
                "tools cannot be called from the middle of this last message. Shorten it, or leave "
                "continue_final_message out."
            )
        if start.field is form.content:
            return self._in_content()
        # An answer that is held to a grammar has no white space before it.
        is_bare = self._structured and not (self._required or form.content.open)
        lead = escaped(" ") * start.opens_text if is_bare else SPACE
        if not form.reasoning:
            return self._after_reasoning(lead)
        assert form.reasoning.open
        assert form.reasoning.close
        thought = either(lark.until(way) for way in _ways(form.reasoning.close))
        rest = f"{thought} {self._gap} {self._after_reasoning('')}"
        if start.is_reasoning:
            return rest
        if start.has_reasoned or start.has_answered:
            return self._after_reasoning(lead)
        if self._structured or self._required or form.content.open:
            opening = f"{lark.sequence(lead)} {self._any_of(form.reasoning.open)}"
        else:
            opening = either(self._first(lead, way) for way in _ways(form.reasoning.open))
        return f"{opening} {rest} | {self._after_reasoning(lead)}"

    def _after_reasoning(self, lead: str) -> str:
        space, content = self.lark.sequence(lead), self._form.content
        calls = [f"{space} {self._calls}"] if self._tools else []
        if self._required:
            return calls[0]
        if content.open:
            opening = self._any_of(content.open)
            return either([f"{space} {opening} {self._in_content()}", *calls])
        if self._structured:
            return either([f"{space} @answer", *calls])
        return self._free_text

    def _in_content(self) -> str:
        """Of a format that has a mark to open it. A call may follow it."""
        lark, close = self.lark, self._form.content.close
        ways = [way for way in _ways(close) if self._ends.isdisjoint(way)]
        if self._structured and not self._required:
            return f"@answer {either(map(lark.sequence, ways))}?" if ways else "@answer"
        calls = f"({self._gap} {self._calls}){'?' * (not self._required)}" if self._tools else ""
        closed = [f"{lark.until(way)} {calls}" for way in ways]
        return either(closed if self._required and closed else [lexeme(ANY), *closed])

    @cached_property
    def _free_text(self) -> str:
        lark, only_first = self.lark, self._form.calls.open.only_first
        if only_first and self._start.has_answered:
            return lexeme(ANY)
        before = SPACE if only_first else ANY
        if self._tools:
            calls = [f"{self._first(before, t)} {rest} {self._more}" for t, rest in self._openings]
            return lark.rule(either([lexeme(ANY), *calls]))
        triggers = (_split(way)[0] for way in _ways(self._form.calls.open))
        return lark.terminal([lexeme(ANY), *(c for t in triggers for c in lark.without(before, t))])

    def _any_of(self, mark: Mark) -> str:
        return either(map(self.lark.sequence, _ways(mark)))

    def _first(self, before: str, way: str) -> str:
        """A mark that has to win against free text."""
        trigger, rest = _split(way)
        if trigger in self._form.marks.tokens or not trigger:
            return self.lark.sequence(before + way)
        return f"{self.lark.lazy(before + trigger)} {self.lark.sequence(rest)}"

    @cached_property
    def _gap(self) -> str:
        """Between fields. Where all text lies in fields, each may be a message of its own."""
        if not (self._form.content.open and self._form.anchor):
            return _SPACE
        return f"{_SPACE} ({self._any_of(self._form.anchor)} {_SPACE})?"

    @cached_property
    def _calls(self) -> str:
        return self.lark.rule(f"{self._call} {self._more}")

    @cached_property
    def _call(self) -> str:
        return self.lark.rule(either(f"{self.lark.sequence(t)} {r}" for t, r in self._openings))

    @cached_property
    def _more(self) -> str:
        field = self._form.calls
        if all(not self._ends.isdisjoint(way) for way in _ways(field.close)):
            return '""'  # the reply ends with the call
        if not self._parallel or field.is_list or field.open.only_first:
            return '""'
        return self.lark.rule(f"({self._gap} {self._call})* {_SPACE}")

    @cached_property
    def _openings(self) -> list[tuple[str, str]]:
        """Each trigger, and the rule for the rest of its call."""
        lark, field, ways = self.lark, self._form.calls, _ways(self._form.calls.open)
        if self._structured and not self._required:
            # The lexer could not go back from such a trigger to a JSON answer.
            ways = [way for way in ways if not way.startswith(escaped("{"))] or ways
        # An end token is for the sampler to allow, once the grammar is satisfied.
        ends = re.compile("|".join([*self._ends, "$"]))
        closes = [ends.split(way)[0].rstrip(SPACE) for way in _ways(field.close)] or [""]
        close = lark.rule(either(f"{_SPACE} {lark.sequence(c)}" if c else '""' for c in closes))
        arguments = {
            name: arguments_rule(lark, field.delimiters, name, schema, strict=name in self._strict)
            for name, schema in self._tools.items()
        }
        objects = self._objects(*field.keys, arguments) if field.keys else None
        found = []
        for trigger, rest in map(_split, ways):
            if objects:
                body = f"{lark.sequence(rest + SPACE)} {objects}"
            else:
                named = {name: rest.replace(NAME, escaped(name)) + SPACE for name in arguments}
                body = either(f"{lark.sequence(named[n])} {arguments[n]}" for n in arguments)
            found.append((trigger, lark.rule(f"{body} {close}")))
        return found

    def _objects(self, name_key: str, arguments_key: str, arguments: dict[str, str]) -> str:
        """The name comes first, since it chooses the schema."""

        def spaced(*words: str) -> str:
            return lexeme("".join(escaped(word) + SPACE for word in words))

        def call(name: str) -> str:
            start = "{", json.dumps(name_key), ":", json.dumps(name), ",", json.dumps(arguments_key)
            return f"{spaced(*start, ':')} {arguments[name]} {_SPACE}"

        members = either(map(call, arguments))
        if not self._form.calls.is_list:
            return self.lark.rule(f'{members} "}}"')
        one = self.lark.rule(f'{members} {_ID}? "}}"')
        more = f"({_SPACE} {spaced(',')} {one})*" * self._parallel
        return self.lark.rule(f'{spaced("[")} {one} {more} {_SPACE} "]"')


def _ways(mark: Mark | None) -> list[str]:
    return [way.regex.strip(SPACE) for way in mark.spellings] if mark else []


def _split(way: str) -> tuple[str, str]:
    end = match.end() if (match := _TRIGGER.match(way)) else 0
    return way[:end], way[end:]
