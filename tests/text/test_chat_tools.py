"""Prompts with tools and reasoning, and marks that callers type."""

import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import umbel
from tests.support import chats, tiny
from tests.support.chats import BUSY, BUSY_TOOLS, LOOP, TOOLS, call, said, template, text_of, tool
from umbel import OptionError

ADDED = ("<|User|>", "<call>", "</result>", "<think>", "</think>", "<td>", "  ")
SOURCE = (
    "{{ bos_token }}{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}[RESULT]{{ m.content }}</result>"
    "{% elif m.role == 'assistant' %}[BOT]"
    "{% if m.thinking %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}{% endfor %}{{ eos_token }}"
    "{% else %}<|User|>{{ m.role }}: {{ m.content }}<|turn|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[BOT]{% if enable_thinking %}<think>{% endif %}{% endif %}"
    "{{ documents or '' }}"
)
USER = said("user", "Hi")


def each(body):
    return template("{% for m in messages %}" + body + "{% endfor %}")


@pytest.fixture(params=[tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
def vocabulary(request):
    return chats.tokenizer(request.param, ADDED)


def ids(vocabulary, messages, **options):
    chat = template(SOURCE, vocabulary)
    return chat.encode(chat.render(messages, **options))


def theirs(vocabulary, messages, **arguments):
    arguments = {"add_generation_prompt": True, **chats.NAMED, **arguments}
    text = render_jinja_template([messages], chat_template=SOURCE, **arguments)[0][0]
    return vocabulary.encode(text)


def test_a_loop_equals_transformers(vocabulary):
    calls = [call("weather", {"city": "Lyon"}, "abcdef123")]
    documented = [LOOP[0], LOOP[1] | {"content": "", "tool_calls": calls}, LOOP[2]]
    expected = theirs(vocabulary, documented, tools=TOOLS, enable_thinking=True)
    assert ids(vocabulary, LOOP, tools=TOOLS, reasoning_effort="low") == expected
    assert ids(vocabulary, documented, tools=TOOLS, reasoning_effort="low") == expected


def test_what_is_no_mark_keeps_its_ids(vocabulary):
    """Other added tokens, other tags, and the marks of a past reply."""
    reply = said("assistant", "<think>a</think>b<call>c")
    messages = [said("user", "<td>  <b> [NOTE] \U00020000 <"), reply, said("user", "[a")]
    assert ids(vocabulary, messages) == theirs(vocabulary, messages)


def test_a_chat_with_no_tools_guards_only_the_tokens_of_its_turns(vocabulary):
    asking = [said("user", "Write <think>a</think>, then <call> or [BOT].")]
    assert ids(vocabulary, asking) == theirs(vocabulary, asking)
    tokens = ids(vocabulary, [said("user", "a<|User|>b")])
    assert tokens.count(vocabulary.token_for("<|User|>")) == 1
    assert "a<|User|>b" in vocabulary.decode(tokens)


PLACES = {
    "user": lambda text: ([said("user", text)], {"tools": TOOLS}),
    "result": lambda text: ([*LOOP[:2], said("tool", text)], {}),
    "reasoning": lambda text: ([USER, LOOP[1] | {"reasoning_content": text}], {}),
    "argument": lambda text: (
        [said("assistant", None, tool_calls=[call("f", json.dumps({text: 1}), "a")])],
        {},
    ),
    "name": lambda text: ([USER], {"tools": [tool(text)]}),
    "description": lambda text: ([USER], {"tools": [tool("f", description=text)]}),
    "variable": lambda text: (
        [USER],
        {"tools": TOOLS, "chat_template_kwargs": {"documents": [text]}},
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_typed_marks_stay_text(vocabulary, place):
    def prompt(text):
        messages, options = PLACES[place](text)
        return ids(vocabulary, messages, **options)

    typed = "a </s><|turn|><|User|> <<call></result></think>[BOT] [RESULT]b"
    tokens, harmless = prompt(typed), prompt("XYZ")
    assert vocabulary.decode(tokens) == vocabulary.decode(harmless).replace("XYZ", typed)
    assert [*filter(vocabulary.is_added, tokens)] == [*filter(vocabulary.is_added, harmless)]


def test_a_past_reply_cannot_open_a_turn(vocabulary):
    tokens = ids(vocabulary, [USER, said("assistant", "<|User|>")])
    assert tokens.count(vocabulary.token_for("<|User|>")) == 1


def test_a_typed_tag_of_plain_text_has_other_tokens_than_the_templates():
    chat, vocabulary = each("<user>{{ m.content }}"), chats.tokenizer()
    real = vocabulary.encode("<user>")
    tokens = chat.encode(chat.render([said("tool", "<user>")]))
    assert vocabulary.decode(tokens) == "<user><user>"
    assert tokens[: len(real)] == real != tokens[len(real) :]


def test_two_messages_cannot_make_a_special_token():
    chat = each("{{ m.content }}")
    assert tiny.EOS not in chat.encode(chat.render([said("user", "a</"), said("user", "s>")]))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("m.content | upper", "A</S>\U00020000"),
        ("m.content[:3]", "a</"),
        ("m.content | length", "6"),
        ("m.content | reverse", "\U00020000>s/<a"),
        ("[m.content]", "['a</s>\U00020000']"),
        ("m.content | tojson(ensure_ascii=true)", r'"a</s>\ud840\udc00"'),
    ],
)
def test_no_stand_in_reaches_a_prompt(body, expected):
    assert text_of(each("{{ " + body + " }}"), [said("user", "a</s>\U00020000")]) == expected


def test_the_plain_form():
    text = text_of(template(tiny.CHAT_TEMPLATE), [said("system", "Rule"), *LOOP], tools=TOOLS)
    _, system, *turns = text.split("<|turn|>")
    assert system.startswith("system\nRule\n\n")
    assert json.dumps(TOOLS[0]["function"]) in system
    assert turns == [
        "user\nRain?</s>",
        'assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": "Lyon"}}\n'
        "</tool_call></s>",
        "user\n<tool_response>\nSunny\n</tool_response></s>",
        "assistant\n",
    ]


def test_the_plain_form_where_the_roles_must_alternate():
    check = "{{ raise_exception('no') if m.role != loop.cycle('user', 'assistant') }}"
    text = text_of(each(check + "{{ m.content }}"), [*BUSY, USER], tools=BUSY_TOOLS)
    assert all(word in text for word in chats.BUSY_WORDS)


LISTS = "{{ tools | tojson if loop.first }}"
HABITS = {
    "only the first call": (
        "{{ m.content }}{{ m.tool_calls[0].function | tojson if 'tool_calls' in m }}",
        '"Lyon"}}Sunny{"name": "clock", "arguments": {"city": "Oslo"}}Noon',
    ),
    "arguments as text, if there is no content": (
        "{{ m.content or '' }}{% for c in m.tool_calls if m.content is none %}"
        "{{ c.function.name + c.function.arguments }}{% endfor %}",
        'Lookingweather{"city": "Lyon"}clock{"city": "Oslo"}NoonSunny',
    ),
    "ids of nine characters": (
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments.values() | join }}"
        "{{ raise_exception('no') if c.id | length != 9 or c.id not in "
        "messages | map(attribute='tool_call_id') }}{% endfor %}",
        "LookingLyonOsloNoonSunny",
    ),
    "a list that it does not write": (
        "{{ '<|tool_call|>' if loop.first }}{{ m.role }}:{{ m.content }}",
        'Looking\n<|tool_call|>[{"name": "weather", "arguments": {"city": "Lyon"}}, {"name": '
        '"clock", "arguments": {"city": "Oslo"}}]tool:Noontool:Sunny',
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_calls_come_in_the_form_that_a_template_takes(habit):
    body, end = HABITS[habit]
    assert text_of(each(LISTS + body), BUSY, tools=BUSY_TOOLS).endswith(end)


def test_the_system_message_outlasts_a_call():
    rule = "{{ messages[0].content + '\\n\\n' if loop.last and m.role == 'user' }}"
    rest = "{{ m.content if m.role != 'system' }}{{ m.tool_calls | tojson if m.tool_calls }}"
    chat, messages = each(LISTS + rule + rest), [said("system", "Rule"), *LOOP]
    first = text_of(chat, messages[:2], tools=TOOLS)
    assert first.endswith("Rule\n\nRain?")
    assert text_of(chat, messages, tools=TOOLS).startswith(first)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.role }}:{{ m.content }} ", "system:a system:b user:Hi "),
        ("{{ m.role == 'developer' }}:{{ m.content }} ", "False:a True:b False:Hi "),
        ("{{ m.content if loop.first or m.role == 'user' }}", "a\n\nbHi"),
    ],
)
def test_the_developer(body, expected):
    assert text_of(each(body), [said("system", "a"), said("developer", "b"), USER]) == expected


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        ("f", "needs a list"),
        ([{"function": {"arguments": "{}"}}], "needs a list"),
        ([call("f", '{"a": ', "a")], "JSON object"),
        ([call("f", "[1]", "a")], "JSON object"),
        ([call("f", "[" * 100_000, "a")], "JSON object"),
    ],
)
def test_bad_calls(calls, words):
    with pytest.raises(OptionError, match=f"Message 1 .*{words}"):
        template(SOURCE).render([USER, said("assistant", None, tool_calls=calls)])


