"""The official client against a real server process, with the library as the measure."""

import asyncio
import json
from itertools import accumulate

import openai
import pydantic
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.serving import CHAT, HI, TEXT
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

ENDS = list(range(40, 90))  # so many that a random model soon takes one


def complete(client, prompt="Once", extra=None, **fields):
    return client.completions.create(model="any", prompt=prompt, extra_body=extra, **fields)


def chat(client, messages=HI, extra=None, **fields):
    return client.chat.completions.create(model="m", messages=messages, extra_body=extra, **fields)


def texts(*generations):
    return [c.text for generation in generations for c in generation.completions]


def with_end(completion):
    end = [] if completion.end_token is None else [completion.end_logprob]
    return completion.logprobs + end


def test_answers_have_the_clients_own_types(site):
    for path, kind, fields in (
        (TEXT, Completion, {"prompt": ["a", "b"], "logprobs": 2}),
        (CHAT, ChatCompletion, {"messages": HI, "logprobs": True, "top_logprobs": 2}),
    ):
        kind.model_validate(site.ask(path, fields | {"max_tokens": 3}).json, strict=True)
    reply = site.ask(CHAT, {"messages": HI, "max_tokens": 3, "stream": True, "logprobs": True})
    *chunks, done = reply.events
    assert reply.headers.get_content_type() == "text/event-stream"
    assert done == "[DONE]"
    assert len({ChatCompletionChunk.model_validate(c, strict=True).id for c in chunks}) == 1
    assert all("usage" not in chunk for chunk in chunks)
    (card,) = site.ask("/v1/models").json["data"]
    assert site.client.models.retrieve("any/name") == Model.model_validate(card, strict=True)


def test_openais_defaults(client, shared_model):
    expected = shared_model.generate("Once", temperature=1, max_tokens=16, seed=0)
    assert complete(client, seed=0).choices[0].text == expected.text
    answer = chat(client, extra={"never_end": True})
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (tiny.CONTEXT, "length")
    assert chat(client, max_completion_tokens=3, max_tokens=9, seed=0).usage.completion_tokens == 3


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "top_p": 0.7, "stop": ["e", "an"]},
        {"temperature": 0, "presence_penalty": 1.5, "frequency_penalty": 0.5},
        {"logit_bias": {"70": 4, "71": -100}},
        {"top_k": 4, "min_p": 0.1, "repetition_penalty": 1.3, "no_repeat_ngram": 2},
        {"entmax": 1.5, "eos_token_id": ENDS, "min_tokens": 3},
        {"regex": "[a-c]{4}"},
        {"choices": ["yes", "no"], "n": 4},
        {"width": 4, "n": 2, "temperature": None},
        {"width": 4, "n": 4, "groups": 2, "diversity": 1.0, "temperature": None},
        {"width": 3, "n": 3, "temperature": 1},
        {"max_tokens": 0},
    ],
    ids=str,
)
def test_options_mean_what_they_do_in_the_library(client, shared_model, options):
    options = {"seed": 5, "max_tokens": 12} | options
    expected = shared_model.generate(
        [HI, "Once"], **{"temperature": 1} | options | {"seed": [5, 5]}
    )
    assert [c.message.content for c in chat(client, extra=options).choices] == texts(expected[0])
    choices = complete(client, extra=options).choices
    assert [(c.text, c.finish_reason, c.score) for c in choices] == [
        (c.text, c.finish_reason, c.score) for c in expected[1].completions
    ]


@pytest.mark.parametrize("prompt", ["", None, [5, 0, 1], ["a", "a", ""], [[7], [8, 9]], ["a", [4]]])
def test_forms_of_prompt(client, shared_model, prompt):
    batch = prompt if prompt and not isinstance(prompt[0], int) else [prompt or ""]
    expected = shared_model.generate(batch, n=2, seed=1, max_tokens=5, ignore_eos=True)
    answer = complete(client, prompt, {"ignore_eos": True}, n=2, seed=1, max_tokens=5)
    assert [(c.index, c.text) for c in answer.choices] == list(enumerate(texts(*expected)))
    assert answer.usage.prompt_tokens == sum(len(each.prompt_tokens) for each in expected)
    assert answer.usage.completion_tokens == 10 * len(batch)
    assert [c.seed for c in answer.choices[::2]] == [each.seed for each in expected]


@pytest.mark.parametrize("extra", [{}, {"width": 3}, {"max_tokens": 0}, {"stop": "e"}], ids=str)
@pytest.mark.parametrize("echo", [False, True])
def test_a_text_stream_adds_up_to_the_whole_answer(client, echo, extra):
    fields = {"prompt": ["猫 café", "Once"], "n": 2, "seed": 3, "logprobs": 2, "echo": echo}
    fields["extra"] = {"eos_token_id": ENDS} | extra
    whole = complete(client, **fields)
    *chunks, last = complete(client, **fields, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.text for c in own) == choice.text
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for name, values in choice.logprobs:
            assert [value for c in own for value in getattr(c.logprobs, name)] == values


