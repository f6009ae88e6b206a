"""/v1/responses, held to the official client's types and to what a chat gives."""

import openai
import pydantic
import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from tests.server.scripted import (
    CALLS,
    CLOCK,
    OSLO,
    QUESTION,
    RESPONSES,
    TIME,
    WEATHER,
    events_of,
    respond,
)
from tests.server.serving import CHAT, ENDLESS, HI, until
from tests.server.test_refusals import error_of
from umbel.jobs.answers import answers
from umbel.jobs.recipe import Recipe
from umbel.server import limits

TOOLS = [{"type": "function", **function} for function in (WEATHER, CLOCK)]
CALL = {"type": "function_call", "call_id": "abcdefghi", "name": "clock", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "abcdefghi", "output": "Noon"}


def summary(response):
    """Each item's type, and its text or its call."""
    return [
        (item["type"], item["content"][0]["text"])
        if "content" in item
        else (item["name"], item["arguments"])
        for item in response["output"]
    ]


def create(site, stream, **fields):
    if not stream:
        return site.client.responses.parse(model="m", **fields)
    with site.client.responses.stream(model="m", **fields) as events:
        return events.get_final_response()


@pytest.mark.parametrize(
    "options", [{}, {"top_p": 0}, {"temperature": 0.5, "min_p": 0.1}, {"width": 3}], ids=str
)
def test_the_text_and_the_usage_are_a_chats(site, options):
    options = options | {"never_end": True, "seed": 1}
    response = respond(site, input="Hi", instructions="Be brief.", max_output_tokens=9, **options)
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    chat = site.ask(CHAT, {"messages": messages, "max_tokens": 9} | options).json
    assert summary(response) == [("message", chat["choices"][0]["message"]["content"])]
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    usage, read = response["usage"], chat["usage"]["prompt_tokens"]
    assert (usage["input_tokens"], usage["output_tokens"], usage["total_tokens"]) == (
        read,
        9,
        read + 9,
    )


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Fog 🦉", [("message", "Fog 🦉")]),
        ("", [("message", "")]),
        ("<think>Hm.</think>Fog", [("reasoning", "Hm."), ("message", "Fog")]),
        (OSLO + TIME, CALLS),
        (f"<think>Hm.</think>Wait.{OSLO}", [("reasoning", "Hm."), ("message", "Wait."), CALLS[0]]),
    ],
)
def test_the_items_of_a_reply(scripted, reply, expected):
    scripted.script.reply = reply
    response = respond(scripted, tools=TOOLS)
    assert (response["status"], summary(response)) == ("completed", expected)
    assert bool(response["usage"]["output_tokens_details"]["reasoning_tokens"]) == ("Hm" in reply)


@pytest.mark.parametrize(("limit", "kinds"), [(0, []), (12, ["reasoning"]), (60, ["reasoning"])])
def test_a_reply_that_is_cut_off_has_no_call(scripted, limit, kinds):
    scripted.script.reply = f"<think>Look it up.</think>{OSLO}"
    response = respond(scripted, tools=TOOLS, max_output_tokens=limit)
    assert (response["status"], [kind for kind, _ in summary(response)]) == ("incomplete", kinds)


@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_loop(scripted, stream):
    said = scripted.script.reply = f"<think>Look it up.</think>Wait.{OSLO}{TIME}"
    first, asked = create(scripted, stream, input=[QUESTION], tools=TOOLS), scripted.script.prompt
    calls = [item for item in first.output if item.type == "function_call"]
    assert [(call.name, call.arguments) for call in calls] == CALLS

    results = [RESULT | {"call_id": call.call_id} for call in calls]
    scripted.script.reply = "It is noon."
    second = create(scripted, stream, input=[QUESTION, *first.output, *results], tools=TOOLS)
    assert second.output_text == "It is noon."
    turns = "<|turn|>tool\nNoon</s>" * 2
    assert scripted.script.prompt == f"{asked}{said}</s>{turns}<|turn|>assistant\n"
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_holds_the_answer_after_the_reasoning(scripted, stream):
    class Verdict(pydantic.BaseModel):
        foggy: bool

    scripted.script.reply = "<think>Hm.</think>No JSON from me."
    response = create(scripted, stream, input="Oslo?", text_format=Verdict)
    assert response.output[0].content[0].text == "Hm."
    assert isinstance(response.output_parsed, Verdict)


