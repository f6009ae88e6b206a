"""Models other than a chat model from the hub."""

import pytest

import umbel
from tests.server.serving import CHAT, HI, TEXT, in_process, in_thread, until
from tests.support import tiny
from tests.support.hub_models import save, t5
from tests.support.trained import Plain, write_run


def test_a_training_run_slides_and_has_no_chat(tmp_path):
    folder = write_run(tmp_path, Plain(tiny.VOCAB + 1))
    with umbel.load(folder) as model, in_thread(model) as site:
        options = {"max_tokens": model.context_length + 5, "temperature": 0, "ignore_eos": True}
        (choice,) = site.ask(TEXT, {"prompt": "Once"} | options).json["choices"]
        assert choice["text"] == model.generate("Once", **options).text
        assert "--chat-template" in site.ask(CHAT, {"messages": HI}).json["error"]["message"]

        ids = tiny.random_ids(model.context_length + 5)
        fields = {"prompt": ids, "echo": True, "logprobs": 1, "max_tokens": 0}
        tops = site.ask(TEXT, fields).json["choices"][0]["logprobs"]["top_logprobs"]
        (scored,) = model.score(ids[:1], [ids[1:]], top_logprobs=1).completions
        assert [max(top.values()) for top in tops[1:]] == [
            t[0].logprob for t in scored.top_logprobs
        ]


def test_an_encoder_decoder(tmp_path):
    save(t5(), tmp_path)
    with umbel.load(tmp_path) as model, in_thread(model) as site:
        expected = model.generate("Once", width=3, max_tokens=8)
        fields = {"prompt": "Once", "width": 3, "max_tokens": 8, "logprobs": 1}
        assert site.ask(TEXT, fields).json["choices"][0]["text"] == expected.text
        *chunks, _ = site.ask(TEXT, fields | {"stream": True}).events
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected.text
        assert site.ask(TEXT, fields | {"echo": True}).json["error"]["param"] == "echo"
        for long in "a" * (2**15 + 1), [5] * (2**13 + 1):
            assert "for an encoder" in site.ask(TEXT, {"prompt": long}).json["error"]["message"]

        # The playground's path goes to the decoder, so growing from a greedy start repeats its end.
        tokens = model.generate("Once", max_tokens=8, never_end=True).completions[0].tokens
        fields = {"prompt": "Once", "path": tokens[:3], "max_tokens": 5, "temperature": 0}
        summary = site.ask("/playground/grow", fields | {"never_end": True}).events[-2]
        assert summary["completions"][0]["tokens"] == tokens[3:]
        until(lambda: site.metric("umbel_cache_pages", state="held") == 0)  # with the engine idle


def test_a_tokenizer_that_adds_bos_and_a_space(tmp_path):
    folder = tiny.write_llama(tmp_path, tiny.sentencepiece_tokenizer)
    with umbel.load(folder) as model, in_thread(model) as site:
        marked = site.ask("/tokenize", {"prompt": "a time"}).json["tokens"]
        bare = site.ask("/tokenize", {"prompt": "a time", "add_special_tokens": False}).json
        assert marked == [tiny.BOS, *bare["tokens"]]
        fields = {"prompt": "a time", "echo": True, "logprobs": 0, "choices": [" to"]}
        (choice,) = site.ask(TEXT, fields).json["choices"]
        assert choice["text"] == "a time to"
        assert choice["logprobs"]["tokens"] == ["<s>", " a", " ti", "me", " t", "o", "</s>"]
        assert choice["logprobs"]["text_offset"] == [0, 0, 1, 4, 6, 8, 9]


@pytest.mark.hub
def test_a_real_chat_model():
    with in_process("HuggingFaceTB/SmolLM2-135M-Instruct") as site:
        question = [{"role": "user", "content": "What is the capital of France?\x04"}]
        answer = site.client.chat.completions.create(
            model="gpt-4o", messages=question, temperature=0, logprobs=True
        )
        (choice,) = answer.choices
        assert "Paris" in choice.message.content
        assert (choice.finish_reason, choice.logprobs.content[-1].token) == ("stop", "<|im_end|>")
    assert site.log == ""  # the library would warn of \x04, and so quote the prompt


def test_a_lost_rank_shows_in_the_health_check(llama_folder):
    split = {"tensor_parallel": 2, "device": "cpu", "threads": 1}
    with umbel.load(llama_folder, **split) as model, in_thread(model) as site:
        assert site.ask(TEXT, {"prompt": "Once"}).status == site.ask("/health").status == 200
        model._thread.engine.runner._team._processes[0].kill()
        until(lambda: site.ask("/health").status == 503)
        assert "Rank 1" in site.ask(TEXT, {"prompt": "Once"}).json["error"]["message"]


def test_a_device_that_runs_out_of_memory_does_not_blame_the_prompt(llama_folder, monkeypatch):
    def fail(*_):
        raise MemoryError

    with umbel.load(llama_folder, backend="torch") as model, in_thread(model) as site:
        with monkeypatch.context() as patch:
            patch.setattr(model._thread.engine.runner.network, "_ops", fail)
            reply = site.ask(TEXT, {"prompt": "Once"})
        assert (reply.status, reply.json["error"]["code"]) == (503, "out_of_memory")
        assert site.ask(TEXT, {"prompt": "Once"}).status == 200