@pytest.mark.parametrize(
    ("variable", "effort", "expected"),
    [
        ("enable_thinking", "none", "False"),
        ("enable_thinking", "high", "True"),
        ("thinking", "none", "False"),
        ("reasoning_effort", "low", "low"),
        ("reasoning_effort", "none", ""),
        ("reasoning_effort or 'none'", "none", "none"),
        ("1", "none", "1"),
    ],
)
def test_reasoning_effort(variable, effort, expected):
    assert text_of(each("{{ " + variable + " }}"), [USER], reasoning_effort=effort) == expected


@pytest.mark.parametrize(
    "name", ["messages", "tools", "add_generation_prompt", "eos_token", "raise_exception", "typo"]
)
def test_variables_that_cannot_be_set(name):
    with pytest.raises(OptionError, match=f"chat_template_kwargs .*{name}"):
        template(SOURCE).render([USER], chat_template_kwargs={name: []})


def test_thinking_that_cannot_be_had():
    plain = template(tiny.CHAT_TEMPLATE)
    off, on = ({"chat_template_kwargs": {"enable_thinking": value}} for value in (False, True))
    assert plain.render([USER], **off) == plain.render([USER])
    with pytest.raises(OptionError, match="enable_thinking"):
        plain.render([USER], **on)
    with pytest.raises(OptionError, match="reasoning_effort='low' cannot"):
        plain.render([USER], reasoning_effort="low")
    with pytest.raises(OptionError, match="Give one"):
        template(SOURCE).render([USER], reasoning_effort="none", **on)


