"""Bad requests, limits, and who may ask."""

import json
import re
import sys

import openai
import pytest
from openai.types.shared import ErrorObject

import umbel
from tests.server.serving import CHAT, HI, TEXT, Reply, in_process, in_thread
from tests.support import tiny
from tests.support.shell import run
from umbel.openai_api.fields import OPTIONS
from umbel.server import running
from umbel.server.settings import ServerConfig

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
TOOL = {"type": "function", "function": {"name": "f"}}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def error_of(reply, status=400):
    assert reply.status == status, reply.text
    return ErrorObject.model_validate(reply.json["error"], strict=True)


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        *[
            (path, name, value)
            for path in (TEXT, CHAT)
            for name, value in [
                ("top_k", 2.5),
                ("temperature", float("nan")),
                ("temperature", "1"),
                ("n", 0),
                ("n", True),
                ("n", 257),
                ("width", 257),
                ("max_tokens", -1),
                ("max_tokens", 10**30),
                ("top_logprobs", 65),
                ("stream", "yes"),
                ("stop", ["x"] * 65),
                ("stop", "x" * 1025),
                ("logit_bias", {"999999": 1}),
                ("response_format", {"type": "yaml"}),
                ("json_schema", {"description": "x" * 2**17}),
                ("json_schema", "[" * 9999),
                ("regex", "("),
                ("regex", "a" * 2**14),
                ("grammar", "start: " + "(" * 9999),
                ("tools", [TOOL, TOOL]),
                ("tools", [{"type": "custom", "custom": {"name": "f"}}]),
                ("tools", [{"name": f"f{i}"} for i in range(129)]),
                ("tools", [{"name": "f", "description": "x" * 2**18}]),
                ("tools", "f"),
                ("tool_choice", "sometimes"),
                ("chat_template_kwargs", {"a": "x" * 2**17}),
                ("response_format", {"type": "json_object", "schema": "a"}),
                ("tool_choice", "required"),
                ("processors", ["os.system"]),
                ("chat_template", "template.jinja"),
                ("temprature", 1),
            ]
        ],
        *[(TEXT, "prompt", value) for value in (5, [], [[]], [1.5], [HI], HI, ["a"] * 1025)],
        (TEXT, "prompt", "a" * (2**20 + 1)),
        (CHAT, "messages", HI * 4097),
        (CHAT, "messages", [{"role": "user", "content": "a" * 2**19}] * 3),
        (TEXT, "suffix", "end"),
        (TEXT, "best_of", 0),
        (TEXT, "logprobs", True),
        *[(CHAT, "messages", value) for value in (None, "Hi", [], ["Hi"], [{"role": []}], IMAGE)],
        (CHAT, "messages", [{"role": "tool", "content": "4"}]),
        (CHAT, "messages", [{"role": "assistant", "tool_calls": [TOOL]}]),
        (CHAT, "messages", [{"role": "user", "content": [{"type": "text"}]}]),
        (CHAT, "max_completion_tokens", 1.5),
        (CHAT, "modalities", ["text", "audio"]),
        (CHAT, "reasoning_effort", "utmost"),
        (TEXT, "tools", [TOOL]),
        (CHAT, "chat_template_kwargs", {"messages": []}),
        (CHAT, "messages", [HI[0] | {"tool_calls": [CALL]}]),
        (CHAT, "messages", [{"role": "assistant", "tool_calls": [CALL] * 4097}]),
        (CHAT, "messages", [{"role": "assistant", "reasoning_content": ["a"]}]),
        (CHAT, "messages", [{"role": "assistant", "reasoning_content": "a" * (2**20 + 1)}]),
        (CHAT, "echo", True),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_field_is_refused_by_name(site, path, name, value):
    for stream in False, True:
        valid = {"prompt": "a"} if path == TEXT else {"messages": HI}
        error = error_of(site.ask(path, valid | {"stream": stream, name: value}))
        assert error.type == "invalid_request_error"
        assert error.param.startswith(name)
        assert name in error.message