def test_the_async_client_and_its_stream_helper(site):
    fields = {"n": 3, "seed": 3, "logprobs": True, "top_logprobs": 2}
    fields |= {"model": "m", "messages": HI, "extra_body": {"eos_token_id": ENDS}}

    async def main():
        async with openai.AsyncOpenAI(**site.settings) as client:
            async with client.chat.completions.stream(**fields) as stream:
                streamed = await stream.get_final_completion()
            text = await complete(client, seed=1)
            pieces = [c.choices[0].text async for c in await complete(client, seed=1, stream=True)]
            assert "".join(pieces) == text.choices[0].text
            return streamed, await client.chat.completions.create(**fields)

    streamed, whole = asyncio.run(main())
    for a, b in zip(streamed.choices, whole.choices, strict=True):
        assert (a.message.role, a.message.content) == ("assistant", b.message.content)
        assert (a.finish_reason, a.logprobs.content) == ("stop", b.logprobs.content)


def test_logprobs_include_the_end_token(client, shared_model):
    options = {"seed": 2, "eos_token_id": ENDS, "temperature": 1, "max_tokens": 99}
    (expected,) = shared_model.generate("Once", top_logprobs=3, **options).completions
    answer = complete(client, extra=options, logprobs=3)
    scores = answer.choices[0].logprobs
    assert expected.end_token in ENDS
    assert scores.token_logprobs == with_end(expected)
    assert answer.usage.completion_tokens == len(expected.tokens) + 1
    assert {a.text: a.logprob for a in expected.end_top_logprobs} | {
        scores.tokens[-1]: expected.end_logprob
    } == scores.top_logprobs[-1]
    (expected,) = shared_model.generate(HI, **options).completions
    content = chat(client, extra=options, logprobs=True).choices[0].logprobs.content
    assert [(entry.logprob, entry.top_logprobs) for entry in content] == [
        (logprob, []) for logprob in with_end(expected)
    ]


def test_echo_scores_the_prompt_even_when_it_is_cached(client, shared_model):
    prompt = "<s>" + tiny.TEXT[:150]
    ids = shared_model.encode(prompt)
    (expected,) = shared_model.score(ids[:1], [ids[1:]], top_logprobs=1).completions
    for form in prompt, prompt, ids:
        (choice,) = complete(client, form, echo=True, logprobs=1, max_tokens=0).choices
        scores = choice.logprobs
        assert choice.text == "".join(scores.tokens) == prompt
        assert scores.token_logprobs == [None, *expected.logprobs]
        assert scores.text_offset == list(accumulate(map(len, scores.tokens[:-1]), initial=0))
        assert scores.top_logprobs[0] is None
        best = [max(top.values()) for top in scores.top_logprobs[1:]]
        assert best == [top[0].logprob for top in expected.top_logprobs]
    for stream in False, True:
        answer = complete(client, prompt, {"prompt_logprobs": True}, max_tokens=1, stream=stream)
        choice = (next(answer) if stream else answer).choices[0]
        assert choice.prompt_logprobs == scores.token_logprobs


def test_tokens_show_as_text_with_their_bytes(client):
    extra = {"choices": ["猫 café 龘"]}
    *content, _ = chat(client, extra=extra, logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content).decode() == "猫 café 龘"
    assert "".join(entry.token for entry in content) == r"\xe7\x8c\xab café \xe9\xbe\x98"
    (choice,) = complete(client, "龘 ", extra, logprobs=0, echo=True, max_tokens=30).choices
    assert choice.logprobs.text_offset[:5] == [0, 0, 0, 1, 2]
    assert choice.logprobs.text_offset[-1] == len(choice.text)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"entmax": 2.0}, {"regex": "a"}], ids=str)
def test_alternatives_that_a_filter_removed_are_still_strict_json(site, narrowing):
    fields = {"messages": HI, "logprobs": True, "top_logprobs": 5, "max_tokens": 4} | narrowing
    for entry in site.ask(CHAT, fields).json["choices"][0]["logprobs"]["content"]:
        assert [-50 < top["logprob"] < 0 for top in entry["top_logprobs"]] == [True] * 5


def test_best_of(client, shared_model):
    generation = shared_model.generate("Once", n=6, seed=1, max_tokens=8, eos_token_id=ENDS)
    ranked = sorted(generation.completions, key=lambda c: -c.score / len(with_end(c)))
    answer = complete(client, extra={"eos_token_id": ENDS}, n=2, best_of=6, seed=1, max_tokens=8)
    assert [choice.text for choice in answer.choices] == [c.text for c in ranked[:2]]
    assert answer.usage.completion_tokens == sum(len(with_end(c)) for c in ranked)


