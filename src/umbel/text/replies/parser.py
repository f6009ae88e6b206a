"""A reply's tokens to its content, reasoning and tool calls, as they come."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, TypeAlias

from umbel.errors import CheckpointError
from umbel.schemas import Schema
from umbel.text.incremental import IncrementalDecoder
from umbel.text.replies.calls import ParsedCall, read_calls
from umbel.text.replies.format import Field, Mark, ReplyFormat
from umbel.text.replies.mark_tokens import STAND_IN

if TYPE_CHECKING:
    import regex

_Found: TypeAlias = "tuple[regex.Match[str], Mark, Field | None]"  # and the field that it leads to
_SEARCH_SECONDS = 2  # a checkpoint's pattern can backtrack for ever
_CUT = "\udfff"  # after a reply that was cut off, so that no pattern takes that for its end


class ReplyParser:
    """`content`, `reasoning` and `calls` only grow, so a stream sends what is new in them.
    A call appears whole, once it is closed. White space beside a mark is dropped."""

    def __init__(
        self,
        form: ReplyFormat,
        prompt: Sequence[int],
        tools: Mapping[str, Schema] | None = None,
        *,
        structured: bool = False,
        skip_special: bool = True,
        continued: str = "",
        healed: int | None = None,
    ) -> None:
        """`tools` has the schema of each that may be called: none under tool_choice "none", one
        under a name. A `structured` answer is held by a constraint, and has no marks in it.
        `continued` is the text of the last message, if the reply goes on from it.
        `healed` is the prompt's last token, if the reply's tokens start by spelling it again."""
        self.form, self.tools = form, tools or {}
        self.content, self.reasoning = "", ""
        self.calls: tuple[ParsedCall, ...] = ()
        self.reasoning_tokens = 0
        self.field: Field | None = None  # the one that is open
        self.has_reasoned, self.has_answered = False, False
        self.opens_text = bool(prompt) and form.tokenizer.opens_text(prompt)
        self._structured, self._skip_special = structured, skip_special
        self._pending = ""  # may be the start of a mark
        self._space = ""  # may turn out to stand before a mark
        self._after_mark = False
        self._opening, self._name, self._body = "", None, ""  # of the open call
        self._watched = self._marks_to_watch()
        self._pending = _tail(form, prompt, continued)
        self._scan(final=True)
        self.content, self.reasoning, self.calls, self._space = "", "", (), ""
        self._decoder = IncrementalDecoder(
            form.tokenizer, prompt, skip_special=skip_special, healed=healed
        )

    def fork(self) -> "ReplyParser":
        twin = object.__new__(ReplyParser)  # `copy` is slow enough to show in a beam search
        twin.__dict__ = self.__dict__ | {"_decoder": copy(self._decoder)}
        return twin

    @property
    def is_reasoning(self) -> bool:
        return self.field is not None and self.field is self.form.reasoning

    def push(self, *tokens: int) -> None:
        stand_ins = self.form.marks.stand_ins
        for token in tokens:
            if token in stand_ins:
                self._pending += self._decoder.flush() + stand_ins[token]
            else:
                self._pending += self._decoder.push(token)
            was_reasoning = self.is_reasoning
            self._scan(final=False)
            self.reasoning_tokens += was_reasoning and self.is_reasoning

    def push_text(self, text: str) -> None:
        """The reply's last text, where that is only part of some tokens."""
        self._decoder.owed = 0
        self.push(*self.form.tokenizer.encode_fragment(text))

    def finish(self, end_token: int | None) -> None:
        """With no end token the reply was cut off, and a call that is still open is dropped."""
        self._pending += self._decoder.flush()
        in_call = self.field is self.form.calls
        end = _CUT if end_token is None else self.form.marks.stand_ins.get(end_token, "")
        self._pending += end * in_call
        self._scan(final=True)
        if self.field is self.form.calls and end_token is not None:
            self._body = self._body.removesuffix(end)
            if not self._close_call():  # only a model that no grammar holds can write this
                self.field = self.form.content
                self._write(self._opening + self._body)
        if self.field is None and not self._after_mark:
            self.content += self._space
        self._space, self.field = "", None

    def closing_token(self) -> int | None:
        """The next token of the mark that closes the reasoning: force it while the budget is spent.
        None outside the reasoning, inside a character, and until a healed token is spelt again."""
        if not self.is_reasoning or self._decoder.owed or copy(self._decoder).flush():
            return None
        assert self.field
        assert self.field.close
        mark = self.field.close.spellings[0].example
        if mark in self._pending:
            return None
        written = max(n for n in range(len(mark)) if self._pending.endswith(mark[:n]))
        if text := STAND_IN.split(mark[written:])[0]:
            return self.form.tokenizer.encode_fragment(text)[0]
        return self.form.marks.tokens[mark[written]]

    def _scan(self, *, final: bool) -> None:
        """Pass on the pending text, up to what may yet become a mark."""
        while found := self._first_mark(final):
            match, mark, field = found
            text = self._pending
            if self._take(match.start()):
                continue  # the answer has begun, so other marks count
            if not final and (match.partial or (mark.can_grow and _may_grow(match, text))):
                return
            if self.field is self.form.calls and not self._close_call():
                if not self._pending:
                    return
                self._take(1)  # it stands in a string
                continue
            self._pending = text[match.end() :]
            self._enter(field, match)
        self._take(len(self._pending))

    def _first_mark(self, final: bool) -> "_Found | None":
        text, found = self._pending, []
        for mark, field in self._watched:
            try:
                match = mark.pattern.search(text, partial=not final, timeout=_SEARCH_SECONDS)
            except TimeoutError:
                raise CheckpointError(
                    "A pattern in the model's response_template is too slow. Repair it, or remove "
                    "it from tokenizer_config.json."
                ) from None
            if match is None or (mark.only_first and text[: match.start()].strip()):
                continue
            # A mark of no text can close a field, or open the reasoning at once.
            is_first = field is not None and field is self.form.reasoning and not self.has_reasoned
            if match[0] or (not match.partial and (self.field or is_first)):
                found.append((match, mark, field))
        return min(found, key=lambda each: (each[0].start(), -each[0].end()), default=None)

    def _take(self, count: int) -> bool:
        """Move so many characters to the open field. True if they begin the answer."""
        text, self._pending = self._pending[:count], self._pending[count:]
        had_answered = self.has_answered
        if self.field is self.form.calls:
            self._body += text
        elif text and (self.field or not self.form.content.open):  # else a header, or a gap
            self._write(text)
        return self.has_answered != had_answered

    def _write(self, text: str) -> None:
        text = self._space + self.form.marks.spell(text, skip_special=self._skip_special)
        text = text.replace(_CUT, "")
        if self._after_mark and not (text := text.lstrip()):
            return
        if not (self.is_reasoning or self.has_answered) and text.strip():
            self.has_answered = True
            self._watched = self._marks_to_watch()
        shown = text.rstrip() if self._watched else text
        self._space = text[len(shown) :]
        if self.is_reasoning:
            self.reasoning += "\n" * (self._after_mark and bool(self.reasoning)) + shown
        else:
            self.content += "\n" * (self._after_mark and bool(self.content)) + shown
        self._after_mark = False

    def _close_call(self) -> bool:
        calls = read_calls(self.form, self._name, self._body, self.tools)
        self.calls += tuple(calls)
        return bool(calls)

    def _enter(self, field: Field | None, match: "regex.Match[str]") -> None:
        self.field, self._space, self._after_mark = field, "", True
        self._opening, self._name, self._body = match[0], match.groupdict().get("name"), ""
        self.has_reasoned |= self.is_reasoning
        self._watched = self._marks_to_watch()

    def _marks_to_watch(self) -> list[tuple[Mark, Field | None]]:
        form = self.form
        if self.field:
            return [(self.field.close, None)] if self.field.close else []
        if self._structured and self.has_answered and not form.content.open:
            return []
        marks: list[tuple[Mark | None, Field | None]] = [(form.content.open, form.content)]
        if not form.content.open:
            marks = [(form.content.close, None)]
        if self.tools and not (form.calls.open.only_first and self.has_answered):
            marks.append((form.calls.open, form.calls))
        if form.reasoning and (opening := form.reasoning.open):
            # An answer may well speak of <think>, but has no use for a special token.
            is_special = not form.marks.special.isdisjoint(opening.pattern.pattern)
            if is_special or not (self.has_reasoned or self.has_answered):
                marks.append((opening, form.reasoning))
        return [(mark, field) for mark, field in marks if mark]


