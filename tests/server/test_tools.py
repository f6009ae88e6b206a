"""Tool calls and reasoning in chat completions, and in the jobs that carry the same requests."""

import json

import openai
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import umbel
from tests.server.scripted import CALLS, CLOCK, OSLO, QUESTION, RESPONSES, TIME, WEATHER
from tests.server.serving import CHAT, HI, in_thread
from tests.support import tiny
from umbel.jobs.answers import answers, rehearse
from umbel.jobs.lines import to_line
from umbel.jobs.parquet_output import results_table
from umbel.jobs.recipe import Recipe

TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


def ask(site, stream, **fields):
    """Through the client's own helpers. What they read is first held to its types."""
    fields = {"model": "m", "messages": [QUESTION], "tools": TOOLS} | fields
    if not stream:
        raw = site.client.chat.completions.with_raw_response.create(**fields)
        return ChatCompletion.model_validate_json(raw.text, strict=True)
    with site.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as s:
        for event in s:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict(), strict=True)
        return s.current_completion_snapshot


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]


@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_loop(scripted, stream):
    scripted.script.reply = f"<think>Look it up.</think>{OSLO}{TIME}"
    first = ask(scripted, stream)
    (choice,), asked = first.choices, scripted.script.prompt
    assert (choice.finish_reason, calls_of(choice)) == ("tool_calls", CALLS)
    assert choice.message.content == ("" if stream else None)
    assert choice.message.reasoning_content == "Look it up."
    thought = len(scripted.model.encode("<think>Look it up.</think>"))
    assert 0 < first.usage.completion_tokens_details.reasoning_tokens <= thought
    assert "In a city." in asked

    ids = [call.id for call in choice.message.tool_calls]
    assert len(set(ids)) == 2
    results = [{"role": "tool", "tool_call_id": id, "content": "Fog</s>"} for id in ids]
    said, scripted.script.reply = scripted.script.reply, "It is foggy."
    second = ask(scripted, stream, messages=[QUESTION, choice.message, *results])
    (choice,) = second.choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "It is foggy.")
    assert choice.message.tool_calls is None
    assert scripted.script.prompt.startswith(f"{asked}{said}</s><|turn|>tool\nFog</s></s>")
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [{"n": 2}, {"extra_body": {"width": 2}}], ids=["n", "beams"])
def test_each_choice_numbers_its_own_calls(scripted, stream, fields):
    scripted.script.reply = f"Wait.{OSLO}{TIME}"
    choices = ask(scripted, stream, max_tokens=200, **fields).choices
    expected = [("Wait.", CALLS)] * fields.get("n", 1)
    assert [(choice.message.content, calls_of(choice)) for choice in choices] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_is_no_call(scripted, stream):
    scripted.script.reply = OSLO
    limit = len(scripted.model.encode(OSLO)) - 16
    (choice,) = ask(scripted, stream, max_tokens=limit).choices
    assert (choice.finish_reason, choice.message.content, calls_of(choice)) == ("length", "", [])


@pytest.mark.parametrize(
    ("fields", "reply", "expected"),
    [
        ({"parallel_tool_calls": False}, OSLO + TIME, CALLS[:1]),
        ({"tool_choice": "none"}, OSLO, []),
        ({"tool_choice": {"type": "function", "function": {"name": "clock"}}}, OSLO, CALLS[1:]),
        ({"tool_choice": "required", "tools": TOOLS[1:]}, OSLO, CALLS[1:]),
    ],
)
def test_the_choice_of_tools(scripted, fields, reply, expected):
    scripted.script.reply = reply
    (choice,) = ask(scripted, False, seed=0, max_tokens=300, **fields).choices
    assert calls_of(choice) == expected


def test_the_client_parses_a_call_into_its_own_class(scripted):
    class weather(pydantic.BaseModel):  # noqa: N801
        city: str

    scripted.script.reply = OSLO
    tools = [openai.pydantic_function_tool(weather)]
    answer = scripted.client.chat.completions.parse(model="m", messages=HI, tools=tools)
    (call,) = answer.choices[0].message.tool_calls
    assert call.function.parsed_arguments == weather(city="Oslo 🦉")


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS},
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"continue_final_message": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_tokenize_and_a_scored_stream_read_the_prompt_that_a_chat_does(scripted, fields):
    plain = {"messages": [*HI, {"role": "assistant", "content": "It is"}]}
    count = scripted.ask("/tokenize", plain | fields).json["count"]
    assert count != scripted.ask("/tokenize", plain).json["count"]
    scored = {"stream": True, "prompt_logprobs": True, "stream_options": {"include_usage": True}}
    first, *_, last, _ = scripted.ask(CHAT, plain | fields | scored | {"max_tokens": 1}).events
    assert len(first["choices"][0]["prompt_logprobs"]) == last["usage"]["prompt_tokens"] == count