def test_reasoning_is_switched_off(scripted):
    fields = {"reasoning": {"effort": "none", "summary": "auto"}, "max_output_tokens": 0}
    count = scripted.ask("/tokenize", {"messages": [QUESTION], "reasoning_effort": "none"})
    assert respond(scripted, **fields)["usage"]["input_tokens"] == count.json["count"]


def test_hosted_tools_are_left_out(scripted):
    scripted.script.reply = "Fog"
    plain, prompt = respond(scripted, tools=TOOLS), scripted.script.prompt
    hosted = [{"type": "web_search_preview_2025_03_11"}, {"type": "mcp", "server_label": "a"}]
    assert respond(scripted, tools=hosted + TOOLS)["tools"] == plain["tools"]
    assert [tool["name"] for tool in plain["tools"]] == ["weather", "clock"]
    assert scripted.script.prompt == prompt
    assert respond(scripted, tools=hosted, tool_choice="auto")["tools"] == []
    assert scripted.script.prompt == "<|turn|>user\nOslo?</s><|turn|>assistant\n"


@pytest.mark.parametrize(
    "choice",
    [
        "clock",
        {"type": "function", "name": "clock"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "shell"}, TOOLS[1]]},
    ],
)
def test_a_tool_is_chosen(scripted, choice):
    scripted.script.reply = OSLO
    response = respond(scripted, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    assert summary(response) == CALLS[1:]
    assert response["tool_choice"] == {"type": "function", "name": "clock"}


def test_items_make_the_turns_of_a_chat(scripted):
    def parts(kind, *texts):
        return [{"type": kind, "text": text} for text in texts]

    items = [
        {"role": "developer", "content": "Be kind."},
        {"type": "message", "role": "user", "content": parts("input_text", "Ti", "me?")},
        {"type": "reasoning", "summary": parts("summary_text", "Hm."), "encrypted_content": "x"},
        CALL,
        {"role": "assistant", "content": parts("output_text", "Wait."), "phase": "commentary"},
        RESULT | {"output": parts("input_text", "No", "on")},
    ]
    scripted.script.reply = ""
    respond(scripted, input=items, instructions="Be brief.")
    turns = (
        "system\nBe brief.\n\nBe kind.",
        "user\nTime?",
        f"assistant\n<think>Hm.</think>Wait.{TIME}",
    )
    expected = "".join(f"<|turn|>{turn}</s>" for turn in (*turns, "tool\nNoon"))
    assert scripted.script.prompt == f"{expected}<|turn|>assistant\n"


def test_logprobs_are_those_of_a_chat(scripted):
    scripted.script.reply = "Fog in 京"
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    (part,) = respond(scripted, **fields)["output"][0]["content"]
    (choice,) = scripted.ask(CHAT, {"messages": [QUESTION], "top_logprobs": 2}).json["choices"]
    assert part["logprobs"] == choice["logprobs"]["content"][:-1]  # which has the end token
    assert (
        bytes(byte for entry in part["logprobs"] for byte in entry["bytes"]).decode()
        == part["text"]
    )


def test_nulls_and_idle_fields_change_nothing(site):
    fields = dict.fromkeys(ResponseCreateParamsStreaming.__annotations__)
    fields |= {"store": True, "metadata": {"a": "b"}, "user": "u", "background": False}
    fields |= {"include": ["reasoning.encrypted_content"], "truncation": "disabled", "tools": []}
    fields |= {"text": {"format": {"type": "text"}, "verbosity": "medium"}, "prompt_cache_key": "k"}
    both = {"input": "Hi", "max_output_tokens": 5}
    response = respond(site, **fields | both)
    assert summary(response) == summary(respond(site, **both))
    assert (response["store"], response["metadata"]) == (False, {"a": "b"})


@pytest.mark.parametrize(
    ("name", "value", "param"),
    [
        *[(name, "a", name) for name in ("previous_response_id", "conversation", "prompt")],
        *[("input", value, "input") for value in (None, 5, [], ["a"])],
        ("input", [{"type": "item_reference", "id": "a"}], "input.0.type"),
        ("input", [{"type": ["web_search_call"]}], "input.0.type"),
        ("input", [{"role": "tool", "content": "a"}], "input.0.role"),
        ("input", [{"role": "user", "content": [{"type": "input_image"}]}], "input.0.content"),
        ("input", [{"type": "reasoning", "content": 5}], "input.0.content"),
        ("input", [QUESTION, CALL | {"arguments": {}}], "input.1.arguments"),
        ("input", [QUESTION, RESULT], "input.1.call_id"),
        ("input", [CALL, RESULT | {"output": None}], "input.1.output"),
        ("tools", [{"type": "custom", "name": "f"}], "tools.0.type"),
        ("tools", [{"type": "function", "function": WEATHER}], "tools.0.name"),
        ("tools", [TOOLS[0] | {"parameters": {"type": "string"}}], "tools"),
        *[("tool_choice", v, "tool_choice") for v in ("often", "required", {"type": "mcp"}, 5)],
        ("text", {"format": {"type": "json_schema"}}, "text.format"),
        ("text", {"format": {"type": "json_object", "schema": 5}}, "text.format"),
        ("text", {"verbosity": "low"}, "text.verbosity"),
        ("reasoning", {"efort": "low"}, "reasoning.efort"),
        *[(name, 2, name) for name in ("n", "messages", "instructions", "background")],
        ("max_output_tokens", -1, "max_output_tokens"),
        ("truncation", "auto", "truncation"),
        ("top_p", 2, "top_p"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_server_and_a_job_refuse_a_field_by_name(site, shared_model, name, value, param):
    body = {"input": "Hi", name: value}
    for stream in False, True:
        error = error_of(site.ask(RESPONSES, body | {"stream": stream}))
        assert (error.param, error.message[: len(param)]) == (param, param)
    line = {"custom_id": "a", "url": RESPONSES, "body": body}
    assert next(answers(shared_model, Recipe({}), 0, [(0, line)]))["error"] == error.message


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("input", {"instructions": "a" * 2**20}),
        ("max_output_tokens", {"max_output_tokens": 2**21}),
        (
            "text.format",
            {"text": {"format": {"type": "json_object", "schema": {"a": "a" * 2**17}}}},
        ),
    ],
)
def test_a_limit_names_the_field_that_was_sent(site, param, fields):
    error = error_of(site.ask(RESPONSES, {"input": "Hi"} | fields))
    assert (error.param, error.message.split()[0], error.code) == (param, param, "over_limit")


def test_a_failure_in_the_middle_of_a_stream(scripted, monkeypatch):
    monkeypatch.setattr(limits, "RESPONSE_LOGPROBS", 600)  # above what one batch of events has
    fields = {"input": "a", "top_logprobs": 1, "never_end": True, "stream": True}
    *_, error, failed = events_of(scripted.ask(RESPONSES, fields))
    assert (error["type"], error["code"]) == ("error", "over_limit")
    assert failed["response"]["status"] == "failed"
    assert failed["response"]["error"]["message"] == error["message"]
    stream = scripted.client.responses.create(model="m", input="a", stream=True, extra_body=fields)
    with pytest.raises(openai.APIError, match="limit of 600"):
        list(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_work(site, stream):
    fields = ENDLESS | {"prompt": None, "input": "a"}
    connection = site.send(RESPONSES, fields | {"stream": stream})
    until(lambda: site.metric("umbel_queue_prompts", state="running") == 1)
    connection.close()
    site.wait_until_idle()
