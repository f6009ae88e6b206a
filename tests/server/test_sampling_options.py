"""Token healing, bad words, DRY and the rest give Python's results by every other way in."""

import json
import sys

import pyarrow.parquet as pq
import pytest

from tests.server.serving import CHAT, HI, TEXT
from tests.support import oracle
from umbel.cli.main import main

PROMPT = "Once upon a"
COMMON = {"max_tokens": 12, "seed": 3, "temperature": 1.0, "n": 2, "logit_bias": {"70": 9}}
OPTIONS = [
    {"token_healing": True},
    {"bad_words": ["dd", "a"]},
    {"top_n_sigma": 0.5, "temperature": 9.0},
    {"logprobs_mode": "processed"},
    {"dry_multiplier": 2.0, "dry_base": 3.0, "dry_allowed_length": 1, "dry_penalty_last_n": 6}
    | {"dry_sequence_breakers": ["\n"]},
]


def flags_of(options):
    for name, value in options.items():
        for each in value if name == "bad_words" else [value]:
            text = each if isinstance(each, str) else json.dumps(each)
            yield f"--{name.replace('_', '-')}" + ("" if each is True else f"={text}")


@pytest.fixture
def command(llama_folder, monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["umbel", *map(str, words), "-m", str(llama_folder)])
        with pytest.raises(SystemExit, match="0"):
            main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("method", [{}, {"width": 3}])
@pytest.mark.parametrize("own", OPTIONS)
def test_every_way_in_agrees(shared_model, site, command, tmp_path, own, method):
    def summary(completions):
        return [(c["text"], c["score"]) for c in completions]

    options = COMMON | own | method
    made = shared_model.generate(PROMPT, **options).to_dict()
    expected = summary(made["completions"])
    without = {name: value for name, value in options.items() if name in COMMON | method}
    assert summary(shared_model.generate(PROMPT, **without).to_dict()["completions"]) != expected

    assert summary(site.ask(TEXT, {"prompt": PROMPT} | options).json["choices"]) == expected
    printed = command("beam" if method else "generate", PROMPT, "--json", *flags_of(options))
    assert summary(json.loads(printed)["completions"]) == expected
    source, output = tmp_path / "in.jsonl", tmp_path / "out.parquet"
    for row, flags in ({}, options), ({"options": own}, without):
        source.write_text(json.dumps({"prompt": PROMPT} | row))
        command("batch", source, output, "--overwrite", *flags_of(flags))
        (line,) = pq.read_table(output).to_pylist()
        assert summary(line["completions"]) == expected
        assert line["healed_token"] == made["healed_token"]


def test_a_healed_prompt_is_printed_once(shared_model, command):
    text = shared_model.generate("Once ", token_healing=True, max_tokens=1).text
    flags = "Once ", "--token-healing", "--max-tokens=1"
    assert text.isalpha()
    assert command("generate", *flags) == f"Once {text}\n"
    assert f"── {text} #1" in command("generate", *flags, "--tree")


@pytest.mark.parametrize("stream", [False, True])
def test_the_offsets_of_a_healed_echo(site, stream):
    body = {"prompt": "Once upon ", "token_healing": True, "echo": True, "logprobs": 0}
    reply = site.ask(TEXT, body | {"regex": "and (a|the)", "stream": stream, "seed": 0})
    choices = [e["choices"][0] for e in reply.events[:-1]] if stream else reply.json["choices"]
    text = "".join(choice["text"] for choice in choices)
    tokens, offsets = (
        [x for c in choices for x in c["logprobs"][k]] for k in ("tokens", "text_offset")
    )
    assert tokens[3:5] == ["pon", " and"]
    assert "".join(tokens[:-1]) == text
    assert offsets == [len("".join(tokens[:index])) for index in range(len(tokens))]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("more", [{}, {"width": 2}, {"token_healing": True}])
@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_token_ids_are_where_vllm_has_them(shared_model, site, path, more, stream):
    options = {"max_tokens": 8, "seed": 1, "temperature": 1, "n": 2, "stop": "zz"} | more
    options["eos_token_id"] = list(range(100, 250))
    prompts = [HI] if path == CHAT else [PROMPT, "Café"]
    made = shared_model.generate(prompts, **options)
    expected = [(g.prompt_tokens, oracle.all_tokens(c)) for g in made for c in g.completions]
    assert any(c.end_token for g in made for c in g.completions)

    body = options | ({"messages": HI} if path == CHAT else {"prompt": prompts})
    assert "token_ids" not in site.ask(path, body | {"stream": stream}).text
    reply = site.ask(path, body | {"stream": stream, "return_token_ids": True})
    parts = reply.events[:-1] if stream else [reply.json]
    for index, (prompt, tokens) in enumerate(expected):
        own = [choice for part in parts for choice in part["choices"] if choice["index"] == index]
        assert (parts if path == CHAT else own)[0]["prompt_token_ids"] == prompt
        assert [token for choice in own for token in choice["token_ids"]] == tokens


def test_a_branch_of_a_healed_tree_goes_on_from_its_path(shared_model, site):
    options = {"token_healing": True, "temperature": 0, "ignore_eos": True}
    tokens = shared_model.generate("Once ", max_tokens=5, **options).completions[0].tokens
    for cut in 0, 2:
        body = {"prompt": "Once ", "path": tokens[:cut], "max_tokens": 5 - cut} | options
        summary = site.ask("/playground/grow", body).events[-2]
        assert summary["completions"][0]["tokens"] == tokens[cut:]


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"bad_words": ["a"] * 1025}, "bad_words"),
        ({"bad_words": "a" * 65}, "bad_words"),
        ({"dry_multiplier": 1, "dry_sequence_breakers": ["a"] * 33}, "dry_sequence_breakers"),
        ({"dry_multiplier": 1, "n": 256, "prompt": "a" * 20000}, "dry_multiplier"),
        ({"dry_multiplier": 1, "logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        ({"token_healing": True, "regex": "a", "prompt": ["a"] * 17}, "token_healing"),
        ({"return_token_ids": True, "n": 256, "prompt": "a" * 40000}, "return_token_ids"),
    ],
)
def test_limits(site, body, name):
    error = site.ask(TEXT, {"prompt": "a"} | body).json["error"]
    assert (error["param"], error["code"]) == (name, "over_limit")


@pytest.mark.parametrize(
    "name",
    ["bad_words", "token_healing", "dry_multiplier", "dry_penalty_last_n", "return_token_ids"],
)
@pytest.mark.parametrize("value", [{"a": 1}, [None], 1e300])
def test_a_wrong_value_is_refused_by_name(site, name, value):
    reply = site.ask(TEXT, {"prompt": "a", "dry_multiplier": 1, name: value})
    assert (reply.status, reply.json["error"]["param"]) == (400, name)
