"""Adapters are listed as models, and chosen by `model`."""

import openai
import pytest

import umbel
from tests.server.serving import CHAT, HI, TEXT, in_process, in_thread
from tests.support import tiny

GREEDY = {"temperature": 0, "max_tokens": 9}


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    return {
        "sql": tiny.write_lora(folder / "a=b", 3),
        "team/poet": tiny.write_lora(folder / "b", 5),
    }


@pytest.fixture(scope="module")
def lm(llama_folder, loras):
    with umbel.load(llama_folder, lora=loras) as model:
        yield model


@pytest.fixture(scope="module")
def site(llama_folder, loras):
    flags = [f"--lora={name}={path}" for name, path in loras.items()]
    with in_process(llama_folder, "--name=base", *flags) as site:
        yield site
    assert (site.process.returncode, site.log) == (0, "")


def test_the_list(site, loras):
    cards = [(card.id, getattr(card, "parent", None)) for card in site.client.models.list()]
    assert cards == [("base", None), ("sql", "base"), ("team/poet", "base")]
    assert site.client.models.retrieve("team/poet").parent == "base"
    assert str(loras["sql"]) not in site.ask("/v1/models").text
    with pytest.raises(openai.NotFoundError):
        site.client.models.retrieve("other")


@pytest.mark.parametrize("name", ["base", "sql", "team/poet"])
def test_each_endpoint(site, lm, name):
    adapter, client = None if name == "base" else name, site.client
    text, reply = lm.generate(["Once", HI], adapter=adapter, **GREEDY)
    assert (text.text == lm.generate("Once", **GREEDY).text) == (adapter is None)
    answer = client.completions.create(model=name, prompt="Once", **GREEDY)
    assert (answer.model, answer.choices[0].text) == (name, text.text)
    chunks = list(client.chat.completions.create(model=name, messages=HI, stream=True, **GREEDY))
    assert {chunk.model for chunk in chunks} == {name}
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.text
    response = client.responses.create(model=name, input="Hi", temperature=0, max_output_tokens=9)
    assert (response.model, response.output_text) == (name, reply.text)
    tokens = text.completions[0].tokens
    body = {"model": name, "prompt": "Once", "path": tokens[:2], **GREEDY, "max_tokens": 7}
    assert site.ask("/playground/grow", body).events[-2]["completions"][0]["tokens"] == tokens[2:]
    by_option = site.ask(TEXT, {"prompt": "Once", "adapter": adapter, **GREEDY}).json
    assert (by_option["model"], by_option["choices"][0]["text"]) == (name, text.text)


def test_a_request_cannot_name_a_file_or_an_unknown_model(site, loras):
    path = str(loras["sql"])
    for fields, status, param in (
        ({"model": path}, 404, "model"),
        ({"model": "sqll"}, 404, "model"),
        ({"adapter": path}, 400, "adapter"),
        ({"adapter": ["sql"]}, 400, "adapter"),
        ({"model": "sql", "adapter": "team/poet"}, 400, "adapter"),
        ({"lora": {"x": path}}, 400, "lora"),
    ):
        for endpoint, body in (
            (TEXT, {"prompt": "a"}),
            (CHAT, {"messages": HI, "stream": True}),
            ("/v1/responses", {"input": "a"}),
            ("/playground/grow", {"prompt": "a"}),
            ("/tokenize", {"messages": HI}),
        ):
            reply = site.ask(endpoint, body | fields)
            assert (reply.status, reply.json["error"]["param"]) == (status, param), endpoint
    assert len(site.ask("/v1/models").json["data"]) == 3


def test_one_that_is_loaded_later_and_teaches_a_base_to_chat(tmp_path):
    base = tiny.write_tokenizer(tiny.write_llama(tmp_path / "base"), chat_template=None)
    adapter = tiny.write_tokenizer(tiny.write_lora(tmp_path / "chat"))
    with umbel.load(base) as lm, in_thread(lm) as site:
        lm.load_adapter(adapter, "chat")
        assert [card["chat"] for card in site.ask("/v1/models").json["data"]] == [False, True]
        body = {"messages": HI, "max_tokens": 2}
        assert [site.ask(CHAT, body | {"model": m}).status for m in (str(base), "chat")] == [
            400,
            200,
        ]
        tokens = site.ask("/tokenize", {"model": "chat", "messages": HI}).json["tokens"]
        assert tokens == lm.encode(HI, adapter="chat")
        scored = site.ask(CHAT, body | {"model": "chat", "prompt_logprobs": True})
        assert len(scored.json["choices"][0]["prompt_logprobs"]) == len(tokens)
