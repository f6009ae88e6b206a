"""The chat templates that llama.cpp collects, against transformers."""

import json
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks import install
from tests.support import chats
from tests.support.chats import LOOP, TOOLS, said, text_of
from umbel import OptionError
from umbel.text.replies.format import ReplyFormat

pytestmark = pytest.mark.large

FAMILIES = (
    *("Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "Qwen3-Coder"),
    *("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "meta-llama-Llama-3.1-8B-Instruct"),
    *("meta-llama-Llama-3.2-3B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"),
    *("Mistral-Small-3.2-24B-Instruct-2506", "mistralai-Ministral-3-14B-Reasoning-2512"),
    *("ibm-granite-granite-4.0", "google-gemma-4-31B-it", "openai-gpt-oss-120b"),
)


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
    (call,) = calling["tool_calls"]
    function = call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
    documented = calling | {"content": "", "tool_calls": [call | {"function": function}]}
    switch = {"enable_thinking": False} if effort else {}
    expected = theirs(sources[name], [ask, documented, result], tools=TOOLS, **switch)
    template = chats.template(sources[name])
    assert text_of(template, LOOP, tools=TOOLS, reasoning_effort=effort) == expected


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
