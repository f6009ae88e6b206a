"""The chat templates that llama.cpp collects, against transformers."""

import re
from itertools import takewhile

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks import install
from tests.support import chats, reply_formats
from tests.support.chats import LOOP, TOOLS, call, said, text_of
from tests.text.test_reply_parser import parts
from umbel import OptionError
from umbel.text.replies.format import ReplyFormat
from umbel.text.replies.grammar import reply_grammar
from umbel.text.replies.parser import ReplyParser

pytestmark = pytest.mark.large

# Each template, and the small one of its kind.
FAMILIES = {
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "ibm-granite-granite-4.0": "granite3",
    "Qwen3.5-4B": "qwen3.5",
    "Qwen3-Coder": "qwen3.5",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-nemo",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "google-gemma-4-31B-it": "gemma4",
    "openai-gpt-oss-120b": "gpt-oss",
}


@pytest.fixture(scope="module")
def sources():
    paths = sorted(install.gguf_converter().parent.glob("models/templates/*.jinja"))
    chatting = (path for path in paths if not re.search("tts|ASR|translate", path.name))
    return {path.stem: path.read_text(encoding="utf-8") for path in chatting}


def theirs(source, messages, **arguments):
    arguments = {"add_generation_prompt": True, **chats.NAMED} | arguments
    return render_jinja_template([messages], chat_template=source, **arguments)[0][0]


def test_ordinary_and_continued_chats_equal_transformers(sources):
    turns = [said("user", "a <b> [1"), said("assistant", "<think>x</think> y"), said("user", "z")]
    compared = 0
    for name, source in sources.items():
        template = chats.template(source)
        for messages in (
            turns,
            [said("system", "Be brief."), *turns],
            [*turns, said("assistant", "A ")],
        ):
            goes_on = {"continue_final_message": messages[-1]["role"] == "assistant"}
            opens = not goes_on["continue_final_message"]
            try:
                expected = theirs(source, messages, add_generation_prompt=opens, **goes_on)
            except Exception:
                continue
            assert text_of(template, messages, **goes_on) == expected, name
            compared += 1
    assert compared > 2.5 * len(sources)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("effort", [None, "none"])
def test_a_loop_of_tools_equals_transformers(sources, name, effort):
    ask, calling, result = LOOP
    documented = calling | {
        "content": "",
        "tool_calls": [call("weather", {"city": "Lyon"}, "abcdef123")],
    }
    switch = {"enable_thinking": False} if effort else {}
    expected = theirs(sources[name], [ask, documented, result], tools=TOOLS, **switch)
    template = chats.template(sources[name])
    assert text_of(template, LOOP, tools=TOOLS, reasoning_effort=effort) == expected


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("vocabulary", reply_formats.VOCABULARIES)
def test_what_a_template_writes_is_allowed_and_parses_back(sources, name, vocabulary):
    family, source = reply_formats.FAMILIES[FAMILIES[name]], sources[name]
    lm, tools = reply_formats.Model(family, vocabulary, source), reply_formats.TOOLS
    described = [{"name": n, "description": "A", "parameters": s} for n, s in tools.items()]
    options = {"tools": [{"type": "function", "function": each} for each in described]}
    options |= {"enable_thinking": True}
    made = [
        ("get-weather", {"city": 'O"s\nlo é', "days": 2, "exact": True}),
        ("maps.route", {"stops": [{"at": 0.5, "name": "a"}]}),
    ][: family.most_calls]
    calls = [call(*each, f"abcdef12{number}") for number, each in enumerate(made)]
    thought = {"reasoning_content": "Hm.", "thinking": "Hm."}
    prompt = theirs(source, LOOP[:1], **options)
    for content, expected, fields in ("Yes.", [], {}), ("", made, {"tool_calls": calls}):
        messages = [LOOP[0], said("assistant", content, **thought, **fields)]
        whole = theirs(source, messages, add_generation_prompt=False, **options)
        assert whole.startswith(prompt)
        tokens = lm.cut(whole.removeprefix(prompt).removesuffix("<|end|>"))
        tokens = list(takewhile(lambda token: token not in lm.ends, tokens))
        parser = ReplyParser(lm.form, lm.cut(prompt), tools)
        matcher = lm.compiler.matcher("tools", reply_grammar(parser, lm.ends))
        for token in tokens:
            matcher.push(token)
        assert matcher.valid
        lm.parsed([*tokens, lm.ends[-1]], parser)
        assert parts(parser) == ("Hm." * ("Hm." in whole), content, expected)


@pytest.mark.parametrize("plain", [False, True])
def test_no_template_loses_a_part_of_what_clients_send(sources, plain):
    faults = {}
    for name, source in sources.items():
        if re.search("K2-Horizon|firefunction" + "|tool_use" * plain, name):
            continue  # they fail on an ordinary chat too
        try:
            text = text_of(
                chats.template(source), chats.BUSY, tools=chats.BUSY_TOOLS, plain_tools=plain
            )
        except OptionError as error:
            faults[name] = str(error)
        else:
            if lost := [word for word in chats.BUSY_WORDS if word not in text]:
                faults[name] = lost
    assert not faults


def test_a_template_whose_own_calls_are_parsed_is_not_asked_for_the_plain_form(sources):
    for name, source in sources.items():
        if not ReplyFormat(chats.tokenizer(), source).is_plain:
            text = text_of(chats.template(source), LOOP[:1], tools=TOOLS)
            assert "You can call these tools" not in text, name
