"""Templates differ in the form of message that they take, and drop in silence what they cannot
read. Trial chats find out what one takes, and real chats are then put in that form."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product, takewhile
from typing import Any, NamedTuple, TypeAlias

from umbel.text import plain_tools
from umbel.text.messages import Message, without_reasoning

Tools: TypeAlias = Sequence[Mapping[str, Any]]


def _said(role: str, content: str = "trial", **rest: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **rest}


def _calls(count: int, content: str = "", **rest: Any) -> list[Message]:
    """A question, a reply with so many calls, and their results."""
    calls, results = [], []
    for n in range(count):
        function = {"name": "trial_call", "arguments": {"trial_key": f"trial_value_{n}"}}
        calls.append({"id": f"call_{n}", "type": "function", "function": function})
        results.append(_said("tool", "trial_result", tool_call_id=f"call_{n}"))
    return [_said("user"), _said("assistant", content, tool_calls=calls, **rest), *results]


_SCHEMA = {"type": "object", "properties": {"trial_key": {"type": "string", "description": "A"}}}
_FUNCTION = {"name": "trial_tool", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION | {"description": "A trial"}}]
_USER, _RULE, _LOOP = _said("user"), _said("system", "trial_rule"), _calls(1)
_GRANITE_3 = "<|tool_call|>"  # its template asks for a list of calls after this, but writes none


class _CallForm(NamedTuple):
    """How a template takes past calls. All False is the form that transformers documents."""

    null_content: bool  # DeepSeek R1's writes the calls only of a message without content
    text_arguments: bool  # it adds them to a string
    short_ids: bool  # Mistral's demand nine letters or digits

    def applied(self, messages: Sequence[Message]) -> Iterator[Message]:
        for given in messages:
            message = dict(given)
            if "tool_call_id" in message:
                message["tool_call_id"] = self._id(message["tool_call_id"])
            if "tool_calls" in message:
                message["tool_calls"] = list(map(self._call, message["tool_calls"]))
                if self.null_content:
                    yield from [_said("assistant", message["content"])] * bool(message["content"])
                    message["content"] = None
            yield message

    def _call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        function = dict(call["function"])
        if self.text_arguments:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        named = {"id": self._id(call.get("id", ""))} if self.short_ids else {}
        return {**call, **named, "function": function}

    def _id(self, given: str) -> str:
        if not self.short_ids or re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


class TemplateDialect:
    def __init__(self, source: str, run: Callable[..., str]) -> None:
        """`run` takes the template's variables."""
        self._source, self._run = source, run

    def render(self, messages: Sequence[Message], tools: Tools = (), **variables: Any) -> str:
        listed = _in_parts(messages) if self._needs_parts else messages
        return self._run(messages=listed, tools=list(tools) or None, **variables)

    def adapted(
        self, messages: Sequence[Message], tools: Tools, *, plain: bool
    ) -> tuple[Sequence[Message], Tools]:
        """What to render. With `plain`, tools get the plain form whatever the template knows."""
        messages = self._with_instructions(messages)
        if not tools and not any("tool_calls" in message for message in messages):
            return messages, ()
        plain = bool(tools) and (plain or not self._lists_tools)
        if plain:
            messages = plain_tools.with_description(messages, tools, has_system=self._has_system)
        elif tools and not self._lists_undescribed_tools:
            tools = [
                {**each, "function": {"description": "", **each["function"]}} for each in tools
            ]
        if not plain and (form := self._call_form):
            return list(form.applied(self._without_losses(messages, form))), tools
        mark = _GRANITE_3 if not plain and _GRANITE_3 in self._source else None
        messages = [plain_tools.with_calls_as_text(message, mark) for message in messages]
        if plain or not (self._lists_tools and "trial_result" in self._trial(_LOOP, _TOOLS)):
            messages = plain_tools.with_results_as_text(messages)
        return messages, () if plain else tools

    @cached_property
    def _lists_tools(self) -> bool:
        return "trial_tool" in self._trial([_USER], _TOOLS)

    @cached_property
    def sample(self) -> str:
        """A chat with each of the usual roles."""
        turns = [_USER, _said("assistant"), _USER]
        return self._trial([_said("system"), *turns]) or self._trial(turns)

    @cached_property
    def sample_with_tools(self) -> str:
        return self._trial(*self.adapted(_LOOP, _TOOLS, plain=False))

    def _with_instructions(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The developer is the system to most templates, and some take only one such message."""
        opening = len(list(takewhile(lambda m: m["role"] in ("system", "developer"), messages)))
        if opening < 2 and all(message["role"] != "developer" for message in messages):
            return messages
        role = "developer" if self._has_developer else "system"
        renamed = [{**m, "role": role} if m["role"] == "developer" else m for m in messages]
        if self._has_later_system:
            return renamed
        moved = {i for i, m in enumerate(messages) if i < opening or m["role"] == "developer"}
        text = "\n\n".join(messages[i]["content"] for i in sorted(moved))
        return [_said("system", text), *(m for i, m in enumerate(messages) if i not in moved)]

    def _without_losses(self, messages: Sequence[Message], form: _CallForm) -> list[Message]:
        def writes(word: str, trial: Sequence[Message]) -> bool:
            return word in self._trial(list(form.applied(trial)), _TOOLS)

        def is_crowded(message: Message) -> bool:  # gpt-oss's refuses the three together
            return all(map(message.get, ("tool_calls", "content", "reasoning_content")))

        kept = list(messages)
        if any(map(is_crowded, kept)) and not writes("trial_value", _calls(1, "a", thinking="b")):
            kept = [without_reasoning(each) if is_crowded(each) else each for each in kept]
        has_several = any(len(each.get("tool_calls", ())) > 1 for each in kept)
        if has_several and not writes("trial_value_1", _calls(2)):
            kept = _one_call_a_turn(kept)
        has_rule = kept[0]["role"] == "system" and kept[-1]["role"] == "tool"
        if has_rule and not writes("trial_rule", [_RULE, *_LOOP]):
            kept = _with_system_in_the_last_question(kept)
        return kept

    @cached_property
    def _call_form(self) -> _CallForm | None:
        """None if it writes no calls."""
        for form in map(_CallForm._make, product((False, True), repeat=len(_CallForm._fields))):
            text = self._trial(list(form.applied(_LOOP)), _TOOLS)
            is_garbled = "{'trial_key'" in text or '\\"trial_value' in text
            if "trial_value" in text and "trial_result" in text and not is_garbled:
                return form
        return None

    @cached_property
    def _lists_undescribed_tools(self) -> bool:
        return "trial_tool" in self._trial([_USER], [{"type": "function", "function": _FUNCTION}])

    @cached_property
    def _has_system(self) -> bool:
        return "trial_rule" in self._trial([_RULE, _USER])

    @cached_property
    def _has_developer(self) -> bool:
        """A template that prints any role would keep it too, so its source must name it."""
        if not re.search("""['"]developer['"]""", self._source):
            return False
        return "trial_rule" in self._trial([_RULE | {"role": "developer"}, _USER])

    @cached_property
    def _has_later_system(self) -> bool:
        text = self._trial([_said("system", "trial_one"), _said("system", "trial_two"), _USER])
        return "trial_one" in text and "trial_two" in text

    @cached_property
    def _needs_parts(self) -> bool:
        """Some multimodal models' templates read only a list of parts, and drop a string."""
        text = "two\nlines"  # a list that is merely printed would have the line break escaped

        def keeps_text(messages: Sequence[Message]) -> bool:
            return text in _or_nothing(lambda: self._run(messages=messages))

        trial = [_said("user", text)]
        return not keeps_text(trial) and keeps_text(_in_parts(trial))

    def _trial(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        return _or_nothing(lambda: self.render(messages, tools))


def _or_nothing(render: Callable[[], str]) -> str:
    try:
        return render()
    except Exception:  # a template is a program, and can raise anything
        return ""


def _in_parts(messages: Sequence[Message]) -> list[Message]:
    return [
        {**each, "content": [{"type": "text", "text": each["content"] or ""}]} for each in messages
    ]


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each call is followed by its own result, as Llama 3 and gpt-oss make them."""
    turns: list[Message] = []
    left = list(reversed(messages))
    while left:
        message = left.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        place = {call.get("id"): number for number, call in enumerate(calls) if "id" in call}
        results: dict[int, list[Message]] = {}
        while left and left[-1]["role"] == "tool":
            number = place.get(left[-1].get("tool_call_id"), min(len(results), len(calls) - 1))
            results.setdefault(number, []).append(left.pop())
        for number, call in enumerate(calls):
            turn = _said("assistant", "") if number else message
            turns += [{**turn, "tool_calls": [call]}, *results.get(number, ())]
    return turns


def _with_system_in_the_last_question(messages: Sequence[Message]) -> list[Message]:
    """Mistral Nemo's template puts it there, but only until a tool's result follows."""
    system, *turns = messages
    for number, turn in reversed(list(enumerate(turns))):
        if turn["role"] == "user":
            turns[number] = {**turn, "content": f"{system['content']}\n\n{turn['content']}"}
            return turns
    return list(messages)
