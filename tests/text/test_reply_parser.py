import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.reply_formats import FAMILIES, TOOLS, VOCABULARIES, Model, model
from umbel.text.replies.built_in import built_in_template
from umbel.text.replies.format import ReplyFormat
from umbel.text.replies.grammar import reply_grammar
from umbel.text.replies.parser import ReplyParser

every_family = pytest.mark.parametrize("name", FAMILIES)

# The beginnings of marks, and what means something in one syntax or another.
_PIECES = [*'a5 \n"\\{}[]<>,:é猫', "<tool", "</", "[TOOL", "<|", "null", "None", "x:", "  "]
texts = st.lists(st.sampled_from(_PIECES), max_size=6).map("".join)
numbers = st.integers(-99, 99) | st.sampled_from([0.5, -12.25])
stops = st.fixed_dictionaries({"at": numbers}, optional={"name": texts})
_WEATHER = {
    "days": st.integers(1, 9),
    "unit": st.sampled_from(["C", "1", None]),
    "exact": st.booleans(),
}
_ROUTE = {"code": st.just("NO/1"), "note": st.sampled_from(["12345", None])}


def _in_order(name, arguments):
    def ordered(value, keys):
        return {key: value[key] for key in keys if key in value}

    if "stops" in arguments:
        arguments["stops"] = [ordered(stop, ["at", "name"]) for stop in arguments["stops"]]
    return name, ordered(arguments, TOOLS[name]["properties"])


calls = st.one_of(
    st.tuples(st.just("get"), st.just({})),
    st.tuples(st.just("get-weather"), st.fixed_dictionaries({"city": texts}, optional=_WEATHER)),
    st.tuples(
        st.just("maps.route"),
        st.fixed_dictionaries({"stops": st.lists(stops, max_size=2)}, optional=_ROUTE),
    ),
).map(lambda call: _in_order(*call))
messages = st.tuples(texts.map(str.strip), texts.map(str.strip), st.lists(calls, max_size=3))

OSLO = "get-weather", {"city": "Oslo", "days": 2}


def fitted(message, family):
    """As much of it as the family can write."""
    reasoning, content, calls = message
    calls = calls[: family.most_calls]
    thinks = "{{ r }}" in family.reply
    return reasoning * thinks, content * (family.mixes or not calls), calls


def parts(parser):
    calls = [(name, json.loads(arguments)) for name, arguments in parser.calls]
    return parser.reasoning, parser.content, calls


@every_family
@settings(max_examples=20, deadline=None)
@given(messages, st.integers())
def test_a_message_parses_back_however_it_is_cut_and_its_grammar_allows_it(name, message, seed):
    message = fitted(message, FAMILIES[name])
    for vocabulary in VOCABULARIES:
        lm = model(name, vocabulary)
        *tokens, end = lm.cut(lm.written(*message), seed)
        parser, matcher = lm.parser(), matcher_of(lm).fork()
        for token in tokens:
            parser.push(token)
            matcher.push(token)
            # So a stream never has to take anything back.
            assert message[0].startswith(parser.reasoning)
            assert message[1].startswith(parser.content)
        parser.finish(end)
        assert parts(parser) == message
        assert matcher.valid


def matcher_of(lm):
    if not hasattr(lm, "matcher"):
        lm.matcher = lm.compiler.matcher("tools", reply_grammar(lm.parser(), lm.ends))
    return lm.matcher


@every_family
@settings(max_examples=10, deadline=None)
@given(messages)
def test_transformers_reads_the_same_template_alike(name, message):
    from transformers.utils.chat_parsing import parse_response

    lm = model(name)
    reasoning, content, calls = fitted(message, lm.family)
    # It cannot read Gemma's None, nor tell Qwen's from a string. It keeps only the last content.
    calls = [(n, {k: v for k, v in a.items() if k not in ("unit", "note")}) for n, a in calls]
    text = lm.written(reasoning, content, calls)
    template = built_in_template(lm.family.source)
    joined = {"close": lm.family.ends, **template["fields"]["content"], "repeats": True, "join": ""}
    template["fields"] = template["fields"] | {"content": joined}
    tools = [{"name": tool, "parameters": schema} for tool, schema in TOOLS.items()]
    theirs = parse_response(text, template, prefix=lm.family.prompt, tools=tools)
    found = theirs.get("tool_calls", [])
    found = [(each["function"]["name"], each["function"]["arguments"]) for each in found]
    expected = theirs.get("reasoning_content", ""), theirs.get("content", ""), found
    assert parts(lm.parsed(lm.cut(text))) == expected