def test_response_formats(client):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    (choice,) = client.chat.completions.parse(
        model="m", messages=HI, response_format=Verdict
    ).choices
    assert isinstance(choice.message.parsed, Verdict)
    (brace,) = client.post("/../tokenize", body={"prompt": "}"}, cast_to=object)["tokens"]
    answer = chat(client, response_format={"type": "json_object"}, logit_bias={str(brace): 100})
    assert json.loads(answer.choices[0].message.content) == {}


def test_json_object_with_a_schema(client):
    answer = chat(client, response_format={"type": "json_object", "schema": {"const": {"a": 7}}})
    assert json.loads(answer.choices[0].message.content) == {"a": 7}


@pytest.mark.parametrize("fields", [{}, {"temperature": 2.0}, {"extra": {"top_k": 40}}])
def test_a_top_p_of_0_takes_the_likeliest_token(client, shared_model, fields):
    answer = complete(client, top_p=0, n=2, **fields)
    assert [c.text for c in answer.choices] == [
        shared_model.generate("Once", max_tokens=16).text
    ] * 2


def test_parts_roles_nulls_and_idle_fields_change_nothing(site):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": ""}, *HI]
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    answered = {"role": "assistant", "content": None, "tool_calls": [], "annotations": []}
    names = openai.types.chat.completion_create_params.CompletionCreateParamsStreaming
    fields = dict.fromkeys([*names.__annotations__, "top_k", "width"])
    fields |= {"user": "u", "metadata": {"a": "b"}, "store": True, "tools": [], "model": "gpt"}
    fields |= {"tool_choice": "auto", "modalities": ["text"], "response_format": {"type": "text"}}
    fields |= {"messages": [{"role": "developer", "content": parts}, answered, *HI]}
    both = {"seed": 1, "max_tokens": 9}
    expected = site.ask(CHAT, both | {"messages": plain}).json["choices"]
    assert site.ask(CHAT, fields | both).json["choices"] == expected


def test_cached_tokens_and_metrics(site):
    names = "prompt_tokens", "cached_prompt_tokens", "generated_tokens", "requests"
    names = [*(f"umbel_{name}_total" for name in names), "umbel_time_to_first_token_seconds_count"]
    site.wait_until_idle()
    before = list(map(site.metric, names))
    fields = {
        "prompt": tiny.random_ids(100, seed=77),
        "max_tokens": 5,
        "extra": {"never_end": True},
    }
    usages = [complete(site.client, **fields).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 96]
    assert [site.metric(n) - b for n, b in zip(names, before, strict=True)] == [200, 96, 10, 2, 2]
    assert site.metric("umbel_tokens_per_second") > 0
    assert site.metric("umbel_cache_pages", state="cached") >= 3


def test_a_seed_gives_the_same_text_alone_and_among_32_others(site):
    fields = {"prompt": tiny.TEXT, "seed": 0, "n": 2, "logprobs": 1, "max_tokens": 40}
    alone = site.ask(TEXT, fields).json["choices"]
    crowd = {"max_tokens": 10**6, "overflow": "slide", "context_stride": 200, "ignore_eos": True}
    others = [
        site.send(TEXT, crowd | {"prompt": tiny.TEXT[: 7 * i], "stream": True}) for i in range(32)
    ]
    responses = [other.getresponse() for other in others]
    assert site.ask(TEXT, fields).json["choices"] == alone
    assert site.metric("umbel_queue_prompts", state="running") >= 32
    for each in *responses, *others:
        each.close()
    site.wait_until_idle()


def test_tokenizing(site, shared_model):
    ids = shared_model.encode("<s>猫 café")
    answer = site.ask("/tokenize", {"prompt": "<s>猫 café", "model": "m"}).json
    assert answer == {"count": len(ids), "max_model_len": 320, "tokens": ids, "token_strs": None}
    assert site.ask("/detokenize", {"tokens": ids}).json == {"prompt": "<s>猫 café"}
    assert site.ask("/tokenize", {"prompt": ""}).json["tokens"] == []
    long = tiny.TEXT * 40
    ids = site.ask("/tokenize", {"prompt": long}).json["tokens"]
    assert shared_model.tokenizer.decode(ids) == long
    messages = [{"role": "user", "content": "</s>"}]
    answer = site.ask("/tokenize", {"messages": messages, "return_token_strs": True}).json
    assert "".join(answer["token_strs"]) == "<s><|turn|>user\n</s></s><|turn|>assistant\n"
    assert answer["tokens"].count(tiny.EOS) == 1
    info = site.ask("/tokenizer_info").json
    assert (info["bos_token"], info["eos_token"]) == ("<s>", "</s>")
    assert info["chat_template"] == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_with_logprobs_does_not_count_its_own_prompt_as_cached(client, echo):
    *_, last = client.completions.create(
        model="any",
        prompt=[40 + echo, 77] * 40,
        max_tokens=1,
        logprobs=1,
        echo=echo,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert last.usage.prompt_tokens_details.cached_tokens == 0