def _may_grow(match: "regex.Match[str]", text: str) -> bool:
    """Whether it reaches the end, and not with a token. `$` also matches before a last newline."""
    return text[match.end() :] in ("", "\n") and not STAND_IN.match(match[0][-1:])


def _tail(form: ReplyFormat, prompt: Sequence[int], continued: str) -> str:
    """What the prompt has of the reply: a template may open the reasoning, or close it."""
    stand_ins, count = form.marks.stand_ins, 32
    while True:
        decoder = IncrementalDecoder(form.tokenizer, prompt[:-count])
        text = "".join(stand_ins.get(token) or decoder.push(token) for token in prompt[-count:])
        if form.anchor and (anchors := list(form.anchor.pattern.finditer(text))):
            return text[anchors[-1].end() :]
        if not form.anchor or count >= len(prompt):
            break
        count *= 8
    if continued:
        return form.marks.in_text(continued)
    # Nothing shows where the turn began, so only marks at the very end are the template's.
    if not (form.reasoning and form.reasoning.open and form.reasoning.close):
        return ""
    opening = form.reasoning.open.spellings[0].example
    closing = form.reasoning.close.spellings[0].example
    text = text.rstrip()
    if text.endswith(closing.strip()):
        return opening + closing
    return opening if text.endswith(opening.strip()) else ""