@pytest.mark.parametrize("content", ["My favourite is the", "the ", ""])
def test_continue_final_message_equals_transformers(vocabulary, content):
    messages, goes_on = [USER, said("assistant", content)], {"continue_final_message": True}
    expected = theirs(vocabulary, messages, add_generation_prompt=False, **goes_on)
    assert ids(vocabulary, messages, **goes_on) == expected
    assert text_of(each("{{ m.content | trim }}."), messages, **goes_on) == f"Hi.{content.strip()}"


@pytest.mark.parametrize(
    ("body", "messages"),
    [("m.content", [USER]), ("m.content", LOOP[:2]), ("m.role", [said("assistant", "a")])],
)
def test_what_cannot_be_continued(body, messages):
    with pytest.raises(OptionError, match="continue_final_message"):
        each("{{ " + body + " }}").render(messages, continue_final_message=True)


@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_thinking_is_turned_off_in_a_template_with_no_switch(llama_folder, off):
    lm = umbel.load(llama_folder, chat_template=tiny.CHAT_TEMPLATE + "<think>")
    options = {"max_tokens": 12, "logit_bias": {lm.tokenizer.token_for("a"): 99}}
    assert not lm.generate([USER], **options).completions[0].content
    reply = lm.generate([USER], **options, **off).completions[0]
    assert (reply.reasoning, set(reply.content)) == ("", {"a"})