def test_a_tools_bad_schema_is_refused_by_its_name(site):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "word"}}}}]
    # The tool's description alone is longer than this model's context.
    error = error_of(
        site.ask(CHAT, {"messages": HI, "tools": tools, "overflow": "slide", "max_tokens": 1})
    )
    assert (error.param, error.message[:25]) == ("tools", "tools has f, whose schema")


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (TEXT, {}, "prompt is required"),
        (TEXT, {"prompt": [-1]}, "-1 is not a token id"),
        (TEXT, {"prompt": ["a"] * 17, "n": 256}, "limit of 4,096"),
        (TEXT, {"prompt": "a" * 600, "echo": True, "n": 256, "logprobs": 64}, "echo has"),
        (TEXT, {"prompt": "a", "best_of": 2, "stream": True}, "cannot be streamed"),
        (TEXT, {"prompt": "a", "logprobs": 1, "top_logprobs": 2}, "differ"),
        (TEXT, {"prompt": "a", "regex": "a", "response_format": {"type": "json_object"}}, "one"),
        (TEXT, {"prompt": "a", "length_penalty": 2}, "no use for length_penalty"),
        (CHAT, {"messages": IMAGE}, "image_url"),
        (CHAT, {"messages": [HI[0] | {"images": ["aGk="]}]}, "an image (images)"),
        ("/tokenize", {"messages": [HI[0] | {"content": [{"type": "video_url"}]}]}, "video_url"),
        (CHAT, {"messages": HI, "logprobs": False, "top_logprobs": 2}, "needs logprobs"),
        ("/tokenize", {"prompt": ["a"]}, "prompt should be"),
        ("/tokenize", {"messages": HI, "add_generation_prompt": False}, "add_generation_prompt"),
        ("/detokenize", {"tokens": [tiny.VOCAB]}, "is unknown"),
        (TEXT, b"", "not valid JSON"),
        (TEXT, b'{"prompt": "\xff"}', "not valid JSON"),
        (TEXT, b'{"prompt": "a", "stop": "\\ud800"}', "not valid JSON"),
        (TEXT, b'{"seed": ' + b"9" * 9999 + b"}", "not valid JSON"),
        (TEXT, b"[]", "JSON object"),
        (TEXT, b'{"metadata": ' + b"[" * 64 + b"]" * 64 + b"}", "limit of 64"),
        (TEXT, b"[" * 10**6, "limit of 64"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_body(site, path, body, words):
    assert words in error_of(site.ask(path, body)).message


def test_requests_at_the_limits_are_served(site):
    deep = json.loads("[" * 63 + "]" * 63)
    fields = {"prompt": ["a"] * 16, "n": 256, "max_tokens": 0, "logprobs": 64, "metadata": deep}
    assert len(site.ask(TEXT, fields | {"stop": ["x" * 1024] * 64}).json["choices"]) == 4096


@pytest.mark.parametrize("rule", ["r", "R"])
def test_a_long_chain_of_rules_does_not_overflow_the_stack(site, rule):
    chain = [f"{rule}{i}:{'(' * 25}{rule}{i + 1}{')' * 25}" for i in range(2000)]
    grammar = "\n".join([f"start: {rule}0", *chain, f'{rule}2000: "end"'])
    assert site.ask(TEXT, {"prompt": "a", "grammar": grammar}).json["choices"][0]["text"] == "end"


@pytest.mark.parametrize("name", sorted(OPTIONS))
def test_no_value_of_an_option_is_a_server_error(site, name):
    for value in 10**30, -(10**30), 1e308, "", [], [[]], {}, {"5": 1e308}, {"type": [{}]}, True:
        assert site.ask(TEXT, {"prompt": "a", "max_tokens": 2, name: value}).status in (200, 400)


def test_the_client_raises_its_own_errors(client):
    with pytest.raises(openai.BadRequestError, match=r"321 tokens.* 320") as raised:
        client.completions.create(model="m", prompt=[5] * 321, stream=True)
    assert raised.value.code == "context_length_exceeded"
    assert raised.value.body["message"].startswith("This model's maximum context length is 320 ")
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        client.embeddings.create(model="m", input="a")
    # Every token is banned once each has been used: a failure in the middle of a stream.
    extra = {"no_repeat_ngram": 1, "regex": "a{5}"}
    stream = client.completions.create(model="m", prompt="x", stream=True, extra_body=extra)
    assert next(stream).choices[0].text == "a"
    with pytest.raises(openai.APIError, match="regex"):
        list(stream)


def test_the_wrong_method(site):
    reply = site.ask(TEXT)
    assert "GET" in error_of(reply, 405).message
    assert reply.headers["allow"] == "POST"


def test_a_large_body_is_refused_unread(site):
    connection = site.send(TEXT, None, {"content-length": str(2**40)}, "POST")
    assert "--max-body" in error_of(Reply.of(connection.getresponse()), 413).message
    connection.close()
    error_of(site.ask(TEXT, iter([b" " * 2**20] * 5)), 413)  # chunked, so with no length


def test_a_schema_cannot_name_a_file_or_a_url(site, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "boolean"}')
    (grammar := tmp_path / "words.lark").write_text('start: "a"')
    with running.listen("127.0.0.1", 0) as ours:
        for place in file.as_uri(), f"http://127.0.0.1:{ours.getsockname()[1]}/schema.json":
            error_of(site.ask(TEXT, {"prompt": "a", "json_schema": {"$ref": place}}))
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()
    error_of(site.ask(TEXT, {"prompt": "a", "json_schema": str(file)}))
    error_of(site.ask(TEXT, {"prompt": "a", "grammar": str(grammar)}))


@pytest.mark.parametrize(
    ("header", "value", "allowed"),
    [
        ("host", "localhost:1", True),
        ("host", "[::1]:8000", True),
        ("host", "example.test", False),
        ("host", "127.0.0.1.example.test", False),
        ("host", "[", False),
        ("origin", "http://localhost:3000", True),
        ("origin", "https://example.test", False),
        ("origin", "http://localhost.example.test", False),
        ("origin", "null", False),
    ],
)
def test_foreign_hosts_and_origins(site, header, value, allowed):
    reply = site.ask("/tokenize", {"prompt": "a"}, {header: value})
    assert "access-control-allow-origin" not in reply.headers
    if allowed:
        assert reply.status == 200
    else:
        assert "--allow-host" in error_of(reply, 403).message


def test_a_key_other_hosts_and_cors(llama_folder):
    flags = "--allow-host=Proxy.test", "--allow-origin=https://app.test/", "--name=tiny"
    with in_process(llama_folder, *flags, UMBEL_API_KEY="sesame") as site:
        key = {"authorization": "Bearer sesame"}
        for path in TEXT, "/v1/models", "/metrics", "/tokenizer_info", "/playground/grow":
            for wrong in "", "Bearer sesam", "Bearer sésame", "Basic sesame":
                error_of(site.ask(path, headers={"authorization": wrong}), 401)
        assert site.ask("/").status == 200
        with pytest.raises(openai.AuthenticationError):
            site.client.models.list()
        assert site.client.with_options(api_key="sesame").models.list().data[0].id == "tiny"

        proxied = {"host": "proxy.test", "origin": "https://proxy.test"}
        assert site.ask("/v1/models", headers=key | proxied).status == 200
        error_of(site.ask("/v1/models", headers=key | {"origin": "https://other.test"}), 403)
        app = {"origin": "https://app.test"}
        preflight = app | {"access-control-request-method": "POST"}
        preflight |= {"access-control-request-headers": "authorization"}
        for reply in (
            site.ask(TEXT, headers=preflight, method="OPTIONS"),
            site.ask(TEXT, {"prompt": "a"}, key | app),
        ):
            assert reply.status == 200
            assert reply.headers["access-control-allow-origin"] == "https://app.test"
    assert site.log == ""


def test_an_open_address_without_a_key_warns(recwarn):
    for address, key in ("127.0.0.1", None), ("::1", None), ("0.0.0.0", "sesame"):
        running.warn_if_exposed(address, ServerConfig(api_key=key))
    assert not recwarn
    with pytest.warns(umbel.UmbelWarning, match="--api-key"):
        running.warn_if_exposed("0.0.0.0", ServerConfig())


def test_a_sequence_that_the_cache_cannot_hold(llama_folder):
    with umbel.load(llama_folder, cache_memory="100KB") as model, in_thread(model) as site:
        fields = {"prompt": [5] * 300, "stream": True}
        message = error_of(site.ask(TEXT, fields)).message
        assert re.match(
            r"This model's maximum context length is (\d+) .* \1\. .*cache_memory", message
        )


def test_a_fault_is_logged_without_the_prompt(lm, monkeypatch, caplog):
    def fail(prompts, **_):
        raise KeyError(prompts)

    monkeypatch.setattr(lm, "astream", fail)
    with in_thread(lm) as site:
        assert error_of(site.ask(TEXT, {"prompt": "secret"}), 500).type == "server_error"
        assert "KeyError" in caplog.text
        assert "secret" not in caplog.text
        lm.close()
        error_of(site.ask("/health"), 503)


def test_the_commands_own_failures(site):
    serve = [sys.executable, "-m", "umbel", "serve", "-m", "unread"]
    assert "--port" in run(serve, f"--port={site.port}", status=1)[1]
    for flag in "--api-key=", "--allow-origin=app.test", "--client-timeout=nan":
        assert flag.partition("=")[0] in run(serve, flag, status=2)[1]
    without = "import sys; sys.modules['fastapi'] = None; from umbel.cli.main import main; main()"
    assert (
        "install 'fastapi>=0.115,<1'" in run([sys.executable, "-c", without], "serve", status=1)[1]
    )