def test_tools_share_the_budget_for_compiling(scripted):
    tools = [{"name": f"f{i}", "parameters": {"enum": [{"a": [i] * 300}]}} for i in range(128)]
    with in_thread(scripted.model, compile_timeout=0.0001) as site:
        for path, fields in (
            (CHAT, {"messages": HI, "tools": tools}),
            (RESPONSES, {"input": "a", "tools": [{"type": "function"} | t for t in tools]}),
        ):
            error = site.ask(path, fields).json["error"]
            assert (error["param"], error["code"]) == ("tools", "over_limit")
            assert "--compile-timeout" in error["message"]


@pytest.mark.parametrize("signs", ["<tool_call> <function= <parameter=", "<|tool_call>call:"])
def test_the_budget_covers_the_grammar_of_calls_that_are_not_json(tmp_path, signs):
    """It spells out each alternative of each reference, while JSON's grammar has them once."""
    wide = {"anyOf": [{"type": "integer", "minimum": i, "$comment": "a" * 99} for i in range(600)]}
    many = {f"p{i}": {"$ref": "#/$defs/a", "title": str(i)} for i in range(2000)}
    costly, cheap = {"properties": many, "$defs": {"a": wide}}, WEATHER["parameters"]
    template = tiny.CHAT_TEMPLATE + f"{{# {signs} #}}"
    folder = tiny.write_tokenizer(tiny.write_llama(tmp_path), chat_template=template)
    tiny.edit_json(folder / "config.json", max_position_embeddings=2048)
    with umbel.load(folder) as model, in_thread(model, compile_timeout=0.25) as site:
        refused, served = (
            site.ask(
                CHAT, {"messages": HI, "tools": [{"name": "f", "parameters": s}], "max_tokens": 1}
            )
            for s in (costly, cheap)
        )
    assert (refused.json["error"]["param"], refused.json["error"]["code"]) == (
        "tools",
        "over_limit",
    )
    assert served.status == 200, served.text


FLAT = [{"type": "function", **function} for function in (WEATHER, CLOCK)]


@pytest.mark.parametrize(
    ("options", "row"),
    [
        ({"tools": TOOLS}, {"messages": [QUESTION]}),
        ({}, {"messages": [QUESTION], "options": {"tools": TOOLS}}),
        ({}, {"messages": [QUESTION], "options": {"tools": json.dumps(TOOLS)}}),
        ({}, {"custom_id": "a", "url": CHAT, "body": {"messages": [QUESTION], "tools": TOOLS}}),
        ({"tools": TOOLS}, {"custom_id": "a", "url": RESPONSES, "body": {"input": "Oslo?"}}),
        ({}, {"custom_id": "a", "body": {"input": "Oslo?", "tools": [*FLAT, {"type": "mcp"}]}}),
    ],
)
def test_a_job_writes_the_calls_that_the_server_gives(scripted, options, row, tmp_path):
    scripted.script.reply = f"<think>Hm.</think>Wait.{OSLO}{TIME}"
    served = ask(scripted, False).choices[0].message.tool_calls
    rehearse(scripted.model, recipe := Recipe(options | {"max_tokens": 300}))
    (record,) = answers(scripted.model, recipe, 0, [(0, row)])
    (made,) = (line := json.loads(to_line(record)))["completions"]
    assert (made["text"], made["reasoning"], made["content"]) == (
        scripted.script.reply,
        "Hm.",
        "Wait.",
    )
    assert made["tool_calls"][0]["arguments"] == {"city": "Oslo 🦉"}

    pq.write_table(results_table([line], pa.array([0]), scored=False), tmp_path / "out")
    ((stored,),) = pq.read_table(tmp_path / "out")["completions"].to_pylist()
    calls = [{"id": call.id, **call.function.to_dict()} for call in served]
    assert stored == made | {"tool_calls": calls}
