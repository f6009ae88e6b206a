import json
import math
import re
import sys

import pytest

from tests.support import tiny
from tests.support.shell import run


@pytest.fixture
def umbel(llama_folder):
    def command(name, *arguments, **options):
        return run([sys.executable, "-m", "umbel", name, "-m", llama_folder], *arguments, **options)

    return command


def test_beam_has_the_scripts_flags_and_defaults(umbel, shared_model):
    beams = shared_model.beam_search(
        "Once", width=16, n=3, max_tokens=5, context_length=4
    ).completions
    expected = [f"Sequence #{i} (score {b.score:.4f})\n{b.text}\n" for i, b in enumerate(beams, 1)]
    flags = ["--max_tokens", "5", "--context_length", "4", "--seed", "0", "--device", "cpu"]
    assert umbel("beam", "Once", *flags) == ("\n".join(expected), "")
    assert (
        umbel("beam", "--num_candidates", "1", "--beam_width", "16", *flags, stdin=b"Once\n")[0]
        == expected[0]
    )


def test_bare_flags_and_constraints(umbel, shared_model, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": [1, 2]}', encoding="utf-8-sig")
    for command, flags, options in [
        ("generate", ["--entmax"], {"entmax": 1.3}),
        (
            "generate",
            ["--json-schema", tmp_path / "schema.json"],
            {"json_schema": {"enum": [1, 2]}},
        ),
        ("generate", ["--choice", "a", "--choice", "b c"], {"choices": ["a", "b c"]}),
        (
            "beam",
            ["--width", "2", "--early-stopping"],
            {"width": 2, "n": 2, "early_stopping": True},
        ),
    ]:
        out, _ = umbel(command, "Once", *flags, "--seed", "0", "--json")
        assert json.loads(out) == shared_model.generate("Once", seed=0, **options).to_dict()


def test_a_tree_forks_where_the_texts_part(umbel):
    choices = [
        flag for text in ("[b]qz\nx", "[b]qz\nj", "[b]q", "w") for flag in ("--choice", text)
    ]
    out, _ = umbel("beam", "Once", "--tree", "-n", "4", *choices)
    nodes = re.findall(r"^(.*[├└]── )(\S+)( #\d)?", out, re.MULTILINE)
    shape = sorted((len(guide) // 4, text, bool(number)) for guide, text, number in nodes)
    assert out.startswith("Once\n")
    assert shape == [
        (1, "[b]q", True),
        (1, "w", True),
        (2, "z↵", False),
        (3, "j", True),
        (3, "x", True),
    ]


def test_a_trace_shows_each_token_and_its_rivals(umbel, shared_model):
    completion = shared_model.generate("Once", max_tokens=3, top_logprobs=4).completions[0]
    lines = umbel("generate", "Once", "--max-tokens", "3", "--trace")[0].splitlines()
    for line, top in zip(lines[1:4], completion.top_logprobs, strict=True):
        assert re.findall(r"[\d.]+%", line) == [f"{math.exp(each.logprob):.1%}" for each in top]


def test_a_trace_has_rivals_for_the_end_token(umbel):
    step = umbel("generate", "a", "--choice", "", "--trace")[0].splitlines()[1]
    assert '"</s>"' in step
    assert step.count("%") > 3


def test_score(umbel, shared_model, tmp_path):
    a, b = (c.score for c in shared_model.score("Once", [" a", "s"], end=True).completions)
    lines = umbel("score", "Once", " a", "s", "--end")[0].splitlines()
    assert lines[1].split()[:2] == [f"{a:.4f}", f"{1 / (1 + math.exp(b - a)):.2%}"]
    (tmp_path / "text").write_text(tiny.TEXT + "\n", encoding="utf-8")
    expected = shared_model.perplexity(tiny.TEXT + "\n", context_length=32, stride=8)
    out, _ = umbel("score", "--file", tmp_path / "text", "--context-length", "32", "--stride", "8")
    assert out == f"Perplexity {expected:.4f}\n"


def test_a_chat_remembers_reuses_the_cache_and_drops_old_turns(umbel, shared_model):
    lines, expected = [f"{i} " + "zq" * 30 for i in range(4)], []
    options = {"regex": "[a-z]{5}", "max_tokens": None}
    messages = [{"role": "system", "content": "S"}]
    for line in lines:
        messages.append({"role": "user", "content": line})
        if len(shared_model.encode(messages)) > 240:
            del messages[1:3]
        expected.append(shared_model.generate(messages, **options).text)
        messages.append({"role": "assistant", "content": expected[-1]})
    typed = "\n".join([*lines[:2], "", "x" * 999, *lines[2:]]).encode()
    out, err = umbel(
        "chat", "--system", "S", "--regex", options["regex"], "--stats", stdin=typed, status=2
    )
    assert out.splitlines() == expected
    assert re.findall(r"\((\d+) cached", err)[:2] == ["0", "64"]
    assert "the context holds 320" in err
    assert "dropped the oldest 1" in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["beam", "a", "--width", "2", "-n", "3"], "width=2"),
        (["beam", "a", "--tree", "--json"], "Give one"),
        (["generate", "a", "--regex", "("], "regex"),
        (["generate", "a", "--json-schema", "missing.json"], "no file missing.json"),
        (["score", "a"], "CONTINUATION"),
        (["score", "a", "b", "--stride", "2"], "stride"),
        (["chat", "-n", "2"], "-n"),
    ],
)
def test_usage_errors(umbel, arguments, words):
    out, err = umbel(*arguments, status=2)
    assert out == ""
    assert words in err
    assert len(err.splitlines()) <= 2