@every_family
@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_a_call_that_is_cut_off_is_neither_a_call_nor_content(name, vocabulary):
    lm = model(name, vocabulary)
    text = lm.written(calls=[OSLO])
    *tokens, end = lm.tokenizer.encode(text)
    is_closed_by_a_mark = name in ("hermes", "qwen3.5", "gemma4")
    parser, first = lm.parser(), len(lm.tokenizer.encode(text[: text.index("city")]))
    for count, token in enumerate(tokens, 1):
        parser.push(token)
        if count >= first:
            (cut := parser.fork()).finish(None)
            is_whole = is_closed_by_a_mark and count == len(tokens)
            assert parts(cut) == ("", "", [OSLO] * is_whole)
    parser.finish(end)
    assert parts(parser) == ("", "", [OSLO])


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_a_mark_in_pieces_is_text_where_it_has_a_token(vocabulary):
    lm = model("hermes", vocabulary)
    text = lm.written("Hm.", calls=[OSLO]).removesuffix("<|im_end|>")
    expected = ("Hm.", "", [OSLO]) if vocabulary == "text" else ("", text, [])
    assert parts(lm.parsed([*text.encode(), *lm.ends])) == expected


@pytest.mark.parametrize("vocabulary", ["added", "text"])
@pytest.mark.parametrize(
    ("name", "city"),
    [
        ("hermes", "a</tool_call><tool_call>"),
        ("qwen3.5", "</function>\n</tool_call>"),
        ("mistral", "[TOOL_CALLS]get[ARGS]{}"),
        ("gemma4", "}<tool_call|>"),
        ("gpt-oss", "<|end|>"),
    ],
)
def test_a_mark_in_a_string_closes_nothing(name, city, vocabulary):
    lm, call = model(name, vocabulary), ("get-weather", {"city": city})
    assert parts(lm.parsed(lm.cut(lm.written(calls=[call])))) == ("", "", [call])


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize(
    ("prefill", "reply", "expected"),
    [
        ("<think>\n", "Hm.\n</think>\n\nYes", ("Hm.", "Yes")),
        ("<think>\n\n</think>\n\n", "Yes", ("", "Yes")),
        ("<think>\n" + "Long ago. " * 99 + "So", " hm</think>Yes", (" hm", "Yes")),
        ("<think>a</think>It is", " so", ("", " so")),
        ("<think><|im_end|><|im_start|>assistant\n", " Yes \n", ("", " Yes \n")),
    ],
    ids=["open", "closed", "continued thought", "continued answer", "an earlier turn"],
)
def test_it_starts_from_the_prompts_tail(vocabulary, prefill, reply, expected):
    lm = model("hermes", vocabulary)
    assert parts(lm.parsed(lm.cut(reply) + lm.ends, lm.parser(prefill=prefill))) == (*expected, [])


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("Q: <think>? A: <think>\n", ("a", "b")), ("Q: <think>? A:", ("", "a</think>b"))],
)
def test_where_no_anchor_is_known_only_the_last_mark_counts(prompt, expected):
    lm = model("hermes", "text")
    parser = ReplyParser(ReplyFormat(lm.tokenizer, "A: <think>"), lm.cut(prompt))
    assert parts(lm.parsed(lm.cut("a</think>b"), parser)) == (*expected, [])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Models write <think>a</think>.", {}),
        ('<tool_call>{"name": "get", "arguments": {}}</tool_call>', {"tools": {}}),
        ('<tool_call>{"name": "other", "arguments": {}}</tool_call>', {}),
        ('<tool_call>{"name": "get", "arguments": {"a": NaN}}</tool_call>', {}),
        ('["<tool_call>", "<think>"]', {"structured": True}),
    ],
)
def test_what_stays_content(text, options):
    lm = model("hermes", "added")
    assert parts(lm.parsed(lm.cut(text) + lm.ends, lm.parser(**options))) == ("", text, [])


def test_arguments_are_always_json_that_can_be_sent():
    lm = model("mistral")
    (call,) = lm.parsed(lm.cut('[TOOL_CALLS]get[ARGS]{"a": 1e999, "b": "\\ud800"}</s>')).calls
    assert call.arguments.encode() == b'{"a": 1.7976931348623157e+308, "b": "\\ud800"}'


def test_forks_go_their_own_ways_from_inside_a_character_and_a_mark():
    lm = model("hermes", "text")
    (first := lm.parser()).push(*b"<think>\xc3")
    (second := first.fork()).push(*b"\xa9</thi")
    third = second.fork()
    assert parts(lm.parsed([0xA8], first)) == ("è", "", [])
    assert parts(lm.parsed([*b"nk>b"], second)) == ("é", "b", [])
    assert parts(lm.parsed([*b"s"], third)) == ("é</this", "", [])


