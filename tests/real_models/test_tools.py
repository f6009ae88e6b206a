"""The official client's loop of tools, and faults that chats once had, on a real model."""

import json

import pydantic
import pytest

from tests.server.serving import in_thread

pytestmark = pytest.mark.hub

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "parameters": CITY}
# A model of this size would rather guess the weather, so it is told when to call.
SETTINGS = {"model": "any", "temperature": 0, "parallel_tool_calls": False}
PAGE = 32  # tokens


@pytest.fixture(scope="module")
def client(smol):
    with in_thread(smol) as site:
        yield site.client


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_of_chat_completions(client, stream):
    def ask(**fields):
        fields |= SETTINGS | {"tools": [{"type": "function", "function": FUNCTION}]}
        if not stream:
            return client.chat.completions.create(**fields)
        usage = {"include_usage": True}
        with client.chat.completions.stream(**fields, stream_options=usage) as events:
            return events.until_done().current_completion_snapshot

    first = ask(messages=[QUESTION], tool_choice="required", max_tokens=60)
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}

    result = {"role": "tool", "tool_call_id": call.id, "content": "Fog"}
    second = ask(messages=[QUESTION, choice.message, result], tool_choice="none", max_tokens=6)
    assert second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - PAGE


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_of_responses(client, stream):
    def ask(**fields):
        fields |= SETTINGS | {"tools": [{"type": "function", **FUNCTION}]}
        if not stream:
            return client.responses.create(**fields)
        return list(client.responses.create(**fields, stream=True))[-1].response

    first = ask(input=[QUESTION], tool_choice="required", max_output_tokens=60)
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Fog"}
    second = ask(input=[QUESTION, call, result], tool_choice="none", max_output_tokens=6)
    assert second.output_text
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - PAGE


def test_a_last_message_is_continued(smol):
    asked = [{"role": "user", "content": "Name an animal."}]
    begun = [*asked, {"role": "assistant", "content": "My favourite is the"}]
    out = smol.generate(begun, continue_final_message=True, max_tokens=2)
    assert smol.tokenizer.decode(out.prompt_tokens).endswith("assistant\nMy favourite is the")
    assert out.completions[0].content.startswith(" ")


def test_a_class_gets_no_invented_keys(smol):
    class Person(pydantic.BaseModel):
        name: str
        age: int

    asked = [{"role": "user", "content": "Give me JSON for Mara, 31, a baker from Lyon."}]
    assert json.loads(smol.generate(asked, json_schema=Person).text) == {"name": "Mara", "age": 31}
