"""The server and a batch job read an OpenAI request alike."""

import json

import pytest

from tests.server.serving import CHAT, HI, TEXT
from umbel.jobs.answers import answers
from umbel.jobs.reading.input_file import InputFile
from umbel.jobs.recipe import Recipe

CALLS = [{"type": "function", "function": {"name": "f"}}]
WHOLE = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [1, 22]}}}
# The defaults of a job are its flags, so these are given to both.
COMMON = {"seed": 3, "temperature": 1, "max_tokens": 6}


def after(**message):
    return {"messages": [*HI, {"role": "assistant", **message}, *HI]}


def parts(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


def on_both(*bodies):
    prompts = {TEXT: {"prompt": "Once"}, CHAT: {"messages": HI}}
    return [(path, prompt | body) for body in bodies for path, prompt in prompts.items()]


def on(path, *bodies):
    return [(path, body) for body in bodies]


ANSWERED = [
    *on_both(
        {},
        {"n": 3, "top_k": 5, "stop": None},
        {"width": 3, "n": 2, "temperature": 0},
        {"response_format": SCHEMA},
        {"response_format": {"type": "json_object", "schema": {"enum": [1, 22]}}},
        {"top_p": 0},
        {"top_logprobs": 2, "prompt_logprobs": True},
        {"stream": False, "stream_options": {"include_usage": True}},
        {"model": "m", "user": "u", "tools": [], "tool_choice": "none", "unknown": None},
    ),
    *on(
        TEXT,
        *({"prompt": prompt} for prompt in (None, "", [5, 6], ["a"], ["a", "b"], [[5], "b"])),
        {"prompt": ["a", "b"], "n": 2, "seed": [1, 2], "logprobs": 1},
        {"prompt": ["a", "b"], "n": 2, "best_of": 5},
        {"prompt": "a", "best_of": 4},
        {"prompt": "a", "n": 3, "best_of": 3},
        {"prompt": ["Café", [5, 6]], "echo": True, "n": 2},
        {"prompt": "Once upon", "echo": True, "logprobs": 0, "max_tokens": 0},
    ),
    *on(
        CHAT,
        {"messages": HI, "max_completion_tokens": 2},
        {"messages": HI, "max_completion_tokens": 9},
        {"messages": HI, "logprobs": True, "top_logprobs": 2},
        {"messages": [{"role": "developer", "content": "S", "name": None}, *HI]},
        after(content=None),
        after(content=None, refusal="No", tool_calls=[]),
        after(content=[{"type": "refusal", "refusal": "No"}]),
        parts({"type": "text", "text": "a"}, {"type": "text", "text": "b"}),
    ),
]
REFUSED = [
    *on_both(
        *({"temprature": 1}, {"z": 1, "y": 2}, {"options": {"n": 2}}, {"pad_id": 0}),
        *({"n": 0}, {"n": True}, {"max_tokens": -1}, {"top_k": 2.5}, {"stream": "yes"}),
        *({"logprobs": -1}, {"logprobs": "1"}, {"max_completion_tokens": 1.5}),
        *({"tools": CALLS * 2}, {"suffix": "a"}, {"reasoning_effort": "utmost"}),
        {"response_format": {"type": "yaml"}},
        {"response_format": SCHEMA, "regex": "a"},
        *({"regex": "("}, {"length_penalty": 2}, {"seed": [1, 2]}),
        {"prompt": "a", "messages": HI},
    ),
    *on(
        TEXT,
        {},
        *({"prompt": prompt} for prompt in (5, [[]], [1.5], [-1], [HI], ["a", "x" * 999])),
        {"prompt": "a", "logprobs": 1, "top_logprobs": 2},
        {"prompt": "a", "n": 2, "best_of": 1},
        {"prompt": "a", "best_of": 2, "width": 2},
        {"prompt": "a", "best_of": 2, "stream": True},
    ),
    *on(
        CHAT,
        {},
        *({"messages": messages} for messages in (5, [], ["Hi"], [{"role": []}])),
        *({"messages": [{"role": role, "content": None}]} for role in ("user", "tool")),
        {"messages": HI, "echo": True},
        {"messages": HI, "best_of": 2},
        after(content=None, tool_calls=CALLS),
        parts({"type": "image_url", "image_url": {"url": "data:,"}}),
        parts({"type": "text"}),
    ),
]
# Each with a request that the server takes, and that has the same answer.
ONLY_IN_A_JOB = [
    (CHAT, {"prompt": "a"}, TEXT, {"prompt": "a"}),
    (TEXT, {"messages": HI, "echo": False, "logprobs": 1}, CHAT, {"messages": HI}),
    (TEXT, {"prompt": HI}, CHAT, {"messages": HI}),
    (TEXT, {"prompt": [], "model": 5, "end": False}, TEXT, {"prompt": ""}),
    (TEXT, {"prompt": "a", "n": 2.0, "logprobs": True}, TEXT, {"prompt": "a", "n": 2}),
    (TEXT, {"prompt": "a", "max_completion_tokens": 2}, TEXT, {"prompt": "a", "max_tokens": 2}),
    (TEXT, {"prompt": "a", "stop": ["§"] * 65}, TEXT, {"prompt": "a", "stop": "§"}),
    (CHAT, {"messages": json.dumps(HI)}, CHAT, {"messages": HI}),
    (CHAT, {"messages": HI, "logprobs": False, "top_logprobs": 2}, CHAT, {"messages": HI}),
    (CHAT, after(content="a", tool_calls=CALLS), CHAT, after(content="a", tool_calls=WHOLE)),
    (
        *(CHAT, {"messages": HI, "json_schema": '{"enum": [1, 22]}'}),
        *(CHAT, {"messages": HI, "response_format": SCHEMA}),
    ),
    (
        *(CHAT, {"messages": [{"role": "tool", "content": "4"}]}),
        *(TEXT, {"prompt": "<s><|turn|>tool\n4</s><|turn|>assistant\n"}),
    ),
]


@pytest.fixture
def job(shared_model, tmp_path):
    def run(path, body, recipe=None):
        recipe, body = (recipe, body) if recipe else (Recipe({}), COMMON | body)
        line = {"custom_id": "a", "method": "POST", "url": path, "body": body}
        (tmp_path / "in.jsonl").write_text(json.dumps(line))
        rows = InputFile(tmp_path / "in.jsonl", recipe.wanted).rows()
        (record,) = answers(shared_model, recipe, 0, rows)
        assert record["input"] == line
        return record.get("error") or [(c["text"], c["score"]) for c in record["completions"]]

    return run


def served(site, path, body):
    reply = site.ask(path, COMMON | body)
    assert reply.status == 200, reply.text
    choices = reply.json["choices"]
    return [(c["text"] if path == TEXT else c["message"]["content"], c["score"]) for c in choices]


@pytest.mark.parametrize(("path", "body"), ANSWERED)
def test_the_same_texts(site, job, path, body):
    assert job(path, body) == served(site, path, body)


@pytest.mark.parametrize(("path", "body"), REFUSED)
def test_the_same_refusal(site, job, path, body):
    reply = site.ask(path, COMMON | body)
    assert (reply.status, reply.json["error"]["message"]) == (400, job(path, body))


@pytest.mark.parametrize(("path", "body", "served_path", "served_body"), ONLY_IN_A_JOB)
def test_what_only_a_job_takes(site, job, path, body, served_path, served_body):
    assert site.ask(path, COMMON | body).status == 400
    assert job(path, body) == served(site, served_path, served_body)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"prompt": "a", "stream": True}, "stream"),
        ({"prompt": ["a", "b"], "prompt_logprobs": True}, "prompt_logprobs"),
        ({"prompt": ["a", "b"], "echo": True, "logprobs": 1}, "echo"),
    ],
)
def test_what_a_line_cannot_hold_is_refused_by_name(site, job, body, name):
    assert site.ask(TEXT, COMMON | body).status == 200
    assert name in job(TEXT, body)


def test_flags_fill_in_what_a_body_leaves_out(site, job):
    body = {"prompt": "a", "best_of": 5}
    assert job(TEXT, body, Recipe(COMMON | {"n": 2})) == served(site, TEXT, body | {"n": 2})


@pytest.mark.parametrize("body", [{"prompt": ["a", "b"]}, {"echo": True}, {"best_of": 2}])
def test_scoring_refuses_what_is_for_generating(job, body):
    assert "--score" in job(TEXT, {"prompt": "a"} | body, Recipe({}, labels=["x", "y"]))