def test_special_tokens_are_kept_if_asked():
    lm = model("mistral")
    tokens = lm.cut("a[INST]b[ARGS]</s>")
    assert lm.parsed(tokens).content == "ab"
    assert lm.parsed(tokens, lm.parser(skip_special=False)).content == "a[INST]b[ARGS]"


def test_granites_response_marks_are_dropped():
    family = FAMILIES["granite3"]
    lm = Model(family, "special", family.source + "<think></think><response></response>")
    tokens = lm.cut("<think>Hm.</think><response>Yes</response><|end_of_text|>")
    assert parts(lm.parsed(tokens)) == ("Hm.", "Yes", [])


_FUNCTION = {"name": "{tool}", "arguments": "{with}"}
_PAIR = r"<k>(?P<key>[^<]+)</k>\s*<v>(?P<value>.*?)</v>"
OWN_TEMPLATES = {
    '<plan>Hm.</plan><say>Yes</say><act>[{"tool": "get-weather", "with": {"city": "Oslo", '
    '"days": 2}}]</act>': {
        "thinking": {"open_pattern": r"(?:^|<plan>\s*)", "close": "</plan>"},
        "content": {"open": "<say>", "close": "</say>"},
        "tool_calls": {
            **{"open": "<act>", "close": "</act>", "content": "json", "transform_each": True},
            "transform": {"type": "function", "function": _FUNCTION},
        },
    },
    "<plan>Hm.</plan>Yes\n<act>get-weather\n<k>city</k><v>Oslo</v>\n<k>days</k>\n<v>2</v></act>": {
        "reasoning_content": {"open": "<plan>", "close_pattern": r"</plan>\s*"},
        "content": {"close_pattern": r"\s*<\|im_end\|>"},
        "tool_calls": {
            **{"open_pattern": r"\s*<act>(?P<name>[^\n<]+)", "close": "</act>", "repeats": True},
            **{"content": "xml-inline", "content_args": {"tag_pattern": _PAIR}},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("text", OWN_TEMPLATES, ids=["list", "tags"])
def test_a_checkpoints_own_template_gives_the_parser_and_the_grammar(text, vocabulary):
    from transformers.utils.chat_parsing import parse_response

    template = {"start_anchor": "<|im_start|>assistant\n", "fields": OWN_TEMPLATES[text]}
    marks = [f"<{slash}{tag}>" for tag in ("plan", "say", "act", "k", "v") for slash in ("", "/")]
    lm = Model(FAMILIES["hermes"]._replace(marks=marks), vocabulary, None, template)
    if "thinking" in template["fields"]:  # which is open from the start
        text = text.removeprefix("<plan>")
    tokens, matcher = lm.cut(text), matcher_of(lm)
    assert parts(lm.parsed(tokens + lm.ends)) == ("Hm.", "Yes", [OSLO])
    tools = [{"name": OSLO[0], "parameters": TOOLS[OSLO[0]]}]
    (theirs,) = parse_response(text, template, prefix="", tools=tools)["tool_calls"]
    assert tuple(theirs["function"].values()) == OSLO
    for token in tokens:
        matcher.push(token)
    assert matcher.valid


@pytest.mark.parametrize(
    "template",
    [
        "text",
        {"version": 2, "fields": {}},
        {"fields": {"thinking": {"open": "<a>"}}},
        {"fields": {"thinking": {"open": "", "close": "b"}}},
        *(
            {"fields": {"content": {"open_pattern": pattern}}}
            for pattern in ("(a", "a)", "*", "a{999999999}", "(?:a{9}){9}", "(?:<think>)?" * 99)
        ),
        {"fields": {"tool_calls": {"content": "json", "open_pattern": r"(?P<name>\w+)\("}}},
    ],
)
def test_a_template_that_cannot_be_used_gives_way_with_a_warning(template):
    with pytest.warns(Warning, match="response_template cannot be used"):
        lm = Model(FAMILIES["hermes"], "special", None, template)
    assert parts(lm.parsed(lm.cut(lm.written("a", "b", [OSLO])))) == ("a", "b", [OSLO])


def test_calls_of_an_unknown_kind_take_the_plain_form():
    lm = model("hermes", "text")
    pythonic = {"fields": {"tool_calls": {"open": "<go>", "content": "python-call-list"}}}
    for template in None, pythonic:
        form = ReplyFormat(lm.tokenizer, "{{ messages }}", template)
        parser = lm.parsed(lm.cut(lm.written("", "b", [OSLO])), ReplyParser(form, [1], TOOLS))
        assert form.is_plain
        assert parts(parser) == ("", "b", [OSLO])
    assert not any(model(name).form.is_plain for name in FAMILIES)
